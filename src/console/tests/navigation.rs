//! Checks where each line leads, the lists of calls and agents, and the actions on agents and on the config.

use std::sync::Arc;

use super::fixture::*;
use super::supervisor::HELD_FROM;
use crate::console::HostId;
use crate::console::app::{Job, JobResult};
use crate::console::records::MAX_FINISHED_CALLS;
use crate::snapshot::*;

#[test]
fn enter_opens_what_a_line_is_about_and_escape_comes_back_to_that_line() {
    for (keys, opened) in [
        ("aj", "of support-bot"),
        ("cj", "browser: healthy"),
        ("cjjj", "Call 1790000000005999"),
        ("ek", "memory: "),
        ("n\n\nj", "to list_tables on postgres"),
        ("6j", "What had just changed"),
        ("u", "Incidents 2 · on "),
    ] {
        let mut console = Console::new();
        let before = console.drive(keys).themed(80, 40, crate::console::theme::Theme { colour: true, unicode: true });
        assert!(console.drive("\n").screen(80, 40).contains(opened), "{keys:?}\n{}", console.screen(80, 40));
        let after = console.drive("\x1b").themed(80, 40, crate::console::theme::Theme { colour: true, unicode: true });
        assert_eq!(before.buffer(), after.buffer(), "{keys:?}");
    }
}

#[test]
fn an_incident_leads_to_its_first_moment_and_escape_returns_to_its_timeline_live() {
    let mut console = Console::new();
    console.drive("6j\n\n").shows("slack: held");
    assert_eq!(console.0.hosts.past, Some(wall(HELD_FROM)));
    console.drive("\x1b").shows("Incident 2: slack");
    console.shows("● live");
}

#[test]
fn the_history_is_searched_by_failure_agent_server_and_tool() {
    let mut console = Console::new();
    let asked = console.drive("cx").press("/agent:Bot SERVER:db tool:get_x error\n").settle(80, 24);
    let Some(Command::Query(Query::History(HistoryQuery::Calls(query)))) = asked.last() else { panic!("{asked:?}") };
    let (agent, server, tool) = (Some("Bot".into()), Some("db".into()), Some("get_x".into()));
    assert_eq!(query.filter, CallFilter { failed: true, agent, server, tool, period: Period::default() });
    console.drive("\x1b").press("/circuit_open\n").settle(80, 24);
    let screen = console.screen(120, 35);
    assert!(screen.contains("refused: circuit_open") && !screen.contains("error: "), "{screen}");
}

#[test]
fn older_calls_are_read_as_they_are_scrolled_to_up_to_a_bound_and_a_selected_one_stands_still() {
    let mut console = Console::new();
    assert_eq!(console.drive("c").0.view_data.records.calls.len(), 500);
    assert_eq!(console.drive(&"G".repeat(12)).0.view_data.records.calls.len(), MAX_FINISHED_CALLS);
    assert_eq!(console.at(5).settle(80, 24), [Query::Calls.into()]);
    assert_eq!(console.press("g").at(6).settle(80, 24).len(), 2);
    assert_eq!(console.press("GXy").sent(), []);
}

#[test]
fn the_header_and_the_calls_view_agree_on_the_calls_in_flight() {
    let Reply::Calls(mut in_flight) = calls(&[1, 2, 3, 4]) else { panic!() };
    in_flight[3].stage = "waiting".into();
    let mut console = Console::new();
    console.press("c").answer(Reply::Calls(in_flight));
    let screen = console.screen(160, 50);
    assert!(screen.contains("3 in flight · 1 waiting") && screen.contains("in flight 3 · 1 waiting"), "{screen}");
}

#[test]
fn the_selection_follows_an_agent_through_a_sort_and_it_is_held_and_reset() {
    let mut console = Console::new();
    console.drive("as").shows("sort: calls");
    console.press("jjs").shows("support-bot");
    let (agent, reason) = ("support-bot".into(), Some("loops".into()));
    let trip = ServerCommand::TripAgent { agent, server: Some("db".into()), reason, duration: None };
    assert_eq!(console.press("T\tloops\t\tdb\n").sent(), [trip.into()]);
    console.press("gR").shows("This ends root's hold: it loops");
    let reset = ServerCommand::ResetAgent { agent: "nightly-report".into(), server: None };
    assert_eq!(console.press("y").sent(), [reset.into()]);
}

#[test]
fn a_reload_shows_its_dry_run_first_and_a_failed_one_asks_nothing() {
    let dry_run = |answer| {
        let mut console = Console::new();
        assert_eq!(console.press("Ly").0.jobs(), [Job::DryRun(vec![HostId(0)])]);
        console.0.finish_job(JobResult::DryRun(vec![HostId(0).with(answer)]));
        console.0.drawn();
        console
    };
    let mut console = dry_run(Ok(Reply::Done(vec!["db would be restarted".into(); 40])));
    console.shows("db would be restarted");
    console.shows("more lines");
    assert_eq!(console.press("y").sent(), [DaemonCommand::Reload.into()]);
    let mut console = dry_run(Err(CommandError::misuse("line 3: unknown key")));
    console.shows("line 3: unknown key");
    assert_eq!(console.press("y").sent(), []);
}

#[test]
fn a_rollback_is_offered_and_its_pin_is_shown() {
    let offer = RollbackOffer { to: wall(-86_400), last_good_start: wall(-600), differences: None };
    let failed = Row { state: State::Failed, rollback_offer: Some(offer), ..ready("time", 1, 0) };
    let mut console = Console::new();
    console.change(|snapshot| snapshot.servers = vec![Arc::new(failed)]).shows("B roll back");
    console.press("B").shows("2026-09-20T14:13:20Z");
    let rollback = ServerCommand::Rollback { server: "time".into(), to: None, duration: None };
    assert_eq!(console.press("y").sent(), [rollback.into()]);
    let pinned = Row { pinned_to: Some(wall(-86_400)), ..ready("time", 1, 0) };
    console.change(|snapshot| snapshot.servers = vec![Arc::new(pinned)]).shows("pinned to Sep 20 14:13");
}

#[test]
fn every_key_is_on_the_first_page_of_the_help_on_a_small_terminal() {
    let screen = super::hosts::three_hosts().press("?").screen(80, 24);
    for binding in crate::console::keys::SECTIONS.iter().flat_map(|(_, bindings)| *bindings) {
        assert!(screen.contains(binding.help), "no `{}` in\n{screen}", binding.help);
    }
}
