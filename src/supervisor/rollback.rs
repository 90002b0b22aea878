//! Pins a server's packages to an earlier time, starts it so, and ends the pin.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, SubsecRound, Utc};

use super::commands::Lines;
use super::known_good::Pin;
use super::{Handle, Operator, names};
use crate::config::Server;
use crate::model::{InstanceKey, ServerName, Text, time};
use crate::snapshot::{CommandError, Event, EventKind};
use crate::sys::blocking;

const DEFAULT_PIN_LENGTH: Duration = Duration::from_secs(7 * 86_400);
/// Pins end by the wall clock, which may be set at any time.
const EXPIRY_POLL: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_secs(600);
const AFTER_A_PIN: &str = "its next start resolves its packages afresh";

impl Operator<'_> {
    pub(super) async fn rollback(
        &self,
        server: ServerName,
        to: Option<DateTime<Utc>>,
        length: Option<Duration>,
    ) -> Lines {
        let pin = self.choose_pin(&server, to, length.unwrap_or(DEFAULT_PIN_LENGTH))?;
        let terms = format!("pinned to {} until {}", time::stamp(pin.to), time::stamp(pin.until));
        let earlier = self.supervisor.set_pin(&server, Some(pin));
        self.supervisor.record_pin(&server, EventKind::Pinned, format!("its packages are {terms}"), Some(&self.by));
        self.supervisor
            .with(|state, now| state.policy.clear_records(now, &server, &format!("rolled back by {}", self.by)));
        let mut failure = match self.start_afresh(&server).await {
            Ok(lines) => return Ok([vec![format!("{server} is {terms}").into()], lines].concat()),
            Err(failure) => failure,
        };
        self.supervisor.set_pin(&server, earlier);
        let kept = earlier.map(|pin| format!(", and the one to {} stays", time::stamp(pin.to))).unwrap_or_default();
        let dropped = format!("the pin to {} did not bring it up, so it is dropped{kept}", time::stamp(pin.to));
        failure.lines.push(format!("{server}: {dropped}").into());
        failure.lines.push("Try another time with --to. An index that gives no upload times defeats a pin.".into());
        self.supervisor.record_pin(&server, EventKind::PinEnded, dropped, Some(&self.by));
        Err(failure)
    }

    fn choose_pin(
        &self,
        server: &ServerName,
        to: Option<DateTime<Utc>>,
        length: Duration,
    ) -> Result<Pin, CommandError> {
        names::check_server(self.supervisor, server)?;
        let state = self.supervisor.0.state.lock();
        let settings = state.policy.settings(&InstanceKey::shared(server.clone()));
        if settings.and_then(|settings| settings.launch.installer()).is_none() {
            return Err(CommandError::failed(format!(
                "{server} cannot be rolled back, since its command is neither npx nor uvx; \
                 put an earlier version in its place, and reload or restart it"
            )));
        }
        let unknown = || format!("no stable start of {server} is on record; give a time with --to, such as --to 2d");
        let to = to.or_else(|| Some(state.known_good.good(server)?.safe_time()));
        let (to, now) = (to.ok_or_else(|| CommandError::failed(unknown()))?, Utc::now());
        if to > now {
            return Err(CommandError::misuse(format!("{} is in the future; give an earlier time", time::stamp(to))));
        }
        let until = time::after(now, length).ok_or_else(|| CommandError::misuse("--for is too long"))?;
        // npm reads no finer a time than this.
        Ok(Pin { to: to.trunc_subsecs(3), until })
    }

    pub(super) fn end_rollback(&self, server: &ServerName) -> Lines {
        if self.supervisor.end_pin(server, &format!("ended by {}", self.by), Some(&self.by)) {
            return Ok(vec![format!("{server} is no longer pinned; {AFTER_A_PIN}").into()]);
        }
        names::check_server(self.supervisor, server)?;
        Ok(vec![format!("{server} has no pin").into()])
    }
}

impl Handle {
    fn set_pin(&self, server: &ServerName, pin: Option<Pin>) -> Option<Pin> {
        let earlier = self.with(|state, _| state.known_good.set_pin(server, pin));
        self.store_known_good(server);
        earlier
    }

    fn record_pin(&self, server: &ServerName, kind: EventKind, message: String, by: Option<&Text>) {
        self.record(Event::about(&InstanceKey::shared(server.clone()), kind, message).by(by.cloned()));
    }

    /// The process goes on, since a restart might pull in the very release that the pin kept out.
    fn end_pin(&self, server: &ServerName, why: &str, by: Option<&Text>) -> bool {
        let Some(pin) = self.0.state.lock().known_good.pin(server) else { return false };
        self.set_pin(server, None);
        let message = format!("the pin to {} is over: {why}; {AFTER_A_PIN}", time::stamp(pin.to));
        self.record_pin(server, EventKind::PinEnded, message, by);
        true
    }

    pub(super) fn end_expired_pins(&self) {
        let (state, now) = (self.0.state.lock(), Utc::now());
        let expired: Vec<_> =
            state.known_good.pins().filter(|(_, pin)| pin.until <= now).map(|(server, _)| server.clone()).collect();
        drop(state);
        for server in expired {
            self.end_pin(&server, "its time is up", None);
        }
    }

    pub(super) async fn keep_ending_pins(self) {
        loop {
            tokio::time::sleep(EXPIRY_POLL).await;
            self.end_expired_pins();
        }
    }

    /// Gives the settings to start a server with, and the time that they are pinned to.
    pub(super) fn with_pin(
        &self,
        server: &ServerName,
        mut settings: Arc<Server>,
    ) -> (Arc<Server>, Option<DateTime<Utc>>) {
        let pin = self.0.state.lock().known_good.pin(server);
        let Some(Pin { to, .. }) = pin.filter(|_| settings.launch.installer().is_some()) else {
            return (settings, None);
        };
        Arc::make_mut(&mut settings).launch.pin(to, &self.npm_cache(to));
        (settings, Some(to))
    }

    fn npm_cache(&self, to: DateTime<Utc>) -> PathBuf {
        self.0.state_dir.npm_caches().join(to.timestamp_millis().to_string())
    }

    /// Deletes the caches of pins that have ended, once no process runs from them.
    pub(super) async fn keep_sweeping_npm_caches(self) {
        loop {
            let folder = self.0.state_dir.npm_caches();
            let list = move || Vec::from_iter(folder.read_dir().into_iter().flatten().flatten().map(|one| one.path()));
            let mut caches = blocking::run(list).await;
            let in_use = self.npm_caches_in_use();
            caches.retain(|cache| !in_use.contains(cache));
            blocking::run(move || caches.iter().for_each(|cache| drop(std::fs::remove_dir_all(cache)))).await;
            tokio::time::sleep(SWEEP_INTERVAL).await;
        }
    }

    fn npm_caches_in_use(&self) -> Vec<PathBuf> {
        let state = self.0.state.lock();
        let running = state.all_resources().filter(|resources| resources.child.is_some());
        let times = running.filter_map(|resources| resources.packages.pinned_to);
        times.chain(state.known_good.pins().map(|(_, pin)| pin.to)).map(|to| self.npm_cache(to)).collect()
    }
}
