//! Watches each start of an `npx` or `uvx` server, to record it if it becomes stable and to explain it if it fails.

use std::path::PathBuf;
use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::known_good::GoodStart;
use super::runner::Runner;
use super::state::State;
use super::{Handle, versions};
use crate::config::{Config, Installer};
use crate::model::ServerName;
use crate::policy::InstanceId;
use crate::process::Tree;
use crate::snapshot::Row;
use crate::sys::blocking;

/// A start is looked at this soon, and then less and less often.
const FIRST_LOOK_GAP: Duration = Duration::from_millis(50);
const LONGEST_LOOK_GAP: Duration = Duration::from_secs(1);
const TRACE_LINES: usize = 50;

/// What is known of the packages of one life. An upgrade hands it over as it is, so it may only gain optional fields.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PackagesInUse {
    pub pinned_to: Option<DateTime<Utc>>,
    /// It began at this time with no pin, and has not become stable yet.
    pub unrecorded_start: Option<DateTime<Utc>>,
    pub folder: Option<PathBuf>,
}

impl PackagesInUse {
    pub fn begin(&mut self) {
        self.unrecorded_start = self.pinned_to.is_none().then(Utc::now);
    }
}

impl State {
    pub fn show_packages(&self, id: InstanceId, row: &mut Row) {
        let server = &row.key.server;
        if self.known_good.pin(server).is_none() && !self.policy.has_failed_to_start(id) {
            return;
        }
        let Some(settings) = self.policy.settings(&row.key).filter(|own| own.launch.installer().is_some()) else {
            return;
        };
        row.pinned_to = self.known_good.pin(server).map(|pin| pin.to);
        row.pin_ends = self.known_good.pin(server).map(|pin| pin.until);
        row.rollback_offer = self.known_good.offer(server, settings.launch.digest());
    }
}

impl Handle {
    pub(super) fn store_known_good(&self, server: &ServerName) {
        let record = self.0.state.lock().known_good.stored(server);
        self.0.store.set_known_good(server.as_str(), record);
    }

    pub(super) fn forget_unconfigured_good_starts(&self, config: &Config) {
        let forgotten = self.0.state.lock().known_good.retain(|server| config.servers.contains_key(server.as_str()));
        forgotten.iter().for_each(|server| self.store_known_good(server));
    }
}

impl Runner {
    /// The watch ends with the life.
    pub fn watch_packages(&self) {
        self.with_resources(|resources| {
            if let (Some(child), Some(installer)) = (&resources.child, resources.settings.launch.installer())
                && let Some(at) = resources.packages.unrecorded_start
            {
                resources.life_tasks.spawn(self.clone().record_when_stable(installer, child.tree.clone(), at));
            }
        });
    }

    fn is_ready(&self) -> bool {
        let state = self.handle.0.state.lock();
        state.policy.is_current(self.life) && state.policy.is_ready(self.life.instance)
    }

    /// A process that fails may be gone at once, so its folder is looked for while it starts.
    async fn folder_when_ready(&self, installer: Installer, tree: Tree) -> Option<PathBuf> {
        let (mut folder, mut gap) = (None, FIRST_LOOK_GAP);
        loop {
            let was_ready = self.is_ready();
            if folder.is_none() {
                let tree = tree.clone();
                folder = blocking::run(move || versions::folder_of_tree(installer, &tree)).await;
                self.with_resources(|resources| resources.packages.folder = folder.clone());
            }
            if was_ready {
                return folder;
            }
            sleep(gap).await;
            gap = gap.mul_f32(1.1).min(LONGEST_LOOK_GAP);
        }
    }

    async fn record_when_stable(self, installer: Installer, tree: Tree, at: DateTime<Utc>) {
        let folder = self.folder_when_ready(installer, tree.clone()).await;
        let seen = folder.clone();
        let versions = blocking::run(move || versions::read(installer, &seen?)).await;
        let settings = self.settings();
        sleep(settings.restart.stable_after).await;
        if tree.exit().is_some() || self.is_second() {
            return;
        }
        self.with_resources(|resources| resources.packages.unrecorded_start = None);
        let start = GoodStart { at, first_at: at, launch_digest: settings.launch.digest(), versions, folder };
        self.handle.with(|state, _| state.known_good.add_good_start(&self.key.server, start));
        self.handle.store_known_good(&self.key.server);
    }

    /// Notes how the packages of a life that has ended before it was stable differ from the last good ones.
    pub async fn compare_packages(&self) -> Option<()> {
        let (installer, own, lines) = self.with_resources(|resources| {
            resources.packages.unrecorded_start.take()?;
            let lines = resources.child.as_ref()?.own_lines(TRACE_LINES);
            Some((resources.settings.launch.installer()?, resources.packages.folder.clone(), lines))
        })??;
        let good = self.handle.0.state.lock().known_good.good(&self.key.server).cloned()?;
        let compare = move || {
            let in_trace = || lines.iter().rev().find_map(|line| versions::folder_in_line(installer, &line.text));
            // npx installs a newer version into the folder of the old one.
            let reused = if installer == Installer::Npx { good.folder } else { None };
            let folder = own.or_else(in_trace).or(reused)?;
            versions::differences(&good.versions?, &versions::read(installer, &folder)?)
        };
        let differences = blocking::run(compare).await;
        self.handle.with(|state, _| state.known_good.set_differences(&self.key.server, differences));
        Some(())
    }
}
