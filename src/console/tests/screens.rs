//! Checks what each view looks like. After a deliberate change, `INSTA_UPDATE=always cargo test --lib console` records
//! it.

use std::sync::Arc;

use ratatui::style::{Color, Modifier};

use super::fixture::*;
use super::folding::large_fleet;
use super::hosts::{fail_db, lose, three_hosts};
use crate::console::theme::Theme;
use crate::snapshot::{EventKind, Query, Row, Snapshot, State, Upgrade};

const SIZES: [(u16, u16); 3] = [(80, 24), (120, 35), (220, 60)];

/// Each view has a name, and the keys that lead to it.
const VIEWS: &[(&str, &str)] = &[
    ("servers", "n"),
    ("detail", "n\n"),
    ("tools", "n\n\n"),
    ("log", "nl"),
    ("calls", "c"),
    ("call", "cjjj\n"),
    ("agents", "a"),
    ("evictions", "v"),
    ("events", "e"),
    ("incidents", "6"),
    ("timeline", "6j\n"),
    ("charts", "n7"),
    ("uptime", "8"),
    ("rewound", "{"),
    ("rewound_detail", "{\n"),
    ("help", "?"),
];

/// These views look the same however many servers there are.
const OF_NO_FLEET: &[&str] = &["call", "help"];

fn assert_screen(name: String, screen: String) {
    insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, screen);
    });
}

fn scenes() -> Vec<(&'static str, Console)> {
    let mut trip = Console::new();
    trip.press("T\tupgrade\t30m");
    let mut lost = Console::new();
    lost.change(|snapshot| snapshot.attachment.lost = Some("ssh exited with status 255".into()));
    lost.at(42);
    let on_hosts = |keys| {
        let mut console = three_hosts();
        let exit = Arc::new(event(1000, "db", EventKind::Exited, "exited with status 1"));
        for index in [0, 1] {
            console.change_host(index, fail_db).change_host(index, |snapshot| snapshot.events = vec![exit.clone(); 4]);
        }
        console.change_host(2, lose).at(4).press(keys);
        console
    };
    vec![
        ("hosts_overview", on_hosts("nn")),
        ("hosts_lost", on_hosts("n")),
        ("hosts", on_hosts("o")),
        ("trip", trip),
        ("disconnected", lost),
    ]
}

#[test]
fn hosts_a_confirmation_and_a_lost_link_on_a_small_and_a_large_terminal() {
    for (name, console) in scenes() {
        for (width, height) in [(80, 24), (160, 50)] {
            assert_screen(format!("{name}_{width}x{height}"), console.screen(width, height));
        }
    }
}

/// Five servers, whose traffic has been watched for five minutes.
fn small_fleet() -> Console {
    let mut console = Console::new();
    console.change(|snapshot| snapshot.servers.retain(|row| row.key.scope.is_none()));
    for second in (5..=300).step_by(5) {
        console.at(second).change(|snapshot| {
            snapshot.now = snapshot.now + std::time::Duration::from_nanos(1);
            Arc::make_mut(&mut snapshot.servers[0]).traffic.calls = 140 + u64::from(second) * 7919 % 120;
        });
    }
    console
}

#[test]
fn each_view_at_each_size_with_few_servers_and_with_many() {
    type MakeFleet = fn() -> Console;
    let fleets: &[(usize, MakeFleet)] = &[(5, small_fleet), (150, large_fleet)];
    for (view, keys) in VIEWS {
        for (servers, fleet) in &fleets[..if OF_NO_FLEET.contains(view) { 1 } else { 2 }] {
            let mut console = fleet();
            console.drive(keys);
            let screen = |(width, height)| {
                console.settle(width, height);
                format!("{width}x{height}\n{}", console.screen(width, height))
            };
            assert_screen(format!("{view}_{servers}_servers"), SIZES.map(screen).join("\n"));
        }
    }
}

fn scenes_and_views() -> Vec<(&'static str, Console)> {
    let view = |&(name, keys)| {
        let mut console = Console::new();
        console.drive(keys);
        (name, console)
    };
    scenes().into_iter().chain(VIEWS.iter().map(view)).collect()
}

#[test]
fn the_charts_follow_the_selection_and_are_asked_for_only_when_there_is_room() {
    let mut console = Console::new();
    console.screen(80, 24);
    assert_eq!(console.0.jobs(), []);
    console.screen(220, 60);
    assert_eq!(console.answer(detail()), Query::Detail { target: key("browser") }.into());
    assert!(console.screen(220, 60).contains("list_tables"));
    assert!(!console.press("n").screen(220, 60).contains("list_tables"));
    assert_eq!(console.answer(detail()), Query::Detail { target: key("postgres") }.into());
}

#[test]
fn every_size_shows_the_view_or_says_that_it_is_too_small() {
    let mut scenes = scenes_and_views();
    scenes.push(("empty", Console(crate::console::App::new(Snapshot::default()))));
    for (name, console) in scenes {
        for (width, height) in [(50, 10), (51, 11), (63, 13), (99, 29), (100, 30), (114, 10), (300, 31)] {
            let landmark = if name == "trip" { "Trip browser?" } else { "mcpwarden" };
            assert!(console.screen(width, height).contains(landmark), "{name} at {width}x{height}");
        }
        assert!(console.screen(49, 24).contains("too small"));
        assert!(console.screen(80, 1).contains("too small"));
    }
}

#[test]
fn a_plain_terminal_gets_no_colour_and_only_ascii_and_still_shows_the_selection() {
    let plain = Theme { colour: false, unicode: false };
    for (name, console) in scenes_and_views() {
        let screen = console.themed(160, 50, plain);
        let cells = &screen.buffer().content;
        assert!(
            cells.iter().all(|cell| cell.symbol().is_ascii() && (cell.fg, cell.bg) == (Color::Reset, Color::Reset))
        );
        let unknown = cells.iter().filter(|cell| cell.symbol() == "?").count();
        assert!(unknown <= 12, "{name} draws with a symbol that has no stand-in:\n{screen}");
    }
    assert!(Console::new().themed(80, 24, plain).buffer()[(10, 4)].modifier.contains(Modifier::REVERSED));
}

#[test]
fn traffic_counts_as_proof_of_life() {
    let mut row = ready("db", 1, 500);
    row.keepalive.last_ok = Some(at(-720));
    row.keepalive.last_reply = Some(at(-1));
    Console::new().change(|snapshot| snapshot.servers = vec![Arc::new(row)]).shows(" 1s  21s ");
}

#[test]
fn a_problem_that_is_off_screen_is_named() {
    let mut rows: Vec<_> = (0..100).map(|number| ready(&format!("server-{number:03}"), 10, 0)).collect();
    rows[77] = Row { state: State::Failed, ..rows[77].clone() };
    let mut console = Console::new();
    console.change(|snapshot| snapshot.servers = rows.into_iter().map(Arc::new).collect());
    console.shows("↓ ! server-077");
    console.press("n").shows("server-077: cannot stay up");
    console.press("G").shows("↑ ! server-077");
}

#[test]
fn a_long_error_leaves_room_for_what_happens_next() {
    let row = Row { state: State::Failed, last_error: Some("word ".repeat(800).into()), ..ready("db", 1, 0) };
    let mut console = Console::new();
    console.change(|snapshot| snapshot.servers = vec![Arc::new(row)]);
    console.shows("IMPACT");
    console.shows("NEXT    ");
}

#[test]
fn the_header_names_what_an_upgrade_waits_for() {
    let mut console = Console::new();
    let upgrade = Upgrade { waiting_for: vec!["postgres".into()], ..Upgrade::default() };
    console.change(|snapshot| snapshot.fleet.upgrade = Some(upgrade.clone()));
    let screen = console.screen(80, 24);
    assert!(screen.contains("upgrade waits"), "{screen}");
    assert!(console.screen(160, 50).contains("upgrade waits: postgres"));
}
