//! Replaces this binary with the one now at its path, in the same process.

use std::convert::Infallible;
use std::ffi::CString;
use std::fs;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use tokio::time::timeout;

use super::Daemon;
use super::handover::{self, Handover};
use super::signals::Deferral;
use crate::gateway::Parked;
use crate::model::{Text, units};
use crate::process;
use crate::snapshot::{CommandError, Event, EventKind};
use crate::sys::descriptors::Descriptors;
use crate::sys::stderr;

const VERIFY_TIMEOUT: Duration = Duration::from_secs(20);

/// The result changes when the file is replaced or rewritten.
fn fingerprint(binary: &Path) -> anyhow::Result<impl PartialEq + use<>> {
    let file = fs::metadata(binary).with_context(|| format!("cannot find {}", binary.display()))?;
    Ok((file.dev(), file.ino(), file.len(), file.mtime(), file.mtime_nsec()))
}

impl Daemon {
    /// Returns only if the upgrade did not happen, and then all is as it was.
    pub(super) async fn upgrade(&self, wait: Duration, by: Text) -> CommandError {
        let Err(error) = self.try_upgrade(wait, &by).await;
        let message = format!("the upgrade did not happen, and the old binary still serves: {error:#}");
        self.supervisor.record(Event::new(EventKind::Warning, message.as_str()).by(Some(by)));
        CommandError::failed(message)
    }

    async fn try_upgrade(&self, wait: Duration, by: &Text) -> anyhow::Result<Infallible> {
        let binary = self.binary.as_deref().context("the demo cannot be upgraded")?;
        let checked = fingerprint(binary)?;
        // The first check refuses a broken binary or config before any call has to wait.
        self.verify(binary, by).await?;
        // Calls still flow meanwhile. A server that outlasts this is started again, and a command loses its answer.
        let _ = timeout(wait, async { tokio::join!(self.supervisor.starts_finished(), self.commands.closed()) }).await;
        // Dropping this, as any failure below does, serves the parked connections again.
        let _parked = self.park(wait).await?;
        // A connection can be saved only while it is parked, so only this check sees them all.
        self.verify(binary, by).await?;
        tokio::join!(self.alerter.flush(), self.tracer.flush());
        let _ = self.supervisor.make_durable().await;
        ensure!(fingerprint(binary)? == checked, "{} changed after it was checked; try again", binary.display());
        log::debug!("upgrade: running {}, which has accepted the handover", binary.display());
        stderr::flush();
        self.exec(binary, by)
    }

    /// Holds back new calls, and waits for those in flight to finish.
    async fn park(&self, wait: Duration) -> anyhow::Result<Parked> {
        log::debug!("upgrade: parking new calls, with {} in flight", self.supervisor.open_calls());
        let parked = self.gateway.park();
        let quiet = async {
            parked.quiet().await;
            self.supervisor.calls_finished().await;
        };
        if timeout(wait, quiet).await.is_err() {
            let calls = self.supervisor.open_calls();
            let what = if calls == 0 { "an agent's request".into() } else { units::count(calls, "call") };
            let wait = units::duration(wait);
            bail!("{what} did not finish within {wait}; try a longer --wait, or see `mcpwarden calls`");
        }
        Ok(parked)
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
            lock: descriptors.keep(&self.lock)?,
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
