use super::*;
use crate::model::{Cause, StopCause};

/// Gives all that must be replayed exactly.
fn states(snapshot: &Snapshot) -> Vec<impl PartialEq + std::fmt::Debug + use<>> {
    let state = |row: &Arc<Row>| {
        let Row { key, state, since, breaker, tool_breakers, symptoms, cause, last_error, .. } = Row::clone(row);
        (key, state, since, breaker, tool_breakers, symptoms, cause, last_error)
    };
    snapshot.servers.iter().map(state).collect()
}

pub fn change_anything(rig: &mut Rig, random: &mut fastrand::Rng) {
    let (server, now, number) = (["db", "wiki"][random.usize(..2)], rig.snapshot.now, random.u32(..1000));
    let breaker = *random.choice(BreakerState::ALL).unwrap();
    let state = *random.choice(State::ALL).unwrap();
    let kind = *random.choice(SymptomKind::ALL).unwrap();
    let symptom = Symptom {
        kind,
        tool: Some("query".into()),
        since: now,
        last_seen: now,
        message: "it is bad".into(),
        error: None,
    };
    match random.u8(..8) {
        0 => rig.set_breaker(server, breaker),
        1 => rig.change(server, |row| (row.state, row.since) = (state, now)),
        2 => rig.change(server, |row| row.symptoms = Vec::from_iter((number % 2 == 0).then_some(symptom))),
        3 => rig.change(server, |row| row.cause = Some(StopCause::Evicted(format!("idle {number}").into()))),
        4 => rig.change(server, |row| {
            row.last_error = Some(Cause { summary: format!("exit {number}").into(), stderr: Some("no key".into()) });
        }),
        5 => rig.change(server, |row| row.tool_breakers = vec![("query".into(), row.breaker.clone())]),
        6 => rig.change(server, |row| row.keepalive.trend.push(Some(Duration::from_micros(number.into())))),
        _ => {
            if rig.snapshot.servers.len() > 2 {
                rig.snapshot.servers.pop();
            } else {
                let key = InstanceKey { server: "wiki".into(), scope: Some(format!("/src/{number}").into()) };
                rig.snapshot.servers.push(Arc::new(Row { key, ..Row::default() }));
            }
            rig.publish();
        }
    }
}

#[test]
fn a_replayed_frame_has_the_states_breakers_symptoms_and_causes_that_the_live_one_had() {
    let (mut rig, mut random, mut live) = (Rig::new(), fastrand::Rng::with_seed(13), Vec::new());
    for step in 0..900 {
        rig.skip(Duration::from_millis(random.u64(1..3000)));
        change_anything(&mut rig, &mut random);
        live.push(rig.snapshot.clone());
        if step == 100 {
            rig.restart(seconds(1), true);
        } else if step % 50 == 0 {
            rig.save();
        }
    }
    let reader = rig.reader();
    for then in live.iter().step_by(9) {
        let replayed = seek(&reader, Seek::At(then.wall)).unwrap();
        assert_eq!((replayed.now, replayed.wall, states(&replayed)), (then.now, then.wall, states(then)));
    }
}

#[test]
fn any_other_field_is_recorded_with_an_event_or_within_a_minute() {
    let mut rig = Rig::new();
    rig.pass(1);
    rig.change("db", |row| row.protocol = Some("next".into()));
    rig.change("wiki", |row| row.protocol = Some("next".into()));
    rig.event(Event::about(&InstanceKey::shared("db"), EventKind::Ready, "ready"));
    let with_event = rig.wall();
    rig.pass(60);
    let reader = rig.reader();
    let protocols = |at| Vec::from_iter(seek(&reader, at).unwrap().servers.iter().map(|row| row.protocol.is_some()));
    assert_eq!((protocols(Seek::At(with_event)), protocols(Seek::End)), (vec![true, false], vec![true, true]));
}

#[test]
fn seeks_step_from_change_to_change_and_from_incident_to_incident_over_gaps() {
    let mut rig = Rig::new();
    let began = rig.wall();
    rig.pass(100);
    rig.set_breaker("wiki", BreakerState::Held);
    rig.event(Event::about(&InstanceKey::shared("wiki"), EventKind::BreakerHeld, "held"));
    rig.pass(20);
    rig.set_breaker("wiki", BreakerState::Closed);
    rig.restart(seconds(380), false);
    rig.pass(100);
    rig.set_breaker("db", BreakerState::Open);
    rig.pass(5);
    let (reader, at) = (rig.reader(), |second| began + seconds(second));
    for (wanted, found) in [
        (Seek::At(at(300)), None),
        (Seek::AtOrBefore(at(300)), Some(120)),
        (Seek::AtOrAfter(at(300)), Some(500)),
        (Seek::ChangeAfter(at(0)), Some(100)),
        (Seek::ChangeBefore(at(500)), Some(120)),
        (Seek::ChangeAfter(at(600)), None),
        (Seek::IncidentBefore(at(605)), Some(600)),
        (Seek::IncidentBefore(at(600)), Some(100)),
        (Seek::IncidentBefore(at(100)), None),
        (Seek::IncidentAfter(at(100)), Some(600)),
        (Seek::End, Some(605)),
    ] {
        assert_eq!(seek(&reader, wanted).map(|snapshot| snapshot.wall), found.map(at), "{wanted:?}");
    }
    let frame = ask!(reader, Frame, HistoryQuery::Frame(Seek::IncidentAfter(began))).unwrap();
    assert_eq!(frame.incident, Some((1, InstanceKey::shared("wiki"))));
    assert_eq!((frame.snapshot.servers[1].breaker.state, frame.snapshot.events.len()), (BreakerState::Held, 1));
    assert!(seek(&reader, Seek::At(at(99))).unwrap().events.is_empty());
}
