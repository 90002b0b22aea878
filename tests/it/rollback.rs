//! Pins, with a script named `uvx` that starts only under one. tests/suites/test_rollback.py runs the real programs.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;

use crate::harness::*;

/// Gives a config whose server fails while the file `broken` exists and it has no pin, and always while `dead` does.
fn fake_uvx(lab: &Lab) -> String {
    let script = format!(
        "#!/bin/sh\n[ -e dead ] && exit 1\n[ -e broken ] && [ -z \"$UV_EXCLUDE_NEWER\" ] && exit 1\nexec {}\n",
        lab.mock("time", Legacy).argv.join(" ")
    );
    std::fs::set_permissions(lab.write("uvx", script), Permissions::from_mode(0o700)).unwrap();
    "[servers.time]\ncommand = './uvx'\nrestart = { attempts = 1, max_backoff = '1h' }".into()
}

#[test]
fn a_pin_brings_a_failed_server_back_and_ends_by_itself() {
    let lab = Lab::new();
    lab.write("broken", "");
    let warden = lab.serve(&fake_uvx(&lab));
    warden.expect("time", json!({"state": "failed"}));
    assert!(lab.run(&["rollback", "time"]).stderr.contains("--to"), "no good start is known");

    warden.command(&["rollback", "time", "--to", "2020-01-02T03:04:05Z"]);
    warden.command(&["upgrade"]);
    warden.command(&["restart", "time"]);
    assert_eq!(warden.agent("/mcp/time", Legacy).whoami()["env"]["UV_EXCLUDE_NEWER"], "2020-01-02T03:04:05Z");
    assert_eq!(warden.server("time")["pinned_to"], "2020-01-02T03:04:05Z");

    warden.command(&["rollback", "time", "--to", "1d", "--for", "2s"]);
    warden.expect_event(json!({"server": "time", "kind": "pin_ended"}));
    warden.expect("time", json!({"state": "ready", "pinned_to": null}));
}

#[test]
fn a_pin_is_stored_again_by_an_upgrade_that_finds_the_database_deleted() {
    let lab = Lab::new();
    let config = fake_uvx(&lab);
    let mut warden = lab.serve(&config);
    warden.command(&["rollback", "time", "--to", "2020-01-02T03:04:05Z"]);
    std::fs::remove_file(lab.path("state/history.db")).unwrap();
    warden.command(&["upgrade"]);
    warden.stop(Signal::TERM);
    assert_eq!(lab.serve(&config).server("time")["pinned_to"], "2020-01-02T03:04:05Z");
}

#[test]
fn a_pin_that_does_not_help_is_dropped() {
    let lab = Lab::new();
    lab.write("dead", "");
    let warden = lab.serve(&fake_uvx(&lab));
    let run = lab.run(&["rollback", "time", "--to", "1d"]);
    assert!(run.code == Some(1) && run.stderr.contains("dropped"), "{run:?}");
    assert_eq!(warden.server("time")["pinned_to"], json!(null));
}
