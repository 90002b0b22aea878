//! The supervisor's part of an upgrade's handover.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::diagnoses::Diagnoses;
use super::launch::Child;
use super::log::Log;
use super::output::UnfinishedLine;
use super::runner::Resources;
use super::{Handle, Parts, caps};
use crate::catalog::SavedCatalog;
use crate::config::Place;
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

fn save_runner(
    resources: &Resources,
    diagnoses: &Diagnoses,
    descriptors: &mut Descriptors,
) -> io::Result<Option<SavedRunner>> {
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
        diagnosis: diagnoses.shown(&key).map(|(at, diagnosis)| (at, (&diagnosis).into())),
    }))
}

impl Handle {
    /// Gives a `Saved` as JSON.
    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<Box<RawValue>> {
        // The health monitor reads the latest calls when a snapshot is built.
        self.publish_if_changed();
        let state = self.0.state.lock();
        let runners = state
            .resources
            .values()
            .filter_map(|resources| save_runner(resources, &state.diagnoses, descriptors).transpose());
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
        })?)
    }

    /// `parts.config` is the config that was in force when it was saved.
    pub fn resume(parts: Parts, saved: Saved, descriptors: &mut Descriptors) -> Self {
        // The handover does not say whose each secret is, so all are kept until the last inherited server has restarted.
        let secrets = Arc::new(Secrets::new(&saved.secrets));
        drop(Secrets::new(&saved.released_secrets));
        let handle = Self::assemble(parts);
        saved.catalogs.into_iter().for_each(|catalog| handle.catalogs().restore(catalog));
        for runner in saved.runners {
            // A server that cannot be taken over is restarted, like one that was caught starting.
            let _ = handle.restore_runner(runner, &secrets, descriptors);
        }
        let config = handle.config();
        let caps = caps(&config);
        handle.with(|state, now| {
            state.stats = Stats::restore(saved.stats);
            state.call_ids.skip_to(saved.next_call_id);
            state.journal.inherit(saved.events.into_iter().map(|event| Arc::new(event.into())).collect());
            let kept_link = |id| state.resources.get(&id).is_some_and(|resources| resources.link.is_some());
            state.policy = Policy::restore(saved.policy, now, &config, caps, kept_link);
            state.journal.store_holds(state.policy.holds());
            state.restore_health(now, saved.health, &config);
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
            settings: runner.settings(),
            ..Resources::default()
        };
        self.0.state.lock().resources.insert(life.instance, resources);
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
    }
}
