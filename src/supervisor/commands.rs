//! Carries out operators' commands. Each is answered when it is done, visible and on disk.

use std::time::Duration;

use chrono::Utc;
use futures_util::future::join_all;

use super::check::stand_in_place;
use super::state::State;
use super::{CallKind, Handle, names, tools};
use crate::config::{Place, Scope};
use crate::model::{Cause, InstanceKey, Refusal, ServerName, Text, ToolName, time, units};
use crate::policy::{CallId, Decision, InstanceId, Removal};
use crate::snapshot::{AgentHold, Answer, CommandError, Hold, Reply, ServerCommand};

/// The scope of the instance that a probe starts for a scoped server that has none.
const PROBE_SCOPE: &str = "(probe)";
const MAX_HELD_TOOLS: usize = 256;

pub(super) type Lines = Result<Vec<Text>, CommandError>;

/// Acts on the fleet in the name of one account.
pub struct Operator<'a> {
    pub(super) supervisor: &'a Handle,
    pub(super) by: Text,
}

impl<'a> Operator<'a> {
    pub fn new(supervisor: &'a Handle, by: Text) -> Self {
        Self { supervisor, by }
    }

    pub async fn execute(&self, command: ServerCommand) -> Answer {
        let lines = match command {
            ServerCommand::Probe { target } => self.probe(&target).await,
            ServerCommand::Trip { server, tool, reason, duration } => {
                self.trip(self.hold(server, tool, reason, duration))
            }
            ServerCommand::Reset { server, tool } => self.reset(&server, tool),
            ServerCommand::Evict { target, force } => self.remove(&target, Removal::Evict, force).await,
            ServerCommand::Restart { target, force } => self.remove(&target, Removal::Restart, force).await,
            ServerCommand::Drain { server, reason, duration } => {
                self.drain(self.hold(server, None, reason, duration)).await
            }
            ServerCommand::Cancel { call } => self.cancel(call),
            ServerCommand::TripAgent { agent, server, reason, duration } => {
                let hold = AgentHold { agent, server, reason, by: self.by.clone(), ..AgentHold::default() };
                self.supervisor.trip_agent(hold, duration)
            }
            ServerCommand::ResetAgent { agent, server } => {
                self.supervisor.reset_agent(agent, server.as_ref(), &self.by)
            }
            ServerCommand::Rollback { server, to, duration } => self.rollback(server, to, duration).await,
            ServerCommand::EndRollback { server } => self.end_rollback(&server),
            ServerCommand::Call(call) => {
                let output = tools::call(self.supervisor, call, self.by.clone()).await;
                // What the server answered matters more than a warning about the disk.
                let _ = self.supervisor.conclude(Ok(Vec::new())).await;
                return output.map(Reply::Called);
            }
        };
        self.supervisor.conclude(lines).await
    }

    fn hold(&self, server: ServerName, tool: Option<ToolName>, reason: Option<Text>, length: Option<Duration>) -> Hold {
        let at = Utc::now();
        let until = length.and_then(|length| time::after(at, length));
        let tool = tool.map(|given| names::tool(self.supervisor, &server, given));
        Hold {
            server,
            tool,
            by: self.by.clone(),
            reason: reason.filter(|reason| !reason.is_empty()),
            at,
            until,
            drained: false,
        }
    }

    fn trip(&self, mut hold: Hold) -> Lines {
        names::check_server(self.supervisor, &hold.server)?;
        let length = hold.until.and_then(|until| (until - hold.at).to_std().ok());
        let subject = subject(&hold.server, hold.tool.as_ref());
        let listed = names::listed_tools(self.supervisor, &hold.server);
        let unlisted = hold.tool.as_ref().filter(|tool| !listed.is_empty() && !listed.contains(tool));
        let warning = unlisted.map(|tool| format!("warning: {} lists no tool named {tool}", hold.server).into());
        self.supervisor.with(|state, now| {
            let holds = state.policy.holds();
            let of_server = || holds.iter().filter(|other| other.server == hold.server);
            let other_tools = of_server().filter(|other| other.tool.is_some() && other.tool != hold.tool);
            if hold.tool.is_some() && other_tools.count() >= MAX_HELD_TOOLS {
                return Err(CommandError::failed(format!(
                    "{MAX_HELD_TOOLS} of its tools are held; hold the whole server"
                )));
            }
            hold.drained |= hold.tool.is_none() && of_server().any(|other| other.drained);
            state.policy.trip(now, hold, now, length.map(|length| now + length));
            Ok(())
        })?;
        let end = how_long_held(length);
        Ok([format!("{subject} is held {end}").into()].into_iter().chain(warning).collect())
    }

    fn reset(&self, server: &ServerName, tool: Option<ToolName>) -> Lines {
        names::check_server(self.supervisor, server)?;
        let tool = tool.map(|given| names::tool(self.supervisor, server, given));
        self.supervisor.with(|state, now| {
            if tool.is_none() {
                reset_links(state, server);
            }
            state.policy.reset(now, server, tool.as_ref(), &self.by);
            state.reset_health(now, server, tool.as_ref(), &self.by);
        });
        Ok(vec![format!("{} is reset, and its breaker is closed", subject(server, tool.as_ref())).into()])
    }

    async fn drain(&self, hold: Hold) -> Lines {
        let target = InstanceKey::shared(hold.server.clone());
        let held = self.trip(Hold { drained: true, ..hold })?;
        Ok([held, self.remove(&target, Removal::Evict, false).await?].concat())
    }

    fn cancel(&self, call: u64) -> Lines {
        if self.supervisor.with(|state, now| state.policy.cancel(now, call, &self.by)) {
            return Ok(vec![format!("call {call} is cancelled").into()]);
        }
        Err(CommandError::failed(format!("call {call} is not in flight; `mcpwarden calls` lists those that are")))
    }

    async fn remove(&self, target: &InstanceKey, removal: Removal, force: bool) -> Lines {
        let targets = names::instances(self.supervisor, target)?;
        if targets.is_empty() {
            return Ok(vec![format!("{target} has no instance; one starts on an agent's first call").into()]);
        }
        self.remove_all(&targets, removal, force).await
    }

    async fn remove_all(&self, targets: &[(InstanceId, InstanceKey)], removal: Removal, force: bool) -> Lines {
        let remove_one = async |(id, key): &(InstanceId, InstanceKey)| {
            if removal == Removal::Restart
                && !force
                && let Some(result) = self.supervisor.restart_beside(*id, key, &self.by).await
            {
                let stays =
                    |cause: Cause| format!("did not start, so the old process still serves: {}", cause.in_full());
                return result.map(|()| "is restarted".into()).map_err(|cause| stays(cause).into());
            }
            let removing = self.supervisor.with(|state, now| state.policy.remove(now, *id, removal, force, &self.by));
            self.await_result(removing).await?;
            if removal == Removal::Evict {
                return Ok("is stopped".into());
            }
            self.supervisor
                .force_start(key, &Place::default())
                .await
                .map(|_| "is restarted".into())
                .map_err(start_failure)
        };
        summarise(targets.iter().map(|(_, key)| key), join_all(targets.iter().map(remove_one)).await)
    }

    /// Restarts a server and waits for its handshake. A scoped one that has no running instance is given one meanwhile.
    pub(super) async fn start_afresh(&self, server: &ServerName) -> Lines {
        let target = InstanceKey::shared(server.clone());
        let mut targets = names::instances(self.supervisor, &target)?;
        targets.retain(|(id, key)| key.scope.is_none() || !self.supervisor.0.state.lock().policy.is_stopped(*id));
        if !targets.is_empty() {
            return self.remove_all(&targets, Removal::Restart, false).await;
        }
        let key = InstanceKey { server: server.clone(), scope: Some(PROBE_SCOPE.into()) };
        let started = self.supervisor.force_start(&key, &stand_in_place(&self.supervisor.config(), None)).await;
        self.supervisor.with(|state, now| state.policy.retire(now, &key));
        summarise([&target], vec![started.map(|_| "starts".into()).map_err(start_failure)])
    }

    async fn probe(&self, target: &InstanceKey) -> Lines {
        let mut targets = names::instances(self.supervisor, target)?;
        let config = self.supervisor.config();
        let scoped = config.servers.get(target.server.as_str()).is_some_and(|server| server.scope != Scope::Shared);
        if scoped && target.scope.is_none() {
            // Probing a server does not start each instance that it ever had.
            let state = self.supervisor.0.state.lock();
            targets.retain(|(id, _)| !state.policy.is_stopped(*id));
        }
        if !targets.is_empty() {
            let place = Place::default();
            let probes = targets.iter().map(|(_, key)| self.probe_one(key, &place));
            return summarise(targets.iter().map(|(_, key)| key), join_all(probes).await);
        }
        let key = InstanceKey { server: target.server.clone(), scope: Some(PROBE_SCOPE.into()) };
        let result = self.probe_one(&key, &stand_in_place(&config, None)).await;
        self.supervisor.with(|state, now| state.policy.retire(now, &key));
        summarise([target], vec![result])
    }

    async fn probe_one(&self, key: &InstanceKey, place: &Place) -> Result<Text, Text> {
        self.supervisor.force_start(key, place).await.map_err(start_failure)?;
        let probing = self.supervisor.with(|state, now| state.policy.probe(now, state.policy.id(key)?, &self.by));
        let probed = self.await_result(probing).await?;
        let settings = self.supervisor.settings(key);
        let canary = settings.as_ref().and_then(|settings| settings.canary.as_ref());
        let Some(canary) = canary else { return Ok(probed) };
        let tool = ToolName::new(&canary.tool);
        match self.supervisor.send_canary(key, canary, CallKind::Forced).await {
            Ok(Ok(took)) => Ok(format!("{probed}; its canary {tool} passed in {}", units::duration(took)).into()),
            Ok(Err(error)) => {
                let words = error.text.map(|text| format!(": {}", text.for_operator())).unwrap_or_default();
                Err(format!("{probed}, but its canary {tool} failed: {}{words}", error.summary).into())
            }
            Err(refusal) => Err(format!("{probed}, but its canary {tool} has no result: {}", refusal.sentence).into()),
        }
    }

    /// The policy numbers an operator's request like a call, and decides it when the work is done.
    async fn await_result(&self, request: Option<CallId>) -> Result<Text, Text> {
        match self.supervisor.guard(request.ok_or("is gone")?).decision().await {
            (Decision::Finish(result), _) => result.map_err(|cause| cause.in_full()),
            _ => Err("is gone".into()),
        }
    }
}

/// A server that has asked for a rest gets no handshake, which would only add to its load.
fn reset_links(state: &State, server: &ServerName) {
    for (id, _) in state.policy.targets(&InstanceKey::shared(server.clone())) {
        let Some(link) = state.link(id) else { continue };
        if state.policy.may_need_new_session(id) && link.rest_left().is_none() {
            link.shake_hands_again();
        }
        link.end_rest();
    }
}

pub(super) fn how_long_held(length: Option<Duration>) -> String {
    length.map_or_else(|| "until it is reset".into(), |length| format!("for {}", units::duration(length)))
}

fn subject(server: &ServerName, tool: Option<&ToolName>) -> String {
    tool.map_or_else(|| server.to_string(), |tool| format!("the tool {tool} of {server}"))
}

fn start_failure(refusal: Refusal) -> Text {
    use crate::model::Reason::{NeedsAuth, Unavailable};
    let start_failed = refusal.reason == NeedsAuth || refusal.reason == Unavailable && refusal.retry_after_ms.is_some();
    let cause = match refusal.last_error {
        Some(error) if start_failed => error,
        _ => refusal.sentence,
    };
    format!("did not start: {cause}").into()
}

/// Gives a line for each instance. One failure fails the command.
fn summarise<'a>(targets: impl IntoIterator<Item = &'a InstanceKey>, results: Vec<Result<Text, Text>>) -> Lines {
    let failed = results.iter().any(Result::is_err);
    let line = |(key, result): (&InstanceKey, _)| match result {
        Ok(what) => Text::from(format!("{key} {what}")),
        Err(why) => Text::from(format!("{key}: {why}")),
    };
    let lines = targets.into_iter().zip(results).map(line).collect();
    if failed { Err(CommandError { lines, misuse: false }) } else { Ok(lines) }
}
