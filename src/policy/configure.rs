//! Which instances exist: at boot, on a reload, on demand and after an upgrade.

use std::sync::Arc;

use super::instance::{Instance, Phase, Retirement};
use super::lifecycle::{Departure, Then};
use super::{Context, InstanceId, Order, Policy, refusals};
use crate::config::{self, Caps, Config, Scope};
use crate::model::{InstanceKey, InstanceName, Moment, Reason, Refusal, ServerName};
use crate::snapshot::EvictionReason;

/// Past this, and once the stopped ones are forgotten, a new instance is refused as `fleet_full`.
pub const MAX_INSTANCES: usize = 8192;

impl Policy {
    /// Puts a config in force, and touches only the instances whose settings it changes.
    pub fn configure(&mut self, now: Moment, config: &Config, caps: Caps) {
        self.cx.now = now;
        self.epitaphs.retain(|name, _| self.servers.get(name) == config.servers.get(name.as_str()));
        self.set_bounds(config, caps);
        for id in self.instances.keys().copied().collect::<Vec<_>>() {
            self.touch(id, |instance, cx| instance.reconfigure(cx, config));
        }
        for (name, settings) in config.servers.iter().filter(|(_, settings)| settings.scope == Scope::Shared) {
            let key = InstanceKey::shared(&**name);
            if !self.ids.contains_key(&key) {
                let id = self.create(key, settings.clone());
                self.touch(id, Instance::boot);
            }
        }
        self.cx.fleet_changed = true;
        self.replan();
    }

    fn set_bounds(&mut self, config: &Config, caps: Caps) {
        (self.caps, self.server_memory) = (caps, config.fleet.server_memory);
        self.cx.queue_timeout = config.fleet.queue_timeout;
        self.servers =
            config.servers.iter().map(|(name, settings)| (ServerName::new(name), settings.clone())).collect();
    }

    fn create(&mut self, key: InstanceKey, settings: Arc<config::Server>) -> InstanceId {
        let id = InstanceId(self.cx.next_number());
        let mut instance = Instance::new(id, key.clone(), settings, self.cx.now);
        let server = InstanceKey::shared(key.server.clone());
        instance.size.known = self.matching(&server).filter_map(|sibling| sibling.size.known).max();
        self.instances.insert(id, instance);
        self.ids.insert(key, id);
        id
    }

    pub(super) fn find_or_create(&mut self, key: &InstanceKey) -> Result<InstanceId, Refusal> {
        if let Some(&id) = self.ids.get(key) {
            return Ok(id);
        }
        let name = &key.server;
        let refuse = |reason, what| refusals::unknown(key, reason, what);
        let settings =
            self.servers.get(name).cloned().ok_or_else(|| refuse(Reason::Unavailable, "is not configured"))?;
        if (settings.scope == Scope::Shared) != key.scope.is_none() {
            return Err(refuse(Reason::Unavailable, "has changed its scope; call it again"));
        }
        if self.instances.len() >= MAX_INSTANCES {
            let stopped = self.instances.values().filter(|one| one.phase == Phase::Stopped && one.key.scope.is_some());
            let oldest = stopped.min_by_key(|instance| instance.since).map(|instance| instance.id);
            let oldest =
                oldest.ok_or_else(|| refuse(Reason::FleetFull, "cannot have another instance on this host"))?;
            self.touch(oldest, |instance, _| instance.retired = Some(Retirement::Unneeded));
        }
        Ok(self.create(key.clone(), settings))
    }

    /// Stops the instances that are private to an agent.
    pub fn agent_left(&mut self, now: Moment, scope: &InstanceName) {
        let private = self.servers.iter().filter(|(_, settings)| settings.scope == Scope::Client);
        let keys = private.map(|(server, _)| InstanceKey { server: server.clone(), scope: Some(scope.clone()) });
        keys.collect::<Vec<_>>().iter().for_each(|key| self.retire(now, key));
    }

    /// Stops and forgets a scoped instance whose only user is gone.
    pub fn retire(&mut self, now: Moment, key: &InstanceKey) {
        self.visit_all(now, key, |instance, _| {
            instance.retired.get_or_insert(Retirement::Unneeded);
            instance.work.leases.take_all();
            instance.depart(Departure::eviction(EvictionReason::AgentLeft, "its agent left"));
        });
    }

    pub fn shut_down(&mut self, now: Moment) {
        (self.cx.now, self.cx.shutting_down) = (now, true);
        for id in self.instances.keys().copied().collect::<Vec<_>>() {
            self.touch(id, |instance, cx| instance.dismiss(cx, "the supervisor is stopping"));
        }
        self.replan();
    }

    /// Carries on from a state that was deserialised. `config` is the one that was in force when it was saved.
    pub fn resume(&mut self, now: Moment, config: &Config, caps: Caps, kept_link: impl Fn(InstanceId) -> bool) {
        self.cx.now = now;
        self.set_bounds(config, caps);
        self.ids = self.instances.values().map(|instance| (instance.key.clone(), instance.id)).collect();
        for id in self.instances.keys().copied().collect::<Vec<_>>() {
            self.touch(id, |instance, cx| {
                instance.settings = config.servers.get(instance.key.server.as_str()).cloned().unwrap_or_default();
                instance.resume(cx, kept_link(id));
            });
        }
        self.cx.fleet_changed = true;
        self.replan();
    }
}

impl Instance {
    fn boot(&mut self, cx: &mut Context) {
        let hold = cx.holds.covering(&self.key.server, None).filter(|held| held.ends.is_none_or(|ends| cx.now < ends));
        match self.phase {
            _ if !self.eager() || hold.is_some_and(|held| held.hold.drained) => {}
            Phase::Stopped | Phase::Failed { retry_at: None } | Phase::NeedsAuth { retry_at: None } => self.enqueue(cx),
            Phase::Stopping(Then::Rest) => self.phase = Phase::Stopping(Then::Start),
            _ => {}
        }
    }

    fn reconfigure(&mut self, cx: &mut Context, config: &Config) {
        let fits_key = |new: &&Arc<config::Server>| (new.scope == Scope::Shared) == self.key.scope.is_none();
        let new = config.servers.get(self.key.server.as_str()).filter(fits_key);
        let Some(new) = new.filter(|new| new.scope == self.settings.scope) else {
            self.retired = Some(Retirement::Unconfigured);
            return self.dismiss(cx, "the config no longer has it");
        };
        let old = std::mem::replace(&mut self.settings, new.clone());
        let returned = self.retired.take_if(|why| *why == Retirement::Unconfigured).is_some();
        let was_eager = old.enabled && old.start == config::Start::Eager && !returned;
        if !new.enabled {
            return self.dismiss(cx, "it is disabled in the config");
        }
        if old.breaker.per != new.breaker.per {
            self.breakers.tools.clear();
        }
        if old.launch != new.launch || returned || !old.enabled {
            self.departure.take_if(|departure| matches!(departure, Departure::Dismissed(_)));
            self.relaunch(cx);
        }
        if !was_eager {
            self.boot(cx);
        }
    }

    /// What was learnt of the old command or address says nothing of the new one.
    fn relaunch(&mut self, cx: &mut Context) {
        let now = cx.now;
        self.move_breakers(cx, None, |_, breaker| breaker.close(now, "its launch settings changed".into()));
        (self.budget, self.rate_limited_until, self.size.known) = (Default::default(), None, None);
        self.history.last_error = None;
        match self.phase {
            Phase::Stopped | Phase::Stopping(Then::Rest) => {}
            Phase::Queued { .. } => self.enqueue(cx),
            _ => self.depart(Departure::Restart { detail: "its launch settings changed".into(), by: None }),
        }
    }

    /// Whatever was under way died with the old binary's tasks, and is begun again.
    fn resume(&mut self, cx: &mut Context, kept_link: bool) {
        self.breakers.tools.values_mut().chain([&mut self.breakers.server]).for_each(|breaker| breaker.forget_trials());
        match self.phase {
            Phase::Ready if kept_link => {}
            Phase::Ready | Phase::Reconnecting { .. } if self.over_network() => self.relink(cx),
            Phase::Stopping(_) => self.order(cx, Order::Stop),
            Phase::Queued { .. } => self.enqueue(cx),
            _ if self.alive() => self.stop(cx, Then::Start),
            _ => {}
        }
    }
}
