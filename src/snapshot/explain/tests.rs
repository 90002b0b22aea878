use super::*;
use crate::model::{ErrorText, ErrorTextMode};
use crate::snapshot::{BreakerState, BreakerView, Impact, SharedCause, State, Step, Symptom, SymptomKind, Traffic};

fn at(seconds: u64) -> Moment {
    Moment::ZERO + Duration::from_secs(seconds)
}

fn breaker(state: BreakerState) -> BreakerView {
    BreakerView { state, ..BreakerView::default() }
}

fn explained(row: &Row, now: Moment) -> Explanation {
    explain(row, &Snapshot::default(), now)
}

#[test]
fn every_state_that_is_not_healthy_has_a_cause_an_impact_and_evidence() {
    let log_tail = vec![LogLine { seq: 1, at: Default::default(), text: "disk full".into() }];
    for (&state, &breaker_state) in
        State::ALL.iter().flat_map(|state| BreakerState::ALL.iter().map(move |b| (state, b)))
    {
        let row = Row { state, breaker: breaker(breaker_state), log_tail: log_tail.clone(), ..Row::default() };
        let explanation = explained(&row, at(5));
        let troubled = row.health() != Health::Healthy;
        assert!(explanation.why.ends_with('.') && explanation.next.ends_with('.'), "{explanation:?}");
        assert_eq!(
            (explanation.impact.is_some(), explanation.evidence == log_tail),
            (troubled, troubled),
            "{explanation:?}"
        );
        assert!(troubled || breaker_state == BreakerState::Closed || state == State::Disabled, "{explanation:?}");
    }
}

#[test]
fn what_happens_next_counts_down_to_the_deadline_that_ends_the_trouble() {
    let next = vec![(at(3), Step::Probe), (at(18), Step::HalfOpen)];
    let row = Row { state: State::Ready, breaker: breaker(BreakerState::Open), next, ..Row::default() };
    assert_eq!(explained(&row, at(0)).next, "In 18s one trial call is let through.");
    assert_eq!(explained(&row, at(18) - Duration::from_millis(1)).next, "In 1s one trial call is let through.");
    assert_eq!(explained(&row, at(18)).next, "Now one trial call is let through.");
}

#[test]
fn a_failed_server_tells_its_exit_and_names_who_is_hurt() {
    let row = Row {
        owned: true,
        state: State::Failed,
        failed_starts: (4, 4),
        last_error: Some("exited with status 3".into()),
        impact: Some(Impact { since: at(10), calls: 9, agents: 2, worst: vec![("ci".into(), 8), ("bot".into(), 1)] }),
        ..Row::default()
    };
    let explanation = explained(&row, at(40));
    assert!(
        explanation.why.contains("4 times in a row") && explanation.why.contains("exited with status 3"),
        "{explanation:?}"
    );
    let held = Row { breaker: breaker(BreakerState::Held), ..row };
    assert!(explained(&held, at(40)).why.contains("exited with status 3"));
    assert_eq!(explanation.impact.unwrap(), "9 calls from 2 agents refused or lost in the last 30s: ci (8), bot (1).");
}

#[test]
fn ten_errors_in_a_row_at_a_supervisor_of_the_first_release_put_a_server_at_risk() {
    let health = |errors_in_a_row| {
        Row { state: State::Ready, traffic: Traffic { errors_in_a_row, ..Traffic::default() }, ..Row::default() }
            .health()
    };
    assert_eq!([health(9), health(10)], [Health::Healthy, Health::AtRisk]);
}

#[test]
fn a_crash_is_a_problem_until_the_server_is_stable_and_its_last_words_are_told_once() {
    let crashed = |newest_line: &str| Row {
        state: State::Ready,
        failed_starts: (1, 4),
        last_error: Some(Cause { summary: "exited with status 3".into(), stderr: Some("out of disk".into()) }),
        log_tail: vec![LogLine { seq: 1, at: Default::default(), text: newest_line.into() }],
        ..Row::default()
    };
    for row in [crashed("out of disk"), crashed("listening again")] {
        let lines = explained(&row, at(5)).lines();
        assert_eq!(lines.iter().filter(|(_, text)| text.contains("out of disk")).count(), 1, "{lines:?}");
        assert_eq!([row.health(), Row { failed_starts: (0, 4), ..row }.health()], [Health::AtRisk, Health::Healthy]);
    }
}

fn failing_tool(tool: &str) -> Symptom {
    Symptom {
        kind: SymptomKind::Errors,
        tool: Some(tool.into()),
        since: at(0),
        last_seen: at(0),
        message: format!("the last 5 calls to {tool} failed").into(),
        error: ErrorText::read(ErrorTextMode::Shown, || Some("no route")),
    }
}

#[test]
fn symptoms_lead_with_the_servers_words_once_and_name_the_other_servers() {
    let row = Row {
        state: State::Ready,
        symptoms: vec![failing_tool("export"), failing_tool("lookup")],
        shared_cause: Some(SharedCause { id: 1, others: vec!["billing".into(), "stock".into()], more: 0 }),
        ..Row::default()
    };
    let explanation = explained(&row, at(1));
    assert_eq!((row.health(), explanation.headline), (Health::AtRisk, "calls are failing"));
    assert_eq!(
        explanation.why,
        "The last 5 calls to export failed. Last error: \"no route\". The last 5 calls to lookup failed. \
         Also, billing and stock went bad at about the same time, with the same error."
    );
    assert_eq!(explanation.next, "This symptom ends after good calls to export, or at once on a reset.");
    assert!(explained(&row, at(300)).why.contains("failed (last seen 5m ago)."));
}

#[test]
fn a_block_comes_before_a_symptom_and_does_not_hide_it() {
    let symptoms = vec![failing_tool("export")];
    let row = Row { state: State::Ready, breaker: breaker(BreakerState::Open), symptoms, ..Row::default() };
    let why = explained(&row, at(1)).why;
    assert_eq!(row.health(), Health::Blocked);
    assert!(why.starts_with("Its breaker opened") && why.contains("no route"), "{why}");
}

#[test]
fn a_server_whose_calls_fail_is_not_called_healthy() {
    let traffic = |errors| Traffic { calls: 4, errors, ..Traffic::default() };
    let headline = |errors| Row { state: State::Ready, traffic: traffic(errors), ..Row::default() }.headline();
    assert_eq!([headline(1), headline(4)], ["healthy", "serving, with errors"]);
}

#[test]
fn a_server_that_has_room_is_not_said_to_wait_for_it() {
    let explanation = explained(&Row { state: State::Queued, has_room: true, ..Row::default() }, at(1));
    assert_eq!(explanation.headline, "waiting to start");
    assert!(explanation.why.starts_with("It has room"), "{explanation:?}");
}

#[test]
fn a_url_is_connected_to_and_never_restarted() {
    for state in [State::Failed, State::Backoff, State::Starting, State::Stopped] {
        let explanation = explained(&Row { state, failed_starts: (2, 4), ..Row::default() }, at(1));
        let words = format!("{} {} {}", explanation.headline, explanation.why, explanation.next);
        assert!(!words.contains("start") && !words.contains("stay up"), "{words}");
    }
}

#[test]
fn the_trial_of_a_tool_is_announced_once() {
    let tool_breakers = vec![("export".into(), BreakerView { until: Some(at(9)), ..breaker(BreakerState::Open) })];
    let row = Row { state: State::Ready, tool_breakers, next: vec![(at(9), Step::HalfOpen)], ..Row::default() };
    let next = explained(&row, at(0)).next;
    assert_eq!(next, "In 9s a trial call to export is let through. Calls to its other tools are let through.");
}
