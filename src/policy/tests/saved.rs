//! The JSON here is as the first release wrote it, and must never be changed to suit the code.

use serde_json::{Value, json};

use super::*;

fn config(toml: &str) -> config::Config {
    config::parse(toml, Path::new("/config.toml")).unwrap()
}

fn read(json: &Value) -> SavedPolicy {
    serde_json::from_str(&json.to_string()).unwrap()
}

/// Takes saved state into the live types and out again.
fn rewritten(json: &Value) -> Value {
    serde_json::to_value(Policy::from_saved(read(json), &config("")).save()).unwrap()
}

/// Gives a state in which every optional field is set, and no two numbers are alike.
fn released_state() -> Value {
    let breaker = json!({
        "position": {"HalfOpen": {"running": 1, "passed": 2}}, "since": 3, "generation": 4, "failures_in_a_row": 5,
        "hung_trials": 6, "window": [[7, {"calls": 9, "failures": 8}]], "cause": ["Calls", "it died; stderr: no key"],
    });
    let hold = json!({
        "server": "db", "tool": "drop_medlar-live", "by": "ann", "reason": "migration",
        "at": "2026-01-01T00:00:00Z", "until": "2026-01-02T00:00:00Z", "drained": true,
    });
    let round_trip = json!({"secs": 0, "nanos": 10});
    let instance = json!({
        "id": 11, "key": {"server": "db", "scope": "/medlar-live"}, "phase": "Ready", "since": 12, "generation": 13,
        "departure": "Hung", "yielding": true, "retired": "Unneeded", "connected": false,
        "tree": {"pid": 14, "spawned": 15},
        "size": {"measured": 16, "settled": true, "known": 17},
        "budget": {"failures": 18, "last_start_failed": true, "evicted_for_it": 19},
        "breakers": {"server": breaker, "tools": {"drop_medlar-live": breaker}, "timeline": [[20, "half_open"]]},
        "keepalive": {
            "last_heard": 21, "last_probed": 22, "misses": 23, "last_ok": [24, round_trip],
            "trend": [null, round_trip], "denied": "Calls",
        },
        "rate_limited_until": 25, "last_used": 26,
        "history": {
            "restarts": 27, "reconnects": 28, "replacing": true, "linked": 29, "transport": "stdio",
            "protocol": "2025-11-25", "cause": "evicted: idle for 10m", "last_error": "it died; stderr: no key",
        },
    });
    let holds = json!({"by_server": {"db": [{"hold": hold, "since": 30, "ends": 31}]}, "next_expiry": 31});
    json!({"instances": {"11": instance}, "cx": {"holds": holds, "counter": 32, "seed": u64::MAX}})
}

#[test]
fn every_field_is_kept_and_a_name_that_holds_a_secret_stays_exact() {
    let _secrets = crate::model::Secrets::new(["medlar-live"]);
    assert_eq!(rewritten(&released_state()), released_state());
}

#[test]
fn every_variant_of_the_first_release_is_kept() {
    let eviction = |reason| json!({"Eviction": {"reason": reason, "detail": "why", "by": "ann"}});
    let variants = json!({
        "/phase": [
            "Stopped", "Starting", "Dying", {"Reconnecting": {"attempt_at": 1}}, {"Backoff": {"until": 1}},
            {"CrowdedOut": {"retry_at": 1}}, {"Failed": {"retry_at": 1}}, {"NeedsAuth": {"retry_at": null}},
            {"Queued": {"arrival": 1, "stage": "Resolving"}}, {"Queued": {"arrival": 1, "stage": "NeedsRoom"}},
            {"Queued": {"arrival": 1, "stage": "Promised"}}, {"Stopping": "Rest"}, {"Stopping": "Start"},
            {"Stopping": {"Retry": "Crashing"}}, {"Stopping": "AwaitAuth"}, {"Stopping": "AwaitRateLimit"},
        ],
        "/departure": [
            null, "Unresponsive", {"Unreachable": "why"}, {"Restart": {"detail": "why", "by": "ann"}},
            {"Dismissed": "why"}, eviction("over_cap"), eviction("over_memory"), eviction("over_limit"),
            eviction("idle"), eviction("agent_left"), eviction("operator"),
        ],
        "/retired": [null, "Unconfigured"],
        "/keepalive/denied": [null, "Everything"],
        "/breakers/server/position": ["Closed", {"Open": {"until": 1}}],
        "/breakers/server/cause/0": ["Unreachable", "Crashing"],
        "/breakers/timeline/0/1": ["closed", "open", "held"],
    });
    for (field, values) in variants.as_object().unwrap() {
        for value in values.as_array().unwrap() {
            let mut state = released_state();
            *state["instances"]["11"].pointer_mut(field).unwrap() = value.clone();
            assert_eq!(rewritten(&state), state, "{field} = {value}");
        }
    }
}

#[test]
fn a_chart_that_cannot_be_read_is_emptied_and_nothing_else_is_lost() {
    for field in ["/instances/11/keepalive/trend", "/instances/11/breakers/timeline"] {
        let mut state = released_state();
        *state.pointer_mut(field).unwrap() = json!("garbled");
        let restored = rewritten(&state);
        *state.pointer_mut(field).unwrap() = json!([]);
        assert_eq!(restored, state);
    }
}

#[test]
fn an_instance_saved_under_a_redacted_name_is_replaced_by_one_that_calls_can_reach() {
    let mut harness = Harness::one("");
    let json = serde_json::to_string(&harness.policy.save()).unwrap().replace(r#""db""#, r#""[redacted]""#);
    let config = config("[servers.db]\ncommand = 'db'");
    let caps = config.fleet.caps(None);
    harness.orders.clear();
    harness.act(|policy, now| {
        *policy = Policy::restore(serde_json::from_str(&json).unwrap(), now, &config, caps, |_| true)
    });
    harness.act(Policy::resume);
    assert_eq!(harness.count("[redacted]", |order| order == Order::Stop), 1);
    assert_eq!((harness.policy.rows().len(), harness.state("db")), (1, State::Ready));
}

/// Upgrades a fleet in which only `db` has an unfinished task, and gives that task's new lease.
fn upgrade_with_task(harness: &mut Harness, toml: &str) -> CallId {
    let config = config(toml);
    let saved = harness.policy.save();
    harness.act(|policy, now| *policy = Policy::restore(saved, now, &config, config.fleet.caps(None), |_| true));
    let lease = harness.lease("db");
    harness.act(Policy::resume);
    lease
}

impl Harness {
    fn lease(&mut self, name: &str) -> CallId {
        let id = self.lives[name].instance;
        let request = AdmissionRequest {
            purpose: Purpose::Call(CallKind::Fresh),
            agent: "agent".into(),
            method: "tools/call".into(),
            tool: None,
            connected: true,
        };
        self.act(|policy, now| policy.lease(now, id, request, secs(60))).unwrap()
    }
}

#[test]
fn a_server_that_is_to_be_evicted_still_finishes_its_task_after_an_upgrade() {
    let mut harness = Harness::one("");
    harness.lease("db");
    harness.evict("db");
    let lease = upgrade_with_task(&mut harness, "[servers.db]\ncommand = 'db'");
    assert_eq!(harness.state("db"), State::Ready);
    harness.settle(lease, Completion::Answered);
    assert_eq!(harness.state("db"), State::Stopped);
}

#[test]
fn a_fleet_over_its_cap_does_not_take_a_server_with_a_task_for_idle_after_an_upgrade() {
    let servers = "[servers.db]\ncommand = 'db'\n[servers.web]\ncommand = 'web'";
    let mut harness = Harness::new(servers);
    harness.lease("db");
    harness.pass(secs(1));
    harness.succeed("web");
    upgrade_with_task(&mut harness, &format!("[fleet]\nmax_servers = 1\n{servers}"));
    assert_eq!(harness.evictions(), ["web over_cap"]);
}
