//! Redaction changes how a name is shown, and never what it means.

use crate::harness::*;

const PASSWORD: &str = "quince-0123456789";

#[test]
fn a_server_whose_name_is_one_of_its_secrets_can_be_called_held_and_read() {
    let lab = Lab::new();
    lab.write("db.env", format!("PGUSER=postgres\nPGPASSWORD={PASSWORD}\n"));
    let mock = lab.mock("postgres", Legacy);
    mock.set_faults(json!({"stderr": format!("logging in with {PASSWORD}\n")}));
    let warden = lab.serve(&mock.entry("env_file = 'db.env'"));
    warden.expect("postgres", json!({"state": "ready"}));
    warden.command(&["upgrade"]);

    assert_eq!(warden.connect(&["postgres"], Legacy).echo("hi"), "hi");
    warden.command(&["trip", "postgres"]);
    warden.expect_event(json!({"server": "postgres", "kind": "breaker_held"}));
    assert!(warden.command(&["logs", "postgres"]).contains("logging in with [redacted]"));
}

#[test]
fn a_tool_with_a_secret_in_its_name_stays_held_through_a_restart_and_is_reset_as_shown() {
    let lab = Lab::new();
    lab.write("db.env", "NODE_ENV=production\n");
    let mock = lab.mock("db", Legacy);
    let tools = ["drop_production_table"].map(|name| json!({"name": name, "inputSchema": {"type": "object"}}));
    mock.set_faults(json!({"extra_tools": tools}));
    let config = mock.entry("env_file = 'db.env'");
    let mut warden = lab.serve(&config);
    warden.expect("db", json!({"state": "ready"}));
    let said = warden.command(&["trip", "db", "--tool", "drop_production_table"]);
    let shown = said.split(' ').find(|word| word.starts_with("drop_[redacted]_table~")).expect(&said).to_owned();
    warden.stop(Signal::TERM);

    let warden = lab.serve(&config);
    warden.expect("db", json!({"state": "ready"}));
    let mut agent = warden.agent("/mcp/db", Legacy);
    assert_eq!(agent.call("drop_production_table", json!({})).refusal()["reason"], "held");
    assert!(mock.calls().is_empty());
    warden.command(&["reset", "db", "--tool", &shown]);
    agent.call("drop_production_table", json!({}));
    assert_eq!(mock.calls().len(), 1);
}

#[test]
fn private_instances_whose_names_differ_only_in_a_secret_are_told_apart() {
    let lab = Lab::new();
    lab.write("db.env", "ONE=walnut-alpha\nOTHER=walnut-omega\n");
    let mock = lab.mock("db", Legacy);
    let warden = lab.serve(&mock.entry("scope = 'client'\nenv_file = 'db.env'"));
    let mut agents = ["walnut-alpha", "walnut-omega"].map(|name| warden.connect(&["db", "--as", name], Legacy));
    agents.iter_mut().for_each(|agent| assert_eq!(agent.echo("hi"), "hi"));

    let status = warden.status();
    assert!(!status.to_string().contains("walnut"), "{status}");
    let shown = status["servers"][0]["instance"].as_str().expect("an instance's name");
    warden.command(&["evict", &format!("db@{shown}")]);
    assert_eq!(mock.running().len(), 1);
}
