use BreakerState::{Closed, HalfOpen, Held, Open};

use super::*;

fn spend(rig: &mut Rig, server: &str, spells: &[(BreakerState, u64)]) {
    for (state, length) in spells {
        rig.set_breaker(server, *state);
        rig.pass(*length);
    }
}

#[test]
fn spells_less_than_a_window_apart_are_one_incident_which_opens_again() {
    let mut rig = Rig::new();
    spend(&mut rig, "db", &[(Open, 10), (Closed, 59)]);
    assert!(rig.incidents()[0].to.is_some());
    spend(&mut rig, "db", &[(Open, 10)]);
    assert_eq!(Vec::from_iter(rig.incidents().iter().map(|incident| (incident.id, incident.to))), [(1, None)]);
    spend(&mut rig, "db", &[(Held, 5), (Closed, 60), (Held, 5), (Closed, 1)]);
    let (now, all) = (rig.wall(), rig.incidents());
    let found: Vec<_> =
        all.iter().map(|it| (it.length(now).as_secs(), it.planned, it.cause.summary.as_str())).collect();
    assert_eq!(found, [(84, false, "refusing calls: it timed out"), (5, true, "held by ops: migration")]);
}

#[test]
fn an_incident_counts_from_the_first_error_that_led_to_it_and_no_unrelated_one() {
    let mut rig = Rig::new();
    rig.call("db", "earlier", error());
    rig.call("db", "earlier", CallEnd::OK);
    rig.pass(100);
    // Errors in a row lead to a symptom however far apart they are.
    for _ in 0..5 {
        rig.pass(200);
        rig.call("db", "coder", error());
    }
    let since = rig.snapshot.now;
    let symptom = Symptom {
        kind: SymptomKind::Errors,
        tool: None,
        since,
        last_seen: since,
        message: "5 failed".into(),
        error: None,
    };
    rig.change("db", |row| row.symptoms = vec![symptom]);
    rig.call("db", "reviewer", error());
    rig.call("wiki", "earlier", error());
    rig.call("wiki", "earlier", CallEnd::OK);
    rig.pass(5);
    rig.call("wiki", "coder", refused());
    rig.pass(1);
    rig.set_breaker("wiki", Open);
    let hurt: Vec<_> = rig.incidents().into_iter().map(|incident| (incident.calls, incident.agents)).collect();
    assert_eq!(hurt, [(6, vec![("coder".into(), 5), ("reviewer".into(), 1)]), (1, vec![("coder".into(), 1)])]);
}

#[test]
fn servers_with_one_cause_share_an_incident_that_either_id_finds() {
    let mut rig = Rig::new();
    spend(&mut rig, "wiki", &[(Open, 2)]);
    spend(&mut rig, "db", &[(Open, 2)]);
    assert_eq!(rig.incidents().len(), 2);
    rig.change("db", |row| row.shared_cause = Some(SharedCause { id: 1, others: vec!["wiki".into()], more: 0 }));
    spend(&mut rig, "db", &[(HalfOpen, 100), (Closed, 1)]);
    let all = rig.incidents();
    assert_eq!((all.len(), &all[0].servers, all[0].to), (1, &vec!["wiki".into(), "db".into()], None));
    assert_eq!(ask!(rig.reader(), Timeline, HistoryQuery::Incident { id: 2 }).incident, all[0]);
    assert!(rig.reader().history(HistoryQuery::Incident { id: 3 }).unwrap_err().misuse);
}

#[test]
fn an_incident_ends_with_its_supervisor_and_goes_on_under_the_next_if_that_comes_soon() {
    let mut rig = Rig::new();
    spend(&mut rig, "db", &[(Open, 60)]);
    rig.save();
    let stored = Reader::open(&rig.path(), None).unwrap();
    assert_eq!(incidents(&stored)[0].to, Some(rig.wall()));
    assert!(ask!(stored, Timeline, HistoryQuery::Incident { id: 1 }).was_cut_short);
    rig.restart(seconds(30), false);
    assert_eq!(Vec::from_iter(rig.incidents().iter().map(|incident| incident.to)), [None]);
    rig.restart(seconds(60), false);
    assert_eq!(Vec::from_iter(rig.incidents().iter().map(|incident| incident.id)), [1, 2]);
}

#[test]
fn a_timeline_has_what_changed_before_and_the_stderr_around_the_start() {
    let mut rig = Rig::new();
    let db = InstanceKey::shared("db");
    let say = |rig: &mut Rig, seq, text: &str| {
        let line = LogLine { seq, at: rig.wall(), text: text.into() };
        rig.change("db", |row| row.log_tail.push(line));
    };
    for version in ["1.0", "2.0"] {
        rig.change("db", |row| row.server_version = Some(version.into()));
        rig.event(Event::about(&db, EventKind::Ready, "ready"));
        rig.pass(30);
    }
    rig.event(Event::about(&InstanceKey::shared("wiki"), EventKind::Exited, "another server"));
    say(&mut rig, 1, "before");
    rig.event(Event::about(&db, EventKind::BreakerOpened, "opened"));
    spend(&mut rig, "db", &[(Open, 2)]);
    say(&mut rig, 2, "just after");
    rig.pass(20);
    say(&mut rig, 3, "much later");
    let timeline = ask!(rig.reader(), Timeline, HistoryQuery::Incident { id: 1 });
    assert_eq!(timeline.versions, [VersionChange { server: "db".into(), before: "1.0".into(), after: "2.0".into() }]);
    assert_eq!((timeline.changes.len(), timeline.events.len()), (2, 1));
    assert_eq!(Vec::from_iter(timeline.stderr[0].1.iter().map(|line| line.text.as_str())), ["before", "just after"]);
}

#[test]
fn the_four_durations_are_exact_and_time_without_a_supervisor_is_unknown() {
    let mut rig = Rig::new();
    spend(&mut rig, "db", &[(Closed, 10), (Open, 20), (HalfOpen, 3), (Held, 7)]);
    rig.call("db", "coder", CallEnd::cancelled(true));
    rig.call("db", "coder", CallEnd::OK);
    rig.restart(seconds(2), true);
    spend(&mut rig, "db", &[(Closed, 0)]);
    // A kill loses what followed the last write, which was the change above.
    rig.pass(30);
    rig.restart(seconds(100), false);
    rig.pass(28);
    let db = rig.uptime("db", seconds(1000));
    assert_eq!([db.blocked, db.at_risk, db.held, db.unknown].map(|span| span.as_secs()), [20, 3, 9, 800 + 130]);
    assert_eq!((db.calls, db.availability(), db.incidents), (2, Some(1.0), 1));
    assert_eq!(rig.uptime("wiki", seconds(1000)).availability(), None);
}

#[test]
fn a_clock_that_is_set_back_counts_no_time_twice_and_the_later_record_is_replayed() {
    let mut rig = Rig::new();
    spend(&mut rig, "db", &[(Held, 300)]);
    rig.set_clock_back(seconds(200));
    spend(&mut rig, "wiki", &[(Open, 300)]);
    let db = rig.uptime("db", seconds(400));
    assert_eq!((db.held, db.unknown), (seconds(400), seconds(0)));
    assert!(rig.incidents().iter().all(|incident| incident.to.is_none_or(|to| to >= incident.from)));
    let twice = rig.wall() - seconds(250);
    assert_eq!(seek(&rig.reader(), Seek::At(twice)).unwrap().servers[1].breaker.state, Open);
}
