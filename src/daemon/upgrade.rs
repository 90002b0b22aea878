//! Replaces this binary with the one now at its path, in the same process.

use std::convert::Infallible;
use std::ffi::CString;
use std::fmt::Display;
use std::fs;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use tokio::time::{sleep, timeout};

use super::Daemon;
use super::handover::{self, Handover};
use super::pacing::{ATTEMPT_LIMIT, Pacing, slow_servers};
use super::signals::Deferral;
use crate::gateway::{HoldBack, Parking};
use crate::model::{Moment, Text, units};
use crate::process;
use crate::snapshot::{CommandError, Event, EventKind, Upgrade};
use crate::supervisor::Handle;
use crate::sys::descriptors::Descriptors;
use crate::sys::{clock, stderr};

const VERIFY_TIMEOUT: Duration = Duration::from_secs(20);
/// The calls in flight are looked at this often while all new ones wait, and this often otherwise.
const PARKED_POLL_INTERVAL: Duration = Duration::from_millis(2);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// An upgrade that is under way. Dropping it, as any failure or interruption does, lets the held calls go on.
struct Progress {
    supervisor: Handle,
    shown: Upgrade,
    parking: Parking,
    pacing: Pacing,
}

impl Progress {
    fn hold_back(&mut self, held: HoldBack) {
        self.shown.holds_all = held == HoldBack::All;
        self.shown.holding =
            if let HoldBack::CallsTo(all) = &held { all.iter().cloned().collect() } else { Vec::new() };
        self.supervisor.show_upgrade(Some(self.shown.clone()));
        self.parking.hold_back(held);
    }

    /// Returns when no call is in flight and every connection is parked.
    async fn park(&mut self, since: Moment, wait: Duration) -> anyhow::Result<()> {
        loop {
            let (now, calls) = (clock::now(), self.supervisor.oldest_calls());
            self.shown.waiting_for = slow_servers(now, &calls).into_iter().collect();
            let held = self.pacing.decide(now, &calls);
            self.hold_back(held);
            if self.parking.wind_down() {
                return Ok(());
            }
            let is_winding_down = self.shown.holds_all && calls.is_empty();
            if now - since >= wait && !is_winding_down {
                let calls = self.supervisor.open_calls();
                let what = if calls == 0 { "an agent's request".into() } else { units::count(calls, "call") };
                let wait = units::duration(wait);
                bail!("{what} did not finish within {wait}; try a longer --wait, or see `mcpwarden calls`");
            }
            sleep(if self.shown.holds_all { PARKED_POLL_INTERVAL } else { POLL_INTERVAL }).await;
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.supervisor.show_upgrade(None);
    }
}

/// The result changes when the file is replaced or rewritten.
fn fingerprint(binary: &Path) -> anyhow::Result<impl PartialEq + use<>> {
    let file = fs::metadata(binary).with_context(|| format!("cannot find {}", binary.display()))?;
    Ok((file.dev(), file.ino(), file.len(), file.mtime(), file.mtime_nsec()))
}

impl Daemon {
    /// Returns only if the upgrade did not happen, and then all is as it was. The same holds if it is dropped.
    pub(super) async fn upgrade(&self, wait: Duration, by: &Text) -> CommandError {
        let Err(error) = self.try_upgrade(wait, by).await;
        self.upgrade_failed(format_args!("and the old binary still serves: {error:#}"), by)
    }

    pub(super) fn upgrade_failed(&self, why: impl Display, by: &Text) -> CommandError {
        let message = format!("the upgrade did not happen, {why}");
        self.supervisor.record(Event::new(EventKind::Warning, message.as_str()).by(Some(by.clone())));
        CommandError::failed(message)
    }

    async fn try_upgrade(&self, wait: Duration, by: &Text) -> anyhow::Result<Infallible> {
        let binary = self.binary.as_deref().context("the demo cannot be upgraded")?;
        let checked = fingerprint(binary)?;
        let mut progress = Progress {
            supervisor: self.supervisor.clone(),
            shown: Upgrade { by: by.clone(), since: clock::now(), ..Upgrade::default() },
            parking: self.gateway.parking(),
            pacing: Pacing::default(),
        };
        progress.hold_back(HoldBack::Nothing);
        // The first check refuses a broken binary or config before any call has to wait.
        self.verify(binary, by).await?;
        // Calls still flow meanwhile. A server that outlasts this is started again, and a command loses its answer.
        let _ = timeout(wait, async { tokio::join!(self.supervisor.starts_finished(), self.commands.closed()) }).await;
        let since = clock::now();
        loop {
            progress.park(since, wait).await?;
            if let Ok(prepared) = timeout(progress.pacing.time_left(clock::now()), self.prepare(binary, by)).await {
                break prepared?;
            }
            let limit = units::duration(ATTEMPT_LIMIT);
            ensure!(
                clock::now() - since < wait,
                "the handover was not ready after calls had waited {limit}; try again"
            );
            progress.pacing.give_way(clock::now());
        }
        ensure!(fingerprint(binary)? == checked, "{} changed after it was checked; try again", binary.display());
        log::debug!("upgrade: running {}, which has accepted the handover", binary.display());
        stderr::flush();
        self.exec(binary, by)
    }

    /// A connection can be saved only while it is parked, so only this check sees them all.
    async fn prepare(&self, binary: &Path, by: &Text) -> anyhow::Result<()> {
        self.verify(binary, by).await?;
        tokio::join!(self.alerter.flush(), self.tracer.flush());
        let _ = self.supervisor.make_durable().await;
        Ok(())
    }

    /// Asks the new binary whether it can read the handover as it now stands, and the config.
    async fn verify(&self, binary: &Path, by: &Text) -> anyhow::Result<()> {
        let handover = self.save(binary, by, &mut Descriptors::default())?;
        log::debug!("upgrade: asking {} to check a handover of {} bytes", binary.display(), handover.len());
        let argv = [binary.to_string_lossy().into_owned(), "verify-handover".into()];
        let ran = self.processes.run(&argv, handover, VERIFY_TIMEOUT).await;
        let (exit, stderr) = ran.with_context(|| format!("cannot run {}", binary.display()))?;
        let said = String::from_utf8_lossy(&stderr);
        match said.trim() {
            said if said.ends_with(handover::ACCEPTED) => Ok(()),
            "" => bail!("{} is not a working mcpwarden: asked to check the handover, it {exit}", binary.display()),
            said => bail!("{} refused to take over:\n{said}", binary.display()),
        }
    }

    /// Gives the handover as JSON. The check and the `exec` both get theirs from here.
    fn save(&self, binary: &Path, by: &Text, descriptors: &mut Descriptors) -> io::Result<Vec<u8>> {
        let handover = Handover {
            version: handover::VERSION,
            by: by.to_string(),
            binary: binary.to_owned(),
            config_path: self.config_path.clone(),
            config_source: self.supervisor.config().source.clone(),
            state_dir: self.state.path().to_owned(),
            identity: (&self.identity).into(),
            lock: self.lock.save(descriptors)?,
            processes: self.processes.save(descriptors)?,
            supervisor: self.supervisor.save(descriptors)?,
            gateway: self.gateway.save(descriptors)?,
            control: self.control.save(descriptors)?,
            descriptors: descriptors.numbers(),
        };
        Ok(serde_json::to_vec(&handover)?)
    }

    /// This is not async, so that nothing can change between the save and the `exec`.
    fn exec(&self, binary: &Path, by: &Text) -> anyhow::Result<Infallible> {
        let mut descriptors = Descriptors::default();
        let handover = self.save(binary, by, &mut descriptors).context("cannot save the state")?;
        descriptors.make_inheritable()?;
        let mut file = process::inheritable_file("mcpwarden handover")?;
        file.write_all(&handover)?;
        let path = CString::new(binary.as_os_str().as_bytes())?;
        // Unlike `Command::exec`, this leaves our signal dispositions alone if it fails.
        let argv = [path.as_c_str(), c"resume", &CString::new(file.as_raw_fd().to_string())?];
        let _deferred = Deferral::begin()?;
        nix::unistd::execv(&path, &argv).with_context(|| format!("cannot run {}", binary.display()))
    }
}
