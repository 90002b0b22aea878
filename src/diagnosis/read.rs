//! Takes one sample of a tree from `/proc`. Everything here blocks.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use foldhash::HashMap;
use procfs::FromRead;
use procfs::process::Stat;

use super::sample::{OpenFile, Pressure, Process, Sample, Thread, ThreadState};
use super::{locks, sockets};
use crate::model::Moment;
use crate::process::{ThreadTimes, from_ticks, thread_ids};
use crate::sys::clock;

/// These bound the cost of a sample, whatever the size of the tree.
const MAX_THREADS: usize = 1024;
const MAX_DESCRIPTORS: usize = 4096;

/// An open descriptor, as its link in `/proc` and what that points to.
struct Descriptor {
    link: PathBuf,
    target: PathBuf,
}

pub fn sample(pids: &[i32]) -> Sample {
    let mut sample = Sample { at: clock::now(), ..Sample::default() };
    read_processes(&mut sample, pids);
    match fs::read_to_string("/proc/locks") {
        Ok(text) => sample.locks = locks::parse(&text),
        Err(_) => sample.unread.locks = true,
    }
    let socket_owners = read_descriptors(&mut sample);
    name_lock_holders(&mut sample);
    match sockets::connections(&socket_owners) {
        Ok(connections) => sample.connections = connections,
        Err(_) => sample.unread.connections = true,
    }
    sample.pressure = Pressure { cpu: pressure("cpu"), memory: pressure("memory"), io: pressure("io") };
    sample
}

fn read_processes(sample: &mut Sample, pids: &[i32]) {
    let mut room = MAX_THREADS;
    for &pid in pids {
        let Ok(stat) = Stat::from_file(format!("/proc/{pid}/stat")) else { continue };
        let mut ids = thread_ids(pid);
        sample.unread.threads |= ids.len() > room;
        ids.truncate(room);
        room -= ids.len();
        sample.processes.push(Process {
            pid,
            parent: stat.ppid,
            started: start_time(&stat),
            program: program(stat),
            threads: ids.into_iter().filter_map(|id| read_thread(pid, id)).collect(),
            files: Vec::new(),
        });
    }
    sample.processes.sort_by_key(|process| (process.started, process.pid));
}

fn program(stat: Stat) -> String {
    // Node names its first thread this, and a process goes by the name of its first thread.
    if !stat.comm.ends_with("MainThread") {
        return stat.comm;
    }
    let binary = fs::read_link(format!("/proc/{}/exe", stat.pid)).unwrap_or_default();
    binary.file_name().map_or(stat.comm, |name| name.to_string_lossy().into_owned())
}

/// The kernel counts a start from boot, on a clock that differs from ours by the time that the host was suspended.
fn start_time(stat: &Stat) -> Moment {
    clock::now() - clock::since_boot().saturating_sub(from_ticks(stat.starttime))
}

fn read_thread(pid: i32, id: i32) -> Option<Thread> {
    let read = |file| fs::read(format!("/proc/{pid}/task/{id}/{file}")).unwrap_or_default();
    let stat = Stat::from_read(read("stat").as_slice()).ok()?;
    let wait_channel = String::from_utf8(read("wchan")).ok().filter(|name| name != "0").unwrap_or_default();
    let status = read("status");
    let status = String::from_utf8_lossy(&status);
    let sleeps = status.lines().rev().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    let times = ThreadTimes::read(pid, id);
    Some(Thread {
        id,
        state: state(stat.state, &wait_channel),
        started: start_time(&stat),
        running: times.map_or_else(|| from_ticks(stat.utime.saturating_add(stat.stime)), |times| times.running),
        waiting_for_cpu: times.unwrap_or_default().waiting,
        sleeps: sleeps?.trim().parse().ok()?,
        major_faults: stat.majflt,
        wait_channel,
    })
}

fn state(letter: char, wait_channel: &str) -> ThreadState {
    match letter {
        // A frozen cgroup has no letter of its own. These are its wait channels in versions 1 and 2.
        _ if matches!(wait_channel, "__refrigerator" | "do_freezer_trap") => ThreadState::Frozen,
        'R' => ThreadState::Runnable,
        'D' => ThreadState::Uninterruptible,
        'T' => ThreadState::Stopped,
        't' => ThreadState::Traced,
        _ => ThreadState::Asleep,
    }
}

/// Fills in the files of each process that may be waiting for a lock. Returns the owner of each socket, by its inode.
fn read_descriptors(sample: &mut Sample) -> HashMap<u64, i32> {
    let own_network = fs::read_link("/proc/self/ns/net").ok();
    let mut socket_owners = HashMap::default();
    let mut room = MAX_DESCRIPTORS;
    for process in &mut sample.processes {
        let Some(descriptors) = descriptors(process.pid, room) else {
            sample.unread.connections = true;
            continue;
        };
        room -= descriptors.len();
        // The kernel lists only the sockets of our own network namespace, and a container has another.
        let is_elsewhere = fs::read_link(format!("/proc/{}/ns/net", process.pid)).ok() != own_network;
        sample.unread.connections |= room == 0 || is_elsewhere;
        for inode in descriptors.iter().filter_map(Descriptor::socket_inode) {
            socket_owners.entry(inode).or_insert(process.pid);
        }
        let is_waiter = sample.locks.iter().any(|lock| lock.waiters.contains(&Some(process.pid)));
        let may_wait = process.threads.iter().any(|thread| thread.is_in_timed_sleep() || thread.is_blocked_on_a_lock());
        if is_waiter || (may_wait && !sample.locks.is_empty()) {
            process.files = descriptors.into_iter().filter_map(Descriptor::into_file).collect();
        }
    }
    socket_owners
}

fn descriptors(pid: i32, limit: usize) -> Option<Vec<Descriptor>> {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten().map(|entry| entry.path());
    Some(links.take(limit).filter_map(|link| Some(Descriptor { target: fs::read_link(&link).ok()?, link })).collect())
}

impl Descriptor {
    fn socket_inode(&self) -> Option<u64> {
        self.target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    }

    fn into_file(self) -> Option<OpenFile> {
        if !self.target.is_absolute() {
            return None;
        }
        let metadata = fs::metadata(&self.link).ok()?;
        Some(OpenFile { path: self.target, device: metadata.dev(), inode: metadata.ino() })
    }
}

fn name_lock_holders(sample: &mut Sample) {
    let files: Vec<_> = sample.processes.iter().flat_map(|process| &process.files).map(|file| file.inode).collect();
    for lock in sample.locks.iter_mut().filter(|lock| !lock.waiters.is_empty() || files.contains(&lock.inode)) {
        let stat = lock.holder.and_then(|pid| Stat::from_file(format!("/proc/{pid}/stat")).ok());
        lock.holder_program = stat.filter(|stat| stat.state != 'Z').map(program);
    }
}

/// Gives 0 on a kernel that does not measure pressure.
fn pressure(resource: &str) -> f32 {
    let text = fs::read_to_string(format!("/proc/pressure/{resource}")).unwrap_or_default();
    let some = text.lines().next().and_then(|line| procfs::parse_pressure_record(line).ok());
    some.map_or(0.0, |record| record.avg10)
}
