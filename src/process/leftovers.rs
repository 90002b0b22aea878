//! Keeps a file of our trees, so that the next supervisor can end them if we are killed together with the watchdog.
//!
//! A pid in it means nothing by itself. It counts only with its start time, in the same boot and pid namespace.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, mem};

use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::container::Container;
use super::record::TreeRecord;
use super::saved::{SavedIdentity, SavedTree};
use super::scan::{self, Scanner};
use super::watchdog::Watchdog;
use super::{Exit, Processes};
use crate::model::secrets;
use crate::model::units::count;
use crate::sys::paths::StateDir;
use crate::sys::{blocking, shortage};

const VERSION: u32 = 1;
/// Trees change in bursts.
const SHORTEST_GAP: Duration = Duration::from_millis(100);
/// A file that could not be written, or was deleted, is written again after this long.
const RETRY_INTERVAL: Duration = Duration::from_secs(3);
/// A container runtime finds its daemon and its storage by these variables. A server's others are not written down.
const RUNTIME_VARIABLES: &[&str] = &[
    "PATH",
    "HOME",
    "XDG_RUNTIME_DIR",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "DOCKER_HOST",
    "DOCKER_CONTEXT",
    "DOCKER_CONFIG",
    "DOCKER_CERT_PATH",
    "DOCKER_TLS_VERIFY",
    "CONTAINER_HOST",
    "CONTAINER_CONNECTION",
    "CONTAINERS_CONF",
    "CONTAINERS_STORAGE_CONF",
];

#[derive(Serialize, Deserialize)]
struct SavedLeftovers {
    version: u32,
    boot: Boot,
    supervisor: SavedIdentity,
    trees: Vec<SavedTree>,
}

/// Says where the pids and start times are valid.
#[derive(PartialEq, Serialize, Deserialize)]
struct Boot {
    id: String,
    pid_namespace: PathBuf,
}

impl Boot {
    fn current() -> io::Result<Self> {
        let id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into();
        Ok(Self { id, pid_namespace: fs::read_link("/proc/self/ns/pid")? })
    }
}

pub fn file(state: &StateDir) -> PathBuf {
    state.path().join("trees.json")
}

/// Ends the trees that the file lists, as its supervisor's watchdog would have, and gives a warning if there were any.
/// This blocks.
pub fn end(file: &Path) -> Option<String> {
    let saved = serde_json::from_slice(&fs::read(file).ok()?).ok()?;
    let trees = abandoned_trees(saved, &Boot::current().ok()?);
    let known: Vec<_> = trees.iter().map(TreeRecord::known_members).collect();
    let found = Scanner::new(None).scan(&known).unwrap_or_default();
    let running = found.iter().filter(|(_, found)| !found.members.is_empty() || !found.contained.is_empty()).count();
    // A container's folder lasts until the container has been removed.
    let has_container = trees.iter().flat_map(|tree| &tree.container).any(|it| Path::new(&it.folder).exists());
    if running == 0 && !has_container {
        return None;
    }
    let what = count(running, "process tree");
    match Watchdog::start(trees.iter(), None).and_then(Watchdog::end_trees) {
        Ok(()) => (running > 0).then(|| format!("ended {what} that the last supervisor and its watchdog left running")),
        Err(error) => Some(format!("could not end {what} that the last supervisor left running: {error}")),
    }
}

fn abandoned_trees(saved: SavedLeftovers, boot: &Boot) -> Vec<TreeRecord> {
    // The state folder may be a copy of one whose supervisor still runs.
    if saved.version != VERSION || saved.boot != *boot || scan::is_running(saved.supervisor.into()) {
        return Vec::new();
    }
    let abandon = |tree: TreeRecord| TreeRecord {
        // Nobody has watched the session since, so without its leader its number may have passed to a stranger's.
        session: tree.session.filter(|leader| scan::is_running(*leader)),
        exit: Some(Exit::Unknown),
        schedule: None,
        ..tree
    };
    saved.trees.into_iter().map(|tree| abandon(tree.into())).collect()
}

/// Writes the file whenever a tree or its members change.
pub async fn keep_writing(processes: Processes, file: PathBuf) {
    let changed = processes.0.table.lock().changes();
    let mut is_behind = true;
    loop {
        let (processes, file) = (processes.clone(), file.clone());
        let must_write = mem::take(&mut is_behind);
        if let Err(error) = blocking::run(move || update(&processes, &file, must_write)).await {
            shortage::note("list its servers' processes in the state folder", &error);
            is_behind = true;
        }
        sleep(SHORTEST_GAP).await;
        is_behind |= timeout(RETRY_INTERVAL, changed.notified()).await.is_ok();
    }
}

/// Nothing is synced, since no process outlives a crash of the host.
fn update(processes: &Processes, file: &Path, must_write: bool) -> io::Result<()> {
    if !must_write && file.exists() {
        return Ok(());
    }
    let trees = processes.0.table.lock().records().cloned().collect();
    let supervisor = scan::identify(std::process::id().cast_signed()).ok_or(io::ErrorKind::NotFound)?;
    let saved = SavedLeftovers {
        version: VERSION,
        boot: Boot::current()?,
        supervisor: supervisor.into(),
        trees: for_disk(trees),
    };
    let draft = file.with_extension("draft");
    fs::write(&draft, serde_json::to_vec(&saved)?)?;
    fs::rename(draft, file)
}

fn for_disk(trees: Vec<TreeRecord>) -> Vec<SavedTree> {
    let strip = |tree: TreeRecord| TreeRecord { container: tree.container.and_then(without_secrets), ..tree };
    trees.into_iter().map(|tree| (&strip(tree)).into()).collect()
}

/// Gives `None` if the container cannot be reached without a secret.
fn without_secrets(mut container: Container) -> Option<Container> {
    container.env.retain(|(name, value)| {
        RUNTIME_VARIABLES.iter().any(|known| name == known) && !secrets::found_in(&value.to_string_lossy())
    });
    (!container.options.iter().any(|option| secrets::found_in(option))).then_some(container)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::Spec;

    fn fixture() -> SavedLeftovers {
        serde_json::from_str(include_str!("../../tests/fixtures/v2/trees.json")).unwrap()
    }

    #[test]
    fn the_trees_of_a_dead_supervisor_of_this_boot_are_abandoned_without_their_leaderless_sessions() {
        let [tree] = abandoned_trees(fixture(), &fixture().boot).try_into().unwrap();
        assert!(tree.members.len() == 2 && tree.session.is_none() && tree.cgroup.is_some(), "{tree:?}");
    }

    #[test]
    fn a_servers_variables_are_kept_off_the_disk() {
        let env =
            [("DOCKER_HOST", "unix:///run/d.sock"), ("API_KEY", "hunter2")].map(|(name, it)| (name.into(), it.into()));
        let mut spec = Spec { program: "docker".into(), args: vec!["run".into()], env: env.clone().into(), cwd: None };
        let container = Container::prepare(&mut spec).unwrap().unwrap();
        container.discard_files();
        assert_eq!(without_secrets(container).unwrap().env, env[..1]);
    }

    #[test]
    fn those_of_another_boot_or_namespace_or_of_a_running_supervisor_are_not() {
        assert!(abandoned_trees(fixture(), &Boot { id: "another".into(), ..fixture().boot }).is_empty());
        assert!(abandoned_trees(fixture(), &Boot { pid_namespace: "pid:[1]".into(), ..fixture().boot }).is_empty());
        let supervisor = scan::identify(std::process::id().cast_signed()).unwrap().into();
        assert!(abandoned_trees(SavedLeftovers { supervisor, ..fixture() }, &fixture().boot).is_empty());
    }
}
