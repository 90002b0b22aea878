//! The symptoms that rest on calls: errors and their blame, slowness, and the canary.

use super::*;
use crate::model::{CallEnd, CallRecord, Outcome, Reason};

#[test]
fn a_failing_tool_is_named_outlasts_silence_and_ends_on_good_calls_to_it() {
    let mut rig = Rig::new("");
    rig.call("export", error("no route"), 4);
    rig.assert_well();
    rig.call("export", error("no route"), 1);
    let only_agent = "only one agent, coder, has called it";
    assert_eq!(
        rig.message(),
        format!("The last 5 calls to export failed, and {only_agent}. Last error: \"no route\".")
    );
    assert!(rig.events[0].error.is_none() && !rig.last_message().contains("no route"));
    rig.call("lookup", took(5), 50);
    rig.pass(600);
    assert_eq!(rig.symptoms(), ["errors of export"]);
    rig.call("export", took(5), 1);
    rig.pass(29);
    assert_eq!(rig.symptoms(), ["errors of export"]);
    assert!(rig.message().starts_with("Calls succeed again; before that, the last 5 calls to export failed"));
    rig.pass(1);
    assert_eq!(rig.told(), ["at_risk: errors of export", "recovered: errors of export"]);
}

#[test]
fn errors_count_by_their_rate_within_the_window_or_in_a_row_however_far_apart() {
    let symptoms_after = |good_between, gap| {
        let mut rig = Rig::new("");
        for _ in 0..5 {
            rig.pass(gap);
            rig.call("lookup", took(5), good_between);
            rig.call("lookup", error("no"), 1);
        }
        rig.symptoms().len()
    };
    assert_eq!([(1, 1), (2, 1), (1, 20), (0, 300)].map(|(good, gap)| symptoms_after(good, gap)), [1, 0, 0, 1]);
}

#[test]
fn errors_spread_over_tools_are_the_whole_servers_and_a_reset_forgets_them() {
    let mut rig = Rig::new("");
    rig.call("search", error("no"), 3);
    rig.call("export", error("no"), 3);
    assert_eq!(rig.symptoms(), ["errors"]);
    rig.monitor.reset(rig.now, &"db".into(), None, &"ada".into());
    rig.call("export", error("no"), 4);
    assert_eq!(rig.told(), ["at_risk: errors", "recovered: errors"]);
    assert_eq!(rig.events[1].by.as_deref(), Some("ada"));
}

#[test]
fn a_reset_of_one_tool_leaves_the_others() {
    let mut rig = Rig::new("");
    rig.call("search", error("no"), 5);
    rig.call("export", error("no"), 5);
    rig.monitor.reset(rig.now, &"db".into(), Some(&"search".into()), &"ada".into());
    rig.pass(1);
    assert_eq!(rig.symptoms(), ["errors of export"]);
}

#[test]
fn errors_and_slowness_lapse_after_an_hour_of_silence_and_say_so() {
    let mut rig = Rig::new("");
    rig.call("lookup", took(30), 25);
    rig.call("lookup", took(8000), 5);
    rig.call("export", error("no"), 5);
    rig.pass(3599);
    assert_eq!(rig.symptoms(), ["errors of export", "slow of lookup"]);
    rig.pass(100);
    assert_eq!(rig.events.len(), 4);
    assert!(rig.events[2..].iter().all(|event| event.message.summary.contains("lapsed")), "{:?}", rig.events);
}

#[test]
fn one_agents_errors_are_its_own_until_the_tool_fails_for_another() {
    let mut rig = Rig::new("breaker.count_tool_errors = true");
    let spares = |rig: &mut Rig| rig.monitor.spares_breaker(&db(), Some(&"lookup".into()));
    rig.call_to("db", "careful", "lookup", took(5), 1);
    rig.call_to("db", "careless", "lookup", error("no such order"), 12);
    assert_eq!((rig.blamed_agents(), rig.told(), spares(&mut rig)), (vec!["careless".into()], vec![], true));
    rig.call_to("db", "careful", "lookup", error("no route"), 1);
    assert_eq!((rig.blamed_agents(), spares(&mut rig)), (vec![], false));
    assert_eq!(rig.symptoms(), ["errors of lookup"]);
}

#[test]
fn another_agents_success_clears_a_tool_only_within_the_window() {
    let mut rig = Rig::new("");
    rig.call_to("db", "careful", "lookup", took(5), 1);
    rig.pass(60);
    rig.call("lookup", error("no"), 5);
    assert!(rig.message().contains("only one agent, coder, made those calls"), "{}", rig.message());
    rig.canary("lookup", true);
    rig.assert_well();
    assert_eq!(rig.blamed_agents(), ["coder"]);
}

#[test]
fn invalid_params_never_count_against_a_server() {
    let mut rig = Rig::new("");
    let mut record = CallRecord::example(&db(), "lookup", "alone", rig.now);
    record.end = CallEnd::server_error(Some(-32602), words("order must be a number"));
    (0..20).for_each(|_| rig.monitor.called(FinishedCall::of(&record, |_| true).unwrap()));
    rig.judge();
    assert_eq!((rig.told(), rig.blamed_agents()), (vec![], vec!["alone".into()]));
}

#[test]
fn only_the_refusals_that_nothing_else_shows_are_judged() {
    let is_judged = |reason, is_ready| {
        let mut record = CallRecord::example(&db(), "lookup", "coder", Moment::ZERO);
        record.end = CallEnd { outcome: Outcome::Refused, reason, ..CallEnd::OK };
        FinishedCall::of(&record, |_| is_ready).is_some()
    };
    let judged: Vec<_> = Reason::ALL.iter().copied().filter(|reason| is_judged(Some(*reason), true)).collect();
    assert_eq!(judged, [Reason::FleetFull, Reason::Busy, Reason::Unavailable]);
    assert!(!is_judged(Some(Reason::Unavailable), false) && !is_judged(None, true));
}

#[test]
fn slowness_needs_twenty_earlier_calls_the_factor_and_a_second_more() {
    let is_slow = |earlier, usual, now| {
        let mut rig = Rig::new("");
        rig.call("lookup", took(usual), earlier);
        rig.call("lookup", took(now), 5);
        rig.symptoms() == ["slow of lookup"]
    };
    assert!(is_slow(20, 30, 1030) && is_slow(20, 1000, 5000));
    assert!(!is_slow(19, 30, 8000) && !is_slow(20, 30, 1029) && !is_slow(20, 1000, 4999));
}

#[test]
fn three_slow_calls_in_five_are_slowness_unless_the_tool_is_often_that_slow() {
    let is_slow = |one_in| {
        let mut rig = Rig::new("");
        for call in 1..=60 {
            rig.call("lookup", took(if call % one_in == 1 { 3000 } else { 300 }), 1);
        }
        rig.call("lookup", took(3000), 3);
        rig.symptoms() == ["slow of lookup"]
    };
    assert_eq!([100, 20, 5].map(is_slow), [true, true, false]);
}

#[test]
fn a_slow_spell_teaches_nothing_until_a_reset_accepts_it() {
    let mut rig = Rig::new("");
    rig.call("lookup", took(30), 25);
    rig.call("lookup", took(8000), 500);
    assert_eq!(rig.message(), "The last 5 good calls to lookup took a median of 8s, where 30ms is usual.");
    rig.call("lookup", took(30), 5);
    rig.pass(30);
    rig.call("lookup", took(8000), 5);
    rig.monitor.reset(rig.now, &"db".into(), None, &"ada".into());
    rig.call("lookup", took(8000), 50);
    assert_eq!(rig.told(), ["at_risk: slow of lookup", "recovered: slow of lookup"].repeat(2));
}

#[test]
fn a_canary_must_fail_twice_in_a_row_and_one_that_passes_ends_its_tools_symptoms() {
    let mut rig = Rig::new("");
    [false, true, false].into_iter().for_each(|passes| rig.canary("lookup", passes));
    rig.assert_well();
    rig.canary("lookup", false);
    rig.call("lookup", error("no"), 5);
    rig.call("export", error("no"), 5);
    rig.pass(300);
    assert_eq!(rig.symptoms(), ["errors of lookup", "errors of export", "canary of lookup"]);
    rig.canary("lookup", true);
    rig.pass(30);
    assert_eq!(rig.symptoms(), ["errors of export"]);
}

#[test]
fn a_flood_of_tool_names_is_bounded_and_pushes_out_nothing_that_was_learned() {
    let mut rig = Rig::new("");
    rig.call("lookup", took(30), 25);
    (0..400).for_each(|number| rig.call(&format!("made-up-{number}"), error("no"), 5));
    rig.call("lookup", took(8000), 5);
    assert_eq!(rig.monitor.instances[&db()].tools.named.len(), tools::MAX_TOOLS);
    assert!(rig.symptoms().len() <= symptoms::MAX_OF_A_KIND + 2 && rig.row(0).has_symptom(SymptomKind::Slow));
}
