//! Carries out the policy's orders on one instance's process, and reports how it ends.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Handle;
use super::cpu::RecentCpu;
use super::good_starts::PackagesInUse;
use super::launch::{Child, Prepared, prepare};
use super::log::Log;
use crate::config::{self, Files, Place};
use crate::model::{InstanceKey, Secrets};
use crate::policy::{InstanceError, Life, Report};
use crate::sys::throttle::Throttle;
use crate::upstream::{Link, LinkError, SavedSession};
use crate::wire::Message;

/// Lets the replies that a process wrote just before its exit reach their callers.
const LAST_REPLIES_WAIT: Duration = Duration::from_millis(10);
const SAVED_SESSION_TIMEOUT: Duration = Duration::from_secs(2);

/// The process, link, log and tasks of one instance. The policy decides, and knows none of these.
#[derive(Default)]
pub struct Resources {
    /// Where its first caller was.
    pub place: Option<Place>,
    pub log: Arc<Log>,
    pub life: Option<(Life, InstanceKey)>,
    /// The settings that this life began with. They serve if a reload removes its server.
    pub settings: Arc<config::Server>,
    pub prepared: Option<Prepared>,
    /// The files that this life's settings were resolved from, once they have been.
    pub files: Option<Files>,
    pub packages: PackagesInUse,
    /// The secrets that its present or last process was given.
    pub secrets: Arc<Secrets>,
    pub child: Option<Arc<Child>>,
    pub recent_cpu: RecentCpu,
    pub link: Option<Link>,
    /// An upgrade hands an HTTP session over here, for the next link to go on with or for a stop to end.
    pub session: Option<SavedSession>,
    /// What a link said before it was handed to us.
    pub early: Vec<Message>,
    /// The server has sent `roots/list` since its last start ended.
    pub asked_for_roots: bool,
    /// Why the link closed.
    pub lost: Option<LinkError>,
    pub violation_events: Throttle,
    /// Dropping a set ends its tasks: these end with the life, and `link_tasks` with the link.
    pub life_tasks: JoinSet<()>,
    pub link_tasks: JoinSet<()>,
}

impl Resources {
    /// A tree that passes its `memory_limit` is drained, and so needs room to finish its calls. The kernel steps in only
    /// at twice the limit, which a burst can reach between two measurements.
    pub fn cap_memory(&self, config: &config::Config) {
        let (Some(child), Some((_, key))) = (&self.child, &self.life) else { return };
        let limit = config.servers.get(key.server.as_str()).and_then(|server| server.memory_limit);
        child.tree.set_memory_cap(limit.map(|bytes| bytes.saturating_mul(2)));
    }
}

/// Carries out orders for one life of an instance, from its start to its end, and reports to the policy.
#[derive(Clone)]
pub struct Runner {
    pub handle: Handle,
    pub life: Life,
    pub key: InstanceKey,
}

impl Handle {
    pub(super) fn runner(&self, life: Life, key: InstanceKey) -> Runner {
        Runner { handle: self.clone(), life, key }
    }
}

impl Runner {
    pub fn report(&self, report: Report) {
        log::debug!("{}: reports {report:?}", self.key);
        self.handle.with(|state, now| state.policy.report(now, self.life, report));
    }

    /// Does nothing once a later life has begun.
    pub fn with_resources<T>(&self, change: impl FnOnce(&mut Resources) -> T) -> Option<T> {
        self.handle.0.state.lock().resources_of(self.life).map(change)
    }

    /// A rollback or a trial makes these differ from the file's.
    pub fn settings(&self) -> Arc<config::Server> {
        let current = self.handle.0.state.lock().policy.settings_of_life(self.life);
        current.or_else(|| self.with_resources(|resources| resources.settings.clone())).unwrap_or_default()
    }

    pub async fn prepare(&self, settings: Arc<config::Server>, files: Files) -> Result<Prepared, String> {
        let place = self.with_resources(|resources| resources.place.clone()).flatten().unwrap_or_default();
        prepare(self.key.server.as_str(), settings, place, files, &self.handle.0.state_dir).await
    }

    /// Gives the files to reach a running server by. They are read afresh, unless their new values are in doubt.
    pub fn files_for_link(&self) -> Files {
        let is_in_doubt = self.handle.0.state.lock().policy.fallback(&self.key.server).is_some();
        let own = if is_in_doubt { self.with_resources(|resources| resources.files.clone()) } else { None };
        own.flatten().unwrap_or_default()
    }

    pub fn resolve(self) {
        let life = Some((self.life, self.key.clone()));
        self.handle.0.state.lock().resources.entry(self.life.instance).or_default().life = life;
        self.begin_life();
    }

    pub fn begin_life(self) {
        let settings = self.settings();
        let files = self.handle.0.state.lock().files_for_start(&self.key.server);
        let (pinned, pinned_to) = self.handle.with_pin(&self.key.server, settings.clone());
        self.with_resources(|resources| {
            resources.settings = settings;
            resources.files = None;
            resources.packages = PackagesInUse { pinned_to, ..PackagesInUse::default() };
            resources.recent_cpu = RecentCpu::default();
            resources.life_tasks = JoinSet::new();
            resources.life_tasks.spawn(self.clone().report_resolution(pinned, files));
        });
    }

    async fn report_resolution(self, settings: Arc<config::Server>, files: Files) {
        let prepared = match self.prepare(settings, files).await {
            Ok(prepared) => prepared,
            Err(problem) => return self.report(Report::StartFailed(InstanceError::unreachable(problem))),
        };
        self.with_resources(|resources| {
            resources.secrets = prepared.secrets.clone();
            resources.files = Some(prepared.files.clone());
            resources.prepared = Some(prepared);
        });
        self.report(Report::Resolved);
    }

    pub fn start(self) {
        self.with_resources(|resources| resources.life_tasks.spawn(self.clone().launch()));
    }

    async fn launch(self) {
        let Some((Some(prepared), log)) =
            self.with_resources(|resources| (resources.prepared.take(), resources.log.clone()))
        else {
            return self.report(Report::StartFailed(InstanceError::unreachable("its settings changed as it started")));
        };
        self.with_resources(|resources| resources.packages.begin());
        match prepared.launch(&self.handle.0.processes, log).await {
            Ok((child, endpoint)) => {
                if let Some(child) = child {
                    self.report(Report::Spawned { pid: child.tree.pid() });
                    self.adopt(Arc::new(child));
                    self.watch_packages();
                }
                self.spawn_for_link(self.clone().connect(endpoint));
            }
            Err(problem) => self.report(Report::StartFailed(InstanceError::unreachable(problem))),
        }
    }

    pub fn adopt(&self, child: Arc<Child>) {
        let (runner, tree) = (self.clone(), child.tree.clone());
        let config = self.handle.config();
        self.with_resources(|resources| {
            resources.child = Some(child);
            resources.cap_memory(&config);
            resources.life_tasks.spawn(async move {
                tree.exited().await;
                runner.report_exit("it exited").await;
            });
        });
    }

    /// Reports the end of the process, or of its stdout, with the best cause that can be had at once.
    pub async fn report_exit(&self, otherwise: &str) {
        self.report(Report::Dying);
        let Some(child) = self.with_resources(|resources| resources.child.clone()).flatten() else { return };
        let cause = child.exit_or(otherwise).await;
        sleep(LAST_REPLIES_WAIT).await;
        self.report(Report::Died(child.cause_with_stderr(&cause)));
    }

    /// Waits for any look at the tree, since closing its stdin would already destroy the evidence.
    pub fn stop(self) {
        let look = self.handle.0.state.lock().diagnoses.look(&self.key);
        let Some(look) = look else { return self.stop_now() };
        tokio::spawn(async move {
            look.cancelled().await;
            self.stop_now();
        });
    }

    /// The settings are those that the session was opened with, which a reload may have replaced since.
    async fn end_saved_session(&self, session: SavedSession) -> Option<()> {
        let settings = self.with_resources(|resources| resources.settings.clone())?;
        self.prepare(settings, self.files_for_link()).await.ok()?.end_saved_session(session).await;
        Some(())
    }

    fn stop_now(self) {
        let link = self.unlink();
        self.share_log();
        let child = self.with_resources(|resources| {
            resources.life_tasks = JoinSet::new();
            resources.child.clone()
        });
        let session = self.with_resources(|resources| resources.session.take()).flatten();
        let grace = self.settings().stop_grace;
        tokio::spawn(async move {
            if let Some(link) = link {
                link.closed().await;
            }
            if let Some(session) = session {
                let _ = timeout(SAVED_SESSION_TIMEOUT, self.end_saved_session(session)).await;
            }
            if let Some(child) = child.flatten() {
                child.end(grace).await;
            }
            self.compare_packages().await;
            self.with_resources(|resources| resources.child = None);
            self.forget_second_life();
            self.report(Report::Gone);
        });
    }
}
