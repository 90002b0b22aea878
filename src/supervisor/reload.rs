//! Puts a new config in force, and waits for the verdicts on the servers whose launch it changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::rollout::VERDICT_POLL;
use super::state::State;
use super::{Handle, caps};
use crate::config::{Config, Files, Place, Server};
use crate::model::{InstanceKey, ServerName, Text, time, units};
use crate::policy::{FallbackStage, InstanceId, Reload};
use crate::snapshot::CommandError;

/// A trial that takes longer goes on without its operator.
const VERDICT_WAIT: Duration = Duration::from_secs(60);

/// The instances whose `env_file` or `${file:}` values are no longer those that they were started with.
#[derive(Default)]
pub struct ChangedFiles(BTreeMap<InstanceId, ServerName>);

impl ChangedFiles {
    pub(super) fn has(&self, server: &ServerName) -> bool {
        self.0.values().any(|other| other == server)
    }
}

/// The servers that a reload is proving, and the config that it gave them.
pub struct Trials {
    servers: Vec<ServerName>,
    config: Arc<Config>,
}

impl State {
    /// Gives the files to resolve a start from. Any that is not among them is read afresh.
    pub fn files_for_start(&self, server: &ServerName) -> Files {
        let is_rolled_back = self.policy.fallback(server).is_some_and(|one| one.stage == FallbackStage::RolledBack);
        let old = if is_rolled_back { self.old_files.get(server) } else { None };
        old.cloned().unwrap_or_default()
    }

    /// The catalog of a server that was rolled back was made with its old settings, and is stored as such.
    pub fn rolled_back_digests(&self) -> BTreeMap<String, u32> {
        let digest = |server: ServerName| {
            let fallback = self.policy.fallback(&server).filter(|one| one.stage == FallbackStage::RolledBack)?;
            Some((server.as_str().to_owned(), fallback.old.launch.digest()))
        };
        self.policy.servers_with_fallback().into_iter().filter_map(digest).collect()
    }

    /// Old values are secrets, and are kept no longer than they may be needed.
    pub fn forget_unneeded_files(&mut self) {
        self.old_files.retain(|server, _| self.policy.fallback(server).is_some());
    }

    /// Remembers the files that the serving instances of each server on trial were started from.
    fn keep_old_files(&mut self, serving: &[InstanceId]) {
        for server in self.policy.servers_with_fallback() {
            let instances = self.policy.targets(&InstanceKey::shared(server.clone()));
            let ids = instances.iter().map(|(id, _)| id).filter(|id| serving.contains(id));
            let files = ids.filter_map(|id| self.resources.get(id)?.files.clone()).flat_map(|files| files.0).collect();
            self.old_files.entry(server).or_insert(Files(files));
        }
        self.forget_unneeded_files();
    }

    /// The instances that run now, or have settings to fall back on, go on using their catalogs.
    fn may_keep_running(&self, server: &ServerName) -> bool {
        self.policy.fallback(server).is_some() || self.policy.is_on_trial(&InstanceKey::shared(server.clone()))
    }
}

impl Handle {
    /// Reads the files of every instance that a reload might restart for them. This blocks.
    pub fn changed_files(&self) -> ChangedFiles {
        let mut starts: Vec<(InstanceId, ServerName, Arc<Server>, Place, Files)> = Vec::new();
        let state = self.0.state.lock();
        for (id, resources) in &state.resources {
            let (Some((_, key)), Some(files)) = (&resources.life, &resources.files) else { continue };
            let matters = state.policy.is_running_or_starting(*id)
                || state.policy.has_failed_to_start(*id)
                || state.policy.fallback(&key.server).is_some();
            if matters && !files.0.is_empty() {
                let place = resources.place.clone().unwrap_or_default();
                starts.push((*id, key.server.clone(), resources.settings.clone(), place, files.clone()));
            }
        }
        drop(state);
        starts.retain(|(_, _, settings, place, files)| settings.launch.has_changed_since(place, files));
        ChangedFiles(starts.into_iter().map(|(id, server, ..)| (id, server)).collect())
    }

    /// Puts a new config in force. With `force`, new settings stay whether they start or not.
    pub fn reconfigure(&self, config: Arc<Config>, changed: &ChangedFiles, force: bool, by: Text) -> Trials {
        *self.0.config_secrets.lock() = config.hold_secrets();
        self.0.store.set_limits(config.history);
        let (old, caps) = (self.0.config.send_replace(config.clone()), caps(&config));
        let reload = Reload { proves: !force, by: Some(by), changed_files: changed.0.keys().copied().collect() };
        let (kept, trials) = self.with(|state, now| {
            state.adopt_settings(&old, &config);
            state.health.configure(now, &config);
            let serving: Vec<_> = state.resources.keys().copied().filter(|id| state.policy.is_serving(*id)).collect();
            let mut kept = BTreeSet::from_iter(state.policy.servers_with_fallback());
            // Once new settings have passed, it is their files that a later change goes back to.
            let is_unproved = |one: &crate::policy::Fallback| one.stage != FallbackStage::Proved;
            state.old_files.retain(|server, _| state.policy.fallback(server).is_some_and(is_unproved));
            state.policy.reload(now, &config, caps, &reload);
            state.keep_old_files(&serving);
            let names = config.servers.keys().map(ServerName::new);
            kept.retain(|server| config.servers.contains_key(server.as_str()));
            kept.extend(names.filter(|server| state.may_keep_running(server)));
            (kept, state.policy.servers_with_fallback())
        });
        self.forget_outdated_catalogs(&old, &config, &kept);
        self.forget_unconfigured_good_starts(&config);
        Trials { servers: trials, config }
    }

    /// A server that may go on running keeps its catalog, which its next handshake brings up to date.
    fn forget_outdated_catalogs(&self, old: &Config, new: &Config, kept: &BTreeSet<ServerName>) {
        for (name, server) in &old.servers {
            if new.servers.get(name).is_some_and(|new| new.launch == server.launch) {
                continue;
            }
            let state = self.0.state.lock();
            let instances = state.policy.targets(&InstanceKey::shared(&**name));
            let (running, stopped): (Vec<_>, Vec<_>) =
                instances.into_iter().partition(|(id, _)| state.policy.is_running_or_starting(*id));
            drop(state);
            if kept.contains(&ServerName::new(name)) && !running.is_empty() {
                stopped.iter().for_each(|(_, key)| self.catalogs().forget_instance(key));
            } else {
                self.catalogs().forget_server(name);
            }
        }
    }

    /// Waits for the trials, and adds their verdicts to what the reload has said. One rollback fails the command.
    pub async fn await_verdicts(&self, trials: Trials, mut lines: Vec<Text>) -> Result<Vec<Text>, CommandError> {
        let targets: Vec<_> = trials.servers.iter().cloned().map(InstanceKey::shared).collect();
        let all_ended = async {
            while targets.iter().any(|target| self.0.state.lock().policy.is_on_trial(target)) {
                sleep(VERDICT_POLL).await;
            }
        };
        let _ = timeout(VERDICT_WAIT, all_ended).await;
        let config = self.config();
        let state = self.0.state.lock();
        let verdict = |target: &InstanceKey| {
            let server = &target.server;
            let [tried, present] = [&trials.config, &config].map(|config| config.servers.get(server.as_str()));
            if tried.map(|settings| &settings.launch) == present.map(|settings| &settings.launch) {
                return state.verdict(target);
            }
            Ok(format!("{server}: a later reload has changed it again, so this one has no verdict on it"))
        };
        let verdicts: Vec<_> = targets.iter().map(verdict).collect();
        let has_failed = verdicts.iter().any(Result::is_err);
        for verdict in verdicts {
            lines.extend(verdict.map_or_else(|failure| failure, |line| vec![line]).into_iter().map(Text::from));
        }
        if !has_failed {
            return Ok(lines);
        }
        let remedy = match state.policy.is_shutting_down() {
            true => "The next supervisor starts with the file as it is, and has no old settings to go back to.",
            false => "Any other change is applied. Mend the file and reload, or use --force to keep it as it is.",
        };
        lines.push(remedy.into());
        Err(CommandError { lines, misuse: false })
    }
}

impl Trials {
    /// Says which servers are on trial, for an operator who does not wait.
    pub fn describe(&self) -> impl Iterator<Item = Text> {
        self.servers
            .iter()
            .map(|server| format!("{server} is on trial; `mcpwarden status {server}` shows how it goes").into())
    }
}

impl State {
    /// Applies what needs no decision of the policy's.
    fn adopt_settings(&mut self, old: &Config, new: &Config) {
        for (name, server) in &old.servers {
            match new.servers.get(name) {
                None => self.stats.forget_server(name),
                // Words that were read under one setting must not be shown under another.
                Some(new) if new.error_text != server.error_text => self.stats.forget_error_text(name),
                Some(_) => {}
            }
        }
        self.recorder.configure(new);
        self.last_logs.retain(|name, _| new.servers.contains_key(name.as_str()));
        for resources in self.all_resources() {
            resources.link.iter().for_each(|link| link.set_max_message(new.gateway.max_message));
            resources.cap_memory(new);
        }
    }

    fn verdict(&self, target: &InstanceKey) -> Result<String, Vec<String>> {
        let server = &target.server;
        let Some(fallback) = self.policy.fallback(server) else { return Ok(format!("{server} has its new settings")) };
        let is_pending = self.policy.is_on_trial(target);
        let (FallbackStage::RolledBack, Some(error)) = (fallback.stage, &fallback.error) else {
            if self.policy.is_shutting_down() {
                return Err(vec![format!("{server}: the supervisor was stopped before its new settings were proved")]);
            }
            let wait = units::duration(VERDICT_WAIT);
            return Ok(match is_pending {
                true => format!("{server}: no verdict within {wait}, and the trial goes on; see `mcpwarden status`"),
                false => format!("{server} is not running, so its new settings are tried at its next start"),
            });
        };
        let mut lines = vec![format!("{server}: its new settings failed: {}", error.in_full())];
        lines.push(match &fallback.old_error {
            Some(error) => format!(
                "{server}: its old settings no longer start either, and are tried again as usual: {}",
                error.in_full()
            ),
            None if is_pending => format!("{server} is rolled back, and its old settings are still starting"),
            None => format!("{server} is rolled back to its old settings"),
        });
        if let Some(pin) = self.known_good.pin(server) {
            let remedy = format!("`mcpwarden rollback {server} --end` ends that");
            lines.push(format!("{server}: its packages are pinned to {}; {remedy}", time::stamp(pin.to)));
        }
        Err(lines)
    }
}
