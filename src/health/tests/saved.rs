//! What outlasts an upgrade, and what outlasts the supervisor.

use super::*;

/// Has an agent to blame, a slow tool, an error that another server shares, and a crash.
fn troubled() -> Rig {
    let mut rig = Rig::new("");
    rig.call_to("db", "careful", "search", took(5), 1);
    rig.call("search", error("no such order"), 6);
    rig.call("lookup", took(30), 20);
    rig.call("lookup", took(8000), 5);
    rig.call("export", error("no route"), 5);
    rig.call_to("mail", "coder", "send", error("no route"), 5);
    rig.monitor.note(rig.now, &Event::about(&InstanceKey::shared("wiki"), EventKind::Exited, "status 3"));
    rig.events.clear();
    rig
}

fn assert_taken_over(json: &str) {
    let mut rig = troubled();
    let before = rig.row(0);
    rig.monitor = Monitor::restore(serde_json::from_str(json).unwrap(), rig.now, &rig.config);
    rig.pass(1);
    assert_eq!(rig.told(), ["recovered: exited"]);
    assert_eq!(rig.symptoms(), ["errors of export", "slow of lookup"]);
    let after = rig.row(0);
    assert_eq!((after.symptoms[0].since, &after.symptoms[0].error), (before.symptoms[0].since, &words("no route")));
    assert_eq!((after.shared_cause, rig.blamed_agents()), (before.shared_cause, vec!["coder".into()]));
    rig.call("export", took(5), 1);
    rig.call("lookup", took(30), 5);
    rig.pass(30);
    rig.assert_well();
}

#[test]
fn an_upgrade_keeps_symptoms_blame_and_causes_and_tells_of_none_again() {
    assert_taken_over(&serde_json::to_string(&troubled().monitor.save()).unwrap());
}

#[test]
fn the_first_version_of_the_handover_is_taken_over() {
    assert_taken_over(include_str!("../../../tests/fixtures/health/handover-1.json"));
}

#[test]
fn stored_usual_times_judge_the_first_calls_of_a_new_supervisor() {
    let mut old = Rig::new("");
    old.call("lookup", took(30), 25);
    let fixture = include_str!("../../../tests/fixtures/health/usual-times-1.json");
    for json in [&serde_json::to_string(&old.monitor.usual_times()).unwrap(), fixture] {
        let mut rig = Rig::new("");
        rig.monitor.inherit_usual_times(serde_json::from_str(json).unwrap());
        rig.call("lookup", took(8000), 5);
        assert_eq!(rig.symptoms(), ["slow of lookup"]);
    }
}

#[test]
fn usual_times_outlast_the_instance_that_learned_them() {
    let mut rig = Rig::new("");
    rig.call("lookup", took(30), 25);
    let row = rig.rows.remove(0);
    rig.pass(1);
    assert!(!rig.monitor.instances.contains_key(&db()));
    rig.rows.insert(0, row);
    rig.call("lookup", took(8000), 5);
    assert_eq!(rig.symptoms(), ["slow of lookup"]);
}
