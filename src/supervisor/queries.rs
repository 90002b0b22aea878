//! Answers operators' questions.

use std::collections::BTreeSet;

use super::{Handle, names, tools};
use crate::model::{InstanceKey, ToolName};
use crate::snapshot::{Answer, CommandError, Detail, LogLine, Query, Reply, ToolView};
use crate::sys::clock;

const MAX_LOG_REPLY_LINES: usize = 2000;

pub async fn answer_query(supervisor: &Handle, query: Query) -> Answer {
    match query {
        Query::Logs { target, after } => logs(supervisor, &target, after.unwrap_or(0)).map(Reply::Logs),
        Query::Events(query) => supervisor.0.store.events(query).await.map(Reply::Events).map_err(CommandError::failed),
        Query::Detail { target } => detail(supervisor, &target).map(|detail| Reply::Detail(Box::new(detail))),
        Query::Tools { target } => tools::list(supervisor, &target).await.map(Reply::Tools),
        Query::Calls => Ok(Reply::Calls(supervisor.0.state.lock().policy.calls())),
        Query::History(query) => supervisor.answer_history(query).await.map(Reply::History),
        Query::Agents => Ok(Reply::Agents(supervisor.agents())),
    }
}

fn logs(supervisor: &Handle, target: &InstanceKey, after: u64) -> Result<Vec<LogLine>, CommandError> {
    let targets = names::instances(supervisor, target)?;
    let state = supervisor.0.state.lock();
    let mut logs: Vec<_> = targets.iter().filter_map(|(id, _)| Some(&state.resources.get(id)?.log)).collect();
    if target.scope.is_none() {
        logs.extend(state.last_logs.get(&target.server));
    }
    let mut lines: Vec<_> = logs.iter().flat_map(|log| log.tail(after, MAX_LOG_REPLY_LINES)).collect();
    lines.sort_unstable_by_key(|line| line.seq);
    Ok(lines.split_off(lines.len().saturating_sub(MAX_LOG_REPLY_LINES)))
}

fn detail(supervisor: &Handle, target: &InstanceKey) -> Result<Detail, CommandError> {
    let instances = names::instances(supervisor, target)?;
    let target = match instances.first() {
        Some((_, exact)) if target.scope.is_some() => exact,
        _ => target,
    };
    let now = clock::now();
    let state = supervisor.0.state.lock();
    let mut detail = state.policy.detail(now, target).unwrap_or_default();
    detail.latency = state.stats.latency(&detail.key, now);
    detail.tools = state.stats.tools(&detail.key);
    drop(state);
    let called: BTreeSet<_> = detail.tools.iter().map(|tool| tool.name.clone()).collect();
    let listed = supervisor.catalogs().tool_names(&detail.key).into_iter().map(ToolName::from);
    let uncalled = listed.filter(|name| !called.contains(name));
    detail.tools.extend(uncalled.map(|name| ToolView { name, ..ToolView::default() }));
    let settings = supervisor.settings(target).map(|server| server.describe());
    detail.settings = settings.into_iter().flatten().map(|(key, value)| (key.into(), value.into())).collect();
    Ok(detail)
}
