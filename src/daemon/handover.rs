//! All that one binary tells the next in an upgrade. It is JSON, and never touches a disk, since it holds secrets.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::RawFd;
use std::path::PathBuf;

use anyhow::{Context as _, ensure};
use serde::{Deserialize, Serialize};

use super::load_config;
use crate::model::Text;
use crate::snapshot::Identity;
use crate::sys::descriptors::{Descriptors, Slot};
use crate::{config, control, gateway, process, supervisor};

/// A release that changes anything saved here raises this, and must still read every earlier version.
pub const VERSION: u32 = 1;
/// What `verify-handover` prints, so that a program that merely exits with 0 is not taken for a supervisor.
pub const ACCEPTED: &str = "mcpwarden accepts this handover";

#[derive(Serialize, Deserialize)]
pub struct Handover<S = supervisor::Saved> {
    pub version: u32,
    pub by: Text,
    pub binary: PathBuf,
    pub config_path: PathBuf,
    /// The config in force, which the file may no longer hold.
    pub config_source: String,
    pub state_dir: PathBuf,
    pub identity: Identity,
    pub lock: Slot,
    pub processes: process::Saved,
    pub supervisor: S,
    pub gateway: gateway::Saved,
    pub control: control::Saved,
    /// The number of each `Slot`'s descriptor.
    pub descriptors: Vec<RawFd>,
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

    pub fn inherit(descriptor: RawFd) -> anyhow::Result<(Self, Descriptors)> {
        ensure!(descriptor > 2, "`resume` is run by `mcpwarden upgrade`, not by hand");
        // SAFETY: nothing has been opened since the `exec`, so the descriptors that are open beyond the standard
        // three are the ones that were left to us, and have no other owner.
        let mut own = unsafe { Descriptors::inherit(&[descriptor]) }.context("there is no handover to resume from")?;
        let mut file = File::from(own.take(Slot::FIRST)?);
        file.rewind()?;
        let handover = Self::read(&file)?;
        // SAFETY: as above.
        let descriptors = unsafe { Descriptors::inherit(&handover.descriptors) }?;
        Ok((handover, descriptors))
    }
}

/// Run in the new binary, with a handover on stdin, before the old one gives anything up.
pub fn verify_handover() -> anyhow::Result<()> {
    let handover = Handover::read(io::stdin().lock())?;
    config::parse(&handover.config_source, &handover.config_path)?;
    load_config(&handover.config_path)?;
    eprintln!("{ACCEPTED}");
    Ok(())
}
