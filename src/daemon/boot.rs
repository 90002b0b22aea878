//! Puts a supervisor together, afresh or from a handover.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::Context as _;
use tokio::sync::mpsc;

use super::handover::Handover;
use super::lock::Lock;
use super::{Daemon, Options, load_config};
use crate::config::{self, Config};
use crate::control;
use crate::gateway::Gateway;
use crate::model::Text;
use crate::observe::{Alerter, Supervised, Tracer};
use crate::process::{self, Processes};
use crate::snapshot::{CommandError, Commander, Event, EventKind, Identity, Request, Row};
use crate::store::Store;
use crate::supervisor::{Handle, Parts};
use crate::sys::clock;
use crate::sys::descriptors::Descriptors;
use crate::sys::paths::{self, StateDir};
use crate::sys::stderr;

type Booted = anyhow::Result<(Daemon, mpsc::Receiver<Request>)>;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What is the same however the supervisor begins.
struct Startup {
    config_path: PathBuf,
    state: StateDir,
    binary: Option<PathBuf>,
    identity: Identity,
    lock: Lock,

    processes: Processes,
}

impl Daemon {
    pub(super) fn boot(options: Options, binary: Option<PathBuf>) -> Booted {
        let Options { config_path, config, state } = options;
        config.pins_fit(process::host_memory()).map_err(CommandError::misuse)?;
        process::raise_descriptor_limit();
        state.create()?;
        let (lock, unclean_pid) = Lock::take(&state)?;
        let processes = Processes::succeed(&state).context("cannot supervise processes")?;
        let host = Text::from_bytes(rustix::system::uname().nodename().to_bytes());
        let identity =
            Identity { host, version: VERSION.into(), pid: std::process::id(), generation: 1, started: clock::now() };
        let startup = Startup { config_path, state, binary, identity, lock, processes };
        let (supervisor, alerter) = startup.supervise(config, Handle::new);
        if let Some(pid) = unclean_pid {
            let message = format!("the last supervisor (pid {pid}) was killed or crashed, or its host went down");
            supervisor.record(Event::new(EventKind::UncleanEnd, message));
        }
        let gateway = Gateway::start(supervisor.clone(), &startup.state, None);
        let started = format!("mcpwarden {VERSION}, pid {}", std::process::id());
        let daemon = gateway.and_then(|gateway| startup.open(supervisor, alerter, gateway, None))?;
        daemon.0.lock.mark_running();
        daemon.0.supervisor.record(Event::new(EventKind::SupervisorStarted, started));
        daemon.0.supervisor.run();
        Ok(daemon)
    }

    pub(super) fn take_over(handover: Handover, mut descriptors: Descriptors) -> Booted {
        let descriptors = &mut descriptors;
        let config = config::parse(&handover.config_source, &handover.config_path)?;
        let before = Identity::from(handover.identity);
        let by = Text::from(handover.by);
        let identity = Identity { version: VERSION.into(), generation: before.generation + 1, ..before.clone() };
        let upgraded = format!("from {} to {VERSION}; generation {}", before.version, identity.generation);
        let state = StateDir::at(handover.state_dir);
        let lock = Lock::inherit(descriptors.take(handover.lock)?, &state);
        let startup = Startup {
            config_path: handover.config_path,
            state,
            binary: Some(handover.binary),
            identity,
            lock,
            processes: Processes::restore(handover.processes, descriptors)?,
        };
        let (supervisor, alerter) =
            startup.supervise(config, |parts| Handle::resume(parts, handover.supervisor, descriptors));
        let gateway = Gateway::start(supervisor.clone(), &startup.state, Some((handover.gateway, descriptors)))?;
        let (daemon, requests) = startup.open(supervisor, alerter, gateway, Some((handover.control, descriptors)))?;
        daemon.supervisor.record(Event::new(EventKind::Upgraded, upgraded).by(Some(by.clone())));
        let loaded = load_config(&daemon.config_path);
        if !loaded.as_ref().is_ok_and(|loaded| loaded.source == handover.config_source) {
            // A failure leaves an event, and the old config.
            let _ = daemon.adopt(loaded, &daemon.supervisor.changed_files(), false, by);
        }
        daemon.supervisor.run();
        Ok((daemon, requests))
    }
}

fn log_event(event: &Event) {
    let subject = event.subject().map_or_else(|| "-".into(), |key| key.to_string());
    stderr::write_line(event.at, format_args!("{subject} {}: {}", event.kind, event.message.in_full()));
}

fn start_tracer(supervisor: &Handle, host: Text) -> Tracer {
    let recorder = supervisor.clone();
    let warn = move |warning: String| recorder.record(Event::new(EventKind::Warning, warning));
    let tracer = Tracer::start(supervisor.config().telemetry.clone(), host, warn);
    let spans = tracer.clone();
    supervisor.observe_calls(move |call| spans.offer(call));
    tracer
}

impl Supervised for OnceLock<Handle> {
    fn record(&self, event: Event) {
        if let Some(supervisor) = self.get() {
            supervisor.record(event);
        }
    }

    fn rows(&self) -> Vec<Arc<Row>> {
        self.get().map(|supervisor| supervisor.snapshots().borrow().servers.clone()).unwrap_or_default()
    }
}

impl Startup {
    fn supervise(&self, config: Config, make: impl FnOnce(Parts) -> Handle) -> (Handle, Alerter) {
        self.processes.keep_listed_in(&self.state);
        let (store, mut loaded) = Store::open(&self.state.database());
        let warnings = std::mem::take(&mut loaded.warnings);
        // The alerter hears the supervisor's events, so it must exist before the supervisor does.
        let supervised = Arc::new(OnceLock::<Handle>::new());
        let (settings, host) = (config.alerts.clone(), self.identity.host.clone());
        let alerter =
            Alerter::start(settings, host, self.state.told_alerts(), self.processes.clone(), supervised.clone());
        let alerts = alerter.clone();
        // A supervisor with no binary of its own is inside a command that needs the terminal.
        let logs_events = self.binary.is_some();
        let supervisor = make(Parts {
            config: Arc::new(config),
            identity: self.identity.clone(),
            state_dir: self.state.clone(),
            processes: self.processes.clone(),
            store,
            loaded,
            observer: Box::new(move |event| {
                if logs_events {
                    log_event(event);
                }
                alerts.offer(event);
            }),
        });
        supervised.get_or_init(|| supervisor.clone());
        warnings.into_iter().for_each(|warning| supervisor.record(Event::new(EventKind::Warning, warning)));
        (supervisor, alerter)
    }

    /// The operators' socket comes last, since its greeting tells them that all else is up.
    fn open(
        self,
        supervisor: Handle,
        alerter: Alerter,
        gateway: Gateway,
        inherited: Option<(control::Saved, &mut Descriptors)>,
    ) -> std::io::Result<(Daemon, mpsc::Receiver<Request>)> {
        let Self { config_path, state, binary, identity, lock, processes } = self;
        let (commander, requests) = Commander::channel(paths::account(rustix::process::getuid().as_raw()));
        let publisher = supervisor.clone();
        let access = control::Supervisor {
            snapshots: supervisor.snapshots(),
            refresh: Box::new(move || publisher.publish_if_changed()),
            commander: commander.clone(),
            config: supervisor.reconfigured(),
        };
        let control = control::Server::start(access, &state, inherited)?;
        let tracer = start_tracer(&supervisor, identity.host.clone());
        let daemon = Daemon {
            config_path,
            state,
            binary,
            identity,
            lock,
            processes,
            alerter,
            tracer,
            supervisor,
            gateway,
            control,
            commander,
            commands: Default::default(),
        };
        Ok((daemon, requests))
    }
}
