//! No process outlives its server or the supervisor, and a server inherits nothing of ours.

mod shortages;

use procfs::process::{LimitValue, Process as Proc};
use rustix::process::{Pid, kill_process};

use crate::harness::*;

/// Each ignores SIGTERM. They are a child, an orphan with no marker, and an orphan in another session.
const STRAGGLERS: &str = r#"
    trap '' TERM
    note='echo $$ >>stragglers; exec sleep 120'
    sh -c "$note" &
    (env -i /bin/sh -c "$note" &)
    (setsid sh -c "$note" &)
"#;

/// The mock's entry, with a script that runs before it.
fn behind(script: &str, mock: &Mock, settings: &str) -> String {
    let args = json!([vec!["-c".into(), format!("{script}\nexec \"$@\""), "sh".into()], mock.argv.clone()].concat());
    format!("\n[servers.{}]\ncommand = 'sh'\nargs = {args}\nstop_grace = '100ms'\n{settings}\n", mock.name)
}

/// A supervisor whose server `db` has stragglers, and the pids of that whole tree.
fn stubborn_tree(lab: &Lab) -> (Warden, Vec<u32>) {
    let mock = lab.mock("db", Legacy);
    mock.set_faults(json!({"stubborn": true}));
    let warden = lab.serve(&behind(STRAGGLERS, &mock, ""));
    warden.expect("db", json!({"state": "ready"}));
    eventually("the stragglers run", || lab.read("stragglers").lines().count() == 3);
    let tree: Vec<_> = lab.read("stragglers").lines().map(|pid| pid.parse().unwrap()).chain(mock.pids()).collect();
    assert_eq!(survivors(&tree), tree);
    (warden, tree)
}

fn survivors(tree: &[u32]) -> Vec<u32> {
    tree.iter().copied().filter(|pid| alive(*pid)).collect()
}

/// Zombies too, with their names.
fn children(parent: u32) -> Vec<(u32, String)> {
    let stats = procfs::process::all_processes().unwrap().filter_map(|process| process.ok()?.stat().ok());
    stats.filter(|stat| stat.ppid as u32 == parent).map(|stat| (stat.pid as u32, stat.comm)).collect()
}

fn watchdog(warden: &Warden, other_than: u32) -> u32 {
    let is_it = |(pid, name): &(u32, String)| name == "warden-watchdog" && *pid != other_than;
    wait_for("a watchdog runs", || children(warden.process.pid()).into_iter().find(is_it)).0
}

fn kill(pid: u32) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
}

#[test]
fn an_eviction_returns_when_the_whole_tree_is_gone_and_reaped() {
    let (warden, tree) = stubborn_tree(&Lab::new());
    warden.command(&["evict", "db"]);
    assert_eq!(survivors(&tree), [0; 0]);
    eventually("only the watchdog is left", || children(warden.process.pid()).len() == 1);
}

#[test]
fn a_crashed_servers_stragglers_do_not_outlive_it() {
    let (_warden, tree) = stubborn_tree(&Lab::new());
    kill(*tree.last().unwrap());
    eventually("the tree is gone", || survivors(&tree).is_empty());
}

#[test]
fn a_stop_leaves_nothing_and_not_the_watchdog_either() {
    let (mut warden, mut tree) = stubborn_tree(&Lab::new());
    tree.push(watchdog(&warden, 0));
    assert!(warden.stop(Signal::TERM).success());
    assert_eq!(survivors(&tree), [0; 0]);
}

#[test]
fn after_sigkill_the_watchdog_ends_our_trees_and_no_other_supervisors() {
    let (mut warden, mut tree) = stubborn_tree(&Lab::new());
    let (_neighbour, neighbours_tree) = stubborn_tree(&Lab::new());
    tree.push(watchdog(&warden, 0));
    warden.stop(Signal::KILL);
    eventually("the tree is gone", || survivors(&tree).is_empty());
    assert_eq!(survivors(&neighbours_tree), neighbours_tree);
}

#[test]
fn after_sigkill_the_next_supervisor_starts_nothing_until_the_old_trees_are_gone() {
    let lab = Lab::new();
    let (mut warden, tree) = stubborn_tree(&lab);
    warden.command(&["upgrade"]);
    let stats: Vec<_> = tree.iter().map(|pid| format!("/proc/{pid}/stat")).collect();
    let witness = format!("grep -hsv ') Z' {} >draft; mv draft overlap", stats.join(" "));
    lab.configure(&behind(&witness, &lab.mock("next", Legacy), ""));
    warden.stop(Signal::KILL);
    let _next = Warden::start(&lab, lab.command(&["serve"]));
    eventually("the next server starts", || lab.path("overlap").exists());
    assert_eq!(lab.read("overlap"), "");
}

/// Gives the supervisor of a stubborn tree, once its list of trees has all of that tree.
fn listed_tree(lab: &Lab) -> (Warden, Vec<u32>) {
    let (warden, tree) = stubborn_tree(lab);
    let is_listed = |pid: &u32| lab.read("state/trees.json").contains(&format!(r#""pid":{pid},"#));
    eventually("the tree is listed", || tree.iter().all(is_listed));
    (warden, tree)
}

#[test]
fn the_next_supervisor_ends_what_one_killed_with_its_watchdog_left() {
    let lab = Lab::new();
    let (mut warden, tree) = listed_tree(&lab);
    let watchdog = watchdog(&warden, 0);
    warden.process.signal(Signal::STOP);
    kill(watchdog);
    warden.stop(Signal::KILL);
    assert_eq!(survivors(&tree), tree);

    let next = lab.serve("");
    assert_eq!(survivors(&tree), [0; 0]);
    let warning = next.expect_event(json!({"kind": "warning"}));
    assert!(warning["message"].as_str().unwrap().starts_with("ended 1 process tree"), "{warning}");
}

#[test]
fn a_copied_list_ends_no_tree_of_a_running_supervisor_and_no_process_that_only_has_its_pid() {
    let lab = Lab::new();
    let (_warden, tree) = listed_tree(&lab);
    let list: Value = serde_json::from_str(&lab.read("state/trees.json")).unwrap();
    let mut earlier = list.clone();
    earlier["supervisor"]["started"] = json!(1);
    let namesakes: Vec<_> = tree.iter().map(|pid| json!({"pid": pid, "started": 2})).collect();
    earlier["trees"][0]["id"] = json!(7);
    earlier["trees"][0]["session"]["started"] = json!(2);
    earlier["trees"][0]["members"] = json!(namesakes);

    for list in [list.to_string(), earlier.to_string(), "{".into()] {
        let other = Lab::new();
        other.write("state/trees.json", list);
        other.serve("");
        assert_eq!(survivors(&tree), tree);
    }
}

#[test]
fn the_kernel_would_kill_any_process_of_a_server_for_memory_before_ours() {
    let (warden, tree) = stubborn_tree(&Lab::new());
    let score = |pid: u32| std::fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).unwrap();
    assert!(tree.iter().all(|pid| score(*pid) == "1000\n"));
    assert_eq!([warden.process.pid(), watchdog(&warden, 0)].map(score), [std::process::id(); 2].map(score));
}

#[test]
fn a_watchdog_that_dies_is_replaced_by_one_that_knows_every_tree() {
    let (mut warden, tree) = stubborn_tree(&Lab::new());
    let first = watchdog(&warden, 0);
    kill(first);
    watchdog(&warden, first);
    warden.expect("db", json!({"state": "ready", "restarts": 0}));
    assert_eq!(survivors(&tree), tree);
    warden.stop(Signal::KILL);
    eventually("the tree is gone", || survivors(&tree).is_empty());
}

#[test]
fn an_upgrade_does_not_set_the_watchdog_off_and_leaves_the_tree_guarded() {
    let (mut warden, tree) = stubborn_tree(&Lab::new());
    let first = watchdog(&warden, 0);
    warden.command(&["upgrade"]);
    watchdog(&warden, first);
    eventually("the old binary's watchdog is gone", || !alive(first));
    assert_eq!(survivors(&tree), tree);
    warden.stop(Signal::KILL);
    eventually("the tree is gone", || survivors(&tree).is_empty());
}

#[test]
fn a_server_that_sheds_its_marker_and_kills_the_supervisor_at_birth_is_still_ended() {
    let lab = Lab::new();
    let args = json!(["-i", "/bin/sh", "-c", "echo $$ >born; kill -KILL $PPID; exec sleep 120"]);
    lab.configure(&format!("[servers.db]\ncommand = 'env'\nargs = {args}"));
    assert_eq!(lab.run(&["serve"]).code, None);
    let pid = lab.read("born").trim().parse().unwrap();
    eventually("it is gone", || !alive(pid));
}

#[test]
fn a_server_gets_our_first_descriptor_limit_and_none_of_our_descriptors_or_ignored_signals() {
    let lab = Lab::new();
    lab.configure("[servers.db]\ncommand = 'sleep'\nargs = ['120']\nstop_grace = '0s'");
    let mut serve = lab.program("sh");
    serve.args(["-c", r#"ulimit -Sn 200; trap '' QUIT USR1; exec "$0" serve 7</dev/null"#]).arg(&lab.binary);
    let warden = Warden::start(&lab, serve);
    let pid = wait_for("it runs", || warden.server("db")["pid"].as_i64());
    let [ours, server] = [warden.process.pid() as i32, pid as i32].map(|pid| Proc::new(pid).unwrap());
    let limits = [&ours, &server].map(|process| process.limits().unwrap().max_open_files.soft_limit);
    assert!(matches!(limits, [LimitValue::Value(201..), LimitValue::Value(200)]), "{limits:?}");
    eventually("it has three descriptors", || server.fd().unwrap().count() == 3);
    let status = server.status().unwrap();
    // Signals 32 and 33 are the C library's own.
    assert_eq!((status.sigign & !(0b11 << 31), status.sigblk), (0, 0));
}

#[test]
fn memory_counts_an_orphan_that_left_the_session() {
    let lab = Lab::new();
    let hog = "(setsid sh -c 'held=$(head -c 40000000 /dev/zero | tr \"\\0\" x); : >grown; sleep 120; :' &)";
    let warden = lab.serve(&behind(hog, &lab.mock("db", Legacy), ""));
    eventually("it has grown", || lab.path("grown").exists());
    eventually("it is measured", || warden.status()["fleet"]["memory_bytes"].as_u64() > Some(40_000_000));
}

mod containers {
    use super::*;

    fn entry(lab: &Lab, name: &str) -> (Mock, String) {
        let mock = lab.mock(name, Legacy);
        mock.set_faults(json!({"stubborn": true}));
        std::fs::create_dir_all(lab.path("containers")).unwrap();
        let command = json!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/fixtures/docker"));
        let args = json!([["--root", "containers", "run"].map(String::from).into(), mock.argv.clone()].concat());
        (mock, format!("[servers.{name}]\ncommand = {command}\nargs = {args}\nstart = 'lazy'\nstop_grace = '100ms'\n"))
    }

    fn containers(lab: &Lab) -> usize {
        lab.path("containers").read_dir().unwrap().count()
    }

    #[test]
    fn a_container_is_measured_and_is_removed_before_its_slot_is_free() {
        let lab = Lab::new();
        let ((first, first_entry), (_, second_entry)) = (entry(&lab, "a"), entry(&lab, "b"));
        let warden = lab.serve(&format!("[fleet]\nmax_servers = 1\n{first_entry}{second_entry}"));
        assert!(warden.agent("/mcp/a", Legacy).call("grow", json!({"bytes": 60_000_000})).ok());
        eventually("it is measured", || warden.status()["fleet"]["memory_bytes"].as_u64() > Some(60_000_000));
        assert_eq!(warden.agent("/mcp/b", Legacy).echo("hi"), "hi");
        assert_eq!((first.running(), containers(&lab)), (vec![], 1));
    }

    #[test]
    fn a_container_is_removed_on_stop_and_after_sigkill_with_its_cidfile() {
        for signal in [Signal::TERM, Signal::KILL] {
            let lab = Lab::new();
            let (mock, entry) = entry(&lab, "db");
            let temporary = lab.path("tmp");
            std::fs::create_dir(&temporary).unwrap();
            lab.set_env("TMPDIR", temporary.to_str().unwrap());
            let mut warden = lab.serve(&entry);
            assert_eq!(warden.agent("/mcp/db", Legacy).echo("hi"), "hi");
            let left = || (mock.running().len(), containers(&lab), temporary.read_dir().unwrap().count());
            assert_eq!(left(), (1, 1, 1));
            warden.stop(signal);
            eventually("all of it is gone", || left() == (0, 0, 0));
        }
    }

    #[test]
    fn a_container_that_cannot_be_removed_is_reported() {
        let lab = Lab::new();
        let warden = lab.serve(&entry(&lab, "db").1);
        assert_eq!(warden.agent("/mcp/db", Legacy).echo("hi"), "hi");
        lab.write("containers/broken", "");
        warden.command(&["evict", "db"]);
        let warning = warden.expect_event(json!({"kind": "warning"}))["message"].to_string();
        assert!(warning.contains("remove it by hand") && warning.contains("the daemon is not running"), "{warning}");
    }
}
