use std::time::Duration;

use super::agents::MAX_AGENTS;
use super::histogram::Histogram;
use super::instance::MAX_TOOLS;
use super::*;
use crate::model::{CallEnd, Outcome, Reason};

type Ending = (Outcome, Option<Reason>);

const OK: Ending = (Outcome::Ok, None);
const SERVER_ERROR: Ending = (Outcome::Error, None);
const TIMEOUT: Ending = (Outcome::Failed, Some(Reason::Timeout));
const REFUSED: Ending = (Outcome::Refused, Some(Reason::CircuitOpen));

fn at(seconds: u64) -> Moment {
    Moment::ZERO + Duration::from_secs(1000 + seconds)
}

fn db() -> InstanceKey {
    InstanceKey { server: "db".into(), scope: Some("/work".into()) }
}

fn call(stats: &mut Stats, second: u64, agent: &str, tool: &str, ending: Ending) {
    stats.record(&record(second, agent, tool, ending), Some(&db()))
}

fn record(second: u64, agent: &str, tool: &str, ending: Ending) -> CallRecord {
    CallRecord {
        took: Duration::from_millis(if ending == TIMEOUT { 10_000 } else { 20 }),
        end: CallEnd { outcome: ending.0, reason: ending.1, ..CallEnd::OK },
        ..CallRecord::example(&db(), tool, agent, at(second))
    }
}

#[test]
fn latency_with_waiting_takes_in_the_refusals_that_waited_and_no_others() {
    let mut stats = Stats::default();
    let mut p95s_after = |count, waited, ending| {
        let call = CallRecord { waited: Duration::from_secs(waited), ..record(0, "a", "query", ending) };
        (0..count).for_each(|_| stats.record(&call, Some(&db())));
        let traffic = stats.traffic(&db(), at(0));
        [traffic.p95, traffic.p95_with_wait].map(|p95| p95.unwrap().as_millis())
    };
    assert_eq!(p95s_after(1, 3, OK), [20, 3020]);
    assert_eq!(p95s_after(100, 0, REFUSED), [20, 3020]);
    assert_eq!(p95s_after(1, 30, REFUSED), [20, 30_020]);
    let restored = restore(&serde_json::to_value(stats.save()).unwrap());
    assert_eq!(restored.traffic(&db(), at(0)), stats.traffic(&db(), at(0)));
}

#[test]
fn percentiles_are_never_low_and_at_most_a_sixteenth_high() {
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..200 {
        let mut micros: Vec<u64> =
            (0..random.usize(1..300)).map(|_| u64::from(random.u32(..) >> random.u32(..32))).collect();
        let mut histogram = Histogram::default();
        micros.iter().for_each(|micros| histogram.record(Duration::from_micros(*micros)));
        micros.sort();
        let exact = micros[(micros.len() * 95).div_ceil(100) - 1];
        let given = histogram.percentile(95).unwrap().as_micros() as u64;
        assert!((exact..=exact + exact / 16).contains(&given), "{given} for {exact}");
    }
}

#[test]
fn traffic_is_the_last_minutes_calls_with_refusals_apart_and_no_cancelled_ones() {
    let mut stats = Stats::default();
    for ending in [OK, SERVER_ERROR, TIMEOUT, REFUSED, (Outcome::Cancelled, Some(Reason::Cancelled))] {
        call(&mut stats, 0, "a", "query", ending);
    }
    let p95 = Some(Duration::from_secs(10));
    let traffic = Traffic { calls: 3, errors: 2, p95, refused: 1, p95_with_wait: p95, errors_in_a_row: 2 };
    assert_eq!(stats.traffic(&db(), at(59)), traffic);
    assert_eq!(stats.traffic(&db(), at(60)), Traffic { errors_in_a_row: 2, ..Traffic::default() });
    assert_eq!(stats.traffic(&InstanceKey::shared("db"), at(0)), Traffic::default());
}

#[test]
fn the_chart_has_equal_steps_and_forgets_what_has_left_it() {
    let mut stats = Stats::default();
    (0..=600).step_by(10).for_each(|second| call(&mut stats, second, "a", "query", TIMEOUT));
    let steps = stats.latency(&db(), at(600));
    assert_eq!((steps[0].start, steps[59].start), (at(305), at(600)));
    assert_eq!(steps.iter().map(|step| (step.calls, step.errors)).collect::<Vec<_>>(), [(0, 0), (1, 1)].repeat(30));
}

#[test]
fn impact_names_who_is_affected_until_calls_have_worked_for_a_while() {
    let mut stats = Stats::default();
    for (second, agent, ending) in [(0, "a", TIMEOUT), (1, "b", REFUSED), (2, "c", OK), (3, "b", REFUSED)] {
        call(&mut stats, second, agent, "query", ending);
    }
    let impact = Impact { since: at(0), calls: 3, agents: 2, worst: vec![("b".into(), 2), ("a".into(), 1)] };
    assert_eq!(stats.clone().impact(&db(), at(600)), Some(impact.clone()));
    call(&mut stats, 4, "a", "query", OK);
    assert_eq!((stats.impact(&db(), at(32)), stats.impact(&db(), at(33))), (Some(impact), None));
    call(&mut stats, 40, "c", "query", REFUSED);
    assert_eq!(stats.impact(&db(), at(40)).map(|impact| (impact.since, impact.calls)), Some((at(40), 1)));
}

#[test]
fn invented_tools_and_agents_are_bounded_and_a_connected_agent_is_kept() {
    let mut stats = Stats::default();
    stats.agent_connected(&"faithful".into(), at(0));
    (0..1500).for_each(|number| call(&mut stats, number, &format!("agent{number}"), &format!("tool{number}"), TIMEOUT));
    let (tools, agents) = (stats.tools(&db()), stats.agents());
    assert_eq!((tools.len(), tools.iter().map(|tool| tool.calls).sum()), (MAX_TOOLS + 1, 1500));
    assert_eq!(tools[0].last_error.as_deref(), Some("timeout"));
    let is_known = |name: &str| agents.iter().any(|agent| agent.name.as_str() == name);
    assert_eq!(agents.len(), MAX_AGENTS);
    assert!(is_known("faithful") && is_known("agent1499") && !is_known("agent0"));
}

#[test]
fn totals_outlive_an_instance_and_an_upgrade_but_not_their_server() {
    let mut stats = Stats::default();
    call(&mut stats, 0, "a", "query", TIMEOUT);
    let mut restored = restore(&serde_json::to_value(stats.save()).unwrap());
    assert_eq!((restored.tools(&db()), restored.agents()), (stats.tools(&db()), stats.agents()));
    restored.forget(&db());
    assert_eq!((restored.tools(&db()), restored.totals()), (vec![], stats.totals()));
    restored.forget_server("db");
    assert!(restored.totals().servers.is_empty());
}

fn restore(json: &serde_json::Value) -> Stats {
    Stats::restore(serde_json::from_str(&json.to_string()).unwrap())
}

#[test]
fn a_part_that_cannot_be_read_starts_from_zero_and_the_others_are_kept() {
    let mut stats = Stats::default();
    call(&mut stats, 0, "a", "query", TIMEOUT);
    let mut json = serde_json::to_value(stats.save()).unwrap();
    json["servers"]["db"]["shared"] = "garbled".into();
    json["totals"]["incomplete"]["a_later_reason"] = 3.into();
    json.as_object_mut().unwrap().remove("agents");
    let restored = restore(&json);
    assert_eq!((restored.tools(&db()), restored.agents()), (vec![], vec![]));
    assert_eq!(restored.totals(), stats.totals());
}

#[test]
fn names_that_hold_a_secret_cross_an_upgrade_exactly() {
    let _secrets = crate::model::Secrets::new(["quince-staging"]);
    let mut stats = Stats::default();
    call(&mut stats, 0, "quince-staging-bot", "drop_quince-staging", TIMEOUT);
    let restored = restore(&serde_json::to_value(stats.save()).unwrap());
    assert_eq!(restored.tools(&db())[0].name.as_str(), "drop_quince-staging");
    assert_eq!((restored.agents(), restored.impact(&db(), at(0))), (stats.agents(), stats.impact(&db(), at(0))));
}
