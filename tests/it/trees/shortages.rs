//! A shortage of threads and processes passes, and so does its effect. A warning tells of it.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;

use rustix::process::{Pid, Resource, Rlimit, geteuid, getrlimit, prlimit};

use crate::harness::*;

/// Root has no limit on processes, so under root the supervisor runs as `nobody`.
const NOBODY: u32 = 65534;
/// This answers a legacy handshake, and then stays. It needs no file that `nobody` may not read.
const SERVER: &str = r#"
    while read -r line; do
        id=${line#*'"id":'}
        case $line in
            *'"initialize"'*) result='{"protocolVersion":"2025-11-25","capabilities":{},"serverInfo":{"name":"db","version":"1"}}' ;;
            *'"id":'*) result='{}' ;;
            *) continue ;;
        esac
        echo "{\"jsonrpc\":\"2.0\",\"id\":${id%%[,\}]*},\"result\":$result}"
    done
"#;

fn entry() -> String {
    format!(
        "[servers.db]\ncommand = 'sh'\nargs = {}\nprotocol = 'legacy'\nstop_grace = '100ms'\n",
        json!(["-c", SERVER.replace("${", "$${")])
    )
}

fn serve_without_privilege(lab: &Lab) -> Warden {
    if !geteuid().is_root() {
        return lab.serve(&entry());
    }
    lab.configure(&entry());
    fs::copy(&lab.binary, lab.path("mcpwarden")).unwrap();
    for path in [lab.dir(), &lab.path("config.toml")] {
        chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
    let mut serve = lab.program(lab.path("mcpwarden"));
    serve.arg("serve").uid(NOBODY).gid(NOBODY);
    Warden::start(lab, serve)
}

/// Only a process of the same account may do this without a further privilege.
fn limit_processes(warden: &Warden, most: Option<u64>) {
    let pid = Pid::from_raw(warden.process.pid() as i32);
    let limit = Rlimit { current: most, ..getrlimit(Resource::Nproc) };
    let mut helper = warden.lab.program("true");
    if geteuid().is_root() {
        helper.uid(NOBODY).gid(NOBODY);
    }
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { helper.pre_exec(move || Ok(prlimit(pid, Resource::Nproc, limit).map(drop)?)) };
    assert!(helper.status().unwrap().success());
}

#[test]
fn at_the_process_limit_a_tree_is_still_ended_and_a_start_waits_without_failing() {
    let lab = Lab::new();
    let warden = serve_without_privilege(&lab);
    let first = warden.expect("db", json!({"state": "ready"}))["pid"].as_u64().unwrap() as u32;
    limit_processes(&warden, Some(1));
    let mut restart = Process::spawn(lab.command(&["restart", "db"]).stdout(std::process::Stdio::null()));
    eventually("a warning tells of it", || warden.log().contains("warning: the supervisor is short of threads"));
    eventually("the old tree is gone", || !alive(first));

    limit_processes(&warden, getrlimit(Resource::Nproc).current);
    assert!(restart.wait().success());
    eventually("the new tree is measured", || warden.server("db")["memory_bytes"].is_u64());
    assert_eq!(warden.events(json!({"kind": "start_failed"})), [Value::Null; 0]);
}

#[test]
fn a_stop_at_the_process_limit_ends_every_tree() {
    let lab = Lab::new();
    let mut warden = serve_without_privilege(&lab);
    let server = warden.expect("db", json!({"state": "ready"}))["pid"].as_u64().unwrap() as u32;
    limit_processes(&warden, Some(1));
    assert!(warden.stop(Signal::TERM).success());
    assert!(!alive(server));
}
