//! Checks how idle servers and repeated events are folded.

use std::sync::Arc;

use super::fixture::*;
use crate::console::{HostId, repeats};
use crate::snapshot::{Command, EventKind, Row, ServerCommand, State};

/// Of 150 servers, the first 140 are stopped, and one of the others has failed.
pub fn large_fleet() -> Console {
    let row = |number: u64| {
        let name = format!("server-{number:03}");
        match number {
            ..140 => Row { key: key(&name), ..Row::default() },
            145 => Row { key: key(&name), state: State::Failed, owned: true, ..Row::default() },
            _ => ready(&name, number, number % 7 * 20),
        }
    };
    let mut fleet = snapshot();
    fleet.servers = (0..150).map(row).map(Arc::new).collect();
    Console(crate::console::App::new(fleet))
}

fn listed(console: &Console) -> usize {
    console.0.server_list.entries().count()
}

#[test]
fn idle_servers_are_one_line_that_a_key_opens_and_a_filter_looks_into() {
    let mut console = large_fleet();
    console.shows("+ 140 idle servers");
    assert_eq!(listed(&console), 10);
    assert_eq!(listed(console.press("z")), 150);
    assert_eq!(listed(console.press("jz")), 10);
    assert_eq!(listed(console.press("G\n")), 150);
    assert_eq!(listed(console.press("\n/007|failed\n")), 2);
}

#[test]
fn nothing_is_sent_from_the_folded_line_and_what_is_selected_or_marked_is_never_hidden() {
    let mut console = large_fleet();
    assert_eq!(console.press("GTyp").sent(), []);
    console
        .press("g")
        .change(|snapshot| snapshot.servers[140] = Arc::new(Row { key: key("server-140"), ..Row::default() }));
    assert_eq!(console.press("p").sent(), [Command::from(ServerCommand::Probe { target: key("server-140") })]);
    console.press("j").shows("+ 141 idle servers");
    console.press("zj z").shows("+ 140 idle servers");
    console.shows("*  server-000");
}

#[test]
fn repeats_fold_with_a_count_until_something_else_happens_to_that_server() {
    use EventKind::*;
    let mut happened = vec![("db", Exited, "status 1"), ("db", Ready, "up")];
    for _ in 0..4 {
        happened.extend([("db", Started, "pid"), ("db", Exited, "status 1"), ("web", Exited, "status 1")]);
    }
    happened.push(("web", Exited, "status 137"));
    let events = happened.into_iter().zip(1..).map(|((name, kind, message), seq)| event(seq, name, kind, message));
    let mut console = Console::new();
    console.change(|snapshot| snapshot.events = events.map(Arc::new).collect());
    for keys in ["", "e"] {
        let screen = console.press(keys).screen(160, 50);
        let times = |text| screen.matches(text).count();
        assert_eq!((times("exited"), times("×4 status 1"), times("status 137")), (4, 2, 1), "{screen}");
    }
    assert_eq!(console.press("z").screen(160, 50).matches("exited").count(), 10);
}

#[test]
fn a_count_is_whole_even_if_the_pane_has_no_room_for_what_came_between() {
    let exit = |seq, name| event(seq, name, EventKind::Exited, "status 1");
    let newest_first = [exit(3, "db"), exit(2, "web"), exit(1, "db")];
    let lines = repeats::fold(newest_first.iter().map(|event| (HostId(0), event)), 1);
    assert!(lines.iter().map(|line| (line.event.seq, line.count)).eq([(3, 2)]));
}
