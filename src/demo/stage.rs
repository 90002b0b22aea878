//! The folder in which the demo runs, which is removed however the demo ends.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, ensure};
use tempfile::TempDir;

use super::agents::HABITS;
use super::server::FAULTS_FOLDER;
use crate::sys::paths::StateDir;

pub const SWEEPER: &str = "sweep";
const PREFIX: &str = "mcpwarden-demo-";

pub struct Stage {
    folder: TempDir,
    /// Removes the folder once its stdin closes, which even SIGKILL brings about.
    sweeper: Child,
}

impl Stage {
    pub fn build() -> anyhow::Result<Self> {
        let program = std::env::current_exe().context("cannot find this program, which plays the demo's servers")?;
        let folder = tempfile::Builder::new().prefix(PREFIX).permissions(Permissions::from_mode(0o700)).tempdir();
        let folder = folder.context("cannot make the demo's folder; set TMPDIR to one that can be written")?;
        let mut sweeper = Command::new(&program);
        sweeper.args(["demo-server", SWEEPER]).arg(folder.path()).process_group(0);
        let sweeper = sweeper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let stage = Self { folder, sweeper };

        fs::create_dir(stage.faults())?;
        for workspace in HABITS.iter().filter_map(|habit| habit.workspace) {
            fs::create_dir_all(stage.workspaces().join(workspace))?;
        }
        stage.state().create()?;
        symlink(program, stage.folder.path().join("mcpwarden"))?;
        fs::write(stage.config_file(), include_str!("fleet.toml"))?;
        fs::set_permissions(stage.config_file(), Permissions::from_mode(0o600))?;
        Ok(stage)
    }

    pub fn config_file(&self) -> PathBuf {
        self.folder.path().join("config.toml")
    }

    pub fn state(&self) -> StateDir {
        StateDir::at(self.folder.path().join("state"))
    }

    pub fn faults(&self) -> PathBuf {
        self.folder.path().join(FAULTS_FOLDER)
    }

    pub fn workspaces(&self) -> PathBuf {
        self.folder.path().join("work")
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        // This closes its stdin first. It fails if the supervisor's reaper got there before us.
        let _ = self.sweeper.wait();
    }
}

pub fn sweep(folder: &Path) -> anyhow::Result<()> {
    let is_ours = folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PREFIX));
    ensure!(is_ours, "{} is not a demo's folder", folder.display());
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(fs::remove_dir_all(folder)?)
}
