//! One agent's accident is kept from the others.

use crate::harness::*;

fn listed(warden: &Warden, name: &str) -> Value {
    let agents = warden.lab.run(&["agents", "--json"]).json();
    agents["agents"].as_array().unwrap().iter().find(|agent| agent["name"] == name).unwrap().clone()
}

fn words(reply: &Reply) -> &str {
    reply.result()["content"][0]["text"].as_str().unwrap()
}

fn is_held(warden: &Warden, target: &str) -> bool {
    let reply = warden.agent(target, Modern).call("echo", json!({}));
    !reply.ok() && reply.refusal()["reason"] == "held"
}

#[test]
fn a_hold_on_an_agent_outlasts_an_upgrade_and_a_kill_and_is_no_trouble_of_the_server() {
    let lab = Lab::new();
    let config = lab.mock("db", Modern).entry("") + &lab.mock("wiki", Modern).entry("");
    let mut warden = lab.serve(&config);
    assert!(!is_held(&warden, "/mcp/db?agent=runaway"));
    let typo = warden.command(&["trip", "--agent", "runawy", "--for", "1h"]);
    assert!(typo.contains("warning") && typo.contains("did you mean runaway?"), "{typo}");
    assert!(!warden.command(&["trip", "--agent", "runaway", "db", "--reason", "duplicates"]).contains("warning"));
    assert_eq!(lab.run(&["trip", "--agent", "runaway", "nonesuch"]).code, Some(2));
    assert_eq!(lab.run(&["trip"]).code, Some(2));
    warden.command(&["upgrade"]);
    assert!(is_held(&warden, "/mcp/db?agent=runaway"));
    warden.stop(Signal::KILL);

    let warden = lab.serve(&config);
    let targets = ["/mcp/db?agent=runaway", "/mcp/wiki?agent=runaway", "/mcp/db?agent=coder", "/mcp/wiki?agent=runawy"];
    assert_eq!(targets.map(|target| is_held(&warden, target)), [true, false, false, true]);
    let agent = listed(&warden, "runaway");
    let expected = json!({"hold": {"reason": "duplicates", "server": "db"}, "last_minute": {"calls": 1, "refused": 1}});
    assert!(fits(&agent, &expected), "{agent}");
    warden.expect("db", json!({"health": "healthy", "impact": null, "breaker": {"state": "closed", "hold": null}}));
    warden.command(&["reset", "--agent", "runaway"]);
    assert!(!is_held(&warden, "/mcp/db?agent=runaway"));
    warden.expect_event(json!({"kind": "agent_released"}));
}

#[test]
fn waits_and_refusals_under_an_agents_own_limit_are_no_symptom() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy).entry("health = { min_errors = 1, max_wait = '10ms' }");
    let warden = lab.serve(&format!("{db}[fleet]\nqueue_timeout = '100ms'\n[agents.batch]\nmax_in_flight = 1\n"));
    let mut first = warden.connect(&["db", "--as", "batch"], Legacy);
    first.begin_call("hang", json!({}));
    warden.expect("db", json!({"in_flight": 1}));
    let mut second = warden.agent("/mcp/db?agent=batch", Modern);
    for _ in 0..6 {
        assert_eq!(second.call("echo", json!({})).refusal()["reason"], "busy");
    }
    warden.expect("db", json!({"health": "healthy", "last_minute": {"refused": 6}}));
    assert!(warden.events(json!({"kind": "at_risk"})).is_empty());
}

#[test]
fn a_loop_is_stopped_for_that_one_call_until_a_reset() {
    for era in ERAS {
        let lab = Lab::new();
        let warden = lab.serve(&(lab.mock("db", era).entry("") + "[agents.coder]\nstop_loops = true\n"));
        let mut agent = warden.agent("/mcp?agent=coder", era);
        let mut call = |id: u32| agent.call("db__fail", json!({"id": id}));
        (0..20).for_each(|_| assert_eq!(words(&call(1)), "it failed"));
        let stopped = call(1);
        assert!(fits(stopped.refusal(), &json!({"reason": "rate_limited", "delivered": false})));
        assert!(words(&stopped).contains("Stop repeating it"));
        assert_eq!(words(&call(2)), "it failed");
        assert!(fits(&listed(&warden, "coder")["symptoms"][0], &json!({"kind": "looping", "tool": "fail"})));
        warden.command(&["reset", "--agent", "coder"]);
        assert_eq!(words(&call(1)), "it failed");
    }
}
