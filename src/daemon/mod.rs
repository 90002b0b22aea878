//! The supervisor as a process: boot, signals, reload, upgrade and shutdown.

mod boot;
mod handover;
mod kept_files;
mod lock;
mod mend;
mod pacing;
mod reload;
mod signals;
mod systemd;
mod upgrade;

use std::ops::ControlFlow;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;

use self::handover::Handover;
pub use self::handover::verify_handover;
use self::kept_files::KeptFiles;
pub use self::lock::is_claimed;
pub use self::mend::MEND_TIMEOUT;
use self::signals::{Signal, Signals};
use crate::config::{self, Config};
use crate::gateway::Gateway;
use crate::model::Text;
use crate::observe::{Alerter, Tracer};
use crate::process::{self, Processes};
use crate::snapshot::{
    AlertsCommand, Answer, Check, CheckCommand, Command, CommandError, Commander, DaemonCommand, Event, EventKind,
    Identity, ReloadOptions, Reply, Request, Snapshot,
};
use crate::sys::paths::StateDir;
use crate::sys::runtime::block_on;
use crate::sys::{blocking, task};
use crate::{control, supervisor};

/// This many reloads and upgrades may wait for their turn.
const MAX_QUEUED_REQUESTS: usize = 16;

pub struct Options {
    pub config_path: PathBuf,
    pub config: Config,
    pub state: StateDir,
}

/// A supervisor inside another command's process. `DaemonCommand::Stop` ends it.
pub struct Embedded {
    pub snapshots: watch::Receiver<Snapshot>,
    pub commander: Commander,
    pub done: JoinHandle<()>,
}

struct Daemon {
    config_path: PathBuf,
    state: StateDir,
    /// Where an upgrade looks for the new binary. An embedded supervisor has no such place.
    binary: Option<PathBuf>,
    identity: Identity,
    lock: lock::Lock,

    processes: Processes,
    alerter: Alerter,
    tracer: Tracer,
    supervisor: supervisor::Handle,
    gateway: Gateway,
    control: control::Server,
    commander: Commander,
    /// This has a receiver for each operator's command that is under way.
    commands: watch::Sender<()>,
}

/// Says who or what stops the supervisor, and where an operator waits for the answer.
struct Stop {
    by: Text,
    asker: Option<oneshot::Sender<Answer>>,
}

impl Stop {
    fn by(cause: &str) -> Self {
        Self { by: cause.into(), asker: None }
    }
}

impl From<Request<DaemonCommand>> for Stop {
    fn from(request: Request<DaemonCommand>) -> Self {
        Self { by: request.by, asker: Some(request.reply) }
    }
}

/// Runs a supervisor until it is told to stop.
pub fn serve(options: Options) -> anyhow::Result<()> {
    run_to_the_end(|| Daemon::boot(options, Some(process::own_path()?)))
}

/// Carries on from the binary that has just `exec`ed this one, and left its handover in a descriptor.
pub fn resume(descriptor: RawFd) -> anyhow::Result<()> {
    let (handover, descriptors) = Handover::inherit(descriptor)?;
    run_to_the_end(|| Daemon::take_over(handover, descriptors))
}

pub async fn embed(options: Options) -> anyhow::Result<Embedded> {
    let (daemon, requests) = Daemon::boot(options, None)?;
    let (snapshots, commander) = (daemon.supervisor.snapshots(), daemon.commander.clone());
    Ok(Embedded { snapshots, commander, done: tokio::spawn(daemon.run(requests, Signals::none())) })
}

fn run_to_the_end(boot: impl FnOnce() -> anyhow::Result<(Daemon, mpsc::Receiver<Request>)>) -> anyhow::Result<()> {
    task::warn_of_panics();
    block_on(async {
        let signals = Signals::listen()?;
        let (daemon, requests) = boot()?;
        systemd::keep_watchdog_fed();
        systemd::ready();
        daemon.run(requests, signals).await;
        Ok(())
    })
}

/// Reads the config file as a boot or a reload needs it.
fn load_config(path: &std::path::Path) -> Result<Config, CommandError> {
    let config = config::load(path).map_err(CommandError::misuse)?;
    config.pins_fit(process::host_memory()).map_err(CommandError::misuse)?;
    Ok(config)
}

impl Daemon {
    async fn run(self, mut requests: mpsc::Receiver<Request>, signals: Signals) {
        let (own, own_requests) = mpsc::channel(MAX_QUEUED_REQUESTS);
        let (commands, supervisor, alerter) = (self.commands.clone(), self.supervisor.clone(), self.alerter.clone());
        tokio::spawn(async move {
            while task::has_panicked(route(&mut requests, &own, &commands, &supervisor, &alerter)).await {}
        });
        let files = Arc::default();
        let stop = tokio::select! {
            stop = self.serve_until_stop(own_requests, signals) => stop,
            () = self.keep_mending(&files) => Stop::by("another supervisor in its state folder"),
        };
        self.stop(stop, &files).await;
    }

    async fn serve_until_stop(
        &self,
        mut requests: mpsc::Receiver<Request<DaemonCommand>>,
        mut signals: Signals,
    ) -> Stop {
        loop {
            let request = tokio::select! {
                Some(request) = requests.recv() => request,
                signal = signals.next() => match signal {
                    Signal::Stop(name) => return Stop::by(name),
                    Signal::Reload => {
                        drop(self.reload(ReloadOptions::default(), "SIGHUP".into()).await);
                        continue;
                    }
                },
            };
            match request.command {
                DaemonCommand::Reload => self.reload_for(request, ReloadOptions::default()).await,
                DaemonCommand::ReloadWith(options) => self.reload_for(request, options).await,
                DaemonCommand::Upgrade { wait } => {
                    if let ControlFlow::Break(stop) =
                        self.serve_upgrade(wait, request, &mut requests, &mut signals).await
                    {
                        return stop;
                    }
                }
                DaemonCommand::Stop => return request.into(),
            }
        }
    }

    /// The upgrade is called off by a stop, and by the end of the command that asked for it.
    async fn serve_upgrade(
        &self,
        wait: Duration,
        Request { by, mut reply, .. }: Request<DaemonCommand>,
        requests: &mut mpsc::Receiver<Request<DaemonCommand>>,
        signals: &mut Signals,
    ) -> ControlFlow<Stop> {
        let stopped = |stop| (self.upgrade_failed("since the supervisor was stopped", &by), ControlFlow::Break(stop));
        let (failure, next) = tokio::select! {
            biased;
            name = signals.stop() => stopped(Stop::by(name)),
            Some(request) = refuse_until_stop(requests) => stopped(request.into()),
            () = reply.closed() => {
                (self.upgrade_failed("since its command was interrupted", &by), ControlFlow::Continue(()))
            }
            failure = self.upgrade(wait, &by) => (failure, ControlFlow::Continue(())),
        };
        let _ = reply.send(Err(failure));
        next
    }

    /// Answers in a task of its own, since the verdicts may take long and a stop must not wait for them.
    async fn reload_for(&self, request: Request<DaemonCommand>, options: ReloadOptions) {
        let answer = self.reload(options, request.by).await;
        let under_way = self.commands.subscribe();
        tokio::spawn(async move {
            let _ = request.reply.send(answer.await);
            drop(under_way);
        });
    }

    async fn stop(self, Stop { by, asker }: Stop, files: &Arc<Mutex<KeptFiles>>) {
        systemd::stopping();
        tokio::join!(self.supervisor.shut_down(), self.gateway.shutdown(), self.alerter.flush());
        tokio::join!(self.processes.shutdown(), self.tracer.flush(), self.mend_before_stop(files));
        self.supervisor.record(Event::new(EventKind::SupervisorStopped, format!("stopped by {by}")).by(Some(by)));
        let _ = self.supervisor.make_durable().await;
        self.supervisor.publish();
        self.lock.mark_clean_end();
        if let Some(asker) = asker {
            let _ = asker.send(Ok(Reply::Done(vec!["the supervisor and its servers have stopped".into()])));
        }
        self.control.shutdown().await;
    }
}

/// Requests are refused during an upgrade, since its `exec` would lose any that waited for their turn.
async fn refuse_until_stop(requests: &mut mpsc::Receiver<Request<DaemonCommand>>) -> Option<Request<DaemonCommand>> {
    loop {
        match requests.recv().await? {
            stop if stop.command == DaemonCommand::Stop => return Some(stop),
            other => {
                drop(other.reply.send(Err(CommandError::failed("an upgrade is under way; try again when it is over"))))
            }
        }
    }
}

/// Commands about the whole process are taken one at a time. All others run beside them, and beside each other.
async fn route(
    requests: &mut mpsc::Receiver<Request>,
    own: &mpsc::Sender<Request<DaemonCommand>>,
    commands: &watch::Sender<()>,
    supervisor: &supervisor::Handle,
    alerter: &Alerter,
) {
    while let Some(Request { command, by, reply }) = requests.recv().await {
        log::debug!("{by} asks for {command:?}");
        let supervisor = supervisor.clone();
        let answer = match command {
            Command::Daemon(command) => {
                if let Err(refused) = own.try_send(Request { command, by, reply }) {
                    let _ = refused
                        .into_inner()
                        .reply
                        .send(Err(CommandError::failed("the supervisor is busy or stopping")));
                }
                continue;
            }
            Command::Server(command) => {
                async move { supervisor::Operator::new(&supervisor, by).execute(command).await }.boxed()
            }
            Command::Query(query) => async move { supervisor::answer_query(&supervisor, query).await }.boxed(),
            Command::Alerts(AlertsCommand::TestAlerts) => alerter.clone().test(by).boxed(),
            Command::Check(CheckCommand::Check(asked)) => async move { check(&supervisor, asked).await }.boxed(),
        };
        let under_way = commands.subscribe();
        tokio::spawn(async move {
            let _ = reply.send(answer.await);
            drop(under_way);
        });
    }
}

async fn check(supervisor: &supervisor::Handle, asked: Check) -> Answer {
    let config_path = asked.config.clone();
    let config = blocking::run(move || load_config(&config_path)).await?;
    let found = supervisor::check(supervisor, asked, &config).await?;
    Ok(Reply::Done(vec![found.into()]))
}
