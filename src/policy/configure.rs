//! Creates and retires instances at boot, on a reload, on demand and after an upgrade.

use std::sync::Arc;

use super::instance::{Instance, Phase, Retirement};
use super::lifecycle::{AfterStop, PendingStop};
use super::{Context, InstanceId, Order, Policy, Reload, refusals};
use crate::config::{self, Caps, Config, Scope};
use crate::model::{InstanceKey, InstanceName, Moment, Reason, Refusal, ServerName};
use crate::snapshot::EvictionReason;

/// At this many instances, a new one replaces the one that has been stopped longest. If none is stopped, it is refused
/// as `fleet_full`.
pub const MAX_INSTANCES: usize = 8192;

impl Policy {
    /// Puts a config in force as it is, with nothing to fall back on.
    pub fn configure(&mut self, now: Moment, config: &Config, caps: Caps) {
        self.reload(now, config, caps, &Reload::default());
    }

    /// Puts a config in force, and touches only the instances whose settings it changes.
    pub fn reload(&mut self, now: Moment, config: &Config, caps: Caps, reload: &Reload) {
        self.cx.now = now;
        self.choose_fallbacks(config, reload);
        self.last_stops.retain(|name, _| self.servers.get(name) == config.servers.get(name.as_str()));
        self.set_bounds(config, caps);
        for id in self.instances.keys().copied().collect::<Vec<_>>() {
            self.update_without_plan(id, |instance, cx| instance.reconfigure(cx, config, reload));
        }
        self.create_shared(config);
        self.cx.fleet_changed = true;
        self.replan();
    }

    /// Gives each shared server its one instance, if it has none yet.
    fn create_shared(&mut self, config: &Config) {
        for (name, settings) in config.servers.iter().filter(|(_, settings)| settings.scope == Scope::Shared) {
            let key = InstanceKey::shared(&**name);
            if !self.ids.contains_key(&key) {
                let id = self.create(key, settings.clone());
                self.update_without_plan(id, Instance::boot);
            }
        }
    }

    fn set_bounds(&mut self, config: &Config, caps: Caps) {
        self.caps = caps;
        self.server_memory = config.fleet.server_memory;
        self.cx.queue_timeout = config.fleet.queue_timeout;
        self.servers =
            config.servers.iter().map(|(name, settings)| (ServerName::new(name), settings.clone())).collect();
        self.forget_unconfigured_packages();
        self.set_agent_limits(config);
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
            let stopped = stopped.filter(|instance| instance.waiting_calls() == 0);
            let oldest = stopped.min_by_key(|instance| instance.since).map(|instance| instance.id);
            let oldest =
                oldest.ok_or_else(|| refuse(Reason::FleetFull, "cannot have another instance on this host"))?;
            self.update_without_plan(oldest, |instance, _| instance.retired = Some(Retirement::Unneeded));
        }
        Ok(self.create(key.clone(), settings))
    }

    pub fn is_configured(&self, server: &ServerName) -> bool {
        self.servers.contains_key(server)
    }

    /// Stops the instances that are private to an agent.
    pub fn agent_left(&mut self, now: Moment, scope: &InstanceName) {
        let private = self.servers.iter().filter(|(_, settings)| settings.scope == Scope::Client);
        let keys = private.map(|(server, _)| InstanceKey { server: server.clone(), scope: Some(scope.clone()) });
        keys.collect::<Vec<_>>().iter().for_each(|key| self.retire(now, key));
    }

    /// Stops and forgets a scoped instance whose only user is gone.
    pub fn retire(&mut self, now: Moment, key: &InstanceKey) {
        self.update_all(now, key, |instance, _| {
            instance.retired.get_or_insert(Retirement::Unneeded);
            instance.work.leases.take_all();
            instance.request_stop(PendingStop::eviction(EvictionReason::AgentLeft, "its agent left"));
        });
    }

    /// Restarts a private instance that has served no call, and so has no state to lose.
    pub fn restart_unused(&mut self, now: Moment, key: &InstanceKey, why: &str) {
        self.update_all(now, key, |instance, _| {
            if instance.is_unused_private() && instance.alive() {
                instance.request_stop(PendingStop::Restart { detail: why.into(), by: None });
            }
        });
    }

    /// Ends every call and stops every instance. Nothing starts afterwards.
    pub fn shut_down(&mut self, now: Moment) {
        self.cx.now = now;
        self.cx.shutting_down = true;
        for id in self.instances.keys().copied().collect::<Vec<_>>() {
            self.update_without_plan(id, |instance, cx| instance.stop_unwanted(cx, "the supervisor is stopping"));
        }
        self.replan();
    }

    /// Rebuilds what a saved state leaves out, and has each instance carry on.
    pub(super) fn rebuild(&mut self, now: Moment, config: &Config, caps: Caps, kept_link: impl Fn(InstanceId) -> bool) {
        self.cx.awaiting_leases = true;
        self.cx.now = now;
        self.set_bounds(config, caps);
        self.ids = self.instances.values().map(|instance| (instance.key.clone(), instance.id)).collect();
        for id in self.instances.keys().copied().collect::<Vec<_>>() {
            self.note_installed(id);
            self.update_without_plan(id, |instance, cx| {
                // The first release could save an instance under a redacted name, which no call can reach.
                if !config.servers.contains_key(instance.key.server.as_str()) {
                    instance.reconfigure(cx, config, &Reload::default());
                }
                instance.redo_interrupted(cx, kept_link(id));
            });
        }
        self.create_shared(config);
    }

    /// Lets a restored policy stop and evict instances again, now that their leases are back. It does no harm after a boot.
    pub fn resume(&mut self, now: Moment) {
        self.cx.now = now;
        self.cx.awaiting_leases = false;
        for id in self.instances.keys().copied().collect::<Vec<_>>() {
            self.update_without_plan(id, |_, _| {});
        }
        self.cx.fleet_changed = true;
        self.replan();
    }
}

impl Instance {
    /// Starts an eager instance, unless an operator has drained it.
    fn boot(&mut self, cx: &mut Context) {
        let hold = cx.holds.covering(&self.key.server, None).filter(|held| held.ends.is_none_or(|ends| cx.now < ends));
        match self.phase {
            _ if !self.eager() || hold.is_some_and(|held| held.hold.drained) => {}
            Phase::Stopped | Phase::Failed { retry_at: None } | Phase::NeedsAuth { retry_at: None } => self.enqueue(cx),
            Phase::Stopping(AfterStop::StayStopped) => self.phase = Phase::Stopping(AfterStop::Start),
            _ => {}
        }
    }

    fn reconfigure(&mut self, cx: &mut Context, config: &Config, reload: &Reload) {
        let fits_key = |new: &&Arc<config::Server>| (new.scope == Scope::Shared) == self.key.scope.is_none();
        let new = config.servers.get(self.key.server.as_str()).filter(fits_key);
        let Some(new) = new.filter(|new| new.scope == self.settings.scope) else {
            self.retired = Some(Retirement::Unconfigured);
            return self.stop_unwanted(cx, "the config no longer has it");
        };
        let old = std::mem::replace(&mut self.settings, new.clone());
        let before = std::mem::replace(&mut self.change.wanted, new.clone());
        let returned = self.retired.take_if(|why| *why == Retirement::Unconfigured).is_some();
        let was_eager = old.enabled && old.start == config::Start::Eager && !returned;
        if !new.enabled {
            return self.stop_unwanted(cx, "it is disabled in the config");
        }
        if old.breaker.per != new.breaker.per {
            self.breakers.tools.clear();
        }
        if returned || !old.enabled {
            self.pending_stop.take_if(|pending_stop| matches!(pending_stop, PendingStop::Unwanted(_)));
            self.relaunch(cx);
        } else {
            self.take_up_settings(cx, &old, &before, reload);
        }
        if !was_eager {
            self.boot(cx);
        }
    }

    /// Forgets what was learnt of the old command, address or packages, since it says nothing of the new ones.
    pub(super) fn clear_record(&mut self, cx: &mut Context, why: &str) {
        let now = cx.now;
        self.change_breakers(cx, None, |_, breaker| breaker.close(now, why.into()));
        self.budget = Default::default();
        self.rate_limited_until = None;
        self.size.known = None;
        self.history.last_error = None;
    }

    /// Restarts with a clean record, unless it is stopped.
    pub(super) fn relaunch(&mut self, cx: &mut Context) {
        self.clear_record(cx, "its launch settings changed");
        match self.phase {
            Phase::Stopped | Phase::Stopping(AfterStop::StayStopped) => {}
            Phase::Queued { .. } => self.enqueue(cx),
            _ => self.request_stop(PendingStop::Restart { detail: "its launch settings changed".into(), by: None }),
        }
    }

    /// Begins again whatever was under way, since it ended with the old binary's tasks.
    fn redo_interrupted(&mut self, cx: &mut Context, kept_link: bool) {
        self.breakers.tools.values_mut().chain([&mut self.breakers.server]).for_each(|breaker| breaker.forget_trials());
        self.redo_interrupted_change(cx);
        match self.phase {
            Phase::Ready if kept_link => {}
            Phase::Ready | Phase::Reconnecting { .. } if self.over_network() => self.relink(cx),
            Phase::Stopping(_) => self.order(cx, Order::Stop),
            Phase::Queued { .. } => self.enqueue(cx),
            _ if self.alive() => self.stop(cx, AfterStop::Start),
            _ => {}
        }
    }
}
