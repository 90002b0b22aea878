//! Carries out operators' commands. Each is answered when it is done, visible and on disk.

use std::time::Duration;

use chrono::Utc;
use futures_util::future::join_all;

use super::Handle;
use super::trial::trial_place;
use crate::config::{Place, Scope, no_such_server};
use crate::policy::{Decision, InstanceId, Removal, Ticket};
use crate::snapshot::{Answer, Command, Failure, Hold, InstanceKey, Refusal, Reply, Text, units};
use crate::upstream::Link;

/// The scope of the instance that a probe starts for a scoped server that has none.
const PROBE_SCOPE: &str = "(probe)";
const MAX_HELD_TOOLS: usize = 256;

type Lines = Result<Vec<Text>, Failure>;

impl Handle {
    /// `Reload`, `Stop`, `Upgrade` and `Check` are the daemon's.
    pub async fn execute(&self, command: Command, by: Text) -> Answer {
        let lines = match command {
            Command::Probe { target } => self.probe(&target, &by).await,
            Command::Trip { server, tool, reason, duration } => self.trip(hold(server, tool, reason, duration, by)),
            Command::Reset { server, tool } => self.reset(&server, tool.as_ref(), &by),
            Command::Evict { target, force } => self.remove(&target, Removal::Evict, force, &by).await,
            Command::Restart { target, force } => self.remove(&target, Removal::Restart, force, &by).await,
            Command::Drain { server, reason, duration } => self.drain(hold(server, None, reason, duration, by)).await,
            Command::Cancel { call } => self.cancel(call, &by),
            query => return self.query(query).await,
        };
        self.conclude(lines).await
    }

    pub async fn conclude(&self, lines: Lines) -> Answer {
        let stored = self.make_durable().await;
        self.publish();
        let warning =
            stored.err().map(|problem| format!("warning: this is in force, but not on disk: {problem}").into());
        Ok(Reply::Done(lines?.into_iter().chain(warning).collect()))
    }

    pub(super) fn check_name(&self, server: &Text) -> Result<(), Failure> {
        let config = self.config();
        if config.servers.contains_key(server.as_str()) {
            return Ok(());
        }
        Err(Failure::misuse(no_such_server(server, config.servers.keys().map(|name| &**name))))
    }

    pub(super) fn targets(&self, target: &InstanceKey) -> Result<Vec<(InstanceId, InstanceKey)>, Failure> {
        self.check_name(&target.server)?;
        let targets = self.0.state.lock().policy.targets(target);
        if targets.is_empty() && target.scope.is_some() {
            return Err(Failure::misuse(format!("there is no instance {target}; `mcpwarden status` lists them")));
        }
        Ok(targets)
    }

    fn trip(&self, mut hold: Hold) -> Lines {
        self.check_name(&hold.server)?;
        let length = hold.until.and_then(|until| (until - hold.at).to_std().ok());
        let subject = subject(&hold.server, hold.tool.as_ref());
        let listed = self.catalogs().tool_names(&InstanceKey::shared(hold.server.clone()));
        let unlisted = hold.tool.as_ref().filter(|tool| !listed.is_empty() && !listed.contains(&tool.to_string()));
        let warning = unlisted.map(|tool| format!("warning: {} lists no tool named {tool}", hold.server).into());
        self.with(|state, now| {
            let holds = state.policy.holds();
            let of_server = || holds.iter().filter(|other| other.server == hold.server);
            let other_tools = of_server().filter(|other| other.tool.is_some() && other.tool != hold.tool);
            if hold.tool.is_some() && other_tools.count() >= MAX_HELD_TOOLS {
                return Err(Failure::failed(format!("{MAX_HELD_TOOLS} of its tools are held; hold the whole server")));
            }
            hold.drained |= hold.tool.is_none() && of_server().any(|other| other.drained);
            state.policy.trip(now, hold, now, length.map(|length| now + length));
            Ok(())
        })?;
        let end =
            length.map_or_else(|| "until it is reset".into(), |length| format!("for {}", units::duration(length)));
        Ok([format!("{subject} is held {end}").into()].into_iter().chain(warning).collect())
    }

    fn reset(&self, server: &Text, tool: Option<&Text>, by: &Text) -> Lines {
        self.check_name(server)?;
        self.with(|state, now| {
            state.policy.reset(now, server, tool, by);
            let is_reset = |key: &InstanceKey| tool.is_none() && key.server == *server;
            let runners = state.runners.values().filter(|it| it.life.as_ref().is_some_and(|(_, key)| is_reset(key)));
            runners.flat_map(|runner| &runner.link).for_each(Link::end_rest);
        });
        Ok(vec![format!("{} is reset, and its breaker is closed", subject(server, tool)).into()])
    }

    async fn drain(&self, hold: Hold) -> Lines {
        let (target, by) = (InstanceKey::shared(hold.server.clone()), hold.by.clone());
        let held = self.trip(Hold { drained: true, ..hold })?;
        Ok([held, self.remove(&target, Removal::Evict, false, &by).await?].concat())
    }

    fn cancel(&self, call: u64, by: &Text) -> Lines {
        match self.with(|state, now| state.policy.cancel(now, call, by)) {
            true => Ok(vec![format!("call {call} is cancelled").into()]),
            false => {
                Err(Failure::failed(format!("call {call} is not in flight; `mcpwarden calls` lists those that are")))
            }
        }
    }

    async fn remove(&self, target: &InstanceKey, removal: Removal, force: bool, by: &Text) -> Lines {
        let targets = self.targets(target)?;
        if targets.is_empty() {
            return Ok(vec![format!("{target} has no instance; one starts on an agent's first call").into()]);
        }
        let remove_one = async |(id, key): &(InstanceId, InstanceKey)| {
            self.errand(self.with(|state, now| state.policy.remove(now, *id, removal, force, by))).await?;
            if removal == Removal::Evict {
                return Ok("is stopped".into());
            }
            self.force_start(key, &Place::default()).await.map(|_| "is restarted".into()).map_err(start_failure)
        };
        summarise(&targets, join_all(targets.iter().map(remove_one)).await)
    }

    async fn probe(&self, target: &InstanceKey, by: &Text) -> Lines {
        let (mut targets, config) = (self.targets(target)?, self.config());
        let scoped = config.servers.get(target.server.as_str()).is_some_and(|server| server.scope != Scope::Shared);
        if scoped && target.scope.is_none() {
            // Probing a server does not start each instance that it ever had.
            let state = self.0.state.lock();
            targets.retain(|(id, _)| !state.policy.is_stopped(*id));
        }
        if !targets.is_empty() {
            let place = Place::default();
            let probes = targets.iter().map(|(_, key)| self.probe_one(key, &place, by));
            return summarise(&targets, join_all(probes).await);
        }
        let key = InstanceKey { server: target.server.clone(), scope: Some(PROBE_SCOPE.into()) };
        let result = self.probe_one(&key, &trial_place(&config, None), by).await;
        self.with(|state, now| state.policy.retire(now, &key));
        summarise(&[((), target.clone())], vec![result])
    }

    async fn probe_one(&self, key: &InstanceKey, place: &Place, by: &Text) -> Result<Text, Text> {
        self.force_start(key, place).await.map_err(start_failure)?;
        self.errand(self.with(|state, now| state.policy.probe(now, state.policy.id(key)?, by))).await
    }

    async fn errand(&self, ticket: Option<Ticket>) -> Result<Text, Text> {
        match self.claim(ticket.ok_or("is gone")?).decision().await {
            (Decision::Finish(result), _) => result,
            _ => Err("is gone".into()),
        }
    }
}

fn hold(server: Text, tool: Option<Text>, reason: Option<Text>, length: Option<Duration>, by: Text) -> Hold {
    let at = Utc::now();
    let until = length.and_then(|length| at.checked_add_signed(chrono::TimeDelta::from_std(length).ok()?));
    Hold { server, tool, by, reason: reason.filter(|reason| !reason.is_empty()), at, until, drained: false }
}

fn subject(server: &Text, tool: Option<&Text>) -> String {
    tool.map_or_else(|| server.to_string(), |tool| format!("the tool {tool} of {server}"))
}

fn start_failure(refusal: Refusal) -> Text {
    use crate::snapshot::Reason::{NeedsAuth, Unavailable};
    let cause = refusal
        .last_error
        .filter(|_| refusal.reason == NeedsAuth || refusal.reason == Unavailable && refusal.retry_after_ms.is_some());
    format!("did not start: {}", cause.unwrap_or(refusal.sentence)).into()
}

/// A line for each instance. One failure fails the command.
fn summarise<Id>(targets: &[(Id, InstanceKey)], results: Vec<Result<Text, Text>>) -> Lines {
    let failed = results.iter().any(Result::is_err);
    let line = |((_, key), result): (&(Id, InstanceKey), _)| match result {
        Ok(what) => Text::from(format!("{key} {what}")),
        Err(why) => Text::from(format!("{key}: {why}")),
    };
    let lines = targets.iter().zip(results).map(line).collect();
    if failed { Err(Failure { lines, misuse: false }) } else { Ok(lines) }
}
