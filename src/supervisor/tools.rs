//! Lists a server's tools for an operator, and calls one.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;

use super::check::stand_in_place;
use super::own_call::{self, Answered, OwnCall, OwnCallError};
use super::{CallKind, Handle, end_of_reply, names};
use crate::catalog::Item;
use crate::config::{Place, Scope};
use crate::model::{ErrorTextMode, InstanceKey, Reason, Refusal, Text, ToolName, clean_lines, units};
use crate::snapshot::{CallOutput, CommandError, Event, EventKind, ListedTool, ToolCall, ToolView};
use crate::sys::blocking;
use crate::wire::era::ListKind;
use crate::wire::object::at;

/// A scoped server is called on an instance of this name, unless the operator names one.
const CALL_SCOPE: &str = "(call)";
/// Even with every byte escaped, this much of a result fits in a frame of the control socket.
const MAX_OUTPUT_BYTES: usize = 8 << 20;
/// A server that is starting gets this long to give its first list.
const FIRST_LIST_WAIT: Duration = Duration::from_secs(5);

/// Gives every tool that is listed or has been called, by name. With no scope, the figures are of all instances.
pub async fn list(supervisor: &Handle, target: &InstanceKey) -> Result<Vec<ListedTool>, CommandError> {
    let instances = names::instances(supervisor, target)?;
    let target = match instances.first() {
        Some((_, exact)) if target.scope.is_some() => exact,
        _ => target,
    };
    let listed = || supervisor.catalogs().list(target, ListKind::Tools);
    if listed().is_none() {
        let started = supervisor.until(|state| instances.iter().all(|(id, _)| !state.policy.is_on_its_way(*id)));
        let _ = tokio::time::timeout(FIRST_LIST_WAIT, started).await;
    }
    let called = supervisor.0.state.lock().stats.tools(target);
    let listed = listed();
    if listed.is_none() && called.is_empty() {
        let remedy = format!("`mcpwarden probe {}` starts it", target.server);
        return Err(CommandError::failed(format!("{target} has not listed its tools yet; {remedy}")));
    }
    let join = move || {
        let unlisted = |view: ToolView| (view.name.clone(), ListedTool { view, input_schema: None });
        let mut tools: BTreeMap<_, _> = called.into_iter().map(unlisted).collect();
        for item in listed.iter().flat_map(|list| list.items()) {
            let tool = tools.entry(item.label.clone()).or_default();
            tool.view.name = item.label.clone();
            tool.input_schema = input_schema(item);
        }
        tools.into_values().collect()
    };
    Ok(blocking::run(join).await)
}

fn input_schema(tool: &Item) -> Option<String> {
    let schema = serde_json::from_slice(at(tool.json(), &["inputSchema"])?).ok()?;
    Some(cleaned(schema).to_string())
}

/// The parser has bounded the depth.
fn cleaned(value: Value) -> Value {
    match value {
        Value::String(text) => clean_lines(&text).into(),
        Value::Array(items) => items.into_iter().map(cleaned).collect(),
        Value::Object(members) => members.into_iter().map(|(key, value)| (clean_lines(&key), cleaned(value))).collect(),
        other => other,
    }
}

/// Makes one call, and leaves an event that says who made it and how it ended.
pub async fn call(supervisor: &Handle, call: ToolCall, by: Text) -> Result<CallOutput, CommandError> {
    call.arguments.check()?;
    let (key, place) = instance_for(supervisor, &call.target)?;
    let tool = names::tool(supervisor, &key.server, call.tool);
    check_allowed(supervisor, &key, &tool)?;
    let kind = if call.force { CallKind::Forced } else { CallKind::Fresh };
    let own_call = OwnCall { key: &key, place: &place, kind, tool: tool.as_str(), arguments: call.arguments.as_str() };
    let (ending, output) = match own_call.make(supervisor).await {
        Ok(answered) => output_of(answered).await,
        Err(OwnCallError::NotAdmitted(refusal)) => {
            (format!("it was refused as {}", refusal.reason), Err(told(&refusal)))
        }
        Err(OwnCallError::Failed(refusal)) => (format!("it ended as {}", refusal.reason), Err(told(&refusal))),
    };
    let manner = if call.force { ", with --force" } else { "" };
    let event = Event::about(&key, EventKind::Called, format!("tool {tool}, by {by}{manner}: {ending}"));
    supervisor.record(Event { tool: Some(tool), ..event.by(Some(by)) });
    if key.scope.is_some() && call.target.scope.is_none() {
        supervisor.with(|state, now| state.policy.retire(now, &key));
    }
    output
}

/// An agent's instance may hold its state, so one is used only if the operator names it.
fn instance_for(supervisor: &Handle, target: &InstanceKey) -> Result<(InstanceKey, Place), CommandError> {
    let instances = names::instances(supervisor, target)?;
    let config = supervisor.config();
    let is_scoped = config.servers.get(target.server.as_str()).is_some_and(|server| server.scope != Scope::Shared);
    Ok(match instances.into_iter().next() {
        Some((_, exact)) if target.scope.is_some() => (exact, Place::default()),
        _ if is_scoped => (
            InstanceKey { server: target.server.clone(), scope: Some(CALL_SCOPE.into()) },
            stand_in_place(&config, None),
        ),
        _ => (target.clone(), Place::default()),
    })
}

/// The config belongs to the supervisor's owner, so not even `--force` passes its filter.
fn check_allowed(supervisor: &Handle, key: &InstanceKey, tool: &ToolName) -> Result<(), CommandError> {
    match supervisor.config().servers.get(key.server.as_str()) {
        Some(server) if !server.allows_tool(tool.as_str()) => {
            Err(CommandError::failed(format!("the config of {} does not allow its tool {tool}", key.server)))
        }
        _ => Ok(()),
    }
}

/// Also says how the call ended, in words that quote nothing of it.
async fn output_of(Answered { reply, took, permit }: Answered) -> (String, Result<CallOutput, CommandError>) {
    permit.answered(end_of_reply(&reply, ErrorTextMode::Off));
    let fault = own_call::fault_in(&reply);
    let ending = fault.clone().unwrap_or_else(|| format!("it succeeded in {}", units::duration(took)));
    let mut text = blocking::run(move || clean_lines(&own_call::text_of(&reply))).await;
    let is_cut = text.len() > MAX_OUTPUT_BYTES;
    text.truncate(text.floor_char_boundary(MAX_OUTPUT_BYTES));
    (ending, Ok(CallOutput { text, is_cut, fault: fault.map(Into::into) }))
}

fn told(refusal: &Refusal) -> CommandError {
    let is_forcible = matches!(refusal.reason, Reason::Held | Reason::CircuitOpen);
    let remedy = if is_forcible { "\n`--force` sends it all the same." } else { "" };
    CommandError::failed(format!("{}{remedy}", refusal.sentence))
}
