//! The handover is all that one binary tells the next in an upgrade. It is JSON, and never touches a disk, since it
//! holds secrets.

#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::RawFd;
use std::path::PathBuf;

use anyhow::{Context as _, ensure};
use serde::{Deserialize, Serialize};

use super::load_config;
use crate::model::Moment;
use crate::snapshot::Identity;
use crate::sys::descriptors::{Descriptors, Slot};
use crate::sys::stderr;
use crate::{config, control, gateway, process, supervisor};

/// A new optional field leaves this as it is. A release that raises it must still read every earlier version.
pub const VERSION: u32 = 1;
/// `verify-handover` ends its stderr with this, so that a program that merely exits with 0 is not taken for a
/// supervisor. Released supervisors look for these exact words.
pub const ACCEPTED: &str = "mcpwarden accepts this handover";

#[derive(Serialize, Deserialize)]
pub struct Handover<S = supervisor::Saved> {
    pub version: u32,
    /// This names the operator who asked for the upgrade.
    pub by: String,
    pub binary: PathBuf,
    pub config_path: PathBuf,
    /// This is the config in force, which the file may no longer hold.
    pub config_source: String,
    pub state_dir: PathBuf,
    pub identity: SavedIdentity,
    pub lock: Slot,
    pub processes: process::Saved,
    pub supervisor: S,
    pub gateway: gateway::Saved,
    pub control: control::Saved,
    /// Each `Slot` is an index into this list of descriptor numbers.
    pub descriptors: Vec<RawFd>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedIdentity {
    host: String,
    version: String,
    pid: u32,
    generation: u64,
    started: Moment,
}

impl From<&Identity> for SavedIdentity {
    fn from(identity: &Identity) -> Self {
        let Identity { ref host, ref version, pid, generation, started } = *identity;
        Self { host: host.to_string(), version: version.to_string(), pid, generation, started }
    }
}

impl From<SavedIdentity> for Identity {
    fn from(saved: SavedIdentity) -> Self {
        let SavedIdentity { host, version, pid, generation, started } = saved;
        Self { host: host.into(), version: version.into(), pid, generation, started }
    }
}

impl Handover {
    fn read(mut source: impl Read) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let mut bytes = Vec::new();
        source.read_to_end(&mut bytes)?;
        let Versioned { version } = serde_json::from_slice(&bytes).context("this is no handover")?;
        ensure!(version == VERSION, "the handover has version {version}, and this binary reads up to {VERSION}");
        serde_json::from_slice(&bytes).context("cannot read the handover")
    }

    /// Reads the handover that the previous binary left in a descriptor, and takes the descriptors that it lists.
    pub fn inherit(descriptor: RawFd) -> anyhow::Result<(Self, Descriptors)> {
        ensure!(descriptor > 2, "`resume` is run by `mcpwarden upgrade`, not by hand");
        // SAFETY: nothing has been opened since the `exec`, so the descriptors that are open beyond the standard
        // three are the ones that were left to us, and have no other owner.
        let mut own = unsafe { Descriptors::inherit(&[descriptor]) }.context("there is no handover to resume from")?;
        let mut file = File::from(own.take(Slot::FIRST)?);
        file.rewind()?;
        let handover = Self::read(&file)?;
        // SAFETY: the previous binary left these open for us too, and nothing else owns them.
        let descriptors = unsafe { Descriptors::inherit(&handover.descriptors) }?;
        Ok((handover, descriptors))
    }
}

/// The old binary runs this in the new one, with a handover on stdin, before it gives anything up.
pub fn verify_handover() -> anyhow::Result<()> {
    let handover = Handover::read(io::stdin().lock())?;
    config::parse(&handover.config_source, &handover.config_path)?;
    load_config(&handover.config_path)?;
    // A debug line that followed the acceptance would turn it into a refusal.
    stderr::flush();
    eprintln!("{ACCEPTED}");
    Ok(())
}
