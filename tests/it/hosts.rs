//! Commands on several hosts. Other labs, and commands on stdio, stand in for machines.

use std::fs::File;

use crate::harness::*;

struct Machine {
    warden: Warden,
    mock: Mock,
}

fn machine() -> Machine {
    let lab = Lab::new();
    let mock = lab.mock("db", Legacy);
    let warden = lab.serve(&mock.entry("restart.attempts = 1"));
    warden.expect("db", json!({"state": "ready"}));
    Machine { warden, mock }
}

impl Machine {
    fn by_folder(&self, name: &str) -> String {
        format!("[hosts.{name}]\nstate_dir = {}\n", json!(self.warden.lab.path("state")))
    }

    /// Reaches it through a script that first runs `before`.
    fn by_command(&self, name: &str, before: &str) -> String {
        let command = json!(["sh", "-c", format!(r#"{before}; exec "$0" "$@""#), self.warden.lab.binary]);
        format!("{}command = {command}\n", self.by_folder(name))
    }
}

fn by_script(name: &str, script: &str) -> String {
    format!("[hosts.{name}]\ncommand = {}\n", json!(["sh", "-c", script]))
}

fn laptop(hosts: &[String]) -> Lab {
    let lab = Lab::new();
    lab.write("config.toml", hosts.concat());
    lab
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn an_action_reaches_the_hosts_named_and_history_is_merged_by_time() {
    let [a, b, c] = [(); 3].map(|()| machine());
    let laptop = laptop(&[c.by_folder("staging"), b.by_command("prod-2", "printf 'Welcome'"), a.by_folder("prod-1")]);
    laptop.run(&["trip", "db", "--hosts", "staging"]).ok();
    let said = laptop.run(&["--hosts", "prod-*", "drain", "db"]).ok();
    assert!(said.starts_with("prod-1  ") && said.contains("\nprod-2  ") && !said.contains("staging"), "{said}");
    assert_eq!([&a, &b, &c].map(|machine| machine.mock.running().len()), [0, 0, 1]);

    let held = json_lines(&laptop.run(&["events", "--kind", "breaker_held", "--json", "--hosts", "all"]).ok());
    assert_eq!((held.len(), &held[0]["host"], &held[0]["server"]), (3, &json!("staging"), &json!("db")));
    assert!(laptop.run(&["events", "--kind", "breaker_held", "--hosts", "all"]).ok().contains("staging  20"));
    let agents = laptop.run(&["agents", "--json", "--hosts", "prod-2"]).json();
    assert_eq!(agents["hosts"][0], json!({"name": "prod-2", "error": null, "agents": {"schema": 1, "agents": []}}));
    assert!(laptop.run(&["--hosts", "all"]).ok().contains("staging  db "));
}

#[test]
fn a_restart_stops_at_the_first_host_that_fails() {
    let [a, b, c] = [(); 3].map(|()| machine());
    let laptop = laptop(&[a.by_folder("a"), b.by_folder("b"), c.by_folder("c")]);
    b.mock.set_faults(json!({"exit_at_start": 1}));
    let run = laptop.run(&["restart", "db", "--hosts", "all"]);
    assert_eq!(run.code, Some(1));
    assert!(run.stdout.starts_with("a  ") && run.stderr.contains("c: not tried, since b failed"), "{}", run.stderr);
    assert_eq!([&a, &c].map(|machine| machine.mock.pids().len()), [2, 1]);
}

#[test]
fn each_broken_host_fails_alone_says_why_and_leaves_no_process() {
    let good = machine();
    let greeting = r#"echo '{"mcpwarden":1}'"#;
    let update = r#"{"update":{"now":1,"wall":"2026-01-01T00:00:00Z"}}"#;
    let broken = [
        ("absent", "[hosts.absent]\nstate_dir = 'nowhere'\n".to_owned(), "no supervisor is running"),
        ("chatty", by_script("chatty", "yes"), "flood"),
        ("docker", by_script("docker", "echo executable file not found; exit 126"), "answered: executable file"),
        ("endless", by_script("endless", "cat /dev/zero"), "flood"),
        ("escapes", by_script("escapes", r"printf '\033]0;title\007\033[31mno pod\n' >&2; exit 3"), "answered: no pod"),
        ("hung", by_script("hung", "sleep 100 & echo $! >sleeper; wait"), "for 10s"),
        ("later", by_script("later", r#"echo '{"mcpwarden":99,"version":"9.0.0"}'; cat"#), "9.0.0"),
        ("missing", "[hosts.missing]\ncommand = ['no-such-program; true']\n".to_owned(), "cannot run no-such-program"),
        ("mute", by_script("mute", &format!("{greeting}; sleep 100")), "has not answered for 10s"),
        ("noisy", by_script("noisy", "yes complaint >&2"), "for 10s"),
        ("password", by_script("password", "printf 'Password: ' >&2; read -r _"), "last printed: Password:"),
        ("torrent", by_script("torrent", &format!("{greeting}; yes '{update}'")), "flooded"),
    ];
    let mut hosts = vec![good.by_folder("well")];
    hosts.extend(broken.iter().map(|(_, table, _)| table.clone()));
    let laptop = laptop(&hosts);
    let run = laptop.run(&["agents", "--json", "--hosts", "all"]);
    assert_eq!(run.code, Some(1));
    let document: Value = serde_json::from_str(&run.stdout).unwrap();
    for (index, (name, _, why)) in broken.iter().enumerate() {
        let host = &document["hosts"][index];
        assert!(host["name"] == *name && host["agents"].is_null(), "{host}");
        assert!(host["error"].as_str().unwrap().contains(why), "{host}");
    }
    assert!(fits(&document["hosts"][broken.len()], &json!({"name": "well", "error": null, "agents": {"schema": 1}})));
    assert!(!run.stderr.contains('\x1b'));
    let sleeper = laptop.read("sleeper").trim().parse().unwrap();
    eventually("the hung command's child is gone", || !alive(sleeper));
}

#[test]
fn following_goes_on_without_a_lost_host_and_takes_it_up_when_it_answers() {
    let [early, late] = [(); 2].map(|()| machine());
    let laptop = laptop(&[early.by_folder("early"), late.by_command("late", "test -e open || exit 9")]);
    let [stdout, stderr] = ["out", "err"].map(|name| File::create(laptop.path(name)).unwrap());
    let mut follow = laptop.command(&["events", "-f", "--json", "--hosts", "all"]);
    let _follower = Process::spawn(follow.stdout(stdout).stderr(stderr));
    eventually("the lost host is told of", || laptop.read("err").contains("late: `sh` ended with status 9"));
    laptop.write("open", "");
    for (name, machine) in [("early", &early), ("late", &late)] {
        machine.warden.command(&["trip", "db"]);
        let is_it = |line: &str| line.starts_with(&format!(r#"{{"host":"{name}","#)) && line.contains("breaker_held");
        eventually("the trip is printed", || laptop.read("out").lines().any(is_it));
    }
}

#[test]
fn a_wrong_use_is_refused_before_any_host_is_reached() {
    let laptop = laptop(&["a", "b"].map(|name| by_script(name, "touch reached")));
    for (arguments, why) in [
        (&["status", "--hosts", "a,prod-*"][..], r#"no host matches "prod-*""#),
        (&["status", "--hosts", "all", "--ssh", "a"], "cannot be combined"),
        (&["cancel", "7", "--hosts", "all"], "one host"),
        (&["serve", "--hosts", "all"], "does not take --hosts"),
    ] {
        let run = laptop.run(arguments);
        assert!(run.code == Some(2) && run.stderr.contains(why), "{arguments:?}: {}", run.stderr);
    }
    assert!(!laptop.path("reached").exists());
}
