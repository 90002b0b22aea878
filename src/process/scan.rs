//! Reads `/proc` to find which processes belong to which tree, and signals them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::DirEntryExt;
use std::time::Duration;

use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};
use procfs::FromRead;
use procfs::process::Stat;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open, pidfd_send_signal};

use super::TreeId;
use super::cgroup::Cgroup;
use super::cpu::from_ticks;

/// This variable holds a tree's id in the environment of its processes.
pub const MARKER: &str = "MCPWARDEN_TREE";

/// Identifies one process for good. A pid is used again, but never with the same start time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Identity {
    pub pid: i32,
    /// This is in clock ticks since boot.
    pub started: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Process {
    pub identity: Identity,
    pub resident_bytes: u64,
    pub cpu: Duration,
    /// This is the CPU time of the children that it has reaped.
    pub children_cpu: Duration,
    /// This speaks only of its first thread.
    pub is_runnable: bool,
    pub parent: i32,
    session: i32,
    alive: bool,
}

/// What is already known of a tree, from which a scan finds the rest.
pub struct KnownMembers {
    pub id: TreeId,
    /// This is the leader, for as long as its session has any process in it.
    pub session: Option<Identity>,
    pub members: Vec<Identity>,
    pub cgroup: Option<Cgroup>,
    pub container_init: Option<Identity>,
}

/// The live processes that a scan has found of one tree.
#[derive(Debug, Default)]
pub struct FoundMembers {
    pub members: Vec<Process>,
    /// These are in the container. They are measured and never signalled, since they are the container runtime's to
    /// end.
    pub contained: Vec<Process>,
    pub session_lives: bool,
}

impl FoundMembers {
    pub fn into_all(self) -> Vec<Process> {
        [self.members, self.contained].concat()
    }
}

/// A cache of the host's processes. An unrelated process never joins a tree, so only new processes and members are read
/// again.
pub struct Scanner {
    /// Orphans become children of this process, if it is known.
    subreaper: Option<Pid>,
    entries: HashMap<i32, Entry>,
}

struct Entry {
    /// This is the inode of its folder in `/proc`. A new process under the same pid has another.
    inode: u64,
    process: Process,
    marker: Marker,
}

#[derive(Clone, Copy, PartialEq)]
enum Marker {
    Unread,
    Absent,
    Of(TreeId),
}

/// A reason to count a process as a member of a tree.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Relation {
    Parent(i32),
    Session(i32),
    Marker(TreeId),
}

type Relations = HashMap<Relation, Vec<Identity>>;

impl Scanner {
    pub fn new(subreaper: Option<Pid>) -> Self {
        Self { subreaper, entries: HashMap::new() }
    }

    /// Finds the processes of each tree. It fails, rather than miss a process, when `/proc` cannot be read.
    pub fn scan(&mut self, known_trees: &[KnownMembers]) -> io::Result<Vec<(TreeId, FoundMembers)>> {
        if known_trees.is_empty() {
            return Ok(Vec::new());
        }
        self.list()?;
        self.follow_orphans()?;
        let relations = self.relations();
        known_trees.iter().map(|known| Ok((known.id, self.find(known, &relations)?))).collect()
    }

    fn list(&mut self) -> io::Result<()> {
        let mut listed = HashMap::with_capacity(self.entries.len());
        for folder in fs::read_dir("/proc")? {
            let folder = folder?;
            listed.extend(folder.file_name().to_str().and_then(|name| name.parse().ok()).zip(Some(folder.ino())));
        }
        self.entries.retain(|pid, entry| listed.get(pid) == Some(&entry.inode));
        for (pid, inode) in listed {
            if !self.entries.contains_key(&pid)
                && let Some(process) = read(pid)?
            {
                self.entries.insert(pid, Entry { inode, process, marker: Marker::Unread });
            }
        }
        Ok(())
    }

    /// Learns the new parent of each process that has lost its own, and the marker of each that may be our orphan.
    fn follow_orphans(&mut self) -> io::Result<()> {
        let has_parent = |process: &Process| {
            process.parent == 0 || self.entries.get(&process.parent).is_some_and(|parent| parent.process.alive)
        };
        let processes = self.entries.values().map(|entry| entry.process);
        for orphan in processes.filter(|process| !has_parent(process)).collect::<Vec<_>>() {
            self.reread(orphan.identity)?;
        }
        let subreaper = self.subreaper.map(Pid::as_raw_pid);
        for (pid, entry) in &mut self.entries {
            if entry.marker == Marker::Unread && subreaper.is_none_or(|subreaper| entry.process.parent == subreaper) {
                entry.marker = read_marker(*pid)?;
            }
        }
        Ok(())
    }

    fn relations(&self) -> Relations {
        let mut relations = Relations::new();
        for Entry { process, marker, .. } in self.entries.values() {
            let marker = if let Marker::Of(id) = marker { Some(Relation::Marker(*id)) } else { None };
            for relation in
                [Relation::Parent(process.parent), Relation::Session(process.session)].into_iter().chain(marker)
            {
                relations.entry(relation).or_default().push(process.identity);
            }
        }
        relations
    }

    fn find(&mut self, known: &KnownMembers, relations: &Relations) -> io::Result<FoundMembers> {
        // The kernel gives out a session's number again only when that session is empty.
        let reused =
            |leader: &Identity| self.entries.get(&leader.pid).is_some_and(|now| now.process.identity != *leader);
        let session = known.session.filter(|leader| !reused(leader));
        let mut roots = known.members.clone();
        let in_cgroup = known.cgroup.as_ref().map(Cgroup::pids).transpose()?.unwrap_or_default();
        roots.extend(in_cgroup.iter().filter_map(|pid| Some(self.entries.get(pid)?.process.identity)));
        roots.extend(relations.get(&Relation::Marker(known.id)).into_iter().flatten());
        roots.extend(session.into_iter().flat_map(|leader| related(relations, Relation::Session(leader.pid), leader)));

        let mut seen = HashSet::new();
        let mut members = self.descend(roots, relations, &mut seen)?;
        let mut contained = self.descend(known.container_init.into_iter().collect(), relations, &mut seen)?;
        let session_lives = session.is_some_and(|leader| members.iter().any(|member| member.session == leader.pid));
        members.retain(|process| process.alive);
        contained.retain(|process| process.alive);
        Ok(FoundMembers { members, contained, session_lives })
    }

    /// Finds these processes and all their descendants, but for any in `seen`.
    fn descend(
        &mut self,
        mut open: Vec<Identity>,
        relations: &Relations,
        seen: &mut HashSet<Identity>,
    ) -> io::Result<Vec<Process>> {
        let mut found = Vec::new();
        while let Some(identity) = open.pop() {
            if seen.insert(identity)
                && let Some(process) = self.reread(identity)?
            {
                found.push(process);
                open.extend(related(relations, Relation::Parent(identity.pid), identity));
            }
        }
        found.sort_by_key(|process| process.identity);
        Ok(found)
    }

    fn reread(&mut self, identity: Identity) -> io::Result<Option<Process>> {
        let process = read(identity.pid)?.filter(|process| process.identity == identity);
        if let Some(process) = process
            && let Some(entry) = self.entries.get_mut(&identity.pid)
        {
            entry.process = process;
        }
        Ok(process)
    }
}

/// Lists the processes that have this relation to `ancestor`. Any that is older is left out, since it was related to an
/// earlier holder of that pid.
fn related(relations: &Relations, relation: Relation, ancestor: Identity) -> impl Iterator<Item = Identity> {
    relations.get(&relation).into_iter().flatten().copied().filter(move |process| process.started >= ancestor.started)
}

/// A process that is gone, or hidden from us, is `None`. Being out of descriptors is an error.
fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result.as_ref().err().and_then(Errno::from_io_error) {
        Some(Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM) => Ok(None),
        _ => result.map(Some),
    }
}

fn read(pid: i32) -> io::Result<Option<Process>> {
    let mut line = [0; 2048];
    let length = unless_gone(File::open(format!("/proc/{pid}/stat")).and_then(|mut file| file.read(&mut line)))?;
    let stat = length.and_then(|length| Stat::from_read(line.get(..length)?).ok());
    Ok(stat.map(|stat| Process {
        identity: Identity { pid, started: stat.starttime },
        resident_bytes: stat.rss.saturating_mul(rustix::param::page_size() as u64),
        cpu: from_ticks(stat.utime.saturating_add(stat.stime)),
        children_cpu: from_ticks(stat.cutime.saturating_add(stat.cstime).try_into().unwrap_or(0)),
        is_runnable: stat.state == 'R',
        parent: stat.ppid,
        session: stat.session,
        // A process whose first thread has ended shows as a zombie while its others run.
        alive: !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1,
    }))
}

fn read_marker(pid: i32) -> io::Result<Marker> {
    let Some(environment) = unless_gone(fs::read(format!("/proc/{pid}/environ")))? else { return Ok(Marker::Absent) };
    let id = |variable: &[u8]| str::from_utf8(variable).ok()?.strip_prefix(MARKER)?.strip_prefix('=')?.parse().ok();
    Ok(match environment.split(|byte| *byte == 0).find_map(id) {
        Some(id) => Marker::Of(TreeId(id)),
        // It reads as empty in the middle of an `exec`.
        None if environment.is_empty() => Marker::Unread,
        None => Marker::Absent,
    })
}

pub fn identify(pid: i32) -> Option<Identity> {
    Some(read(pid).ok()??.identity)
}

pub fn is_running(identity: Identity) -> bool {
    read(identity.pid).ok().flatten().is_some_and(|process| process.identity == identity && process.alive)
}

/// Reads a process's PSS in bytes, which costs about a millisecond. Returns `None` if it is gone or another account's.
pub fn proportional_size(pid: i32) -> Option<u64> {
    super::host::kibibyte_field(&fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?, "Pss:")
}

/// Signals exactly that process. If its pid has passed to another, nothing is signalled.
pub fn signal(target: Identity, signal: Signal) {
    let Some(pid) = Pid::from_raw(target.pid) else { return };
    let is_same = || identify(target.pid) == Some(target);
    // Opened before the check, so that the pid cannot change hands between the check and the signal.
    let sent =
        pidfd_open(pid, PidfdFlags::empty()).is_ok_and(|handle| is_same() && pidfd_send_signal(handle, signal).is_ok());
    // Kernels before 5.3 have no such handles, and we may have no descriptor to spare for one.
    if !sent && is_same() {
        let _ = kill_process(pid, signal);
    }
}

/// Checks that `/proc` is our own pid namespace's. With another's, we would take unrelated processes for our children.
pub fn check_proc() -> io::Result<()> {
    match fs::read_link("/proc/self") {
        Ok(link) if link.as_os_str() == std::process::id().to_string().as_str() => Ok(()),
        _ => Err(io::Error::other("/proc does not show this process; mount a /proc for its pid namespace")),
    }
}

#[cfg(test)]
impl Process {
    pub fn sample(pid: i32, resident_bytes: u64) -> Self {
        Self {
            identity: Identity { pid, started: 0 },
            resident_bytes,
            cpu: Duration::ZERO,
            children_cpu: Duration::ZERO,
            is_runnable: false,
            parent: 0,
            session: 0,
            alive: true,
        }
    }
}
