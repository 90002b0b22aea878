//! Gives each tree a cgroup of its own, where systemd has delegated ours to us.
//!
//! ```text
//! mcpwarden.service/supervisor    we, the watchdog, our short commands and containers' clients
//! mcpwarden.service/servers       capped a little under the unit's limits, so that the servers reach a limit first
//! mcpwarden.service/servers/ID    one tree
//! ```
//!
//! A controller that was not delegated has no files here. So each limit is set if it can be, and nothing depends on one.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{TreeId, host};

const SUPERVISOR: &str = "supervisor";
const SERVERS: &str = "servers";
/// An eighth of the memory is kept from the servers, within these bounds.
const LEAST_RESERVED_BYTES: u64 = 32 << 20;
const MOST_RESERVED_BYTES: u64 = 1 << 30;
/// An eighth of the unit's threads and processes is kept from the servers, up to this many.
const MOST_RESERVED_TASKS: u64 = 64;
/// These lines of `memory.stat` count what the kernel cannot simply drop. `shmem` includes files in a tmpfs.
const HELD_MEMORY: &[&str] = &["anon", "shmem", "sock", "kernel_stack", "pagetables", "slab_unreclaimable"];

/// The cgroup that was delegated to us.
#[derive(Clone, Debug)]
pub struct Delegation(pub(super) PathBuf);

/// The cgroup of one tree. It is named for the tree's random id, so it can never be another's.
#[derive(Clone, Debug)]
pub struct Cgroup(pub(super) PathBuf);

impl Delegation {
    /// Takes charge of our cgroup, if it is delegated and no other process is in it.
    pub fn take() -> io::Result<Option<Self>> {
        let Some(ours) = host::unified_cgroup() else { return Ok(None) };
        // `DelegateSubgroup=supervisor` has systemd start us one level down.
        let root = if ours.ends_with(SUPERVISOR) { ours.parent().unwrap_or(&ours) } else { &ours };
        // A supervisor that is started by hand inside some other service must not rearrange that service.
        if !is_delegated(root) || pids_under(root)? != [std::process::id().cast_signed()] {
            return Ok(None);
        }
        remove_under(&root.join(SERVERS));
        fs::create_dir_all(root.join(SERVERS))?;
        fs::create_dir_all(root.join(SUPERVISOR))?;
        // A cgroup cannot pass a controller on while it has a process of its own.
        write(&root.join(SUPERVISOR), "cgroup.procs", "0")?;
        for folder in [root, &root.join(SERVERS)] {
            set(folder, "cgroup.subtree_control", "+memory");
            set(folder, "cgroup.subtree_control", "+pids");
        }
        Ok(Some(Self(root.into())))
    }

    pub fn create(&self, id: TreeId) -> io::Result<Cgroup> {
        // The unit's limits can be changed while it runs.
        self.cap_servers(host::host_memory());
        let folder = self.0.join(SERVERS).join(format!("{:016x}", id.0));
        fs::create_dir(&folder)?;
        // A launcher or a worker that outlived the rest would only hide the death.
        set(&folder, "memory.oom.group", 1);
        Ok(Cgroup(folder))
    }

    fn cap_servers(&self, memory: Option<u64>) {
        let reserved = |bytes: u64| (bytes / 8).clamp(LEAST_RESERVED_BYTES, MOST_RESERVED_BYTES).min(bytes / 2);
        set_limit(&self.0.join(SERVERS), "memory.max", memory.map(|bytes| bytes - reserved(bytes)));
        let tasks = fs::read_to_string(self.0.join("pids.max")).ok().and_then(|text| text.trim().parse::<u64>().ok());
        set_limit(&self.0.join(SERVERS), "pids.max", tasks.map(|tasks| tasks - (tasks / 8).min(MOST_RESERVED_TASKS)));
    }
}

impl Cgroup {
    /// Has the child move itself here before its `exec`, so that nothing it starts is ever outside.
    pub fn admit(&self, command: &mut Command) -> io::Result<()> {
        let members = File::options().write(true).open(self.0.join("cgroup.procs"))?;
        let join = move || {
            // A child that cannot join is still found, as it would be with no cgroup.
            let _ = rustix::io::write(&members, b"0");
            Ok(())
        };
        // SAFETY: `join` makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(join) };
        Ok(())
    }

    pub fn pids(&self) -> io::Result<Vec<i32>> {
        pids_under(&self.0)
    }

    /// Sends SIGKILL to all its processes at once, so that none escapes by forking. This needs Linux 5.14.
    pub fn kill(&self) {
        set(&self.0, "cgroup.kill", 1);
    }

    pub fn set_memory_cap(&self, bytes: Option<u64>) {
        set_limit(&self.0, "memory.max", bytes);
    }

    /// Gives the bytes that it holds, including those that no process has mapped.
    pub fn held_memory(&self) -> Option<u64> {
        let stat = fs::read_to_string(self.0.join("memory.stat")).ok()?;
        Some(HELD_MEMORY.iter().filter_map(|name| host::counter(&stat, name)).sum())
    }

    /// Says whether the kernel has killed any of its processes for lack of memory, if it keeps count.
    pub fn was_out_of_memory(&self) -> Option<bool> {
        let events = fs::read_to_string(self.0.join("memory.events")).ok()?;
        Some(host::counter(&events, "oom_kill")? > 0)
    }

    pub fn remove(&self) {
        remove_under(&self.0);
    }
}

/// The host's systemd marks a delegated cgroup with these attributes, from version 251 on. An account's own systemd
/// marks none, so the user unit says so itself.
fn is_delegated(folder: &Path) -> bool {
    if std::env::var_os("MCPWARDEN_CGROUP_DELEGATED").is_some_and(|value| value == "1") {
        return true;
    }
    ["user.delegate", "trusted.delegate"].into_iter().any(|name| {
        let mut value = [0; 1];
        rustix::fs::getxattr(folder, name, &mut value[..]).is_ok() && value == *b"1"
    })
}

/// Lists a cgroup and those that a server has made beneath it, with parents first.
fn folders_under(top: &Path) -> Vec<PathBuf> {
    let mut folders = vec![top.to_owned()];
    let mut next = 0;
    while let Some(folder) = folders.get(next) {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        folders.extend(entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path()));
        next += 1;
    }
    folders
}

fn pids_under(top: &Path) -> io::Result<Vec<i32>> {
    let mut pids = Vec::new();
    for folder in folders_under(top) {
        match fs::read_to_string(folder.join("cgroup.procs")) {
            Ok(text) => pids.extend(text.lines().filter_map(|pid| pid.parse::<i32>().ok())),
            Err(error) if crate::sys::shortage::note("list a cgroup's processes", &error) => return Err(error),
            // It has just been removed, or holds only threads.
            Err(_) => {}
        }
    }
    Ok(pids)
}

/// The kernel refuses to remove a cgroup that still has a process.
fn remove_under(top: &Path) {
    for folder in folders_under(top).iter().rev() {
        let _ = fs::remove_dir(folder);
    }
}

fn write(folder: &Path, file: &str, value: &str) -> io::Result<()> {
    File::options().write(true).open(folder.join(file))?.write_all(value.as_bytes())
}

fn set(folder: &Path, file: &str, value: impl ToString) {
    if let Err(error) = write(folder, file, &value.to_string()) {
        log::debug!("cannot set {file} of {}: {error}", folder.display());
    }
}

fn set_limit(folder: &Path, file: &str, limit: Option<u64>) {
    set(folder, file, limit.map_or_else(|| "max".into(), |limit| limit.to_string()));
}

/// These use plain folders in place of the kernel's. The suite `test_cgroups.py` uses real ones.
#[cfg(test)]
mod tests {
    use super::*;

    fn folder(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in files {
            let file = root.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        root
    }

    #[test]
    fn the_servers_are_capped_under_the_units_limits() {
        let caps = |memory, tasks| {
            let root = folder(&[("pids.max", tasks), ("servers/memory.max", ""), ("servers/pids.max", "")]);
            Delegation(root.path().into()).cap_servers(memory);
            ["servers/memory.max", "servers/pids.max"].map(|file| fs::read_to_string(root.path().join(file)).unwrap())
        };
        assert_eq!(caps(Some(400 << 20), "80\n"), [(350 << 20).to_string(), "70".into()]);
        assert_eq!(caps(Some(64 << 30), "4915\n"), [(63_u64 << 30).to_string(), "4851".into()]);
        assert_eq!(caps(None, "max\n"), ["max", "max"]);
    }

    #[test]
    fn a_tree_has_its_subgroups_processes_and_not_the_page_cache() {
        let root = folder(&[
            ("cgroup.procs", "7\n"),
            ("worker/cgroup.procs", "8\n9\n"),
            ("memory.stat", "anon 100\nfile 5020\nshmem 20\nanon_thp 64\npagetables 3\n"),
            ("memory.events", "oom 1\noom_kill 2\noom_group_kill 0\n"),
        ]);
        let cgroup = Cgroup(root.path().into());
        assert_eq!(cgroup.pids().unwrap(), [7, 8, 9]);
        assert_eq!((cgroup.held_memory(), cgroup.was_out_of_memory()), (Some(123), Some(true)));
        assert_eq!(Cgroup(root.path().join("worker")).was_out_of_memory(), None);
    }
}
