//! Checks the console on several hosts.

use std::sync::Arc;
use std::time::Duration;

use chrono::TimeDelta;

use super::fixture::*;
use crate::console::app::JobResult;
use crate::console::links::Links;
use crate::console::{App, HostId, Link, On};
use crate::snapshot::*;

const NAMES: [&str; 3] = ["prod-1", "prod-2", "staging"];

/// Each host has `db` and `web`, both well.
pub fn three_hosts() -> Console {
    let mut console = Console(App::on_hosts(NAMES.map(|name| Some(name.into()))));
    console.at(0);
    for index in 0..NAMES.len() {
        let servers = [ready("db", 90, 12), ready("web", 200, 40)].map(Arc::new).into();
        let supervisor =
            Identity { host: "box".into(), version: "0.1.0".into(), pid: 7, generation: 1, started: at(-900) };
        let fleet = Fleet { running: 2, max_servers: 8, memory_bytes: 290 << 20, ..Fleet::default() };
        let first = Snapshot { now: at(0), wall: wall(0), supervisor, fleet, servers, ..Snapshot::default() };
        console.change_host(index, |snapshot| *snapshot = first);
    }
    console
}

pub fn fail_db(snapshot: &mut Snapshot) {
    let last_error = Some("exited with status 1".into());
    snapshot.servers[0] =
        Arc::new(Row { key: key("db"), state: State::Failed, owned: true, last_error, ..Row::default() });
}

pub fn lose(snapshot: &mut Snapshot) {
    snapshot.attachment.lost = Some("ssh: connect to host staging port 22: No route to host".into());
}

fn hosts_of<T>(items: &[On<T>]) -> Vec<&'static str> {
    items.iter().map(|item| NAMES[item.host.0]).collect()
}

#[test]
fn a_server_that_fails_on_several_hosts_is_one_problem_and_is_tripped_on_those() {
    let mut console = three_hosts();
    console.change_host(0, fail_db).change_host(2, fail_db);
    console.shows("! 1 blocked");
    console.press("n").shows("db on 2 of 3 hosts: cannot stay up");
    let selected = console.0.server_list.selected;
    assert_eq!(console.press("n").0.server_list.selected, selected);
    console.press("mT").shows("Trip db on prod-1, staging?");
    assert_eq!(hosts_of(&console.press("y").sent_to_hosts()), ["prod-1", "staging"]);
}

#[test]
fn an_action_without_marks_reaches_one_host_and_a_filter_finds_hosts() {
    let mut console = three_hosts();
    console.press("jS").shows("Restart db on prod-2?");
    assert_eq!(hosts_of(&console.press("y").sent_to_hosts()), ["prod-2"]);
    assert_eq!(hosts_of(&console.press("/web !prod-2\n*p").sent_to_hosts()), ["prod-1", "staging"]);
    three_hosts().press(" Gk  T").shows("db on prod-1, web on prod-2, web on staging?");
}

#[test]
fn a_lost_host_keeps_its_rows_with_their_age_and_is_a_problem() {
    let mut console = three_hosts();
    console.shows("all well");
    console.change_host(2, fail_db).change_host(2, lose).at(42);
    console.shows("staging 42s ago");
    console.shows("! 1 host lost");
    let screen = console.screen(80, 24);
    assert!(!screen.contains("all well") && !screen.contains("blocked"), "{screen}");
    console.press("n").shows("No route to host");
    assert_eq!(console.press("GTy").sent(), []);
    console.press("mT").shows("It will fail on staging");
    console.press("\x1b").change_host(2, |snapshot| snapshot.attachment.lost = None).shows("! 1 blocked");
}

#[test]
fn a_host_that_is_still_connecting_is_neither_well_nor_a_problem() {
    let mut console = three_hosts();
    let attachment = Attachment { lost: Some("connecting".into()), is_first_attempt: true, read_only: false };
    console.change_host(1, |snapshot| *snapshot = Snapshot { attachment, ..Snapshot::default() });
    console.press("n").shows("No server has a problem");
    assert!(!console.screen(80, 24).contains("all well"));
    console.shows("1 connecting");
}

#[test]
fn each_row_counts_on_its_own_hosts_clock_and_events_are_put_in_order_by_ours() {
    let mut console = three_hosts();
    console.change_host(0, |snapshot| {
        let (ahead, uptime) = (TimeDelta::hours(1), Duration::from_secs(1_000_000));
        snapshot.now = snapshot.now + uptime;
        snapshot.wall += ahead;
        let next = vec![(at(7) + uptime, Step::Probe)];
        snapshot.servers = vec![Arc::new(Row { next, ..ready("db", 1, 0) })];
        snapshot.events = vec![Arc::new(Event { at: wall(-20) + ahead, ..event(9, "db", EventKind::Exited, "first") })];
    });
    let second = Event { at: wall(-10), ..event(1, "db", EventKind::Exited, "second") };
    console.change_host(1, |snapshot| snapshot.events = vec![Arc::new(second)]);
    let line_of = |screen: &str, text| screen.lines().position(|line| line.contains(text)).unwrap();
    let screen = console.screen(120, 35);
    assert_eq!((line_of(&screen, " 7s "), line_of(&screen, " 21s ")), (4, 5), "{screen}");
    for keys in ["", "e"] {
        let screen = console.press(keys).screen(120, 35);
        assert!(line_of(&screen, "first") < line_of(&screen, "second"), "{screen}");
    }
    console.press("o").shows("Its clock is 1h ahead of");
}

#[test]
fn a_host_that_does_not_answer_delays_no_other_and_a_call_is_cancelled_on_its_own_host() {
    let mut console = three_hosts();
    for (ticket, command) in console.press("c").queries_of_the_present().into_iter().skip(1) {
        console.0.finish_job(JobResult::Answered { ticket, answer: command.host.with(Ok(calls(&[7]))) });
    }
    console.shows("Calls in flight 2");
    assert_eq!(console.at(1).0.jobs().len(), 2);
    console.press("jX").shows("Cancel call 7 on staging?");
    assert_eq!(console.press("y").sent_to_hosts(), [HostId(2).with(ServerCommand::Cancel { call: 7 }.into())]);
}

#[test]
fn a_confirmation_outlives_the_return_of_another_host_but_not_of_its_own() {
    let restart = |snapshot: &mut Snapshot| snapshot.supervisor.pid += 1;
    assert_eq!(three_hosts().press("T").change_host(1, restart).press("y").sent().len(), 1);
    assert_eq!(three_hosts().press("T").change_host(0, restart).press("y").sent(), []);
}

/// Performs an action on three hosts, of which the second refuses. Returns who was asked, and the console afterwards.
async fn act_with_a_failing_host(keys: &str) -> (Vec<&'static str>, Console) {
    let asked = Arc::new(parking_lot::Mutex::new(Vec::new()));
    let link = |name: &'static str| {
        let (commander, mut requests) = Commander::channel("root".into());
        let asked = asked.clone();
        tokio::spawn(async move {
            while let Some(request) = requests.recv().await {
                asked.lock().push(name);
                let done = Ok(Reply::Done(vec!["done".into()]));
                let _ = request.reply.send(if name == "prod-2" { Err(CommandError::failed("no key")) } else { done });
            }
        });
        Link { name: None, snapshots: tokio::sync::watch::channel(Snapshot::default()).1, commander }
    };
    let links = Links::new(NAMES.map(link).into());
    let mut console = three_hosts();
    for job in console.press(keys).0.jobs() {
        console.0.finish_job(links.perform(job).await);
    }
    let mut asked = asked.lock().clone();
    asked.sort_unstable();
    (asked, console)
}

#[tokio::test]
async fn a_restart_stops_at_the_first_failure_and_a_trip_does_not_and_both_report_on_each_host() {
    let (asked, mut console) = act_with_a_failing_host("mSy").await;
    assert_eq!(asked, ["prod-1", "prod-2"]);
    console.shows("prod-2: no key");
    console.press("oG").shows("Failed: not tried");
    let (asked, console) = act_with_a_failing_host("mTy").await;
    assert_eq!(asked, NAMES);
    assert!(console.screen(160, 50).contains("prod-2: no key · prod-1, staging: done"));
}

#[tokio::test]
async fn marked_servers_of_one_host_are_restarted_in_turn_up_to_the_first_failure() {
    let (asked, console) = act_with_a_failing_host("/prod-2\n*Sy").await;
    assert_eq!(asked, ["prod-2"]);
    console.shows("not tried after a failure: web");
}

#[test]
fn enter_on_a_host_lists_its_servers_alone() {
    let mut console = three_hosts();
    console.press("oj\n");
    assert!(console.0.server_list.entries().map(|entry| entry.host).eq([HostId(1); 2]));
    assert!(!Console::new().press("o?").screen(160, 50).contains("hosts"));
}
