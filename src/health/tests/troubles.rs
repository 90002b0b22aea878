//! Waits and refusals, the ends of other trouble, and causes that servers share.

use super::*;
use crate::model::Reason;
use crate::policy::Awaited;

#[test]
fn queueing_begins_at_max_wait_and_does_not_flap() {
    let mut rig = Rig::new("");
    for _ in 0..3 {
        rig.wait = Some(QueueWait { since: rig.now, awaited: Awaited::Place });
        rig.pass(4);
        assert_eq!(rig.monitor.next_deadline(), Some(rig.now + seconds(1)));
        rig.pass(1);
        assert!(rig.message().starts_with("A call has waited 5s for a place under max_in_flight"));
        rig.wait = None;
        rig.pass(20);
    }
    rig.pass(10);
    assert_eq!(rig.told(), ["at_risk: queueing", "recovered: queueing"]);
}

#[test]
fn refusing_lasts_as_long_as_the_drain_that_causes_it() {
    let mut rig = Rig::new("");
    rig.rows[0].cause = Some(crate::model::StopCause::Evicted("over its memory_limit".into()));
    rig.call("lookup", CallResult::Refused(Reason::Unavailable), 2);
    rig.pass(100);
    assert!(rig.message().starts_with("2 calls were refused") && rig.message().contains("memory_limit"));
    rig.rows[0].cause = None;
    rig.pass(30);
    assert_eq!(rig.told(), ["at_risk: refusing", "recovered: refusing"]);
}

#[test]
fn a_spell_of_trouble_ends_once_and_is_named_for_its_worst_event() {
    let mut rig = Rig::new("");
    for (kind, state) in [(EventKind::LinkLost, State::Reconnecting), (EventKind::NeedsAuth, State::NeedsAuth)] {
        rig.monitor.note(rig.now, &Event::about(&db(), kind, "trouble"));
        rig.rows[0].state = state;
        rig.pass(100);
    }
    assert!(rig.events.is_empty());
    rig.rows[0].state = State::Ready;
    rig.pass(5);
    assert_eq!(rig.told(), ["recovered: needs_auth"]);
}

#[test]
fn the_symptoms_of_a_server_that_is_removed_are_ended() {
    let mut rig = Rig::new("");
    rig.call("export", error("no"), 5);
    rig.config.servers.remove("db");
    rig.monitor.configure(rig.now, &rig.config);
    rig.pass(2);
    assert_eq!(rig.told(), ["at_risk: errors of export", "recovered: errors of export"]);
    assert!(rig.last_message().ends_with("the server was removed"));
}

fn others(rig: &Rig) -> [String; 3] {
    [0, 1, 2].map(|index| rig.row(index).shared_cause.map(|shared| shared.others.join(" ")).unwrap_or_default())
}

#[test]
fn servers_that_go_bad_together_with_one_error_name_each_other_until_they_recover() {
    let mut rig = Rig::new("");
    rig.call_to("db", "coder", "lookup", error("10.0.0.7:5432 refused connection 289"), 5);
    rig.call_to("wiki", "coder", "edit", error("the page is locked"), 5);
    rig.pass(40);
    rig.call_to("mail", "coder", "send", error("10.0.0.8:5432 refused connection 4913"), 5);
    assert_eq!(others(&rig), ["mail", "db", ""]);
    assert!(rig.last_message().contains("db went bad"), "{}", rig.last_message());
    rig.monitor.reset(rig.now, &"db".into(), None, &"ada".into());
    rig.pass(1);
    assert_eq!(others(&rig), ["", "", ""]);
}

#[test]
fn the_same_error_more_than_a_window_later_is_another_cause() {
    let mut rig = Rig::new("");
    rig.call_to("db", "coder", "lookup", error("connection refused"), 5);
    rig.pass(61);
    rig.call_to("mail", "coder", "send", error("connection refused"), 5);
    assert_eq!(others(&rig), ["", "", ""]);
}

#[test]
fn turning_error_text_off_forgets_the_words_that_were_read() {
    let mut rig = Rig::new("");
    rig.call("export", error("pelican"), 5);
    rig.monitor.configure(rig.now, &Rig::new("error_text = 'off'").config);
    rig.pass(1);
    assert!(!rig.message().contains("pelican"));
}
