//! Carries out the policy's orders on one instance's process, and reports how it ends.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::sleep;

use super::Handle;
use super::launch::{Child, Prepared, prepare};
use super::log::Log;
use crate::config::{self, Place};
use crate::policy::{Life, Report, Trouble};
use crate::snapshot::InstanceKey;
use crate::throttle::Throttle;
use crate::upstream::{Link, LinkError, SavedSession};
use crate::wire::Message;

/// Lets the replies that a process wrote just before its exit reach their callers.
const LAST_REPLIES_WAIT: Duration = Duration::from_millis(10);

/// What an instance has in the world.
#[derive(Default)]
pub struct Runner {
    /// Where its first caller was.
    pub place: Option<Place>,
    pub log: Arc<Log>,
    pub life: Option<(Life, InstanceKey)>,
    /// As they were when this life began, or at the last reload that kept its server.
    pub settings: Arc<config::Server>,
    pub prepared: Option<Prepared>,
    pub child: Option<Arc<Child>>,
    pub link: Option<Link>,
    /// Handed over by an upgrade, for the next link to go on with.
    pub session: Option<SavedSession>,
    /// What a link said before it was handed to us.
    pub early: Vec<Message>,
    /// Why the link closed.
    pub lost: Option<LinkError>,
    pub violation_events: Throttle,
    /// Dropping a set ends its tasks: these end with the life, and `link_tasks` with the link.
    pub life_tasks: JoinSet<()>,
    pub link_tasks: JoinSet<()>,
}

/// One life of one instance, and the supervisor to report it to.
#[derive(Clone)]
pub struct Subject {
    pub handle: Handle,
    pub life: Life,
    pub key: InstanceKey,
}

impl Handle {
    pub(super) fn subject(&self, life: Life, key: InstanceKey) -> Subject {
        Subject { handle: self.clone(), life, key }
    }
}

impl Subject {
    pub fn report(&self, report: Report) {
        self.handle.with(|state, now| state.policy.report(now, self.life, report));
    }

    /// Does nothing once a later life has begun.
    pub fn runner<T>(&self, change: impl FnOnce(&mut Runner) -> T) -> Option<T> {
        let mut state = self.handle.0.state.lock();
        let runner = state.runners.get_mut(&self.life.instance)?;
        runner.life.as_ref().is_some_and(|(life, _)| *life == self.life).then(|| change(runner))
    }

    pub fn settings(&self) -> Arc<config::Server> {
        let current = self.handle.config().servers.get(self.key.server.as_str()).cloned();
        current.or_else(|| self.runner(|runner| runner.settings.clone())).unwrap_or_default()
    }

    pub async fn prepare(&self) -> Result<Prepared, String> {
        let place = self.runner(|runner| runner.place.clone()).flatten().unwrap_or_default();
        prepare(&self.key.server, self.settings(), place, &self.handle.0.state_dir).await
    }

    pub fn resolve(self) {
        let settings = self.settings();
        let mut state = self.handle.0.state.lock();
        let runner = state.runners.entry(self.life.instance).or_default();
        (runner.life, runner.settings) = (Some((self.life, self.key.clone())), settings);
        runner.life_tasks = JoinSet::new();
        let subject = self.clone();
        runner.life_tasks.spawn(async move {
            let report = match subject.prepare().await {
                Ok(prepared) => {
                    subject.runner(|runner| runner.prepared = Some(prepared));
                    Report::Resolved
                }
                Err(problem) => Report::StartFailed(Trouble::unreachable(problem)),
            };
            subject.report(report);
        });
    }

    pub fn start(self) {
        let Some((Some(prepared), log)) = self.runner(|runner| (runner.prepared.take(), runner.log.clone())) else {
            return self.report(Report::StartFailed(Trouble::unreachable("its settings changed as it started")));
        };
        match prepared.launch(&self.handle.0.processes, log) {
            Ok((child, endpoint)) => {
                if let Some(child) = child {
                    self.report(Report::Spawned { pid: child.tree.pid() });
                    self.adopt(Arc::new(child));
                }
                self.spawn_for_link(self.clone().connect(endpoint));
            }
            Err(problem) => self.report(Report::StartFailed(Trouble::unreachable(problem))),
        }
    }

    pub fn adopt(&self, child: Arc<Child>) {
        let (subject, tree) = (self.clone(), child.tree.clone());
        self.runner(|runner| {
            runner.child = Some(child);
            runner.life_tasks.spawn(async move {
                tree.exited().await;
                subject.mourn("it exited").await;
            });
        });
    }

    /// Reports the end of the process, or of its stdout, with the best cause that can be had at once.
    pub async fn mourn(&self, otherwise: &str) {
        self.report(Report::Dying);
        let Some(child) = self.runner(|runner| runner.child.clone()).flatten() else { return };
        let cause = child.exit_or(otherwise).await;
        sleep(LAST_REPLIES_WAIT).await;
        self.report(Report::Died(child.with_last_words(&cause).into()));
    }

    pub fn stop(self) {
        let link = self.unlink();
        let child = self.runner(|runner| {
            runner.life_tasks = JoinSet::new();
            runner.child.clone()
        });
        let grace = self.settings().stop_grace;
        tokio::spawn(async move {
            if let Some(link) = link {
                link.closed().await;
            }
            if let Some(child) = child.flatten() {
                child.end(grace).await;
            }
            self.runner(|runner| runner.child = None);
            self.report(Report::Gone);
        });
    }
}
