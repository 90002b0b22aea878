//! Checks how the console moves through time.

use std::sync::Arc;

use chrono::TimeDelta;

use super::fixture::*;
use super::hosts::three_hosts;
use super::supervisor::{HELD_FROM, STARTED, answer};
use crate::console::{HostId, Start};
use crate::snapshot::*;

fn shown_second(console: &Console) -> Option<i64> {
    console.0.hosts.past.map(|at| (at - wall(0)).num_seconds())
}

#[test]
fn a_step_ends_at_the_next_change_or_after_a_minute() {
    let mut console = Console::new();
    assert_eq!(shown_second(console.drive("]")), None);
    assert_eq!(shown_second(console.drive("[[")), Some(-120));
    assert_eq!(shown_second(console.drive("t11m\n[")), Some(HELD_FROM + 300));
    assert_eq!(shown_second(console.drive("t17m\n]")), Some(HELD_FROM));
    assert_eq!(shown_second(console.drive("t30s\n]]")), Some(0));
    console.shows("The history ends here.");
}

#[test]
fn keys_that_come_faster_than_frames_all_count() {
    let mut console = Console::new();
    console.press("[[[").settle(80, 24);
    assert_eq!(shown_second(&console), Some(-180));
}

#[test]
fn an_incident_opens_with_its_server_selected_even_behind_a_filter_and_nothing_can_be_done_there() {
    let mut console = Console::new();
    console.drive("/browser\n{").shows("slack: held");
    console.shows("replay -16m  Sep 21 13:56:40 UTC");
    assert_eq!(console.press("TypSyLy").sent(), []);
    console.press("T").shows("Nothing can be done in the past");
    console.drive("{").shows("No earlier incident");
}

#[test]
fn the_past_stands_still_and_escape_returns_to_the_latest_snapshot() {
    let mut console = Console::new();
    console.drive("{").at(9).change(|snapshot| snapshot.servers = vec![Arc::new(ready("new", 1, 0))]);
    console.shows("OPEN 18s");
    console.drive("\x1b").shows("new: healthy");
    assert_eq!(console.press("Ty").sent().len(), 1);
}

#[test]
fn a_frame_that_comes_after_escape_is_dropped() {
    let mut console = Console::new();
    let mut jobs = console.press("{").0.jobs();
    let Some(crate::console::app::Job::Seek { ticket, command }) = jobs.pop() else { panic!("nothing was sought") };
    let answer = command.host.with(answer(console.0.hosts.first(), &command));
    console.press("\x1b").0.finish_job(crate::console::app::JobResult::Found { ticket, answer });
    console.shows("● live");
}

#[test]
fn a_time_that_cannot_be_read_gets_examples_and_one_off_the_record_gets_the_nearest() {
    let mut console = Console::new();
    console.drive("tnoon\n").shows("is not a time");
    console.shows("Go to noon");
    console.drive("\x1bt2030-01-01\n").shows("is in the future");
    assert_eq!(shown_second(console.drive("\x1bt2d\n")), Some(STARTED));
    console.shows("Nothing is on record for");
}

#[test]
fn events_calls_and_charts_end_at_the_time_that_is_shown() {
    let until = wall(HELD_FROM);
    let mut console = Console::new();
    console.drive("{");
    let [Command::Query(Query::Events(events))] = &console.press("e").settle(80, 24)[..1] else { panic!() };
    assert_eq!(events.until.map(|it| it.timestamp_millis()), Some(until.timestamp_millis()));
    console.drive("c").shows("13:56:40");
    assert!(!console.screen(80, 24).contains("Calls in flight"));
    let asked = console.press("7").settle(80, 24);
    assert!(
        matches!(&asked[..], [Command::Query(Query::History(HistoryQuery::Chart { until: end, .. }))] if *end == until)
    );
}

#[test]
fn hosts_are_rewound_together_to_the_nearest_incident_of_any_whatever_their_clocks() {
    let mut console = three_hosts();
    console.change_host(1, |snapshot| {
        snapshot.now = at(1);
        snapshot.wall += TimeDelta::hours(1);
    });
    assert_eq!(shown_second(console.drive("{")), Some(HELD_FROM + 200));
    console.shows("web on 3 of 3 hosts: held");
    assert_eq!(shown_second(console.drive("{")), Some(HELD_FROM + 100));
    console.shows("web on 2 of 3 hosts: held");
    assert_eq!(console.0.server_list.current().unwrap().host, HostId(1));
}

#[test]
fn a_host_that_is_silent_or_has_no_history_delays_no_other_and_is_not_called_well() {
    let mut console = three_hosts();
    let answer = |host: &crate::console::hosts::Host, command: &Command| match host.id.0 {
        0 => Some(answer(host, command)),
        1 => Some(Err(CommandError::failed("it keeps no history"))),
        _ => None,
    };
    console.press("[").settle_with(80, 24, answer);
    console.at(1).settle_with(80, 24, answer);
    assert_eq!(shown_second(&console), Some(-60));
    console.shows("prod-2: it keeps no history");
    assert!(!console.screen(80, 24).contains("all well"));
}

#[test]
fn a_supervisor_with_no_history_says_so_and_stays_live() {
    let mut console = Console::new();
    let refuse = |_: &_, _: &_| Some(Err(CommandError::failed("it keeps no history")));
    for keys in ["[", "6", "7", "8", "c"] {
        console.press(keys).settle_with(80, 24, refuse);
        console.shows("it keeps no history");
        console.shows("● live");
    }
}

#[test]
fn a_recording_opens_at_its_end_and_has_no_present() {
    let mut console = Console::new();
    console.0.start(Start::Recording(None));
    console.at(500).settle(80, 24);
    console.shows("replay  Sep 21 14:13:20");
    assert_eq!(shown_second(console.drive("t2m\n")), Some(-120));
    assert_eq!(shown_second(console.drive("\x1b")), Some(0));
    console.press("T").shows("This is a recording");
}
