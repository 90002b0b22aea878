//! Starts, stops and probes servers as the policy says, and publishes what it sees. It never reads an agent's message.

mod agents;
mod canary;
mod canary_schedule;
mod check;
mod commands;
mod connection;
mod cpu;
mod diagnoses;
mod driver;
mod finished;
mod good_starts;
mod health;
mod journal;
mod known_good;
mod launch;
mod listing;
mod log;
mod look;
mod measure;
mod names;
mod output;
mod own_call;
mod past;
mod permit;
mod private;
mod publish;
mod queries;
mod reload;
mod reload_plan;
mod rollback;
mod rollout;
mod runner;
mod saved;
mod state;
mod tools;
mod versions;

use std::sync::{Arc, OnceLock};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

pub use self::check::{check, check_copy};
pub use self::commands::Operator;
pub use self::finished::{CallStart, end_of_reply};
pub use self::journal::Observer;
pub use self::listing::{ListError, ListFetcher};
pub use self::permit::{AgentGuard, CallSpec, Lease, Permit};
pub use self::queries::answer_query;
pub use self::reload::{ChangedFiles, Trials};
pub use self::saved::Saved;
use self::state::State;

use crate::catalog::Catalogs;
use crate::config::{Caps, Config, Server};
use crate::history::Recorder;
use crate::model::{InstanceKey, Moment, Secrets, ServerName, Text};
pub use crate::policy::{CallKind, Fingerprint};
use crate::process::{self, Processes};
use crate::snapshot::{Answer, CommandError, Event, Identity, Reply, Snapshot};
use crate::stats::Totals;
use crate::store::{Loaded, Store};
use crate::sys::clock;
use crate::sys::paths::StateDir;
use crate::upstream::Link;
use crate::wire::Message;

/// No more ids than this were given out after the last that was stored, in a flood or just before a kill.
const UNSTORED_CALL_IDS: u64 = 1_000_000;

/// The relay hears of links through this. It is called with no lock held, in the order in which things happen.
pub trait Listener: Send + Sync {
    /// Gives the capabilities to declare to a legacy server in its handshake.
    fn capabilities(&self, key: &InstanceKey) -> serde_json::Value;
    /// Tells whether the server has asked for its roots over this link, and its agent has yet to answer.
    fn awaits_roots(&self, link: &Link) -> bool;
    /// A link is ready: a new one, one whose session was renewed, or one that came through an upgrade.
    fn linked(&self, key: &InstanceKey, link: &Link);
    /// A server sent a notification or request that belongs to no call.
    fn heard(&self, key: &InstanceKey, link: &Link, message: Message);
    fn unlinked(&self, key: &InstanceKey);
    fn credential_changed(&self, key: &InstanceKey);
}

/// What a supervisor is made from.
pub struct Parts {
    pub config: Arc<Config>,
    pub identity: Identity,
    pub state_dir: StateDir,
    pub processes: Processes,
    pub store: Store,
    pub loaded: Loaded,
    pub observer: Observer,
}

#[derive(Clone)]
pub struct Handle(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    /// Wakes the driver: there are orders, or the earliest deadline has moved earlier.
    work: Notify,
    /// Wakes the publisher.
    changed: Notify,
    /// Asks for a measurement of memory ahead of its turn.
    measure_soon: Notify,
    config: watch::Sender<Arc<Config>>,
    config_secrets: Mutex<Secrets>,
    snapshots: watch::Sender<Snapshot>,
    catalogs: Catalogs,
    listener: OnceLock<Arc<dyn Listener>>,
    identity: Identity,
    state_dir: StateDir,
    processes: Processes,
    store: Store,
}

fn caps(config: &Config) -> Caps {
    config.fleet.caps(process::host_memory())
}

impl Handle {
    /// Nothing starts until `run`.
    pub fn new(mut parts: Parts) -> Self {
        let holds = std::mem::take(&mut parts.loaded.holds);
        let agent_holds = std::mem::take(&mut parts.loaded.agent_holds);
        let usual_times = health::load_usual_times(&parts.state_dir);
        let handle = Self::assemble(parts);
        let (config, wall) = (handle.config(), Utc::now());
        let caps = caps(&config);
        handle.with(|state, now| {
            let moment_of = |until: DateTime<Utc>| now + (until - wall).to_std().unwrap_or_default();
            for hold in agent_holds {
                let ends = hold.until.map(moment_of);
                state.policy.restore_agent_hold(hold, ends);
            }
            for hold in holds {
                let since = now - (wall - hold.at).to_std().unwrap_or_default();
                let ends = hold.until.map(moment_of);
                state.policy.restore_hold(hold, since, ends);
            }
            state.health.inherit_usual_times(usual_times);
            state.health.configure(now, &config);
            state.policy.configure(now, &config, caps);
        });
        handle
    }

    fn assemble(parts: Parts) -> Self {
        let Parts { config, identity, state_dir, processes, store, loaded, observer } = parts;
        let config_secrets = Mutex::new(config.hold_secrets());
        let catalogs = Catalogs::default();
        catalogs.load(loaded.catalogs, |server| listing::launch_digest(&config, server));
        let journal = journal::Journal::new(store.clone(), loaded.next_seq, loaded.recent, observer);
        let mut state =
            State::new(journal, Recorder::new(clock::now(), Utc::now(), loaded.earlier, identity.generation > 1));
        state.recorder.configure(&config);
        state.known_good.load(loaded.known_good);
        state.call_ids.skip_to(loaded.last_call_id.saturating_add(UNSTORED_CALL_IDS));
        store.set_limits(config.history);
        Self(Arc::new(Shared {
            state: Mutex::new(state),
            work: Notify::new(),
            changed: Notify::new(),
            measure_soon: Notify::new(),
            config: watch::Sender::new(config),
            config_secrets,
            snapshots: watch::Sender::default(),
            catalogs,
            listener: OnceLock::new(),
            identity,
            state_dir,
            processes,
            store,
        }))
    }

    /// Starts the supervisor's own tasks, which last as long as the runtime. After an upgrade, the relay must have
    /// taken its leases again before this.
    pub fn run(&self) {
        self.with(|state, now| state.policy.resume(now));
        self.end_expired_pins();
        self.announce_inherited_links();
        self.publish();
        self.keep_running(Self::drive);
        self.keep_running(Self::keep_publishing);
        self.keep_running(Self::keep_measuring);
        self.keep_running(Self::keep_sending_canaries);
        self.keep_running(Self::keep_storing_catalogs);
        self.keep_running(Self::keep_ending_pins);
        self.keep_running(Self::keep_sweeping_npm_caches);
        self.keep_running(Self::keep_storing_usual_times);
    }

    fn keep_running<F: Future<Output = ()> + Send + 'static>(&self, run: fn(Self) -> F) {
        crate::sys::task::keep_running_with(self, run);
    }

    /// All changes to the state go through this, which takes the lock and then carries out the policy's actions.
    fn with<T>(&self, change: impl FnOnce(&mut State, Moment) -> T) -> T {
        let mut state = self.0.state.lock();
        let result = change(&mut state, clock::now());
        if state.apply_actions() {
            self.0.work.notify_one();
        }
        if !std::mem::replace(&mut state.unpublished, true) {
            self.0.changed.notify_one();
        }
        result
    }

    pub fn config(&self) -> Arc<Config> {
        self.0.config.borrow().clone()
    }

    pub fn reconfigured(&self) -> watch::Receiver<Arc<Config>> {
        self.0.config.subscribe()
    }

    pub fn snapshots(&self) -> watch::Receiver<Snapshot> {
        self.0.snapshots.subscribe()
    }

    /// Gives the snapshot that was last published.
    pub fn snapshot(&self) -> Snapshot {
        self.0.snapshots.borrow().clone()
    }

    pub fn totals(&self) -> Totals {
        self.0.state.lock().stats.totals()
    }

    pub fn catalogs(&self) -> &Catalogs {
        &self.0.catalogs
    }

    pub fn record(&self, event: Event) {
        self.with(|state, _| state.record(event));
    }

    /// Answers a command once its effect is on disk and in the published snapshot.
    pub async fn conclude(&self, lines: Result<Vec<Text>, CommandError>) -> Answer {
        let stored = self.make_durable().await;
        self.publish();
        let warning =
            stored.err().map(|problem| format!("warning: this is in force, but not on disk: {problem}").into());
        Ok(Reply::Done(lines?.into_iter().chain(warning).collect()))
    }

    pub fn set_listener(&self, listener: Arc<dyn Listener>) {
        self.0.listener.get_or_init(|| listener);
    }

    fn tell_listener(&self, tell: impl FnOnce(&dyn Listener)) {
        if let Some(listener) = self.0.listener.get() {
            tell(listener.as_ref());
        }
    }

    /// Gives the settings that are in force for an instance, which a rollback makes differ from the config's.
    fn settings(&self, key: &InstanceKey) -> Option<Arc<Server>> {
        self.0.state.lock().policy.settings(key)
    }

    /// Ends the calls in flight, and returns when every server's tree is gone.
    pub async fn shut_down(&self) {
        self.publish();
        self.0.state.lock().recorder.begin_to_stop();
        self.with(|state, now| state.policy.shut_down(now));
        tokio::join!(self.until(|state| state.policy.is_at_rest()), self.store_usual_times());
    }

    /// Gives the server of each instance that has calls open, and when the oldest of them began.
    pub fn oldest_calls(&self) -> Vec<(ServerName, Moment)> {
        self.0.state.lock().policy.oldest_calls()
    }

    /// Returns when no server is in the middle of starting.
    pub async fn starts_finished(&self) {
        self.until(|state| !state.policy.is_starting_any()).await;
    }

    pub fn open_calls(&self) -> usize {
        self.0.state.lock().policy.open_calls()
    }

    /// Polls, so that the path of a call need tell nobody of its end.
    async fn until(&self, condition: impl Fn(&State) -> bool) {
        while !condition(&self.0.state.lock()) {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    }
}
