//! The supervisor's part of an upgrade's handover.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::launch::Child;
use super::log::{Lines, Log};
use super::runner::Runner;
use super::{Handle, Parts, caps};
use crate::catalog::SavedCatalog;
use crate::config::Place;
use crate::handover::{Descriptors, Slot};
use crate::policy::{Life, Policy};
use crate::process::TreeId;
use crate::snapshot::{Event, InstanceKey, known_secrets, register_secret};
use crate::stats::Stats;
use crate::upstream::{Link, SavedLink, SavedSession};

/// Generic so that it can be written from behind the lock without a copy of the state.
#[derive(Serialize, Deserialize)]
pub struct Saved<P = Policy, S = Stats> {
    policy: P,
    stats: S,
    runners: Vec<SavedRunner>,
    catalogs: Vec<SavedCatalog>,
    events: Vec<Arc<Event>>,
    secrets: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct SavedRunner {
    life: Life,
    key: InstanceKey,
    place: Option<Place>,
    log: Lines,
    child: Option<SavedChild>,
    link: Option<SavedLink>,
    session: Option<SavedSession>,
}

#[derive(Serialize, Deserialize)]
struct SavedChild {
    tree: TreeId,
    stdin: Option<Slot>,
    outputs: Vec<Slot>,
}

fn save_child(child: &Child, descriptors: &mut Descriptors) -> io::Result<SavedChild> {
    Ok(SavedChild {
        tree: child.tree.id(),
        stdin: child.stdin.lock().as_ref().map(|stdin| descriptors.keep(stdin)).transpose()?,
        outputs: child.outputs.iter().map(|output| descriptors.keep(output)).collect::<io::Result<_>>()?,
    })
}

fn save_runner(runner: &Runner, descriptors: &mut Descriptors) -> io::Result<Option<SavedRunner>> {
    let Some((life, key)) = runner.life.clone() else { return Ok(None) };
    let child = runner.child.as_ref().map(|child| save_child(child, descriptors)).transpose()?;
    let link = runner.link.as_ref().map(|link| link.save(descriptors)).transpose()?.flatten();
    let session = runner.link.as_ref().and_then(Link::save_session);
    Ok(Some(SavedRunner { life, key, place: runner.place.clone(), log: runner.log.save(), child, link, session }))
}

impl Handle {
    /// A `Saved`, as JSON.
    pub fn save(&self, descriptors: &mut Descriptors) -> io::Result<Box<RawValue>> {
        let state = self.0.state.lock();
        let runners = state.runners.values().filter_map(|runner| save_runner(runner, descriptors).transpose());
        let runners = runners.collect::<io::Result<_>>()?;
        let events = state.journal.recent.clone().into();
        Ok(to_raw_value(&Saved {
            policy: &state.policy,
            stats: &state.stats,
            runners,
            catalogs: self.catalogs().save(),
            events,
            secrets: known_secrets(),
        })?)
    }

    /// `parts.config` is the config that was in force when it was saved.
    pub fn resume(parts: Parts, saved: Saved, descriptors: &mut Descriptors) -> Self {
        saved.secrets.iter().for_each(|secret| register_secret(secret));
        let handle = Self::assemble(parts);
        saved.catalogs.into_iter().for_each(|catalog| handle.catalogs().restore(catalog));
        for runner in saved.runners {
            // A server that cannot be taken over is restarted, like one that was caught starting.
            let _ = handle.restore_runner(runner, descriptors);
        }
        let config = handle.config();
        let caps = caps(&config);
        handle.with(|state, now| {
            (state.policy, state.stats) = (saved.policy, saved.stats);
            state.journal.inherit(saved.events);
            let runners = &state.runners;
            state.policy.resume(now, &config, caps, |id| runners.get(&id).is_some_and(|runner| runner.link.is_some()));
            state.journal.store_holds(state.policy.holds());
        });
        handle
    }

    fn restore_runner(&self, saved: SavedRunner, descriptors: &mut Descriptors) -> io::Result<()> {
        let (subject, log) = (self.subject(saved.life, saved.key.clone()), Arc::new(Log::restore(saved.log)));
        let life = Some((saved.life, saved.key));
        let runner = Runner {
            place: saved.place,
            session: saved.session,
            log: log.clone(),
            life,
            settings: subject.settings(),
            ..Runner::default()
        };
        self.0.state.lock().runners.insert(saved.life.instance, runner);
        let Some(child) = saved.child else { return Ok(()) };
        let tree = self.0.processes.tree(child.tree).ok_or(io::ErrorKind::NotFound)?;
        let stdin = child.stdin.and_then(|slot| descriptors.take(slot).ok());
        let outputs = child.outputs.into_iter().flat_map(|slot| descriptors.take(slot)).collect();
        subject.adopt(Arc::new(Child::new(tree, stdin, outputs, log)));
        if let Some(link) = saved.link {
            let link = Link::restore(link, descriptors, subject.link_options(), subject.sink(true))?;
            subject.runner(|runner| runner.link = Some(link));
        }
        Ok(())
    }

    pub(super) fn greet_inherited_links(&self) {
        let inherited = |runner: &Runner| runner.life.clone().zip(runner.link.clone());
        let links: Vec<_> = self.0.state.lock().runners.values().filter_map(inherited).collect();
        for ((life, key), link) in links {
            self.subject(life, key).greet(&link);
        }
    }
}
