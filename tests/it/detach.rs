//! The supervisor in the background: the bare command, `serve --detach` and `stop`.

use std::fs;
use std::net::TcpListener;

use crate::harness::*;

fn pid(lab: &Lab) -> u32 {
    lab.run(&["status", "--json"]).json()["pid"].as_u64().unwrap() as u32
}

#[test]
fn with_no_config_the_bare_command_says_how_to_begin() {
    let lab = Lab::new();
    let run = lab.run(&[]);
    assert!(run.code == Some(2) && run.stderr.contains("import") && run.stderr.contains("demo"), "{run:?}");
    assert!(!lab.path("state").exists());
}

#[test]
fn many_bare_commands_at_once_start_one_supervisor() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    lab.configure(&db.entry(""));
    let outputs = std::thread::scope(|scope| [(); 8].map(|()| scope.spawn(|| lab.run(&[]).ok())).map(|it| it.join()));
    let pid = pid(&lab);
    assert!(outputs.into_iter().all(|output| output.unwrap().contains(&format!("pid {pid},"))));
    assert!(!lab.read("state/supervisor.log").contains("mcpwarden:"), "no second one tried to start");
    let stat = procfs::process::Process::new(pid as i32).unwrap().stat().unwrap();
    assert_eq!(stat.session, pid as i32, "it has left our session");
}

#[test]
fn detach_returns_when_it_serves_and_stop_when_all_is_gone() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    db.set_faults(json!({"stubborn": true}));
    lab.configure(&db.entry("stop_grace = \"200ms\""));
    for _ in 0..2 {
        let said = lab.run(&["serve", "--detach"]).ok();
        std::net::TcpStream::connect(("127.0.0.1", lab.port)).unwrap();
        let pid = pid(&lab).to_string();
        let second = lab.run(&["serve", "--detach"]);
        assert!(said.contains(&pid) && second.code == Some(1) && second.stderr.contains(&pid), "{second:?}");

        lab.run(&["probe", "db"]).ok();
        lab.run(&["stop"]).ok();
        assert!(db.running().is_empty() && !lab.path("state/control").exists());
    }
}

#[test]
fn a_bad_config_or_a_busy_port_is_reported_to_whoever_detaches() {
    let lab = Lab::new();
    lab.configure("max_mesage = \"1MiB\"");
    let run = lab.run(&["serve", "--detach"]);
    assert!(run.code == Some(2) && run.stderr.contains("max_message"), "{run:?}");

    lab.configure("");
    let _squatter = TcpListener::bind(("127.0.0.1", lab.port)).unwrap();
    for arguments in [&["serve", "--detach"][..], &[]] {
        let run = lab.run(arguments);
        assert!(run.code == Some(1) && run.stderr.contains(&lab.port.to_string()), "{run:?}");
    }
}

#[test]
fn a_full_log_is_set_aside_even_after_an_upgrade() {
    let lab = Lab::new();
    lab.configure(&lab.mock("db", Legacy).entry("start = \"lazy\""));
    lab.run(&["serve", "--detach"]).ok();
    lab.run(&["upgrade"]).ok();
    let log = lab.path("state/supervisor.log");
    fs::OpenOptions::new().append(true).open(&log).unwrap().set_len(5 << 20).unwrap();
    eventually("the log starts afresh", || fs::metadata(&log).is_ok_and(|file| file.len() < 1 << 20));

    lab.run(&["trip", "db", "--reason", "after the rotation"]).ok();
    eventually("new lines go to the new file", || lab.read("state/supervisor.log").contains("after the rotation"));
    assert!(lab.path("state/supervisor.log.1").exists());
}
