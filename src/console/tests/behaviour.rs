use std::sync::Arc;
use std::time::Duration;

use super::fixture::*;
use crate::console::HostId;
use crate::console::app::{Job, JobResult};
use crate::console::input::Key;
use crate::console::view_data::MAX_EVENTS;
use crate::model::Secrets;
use crate::snapshot::{AgentView, Command, CommandError, EventKind, Query, Reply, ServerCommand};

fn trip(server: &str) -> Command {
    ServerCommand::Trip { server: server.into(), tool: None, reason: None, duration: None }.into()
}

fn insert_first(snapshot: &mut crate::snapshot::Snapshot) {
    snapshot.servers.insert(0, Arc::new(ready("aardvark", 1, 0)));
}

#[test]
fn an_action_states_its_consequence_and_takes_one_y() {
    let mut console = Console::new();
    console.press("T").shows("2 calls in flight will finish");
    assert_eq!(console.sent(), []);
    assert_eq!(console.press("y").sent(), [trip("browser")]);
    assert_eq!(console.press("TnyE\nyDqy").sent(), []);
}

#[test]
fn a_trip_takes_a_reason_and_an_expiry_and_keeps_them_through_a_typo() {
    let mut console = Console::new();
    console.press("T\tmy key\tsoon\n").shows("`soon` is no length of time");
    console.0.press(Key::Ctrl('u'));
    let (reason, duration) = (Some("my key".into()), Some(Duration::from_secs(5400)));
    assert_eq!(
        console.press("1h30m\n").sent(),
        [Command::from(ServerCommand::Trip { server: "browser".into(), tool: None, reason, duration })]
    );
}

#[test]
fn forcing_says_that_calls_are_cut() {
    let mut console = Console::new();
    console.press("E\t").shows("2 calls in flight will be CUT");
    assert_eq!(
        console.press("y").sent(),
        [Command::from(ServerCommand::Evict { target: key("browser"), force: true })]
    );
}

#[test]
fn nothing_is_confirmed_unseen_or_by_a_paste() {
    let mut console = Console::new();
    [Key::Char('T'), Key::Char('y')].into_iter().for_each(|key| console.0.press(key));
    console.0.drawn();
    [Key::Paste("y".into()), Key::Paste("p".into())].into_iter().for_each(|key| console.0.press(key));
    assert_eq!(console.sent(), []);
}

#[test]
fn a_key_that_is_bound_to_nothing_cancels_too() {
    let mut console = Console::new();
    console.press("T").0.press(Key::Other);
    assert_eq!(console.press("y").sent(), []);
}

#[test]
fn a_terminal_that_is_too_small_takes_only_the_key_that_quits() {
    let mut console = Console::new();
    console.screen(20, 5);
    assert_eq!(console.press("Typ").sent(), []);
    assert!(console.press("q").0.is_done());
}

#[test]
fn the_selection_and_the_marks_follow_names() {
    let probe = || [Command::from(ServerCommand::Probe { target: key("postgres") })];
    let mut console = Console::new();
    assert_eq!(console.press("n").change(insert_first).press("p").sent(), probe());
    assert_eq!(console.press("sp").sent(), probe());
    assert_eq!(console.press(" /slack\n*\x1biTy").sent(), [trip("postgres"), trip("slack")]);
}

#[test]
fn a_confirmation_keeps_its_target_when_that_leaves_the_list() {
    let mut console = Console::new();
    console.press("T").change(|snapshot| drop(snapshot.servers.remove(0)));
    assert_eq!(console.press("y").sent(), [trip("browser")]);
}

#[test]
fn a_hold_is_for_the_server_and_an_eviction_for_the_instance() {
    let evict = |name| Command::from(ServerCommand::Evict { target: key(name), force: false });
    assert_eq!(Console::new().press("jj  Ty").sent(), [trip("files")]);
    assert_eq!(Console::new().press("jjEy").sent(), [evict("files@/repo/api")]);
    assert_eq!(Console::new().press("j  Ey").sent(), [evict("files")]);
}

#[test]
fn problems_come_worst_first_even_from_behind_a_filter() {
    let mut console = Console::new();
    console.press("/browser\n");
    for headline in ["postgres: refusing", "slack: not answering", "sentry: held", "postgres: refusing"] {
        console.press("n").shows(headline);
    }
}

#[test]
fn countdowns_run_between_snapshots_and_stop_when_the_link_is_lost() {
    let mut console = Console::new();
    console.at(6);
    console.shows("OPEN 12s");
    console.shows("silent for 6s");
    console.change(|snapshot| snapshot.attachment.lost = Some("gone".into())).at(40);
    console.shows("OPEN 18s");
    console.shows("disconnected 40s");
}

#[test]
fn nothing_is_sent_when_read_only_or_disconnected() {
    let mut console = Console::new();
    assert_eq!(
        console.press("T").change(|snapshot| snapshot.attachment.lost = Some("gone".into())).press("yp").sent(),
        []
    );
    console.shows("until the link is back");
    assert_eq!(Console::new().change(|snapshot| snapshot.attachment.read_only = true).press("Typ").sent(), []);
}

#[test]
fn a_supervisor_that_does_not_answer_is_asked_a_bounded_number_of_things() {
    let mut console = Console::new();
    assert_eq!(console.press(&"p".repeat(100)).sent().len(), 16);
    assert_eq!(console.press("c").0.jobs().len(), 2);
    console.at(60);
    assert_eq!(console.0.jobs(), []);
}

#[test]
fn a_failure_among_several_results_is_shown_and_stays() {
    let mut console = Console::new();
    console.0.finish_job(JobResult::Acted(vec![
        HostId(0).with(Ok(Reply::Done(vec!["fine".into()]))),
        HostId(0).with(Err(CommandError::failed("db is down"))),
    ]));
    console.at(60);
    console.shows("1 of 2 failed: db is down");
}

#[test]
fn the_chosen_call_is_cancelled_though_earlier_ones_end() {
    let mut console = Console::new();
    console.press("c").answer(calls(&[3, 5, 8]));
    console.press("j").at(1);
    console.answer(calls(&[5, 8]));
    assert_eq!(console.press("Xy").sent(), [Command::from(ServerCommand::Cancel { call: 5 })]);
}

#[test]
fn an_answer_for_a_view_that_was_left_is_dropped() {
    let mut console = Console::new();
    let [Job::Query { ticket, .. }] = console.press("l").0.jobs()[..] else { panic!("no query is due") };
    assert_eq!(console.press("n").0.jobs().len(), 1);
    let answer = HostId(0).with(Ok(Reply::Logs(vec![log(1, "of browser")])));
    console.0.finish_job(JobResult::Answered { ticket, answer });
    assert!(!console.screen(80, 24).contains("of browser"));
}

#[test]
fn a_log_follows_until_it_is_scrolled_and_can_be_searched() {
    let lines = |range: std::ops::Range<u64>| Reply::Logs(range.map(|seq| log(seq, &format!("line {seq}."))).collect());
    let mut console = Console::new();
    console.press("l").answer(lines(0..100));
    console.press("k").at(1);
    assert_eq!(console.answer(lines(100..200)), Query::Logs { target: key("browser"), after: Some(99) }.into());
    console.shows("line 98.");
    console.press("G").shows("line 199.");
    console.press("/LINE 42\n").shows("2 lines");
}

#[test]
fn history_is_read_back_a_page_at_a_time_up_to_its_bound() {
    let page = |range: std::ops::Range<u64>| {
        Reply::Events(range.map(|seq| event(seq, "db", EventKind::Ready, &format!("up {seq}"))).collect())
    };
    let mut console = Console::new();
    console.change(|snapshot| snapshot.events.clear()).press("e").answer(page(20_000..20_500));
    assert_eq!(console.0.jobs(), []);
    let mut oldest = 20_000;
    while console.0.view_data.events.len() < MAX_EVENTS {
        let Command::Query(Query::Events(query)) = console.press("g").answer(page(oldest - 700..oldest)) else {
            panic!()
        };
        assert_eq!(query.before, Some(oldest));
        oldest -= 700;
    }
    assert_eq!(console.press("g").0.jobs(), []);
    console.shows(&format!("Events {MAX_EVENTS}"));
}

#[test]
fn a_log_keeps_its_newest_lines() {
    let mut console = Console::new();
    console.press("l").answer(Reply::Logs((1..=5001).map(|seq| log(seq, "a line")).collect()));
    assert!(console.0.view_data.logs.iter().map(|line| line.seq).eq(2..=5001));
}

#[test]
fn a_field_takes_only_so_much_of_a_paste() {
    let mut console = Console::new();
    console.press("T\t").0.press(Key::Paste("é".repeat(300)));
    console.0.drawn();
    let reason = Some("é".repeat(200).into());
    assert_eq!(
        console.press("\n").sent(),
        [Command::from(ServerCommand::Trip { server: "browser".into(), tool: None, reason, duration: None })]
    );
}

#[test]
fn an_action_past_those_under_way_is_refused() {
    let mut console = Console::new();
    let sent: usize = (0..17).map(|_| console.press("p").sent().len()).sum();
    assert_eq!(sent, 16);
    console.shows("Too many actions");
}

#[test]
fn a_tool_is_sent_as_it_was_typed_and_an_agent_is_shown_redacted() {
    let _secrets = Secrets::new(["cashew-grove"]);
    let mut console = Console::new();
    let tool = Some("drop_cashew-grove".into());
    let expected = ServerCommand::Trip { server: "browser".into(), tool, reason: None, duration: None };
    assert_eq!(console.press("T\t\t\tdrop_cashew-grove\n").sent(), [expected.into()]);
    console.press("a").answer(Reply::Agents(vec![AgentView { name: "cashew-grove".into(), ..AgentView::default() }]));
    console.shows("[redacted]~");
}

/// Passes a value through JSON, with a word that this release does not know in place of each of `words`.
fn from_a_later_release<T: serde::Serialize + serde::de::DeserializeOwned>(value: &T, words: &[&str]) -> T {
    let replace = |json: String, word: &&str| {
        let quoted = format!("\"{word}\"");
        assert!(json.contains(&quoted), "{word}");
        json.replace(&quoted, "\"hibernating\"")
    };
    serde_json::from_str(&words.iter().fold(serde_json::to_string(value).unwrap(), replace)).unwrap()
}

#[test]
fn states_steps_and_event_kinds_of_a_later_release_are_drawn() {
    let mut console = Console::new();
    console
        .change(|snapshot| *snapshot = from_a_later_release(snapshot, &["ready", "closed", "probe", "breaker_opened"]));
    let screen = console.screen(160, 50);
    let row = screen.lines().find(|line| line.contains("~ browser")).unwrap();
    assert!(
        row.split_whitespace().skip_while(|word| *word != "browser").take(3).eq(["browser", "unknown", "unknown"]),
        "{row}"
    );
    console.shows("browser: in an unknown state");
    console.press("\n").answer(from_a_later_release(&detail(), &["open"]));
    assert!(console.screen(160, 50).contains("??"));
    console.press("e").shows(" other ");
}
