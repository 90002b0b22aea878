//! Answers operators' questions.

use std::collections::BTreeSet;

use super::Handle;
use crate::clock;
use crate::snapshot::{AgentView, Answer, Command, Detail, Failure, InstanceKey, LogLine, Reply, Text, ToolView};

const MAX_LOG_REPLY_LINES: usize = 2000;

impl Handle {
    pub(super) async fn query(&self, command: Command) -> Answer {
        match command {
            Command::Logs { target, after } => self.logs(&target, after.unwrap_or(0)).map(Reply::Logs),
            Command::Events(query) => self.0.store.events(query).await.map(Reply::Events).map_err(Failure::failed),
            Command::Detail { target } => self.detail(&target).map(|detail| Reply::Detail(Box::new(detail))),
            Command::Calls => Ok(Reply::Calls(self.0.state.lock().policy.calls())),
            Command::Agents => Ok(Reply::Agents(self.agents())),
            _ => Err(Failure::failed("this supervisor does not take that command")),
        }
    }

    fn logs(&self, target: &InstanceKey, after: u64) -> Result<Vec<LogLine>, Failure> {
        let targets = self.targets(target)?;
        let state = self.0.state.lock();
        let logs = targets.iter().filter_map(|(id, _)| Some(&state.runners.get(id)?.log));
        let logs = logs.chain(state.last_logs.get(&target.server).filter(|_| target.scope.is_none()));
        let mut lines: Vec<_> = logs.flat_map(|log| log.tail(after, MAX_LOG_REPLY_LINES)).collect();
        lines.sort_unstable_by_key(|line| line.seq);
        Ok(lines.split_off(lines.len().saturating_sub(MAX_LOG_REPLY_LINES)))
    }

    fn detail(&self, target: &InstanceKey) -> Result<Detail, Failure> {
        self.targets(target)?;
        let (now, state) = (clock::now(), self.0.state.lock());
        let mut detail = state.policy.detail(now, target).unwrap_or_default();
        (detail.latency, detail.tools) = (state.stats.latency(&detail.key, now), state.stats.tools(&detail.key));
        drop(state);
        let called: BTreeSet<_> = detail.tools.iter().map(|tool| tool.name.clone()).collect();
        let listed = self.catalogs().tool_names(&detail.key).into_iter().map(Text::from);
        let uncalled = listed.filter(|name| !called.contains(name));
        detail.tools.extend(uncalled.map(|name| ToolView { name, ..ToolView::default() }));
        let settings = self.config().servers.get(target.server.as_str()).map(|server| server.describe());
        detail.settings = settings.into_iter().flatten().map(|(key, value)| (key.into(), value.into())).collect();
        Ok(detail)
    }

    fn agents(&self) -> Vec<AgentView> {
        let state = self.0.state.lock();
        let mut agents = state.stats.agents();
        for call in state.policy.calls().into_iter().filter(|call| !call.agent.is_empty()) {
            match agents.iter_mut().find(|agent| agent.name == call.agent) {
                Some(agent) => agent.in_flight += 1,
                None => agents.push(AgentView {
                    name: call.agent,
                    in_flight: 1,
                    last_seen: Some(call.began),
                    servers: vec![call.instance.server],
                    ..AgentView::default()
                }),
            }
        }
        agents
    }
}
