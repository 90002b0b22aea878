//! `MCPWARDEN_LOG=debug` tells what was decided, and gives no secret or argument away.

use crate::harness::*;

/// Gives the supervisor's stderr after one call that is served and one that is refused.
fn log_of_two_calls(setting: &str) -> String {
    let lab = Lab::new();
    lab.set_env("MCPWARDEN_LOG", setting);
    lab.write("db.env", "TOKEN=quince-0123456789\n");
    let mut warden = lab.serve(&lab.mock("db", Legacy).entry("env_file = 'db.env'"));
    let mut agent = warden.agent("/mcp/db", Legacy);
    agent.echo("private words");
    warden.command(&["trip", "db", "--reason", "quince-0123456789 has leaked"]);
    agent.call("echo", json!({}));
    warden.stop(Signal::TERM);
    warden.log()
}

#[test]
fn it_says_what_became_of_each_call_and_why() {
    let log = log_of_two_calls("debug");
    for said in ["db: the policy orders Start", "to db is admitted", "to db is refused as held"] {
        assert!(log.contains(said), "{said:?} is not in {log}");
    }
    assert!(!log.contains("quince") && !log.contains("private words"), "{log}");
}

#[test]
fn it_is_off_unless_it_is_asked_for() {
    let log = log_of_two_calls("");
    assert!(log.contains("breaker_held") && !log.contains(" debug "), "{log}");
}
