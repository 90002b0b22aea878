//! Builds the JSON that commands print. Scripts depend on it, so it is spelled out here rather than derived from our
//! own types. A field may be added, and any other change needs a new `SCHEMA`.

use std::time::Duration;

use serde_json::{Value, json};

use crate::model::{InstanceKey, Moment};
use crate::snapshot::{
    AgentHold, AgentSymptom, AgentView, BreakerView, CallView, Health, Impact, ListedTool, LogLine, Row, Snapshot,
    Step, Symptom, Traffic, Upgrade, explain,
};

pub const SCHEMA: u32 = 1;

pub fn status<'a>(snapshot: &Snapshot, rows: impl Iterator<Item = &'a Row>) -> Value {
    let Snapshot { supervisor, fleet, now, .. } = snapshot;
    json!({
        "schema": SCHEMA,
        "generation": supervisor.generation,
        "at": snapshot.wall,
        "host": supervisor.host,
        "version": supervisor.version,
        "pid": supervisor.pid,
        "uptime_ms": whole_ms(*now - supervisor.started),
        "fleet": {
            "running": fleet.running,
            "max_servers": fleet.max_servers,
            "memory_bytes": fleet.memory_bytes,
            "max_memory_bytes": fleet.max_memory_bytes,
            "in_flight": fleet.in_flight,
            "queued": fleet.queue.len(),
            "queue": fleet.queue.iter().map(instance).collect::<Value>(),
            "next_out": fleet.next_out.as_ref().map(instance),
        },
        "upgrade": fleet.upgrade.as_ref().map(|one| upgrade(one, *now)),
        "servers": rows.map(|row| server(row, snapshot)).collect::<Value>(),
    })
}

fn upgrade(upgrade: &Upgrade, now: Moment) -> Value {
    json!({
        "by": upgrade.by,
        "waited_ms": whole_ms(now - upgrade.since),
        "waiting_for": upgrade.waiting_for,
        "holding": upgrade.holding,
        "holds_all": upgrade.holds_all,
    })
}

fn instance(key: &InstanceKey) -> Value {
    json!({"name": key.server, "instance": key.scope})
}

fn server(row: &Row, snapshot: &Snapshot) -> Value {
    let now = snapshot.now;
    let explanation = explain(row, snapshot, now);
    let health = match row.health() {
        Health::Healthy => "healthy",
        Health::AtRisk => "at_risk",
        Health::Blocked => "blocked",
    };
    let tool_breakers = row.tool_breakers.iter().map(|(tool, view)| (tool.as_str(), breaker(view, now)));
    json!({
        "name": row.key.server,
        "instance": row.key.scope,
        "state": row.state,
        "health": health,
        "why": explanation.why,
        "next": explanation.next,
        "symptoms": row.symptoms.iter().map(|one| symptom(one, now)).collect::<Value>(),
        "impact": row.impact.as_ref().map(|recent| impact(recent, now)),
        "transport": row.transport,
        "protocol": row.protocol,
        "server_version": row.server_version,
        "pinned": row.pinned,
        "pinned_to": row.pinned_to,
        "pin_ends": row.pin_ends,
        "pid": row.pid,
        "uptime_ms": row.started.map(|started| whole_ms(now - started)),
        "memory_bytes": row.memory_bytes,
        "sharing_would_free_bytes": snapshot.sharing(&row.key.server).map(|sharing| sharing.freed_bytes),
        "cpu_percent": row.cpu_percent,
        "diagnosis": row.diagnosis.as_ref().map(|(_, diagnosis)| diagnosis),
        "in_flight": row.in_flight,
        "waiting": row.waiting,
        "restarts": row.restarts,
        "reconnects": row.reconnects,
        "last_error": row.last_error,
        "breaker": breaker(&row.breaker, now),
        "tool_breakers": tool_breakers.collect::<Value>(),
        "keepalive": keepalive(row, now),
        "last_minute": last_minute(&row.traffic),
    })
}

fn last_minute(traffic: &Traffic) -> Value {
    json!({
        "calls": traffic.calls,
        "errors": traffic.errors,
        "refused": traffic.refused,
        "p95_ms": traffic.p95.map(ms),
        "p95_with_wait_ms": traffic.p95_with_wait.map(ms),
    })
}

fn symptom(symptom: &Symptom, now: Moment) -> Value {
    json!({
        "kind": symptom.kind,
        "tool": symptom.tool,
        "for_ms": whole_ms(now - symptom.since),
        "message": symptom.for_operator(),
    })
}

fn agent_symptom(own: &AgentSymptom, now: Moment) -> Value {
    let mut value = symptom(&own.symptom, now);
    value["server"] = json!(own.server);
    value
}

fn breaker(view: &BreakerView, now: Moment) -> Value {
    let hold = view.hold.as_ref().map(|it| json!({"by": it.by, "reason": it.reason, "at": it.at, "until": it.until}));
    json!({
        "state": view.state,
        "retry_in_ms": view.until.map(|end| whole_ms(end - now)),
        "failures_in_a_row": view.failures_in_a_row,
        "hold": hold,
    })
}

fn keepalive(row: &Row, now: Moment) -> Value {
    json!({
        "last_rtt_ms": row.keepalive.last_rtt.map(ms),
        "last_ok_ago_ms": row.keepalive.last_ok.map(|at| whole_ms(now - at)),
        "next_in_ms": row.when(Step::Probe).map(|at| whole_ms(at - now)),
        "misses": row.keepalive.misses,
    })
}

fn impact(impact: &Impact, now: Moment) -> Value {
    json!({"calls": impact.calls, "agents": impact.agents, "for_ms": whole_ms(now - impact.since)})
}

pub fn call(call: &CallView, now: Moment) -> Value {
    json!({
        "id": call.id,
        "server": call.instance.server,
        "instance": call.instance.scope,
        "agent": call.agent,
        "method": call.method,
        "tool": call.tool,
        "stage": call.stage,
        "elapsed_ms": whole_ms(now - call.began),
        "deadline_in_ms": call.deadline.map(|at| whole_ms(at - now)),
    })
}

pub fn agent(agent: &AgentView, now: Moment) -> Value {
    json!({
        "name": agent.name,
        "connections": agent.connections,
        "in_flight": agent.in_flight,
        "calls": agent.calls,
        "errors": agent.errors,
        "refused": agent.refused,
        "last_seen_ago_ms": agent.last_seen.map(|at| whole_ms(now - at)),
        "servers": agent.servers,
        "symptoms": agent.symptoms.iter().map(|own| agent_symptom(own, now)).collect::<Value>(),
        "hold": agent.holds.first().map(agent_hold),
        "holds": agent.holds.iter().map(agent_hold).collect::<Value>(),
        "last_minute": agent.last_minute.as_ref().map(last_minute),
    })
}

fn agent_hold(hold: &AgentHold) -> Value {
    json!({"by": hold.by, "reason": hold.reason, "at": hold.at, "until": hold.until, "server": hold.server})
}

pub fn tool(ListedTool { view, input_schema }: &ListedTool, now: Moment) -> Value {
    json!({
        "name": view.name,
        "calls": view.calls,
        "errors": view.errors,
        "p95_ms": view.p95.map(ms),
        "last_ok_ago_ms": view.last_ok.map(|at| whole_ms(now - at)),
        "last_error": view.last_error_shown(),
        "input_schema": input_schema.as_deref().and_then(|schema| serde_json::from_str::<Value>(schema).ok()),
    })
}

pub fn log_line(line: &LogLine) -> Value {
    json!({"seq": line.seq, "at": line.at, "text": line.text})
}

/// Gives a latency in milliseconds, exact to the microsecond.
fn ms(span: Duration) -> f64 {
    span.as_micros() as f64 / 1e3
}

fn whole_ms(span: Duration) -> u64 {
    u64::try_from(span.as_millis()).unwrap_or(u64::MAX)
}
