//! The supervisor's part of an upgrade's handover.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::good_starts::PackagesInUse;
use super::launch::Child;
use super::log::Log;
use super::output::UnfinishedLine;
use super::runner::Resources;
use super::state::State;
use super::{Handle, Parts, caps};
use crate::catalog::SavedCatalog;
use crate::config::{Files, Place};
use crate::health::SavedMonitor;
use crate::model::saved::{SavedKey, or_default};
use crate::model::{AgentEnvironment, InstanceKey, Moment, Secrets, Workspace, secrets};
use crate::policy::{Life, Policy, SavedLife, SavedPolicy};
use crate::process::SavedTreeId;
use crate::snapshot::LogLine;
use crate::snapshot::saved::{SavedDiagnosis, SavedEvent};
use crate::stats::{SavedStats, Stats};
use crate::sys::descriptors::{Descriptors, Slot};
use crate::upstream::{Link, SavedLink, SavedSession};

#[derive(Serialize, Deserialize)]
pub struct Saved {
    policy: SavedPolicy,
    #[serde(default, deserialize_with = "or_default")]
    stats: SavedStats,
    #[serde(default, deserialize_with = "or_default")]
    health: SavedMonitor,
    #[serde(default)]
    next_call_id: u64,
    runners: Vec<SavedRunner>,
    catalogs: Vec<SavedCatalog>,
    #[serde(default, deserialize_with = "or_default")]
    events: Vec<SavedEvent>,
    /// These are in use. The first release did not tell them from those that it only remembered.
    secrets: Vec<String>,
    #[serde(default)]
    released_secrets: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    old_files: Vec<(String, SavedFiles)>,
    /// These are in the database too, unless that could not be written.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    known_good: Vec<(String, String)>,
}

#[derive(Serialize, Deserialize)]
struct SavedRunner {
    life: SavedLife,
    key: SavedKey,
    place: Option<SavedPlace>,
    #[serde(default, deserialize_with = "or_default")]
    log: SavedLog,
    child: Option<SavedChild>,
    link: Option<SavedLink>,
    session: Option<SavedSession>,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Option::is_none")]
    diagnosis: Option<(Moment, SavedDiagnosis)>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_second: bool,
    /// The first release did not remember these.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    files: Option<SavedFiles>,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Option::is_none")]
    packages: Option<PackagesInUse>,
}

/// A path is saved as its bytes, which need not be UTF-8.
#[derive(Serialize, Deserialize)]
struct SavedFiles(Vec<(OsString, String)>);

impl From<&Files> for SavedFiles {
    fn from(files: &Files) -> Self {
        Self(files.0.iter().map(|(path, text)| (path.into(), text.clone())).collect())
    }
}

impl From<SavedFiles> for Files {
    fn from(saved: SavedFiles) -> Self {
        Self(saved.0.into_iter().map(|(path, text)| (path.into(), text)).collect())
    }
}

#[derive(Serialize, Deserialize)]
struct SavedChild {
    tree: SavedTreeId,
    stdin: Option<Slot>,
    outputs: Vec<Slot>,
    /// There is one for each output. A secret may have been written half before the upgrade and half after.
    #[serde(default, deserialize_with = "or_default")]
    unfinished_lines: Vec<SavedUnfinishedLine>,
}

#[derive(Serialize, Deserialize)]
struct SavedUnfinishedLine {
    logged: Vec<u8>,
    pending: Vec<u8>,
}

#[derive(Default, Serialize, Deserialize)]
struct SavedLog {
    lines: Vec<SavedLogLine>,
}

#[derive(Serialize, Deserialize)]
struct SavedLogLine {
    seq: u64,
    at: DateTime<Utc>,
    text: String,
}

impl From<&Log> for SavedLog {
    fn from(log: &Log) -> Self {
        let save = |line: LogLine| SavedLogLine { seq: line.seq, at: line.at, text: line.text.to_string() };
        Self { lines: log.tail(0, usize::MAX).into_iter().map(save).collect() }
    }
}

impl From<SavedLog> for Log {
    fn from(saved: SavedLog) -> Self {
        let restore = |line: SavedLogLine| LogLine { seq: line.seq, at: line.at, text: line.text.into() };
        Self::restore(saved.lines.into_iter().map(restore).collect())
    }
}

#[derive(Serialize, Deserialize)]
struct SavedPlace {
    workspace: Option<PathBuf>,
    folder: Option<PathBuf>,
    connected: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    environment: Option<AgentEnvironment>,
}

impl From<&Place> for SavedPlace {
    fn from(place: &Place) -> Self {
        let workspace = place.workspace.as_ref().map(|workspace| workspace.path().into());
        Self {
            workspace,
            folder: place.folder.as_deref().map(Into::into),
            connected: place.connected,
            environment: place.environment.as_deref().cloned(),
        }
    }
}

impl From<SavedPlace> for Place {
    fn from(saved: SavedPlace) -> Self {
        Self {
            workspace: saved.workspace.map(Workspace::new),
            folder: saved.folder.map(Into::into),
            connected: saved.connected,
            environment: saved.environment.map(Arc::new),
        }
    }
}

fn save_child(child: &Child, descriptors: &mut Descriptors) -> io::Result<SavedChild> {
    let lines = child.outputs.iter().map(|output| output.line.lock());
    Ok(SavedChild {
        unfinished_lines: lines
            .map(|line| SavedUnfinishedLine { logged: line.logged.clone(), pending: line.pending.clone() })
            .collect(),
        tree: child.tree.id().into(),
        stdin: child.stdin.lock().as_ref().map(|stdin| descriptors.keep(stdin)).transpose()?,
        outputs: child.outputs.iter().map(|output| descriptors.keep(output)).collect::<io::Result<_>>()?,
    })
}

fn save_runner(resources: &Resources, state: &State, descriptors: &mut Descriptors) -> io::Result<Option<SavedRunner>> {
    let Some((life, key)) = resources.life.clone() else { return Ok(None) };
    let child = resources.child.as_ref().map(|child| save_child(child, descriptors)).transpose()?;
    let link = resources.link.as_ref().map(|link| link.save(descriptors)).transpose()?.flatten();
    let session = resources.link.as_ref().and_then(Link::save_session).or_else(|| resources.session.clone());
    Ok(Some(SavedRunner {
        life: life.into(),
        key: (&key).into(),
        place: resources.place.as_ref().map(Into::into),
        log: resources.log.as_ref().into(),
        child,
        link,
        session,
        is_second: state.policy.is_second(life),
        files: resources.files.as_ref().map(Into::into),
        packages: Some(resources.packages.clone()),
        diagnosis: state.diagnoses.shown(&key).map(|(at, diagnosis)| (at, (&diagnosis).into())),
    }))
}

impl Handle {
    /// Gives a `Saved` as JSON.
    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<Box<RawValue>> {
        // The health monitor reads the latest calls when a snapshot is built.
        self.publish_if_changed();
        let state = self.0.state.lock();
        let runners =
            state.all_resources().filter_map(|resources| save_runner(resources, &state, descriptors).transpose());
        let runners = runners.collect::<io::Result<_>>()?;
        let events = state.journal.recent.iter().map(|event| event.as_ref().into()).collect();
        let (secrets, released_secrets) = secrets::save();
        Ok(to_raw_value(&Saved {
            policy: state.policy.save(),
            stats: state.stats.save(),
            health: state.health.save(),
            next_call_id: state.call_ids.peek(),
            runners,
            catalogs: self.catalogs().save(),
            events,
            secrets,
            released_secrets,
            old_files: state.old_files.iter().map(|(server, files)| (server.as_str().into(), files.into())).collect(),
            known_good: state.known_good.save(),
        })?)
    }

    /// `parts.config` is the config that was in force when it was saved.
    pub fn resume(parts: Parts, saved: Saved, descriptors: &mut Descriptors) -> Self {
        // The handover does not say whose each secret is, so all are kept until the last inherited server has restarted.
        let secrets = Arc::new(Secrets::new(&saved.secrets));
        drop(Secrets::new(&saved.released_secrets));
        let handle = Self::assemble(parts);
        saved.catalogs.into_iter().for_each(|catalog| handle.catalogs().restore(catalog));
        let of_first_release = saved.runners.iter().filter(|runner| runner.packages.is_none());
        let of_first_release: Vec<Life> = of_first_release.map(|runner| runner.life.into()).collect();
        for runner in saved.runners {
            // A server that cannot be taken over is restarted, like one that was caught starting.
            let _ = handle.restore_runner(runner, &secrets, descriptors);
        }
        // The database may have been deleted a moment ago, or may have been unwritable.
        for (server, record) in &saved.known_good {
            handle.0.store.set_known_good(server, Some(record.clone()));
        }
        let config = handle.config();
        let caps = caps(&config);
        handle.with(|state, now| {
            state.stats = Stats::restore(saved.stats);
            state.call_ids.skip_to(saved.next_call_id);
            state.journal.inherit(saved.events.into_iter().map(|event| Arc::new(event.into())).collect());
            let kept_link = |id| state.resources.get(&id).is_some_and(|resources| resources.link.is_some());
            state.policy = Policy::restore(saved.policy, now, &config, caps, kept_link);
            state.journal.store_holds(&state.policy);
            state.restore_health(now, saved.health, &config);
            state.old_files =
                saved.old_files.into_iter().map(|(server, files)| (server.into(), files.into())).collect();
            state.known_good.load(saved.known_good);
            state.complete_inherited_lives(now, &of_first_release);
        });
        handle
    }

    fn restore_runner(
        &self,
        saved: SavedRunner,
        secrets: &Arc<Secrets>,
        descriptors: &mut Descriptors,
    ) -> io::Result<()> {
        let life = Life::from(saved.life);
        let key = InstanceKey::from(saved.key);
        if let Some((at, diagnosis)) = saved.diagnosis {
            self.0.state.lock().diagnoses.restore(key.clone(), at, diagnosis.into());
        }
        let runner = self.runner(life, key.clone());
        let log = Arc::new(Log::from(saved.log));
        let resources = Resources {
            place: saved.place.map(Into::into),
            session: saved.session,
            log: log.clone(),
            life: Some((life, key)),
            secrets: secrets.clone(),
            settings: self.config().servers.get(runner.key.server.as_str()).cloned().unwrap_or_default(),
            files: saved.files.map(Into::into),
            packages: saved.packages.unwrap_or_default(),
            ..Resources::default()
        };
        if saved.is_second {
            self.0.state.lock().second_lives.insert(life.instance, resources);
        } else {
            self.0.state.lock().resources.insert(life.instance, resources);
        }
        let Some(child) = saved.child else { return Ok(()) };
        let tree = self.0.processes.tree(child.tree.into()).ok_or(io::ErrorKind::NotFound)?;
        let stdin = child.stdin.and_then(|slot| descriptors.take(slot).ok());
        let outputs = child.outputs.into_iter().flat_map(|slot| descriptors.take(slot)).collect();
        let adopted = Child::new(tree, stdin, outputs, log);
        for (output, line) in adopted.outputs.iter().zip(child.unfinished_lines) {
            *output.line.lock() = UnfinishedLine { logged: line.logged, pending: line.pending };
        }
        runner.adopt(Arc::new(adopted));
        if let Some(link) = saved.link {
            let link = Link::restore(link, descriptors, runner.link_options(), runner.sink(true))?;
            runner.with_resources(|resources| resources.link = Some(link));
        }
        Ok(())
    }

    pub(super) fn announce_inherited_links(&self) {
        let inherited = |resources: &Resources| resources.life.clone().zip(resources.link.clone());
        let links: Vec<_> = self.0.state.lock().resources.values().filter_map(inherited).collect();
        for ((life, key), link) in links {
            self.runner(life, key).announce_link(&link);
        }
        let lives: Vec<_> = self.0.state.lock().resources.values().filter_map(|one| one.life.clone()).collect();
        lives.into_iter().for_each(|(life, key)| self.runner(life, key).watch_packages());
    }
}

impl State {
    /// Gives each life the settings that the restored policy has for it. The first release did not say which files a
    /// server was started from, so they are taken to be as they now are.
    fn complete_inherited_lives(&mut self, now: Moment, of_first_release: &[Life]) {
        for (id, row) in self.policy.rows() {
            let Some(resources) = self.resources.get_mut(&id) else { continue };
            let Some(life) = resources.life.as_ref().map(|(life, _)| *life) else { continue };
            resources.settings = self.policy.settings_of_life(life).unwrap_or_default();
            if of_first_release.contains(&life) {
                let resolved = resources.settings.launch.resolve(&resources.place.clone().unwrap_or_default());
                resources.files = resolved.ok().map(|resolved| resolved.files);
                resources.packages.unrecorded_start = row.started.map(|started| Utc::now() - (now - started));
            }
        }
    }
}
