//! Makes the folder in which the demo runs, and removes it however the demo ends.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, ensure};
use tempfile::TempDir;

use super::agents::WORKLOADS;
use super::server::{FAULTS_FOLDER, LOCK_FILE};
use crate::sys::paths::StateDir;

pub const CLEANER: &str = "sweep";
const PREFIX: &str = "mcpwarden-demo-";

pub struct DemoFolder {
    folder: TempDir,
    /// This process removes the folder once its stdin closes, which happens even if the demo is killed.
    cleaner: Child,
}

impl DemoFolder {
    pub fn build() -> anyhow::Result<Self> {
        let program = std::env::current_exe().context("cannot find this program, which plays the demo's servers")?;
        let folder = tempfile::Builder::new().prefix(PREFIX).permissions(Permissions::from_mode(0o700)).tempdir();
        let folder = folder.context("cannot make the demo's folder; set TMPDIR to one that can be written")?;
        let mut cleaner = Command::new(&program);
        cleaner.args(["demo-server", CLEANER]).arg(folder.path()).process_group(0);
        let cleaner = cleaner.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let demo_folder = Self { folder, cleaner };

        fs::create_dir(demo_folder.faults())?;
        for workspace in WORKLOADS.iter().filter_map(|workload| workload.workspace) {
            fs::create_dir_all(demo_folder.workspaces().join(workspace))?;
        }
        demo_folder.state().create()?;
        symlink(program, demo_folder.folder.path().join("mcpwarden"))?;
        fs::write(demo_folder.config_file(), include_str!("fleet.toml"))?;
        fs::set_permissions(demo_folder.config_file(), Permissions::from_mode(0o600))?;
        Ok(demo_folder)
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

impl Drop for DemoFolder {
    fn drop(&mut self) {
        // Waiting closes the child's stdin first. It fails harmlessly if the supervisor has already reaped the child.
        let _ = self.cleaner.wait();
    }
}

pub fn remove_when_stdin_closes(folder: &Path) -> anyhow::Result<()> {
    let is_ours = folder.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PREFIX));
    ensure!(is_ours, "{} is not a demo's folder", folder.display());
    // Meanwhile this process plays the job that holds the lock on which a server hangs.
    let _ = rustix::thread::set_name(c"reindex");
    let _locked = fs::File::create(folder.join(LOCK_FILE)).and_then(|file| file.lock().map(|()| file));
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(fs::remove_dir_all(folder)?)
}
