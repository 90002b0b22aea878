//! Runs `calls` and `agents`.

use serde_json::{Value, json};

use super::output::{self, Format};
use super::schema::{self, SCHEMA};
use super::table::{self, Column, or_dash};
use super::{Context, wrong_reply};
use crate::control::Purpose;
use crate::model::{Moment, time, units};
use crate::snapshot::{AgentView, CallView, Command, Query, Reply, elapsed, remaining};

const CALL_COLUMNS: &[Column<CallView, Moment>] = &[
    ("ID", |call, _| call.id.to_string()),
    ("SERVER", |call, _| call.instance.to_string()),
    ("AGENT", |call, _| call.agent.to_string()),
    ("STAGE", |call, _| call.stage.to_string()),
    ("ELAPSED", |call, now| units::duration(*now - call.began)),
    ("DEADLINE", |call, now| or_dash(call.deadline.map(|at| remaining(at - *now)))),
    ("METHOD", |call, _| call.method.to_string()),
    ("TOOL", |call, _| or_dash(call.tool.as_ref())),
];

const AGENT_COLUMNS: &[Column<AgentView, Moment>] = &[
    ("AGENT", |agent, _| agent.name.to_string()),
    ("CONNECTIONS", |agent, _| agent.connections.to_string()),
    ("BUSY", |agent, _| agent.in_flight.to_string()),
    ("CALLS", |agent, _| agent.calls.to_string()),
    ("ERRORS", |agent, _| agent.errors.to_string()),
    ("REFUSED", |agent, _| agent.refused.to_string()),
    ("SEEN", |agent, now| or_dash(agent.last_seen.map(|at| format!("{} ago", elapsed(*now - at))))),
    ("SERVERS", |agent, _| agent.servers.join(", ")),
];

pub async fn calls(format: Format, context: &Context) -> anyhow::Result<()> {
    let (Reply::Calls(calls), now) = ask(Query::Calls.into(), context).await? else { return Err(wrong_reply()) };
    if format.json {
        let calls: Value = calls.iter().map(|call| schema::call(call, now)).collect();
        output::json(&json!({"schema": SCHEMA, "calls": calls}))
    } else if calls.is_empty() {
        output::line("No call is in flight.")
    } else {
        output::lines(table::render(CALL_COLUMNS, &calls, &now))
    }
}

pub async fn agents(format: Format, context: &Context) -> anyhow::Result<()> {
    let (Reply::Agents(agents), now) = ask(Query::Agents.into(), context).await? else { return Err(wrong_reply()) };
    if format.json {
        let agents: Value = agents.iter().map(|agent| schema::agent(agent, now)).collect();
        output::json(&json!({"schema": SCHEMA, "agents": agents}))
    } else if agents.is_empty() {
        output::line("No agent has connected yet.")
    } else {
        let mut lines = table::render(AGENT_COLUMNS, &agents, &now);
        let notes: Vec<_> = agents.iter().flat_map(|agent| hold_lines(agent).chain(symptom_lines(agent))).collect();
        if !notes.is_empty() {
            lines.push(String::new());
            lines.extend(notes);
        }
        output::lines(lines)
    }
}

fn hold_lines(agent: &AgentView) -> impl Iterator<Item = String> {
    agent.holds.iter().map(|hold| {
        let end = hold.until.map_or_else(|| "it is reset".into(), time::stamp);
        format!("{} is {} (until {end})", agent.name, hold.describe())
    })
}

fn symptom_lines(agent: &AgentView) -> impl Iterator<Item = String> {
    agent.symptoms.iter().map(|own| format!("{}, on {}: {}", agent.name, own.server, own.symptom.for_operator()))
}

async fn ask(query: Command, context: &Context) -> anyhow::Result<(Reply, Moment)> {
    let mut client = context.client(Purpose::Watch).await?;
    let reply = client.ask(query).await?;
    Ok((reply, client.snapshot().now))
}
