//! The task that reaps children, and ends each tree on its schedule.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use rustix::process::Signal;
use tokio::signal::unix;

use super::cgroup::Cgroup;
use super::record::{SignalTimes, TreeRecord};
use super::scan::{self, Process};
use super::{Processes, TreeId, container};
use crate::model::Moment;
use crate::sys::{blocking, clock, task};

/// SIGCHLD tells of nearly every end. Polling finds the rest, such as processes that are not our children.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// We wait this long for a process that outlives SIGKILL because it is stuck in the kernel or run by another account.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn run(processes: Processes, mut child_signals: unix::Signal) {
    while task::has_panicked(reap(&processes, &mut child_signals)).await {}
}

async fn reap(processes: &Processes, child_signals: &mut unix::Signal) {
    let mut reaper = Reaper::default();
    loop {
        processes.0.table.lock().reap();
        if processes.0.table.lock().records().any(|tree| reaper.is_ending(tree)) {
            let processes = processes.clone();
            reaper = blocking::run(move || reaper.sweep(&processes)).await;
        }
        let wake = reaper.next_wake(processes);
        tokio::select! {
            _ = child_signals.recv() => {}
            () = processes.0.changed.notified() => {}
            () = tokio::time::sleep(wake.unwrap_or_default() - clock::now()), if wake.is_some() => {}
        }
    }
}

/// Remembers how far the ending of each tree has come.
#[derive(Default)]
struct Reaper {
    /// These trees have had their SIGTERM. Each has the time of its first SIGKILL, once that is sent.
    signalled: HashMap<TreeId, Option<Moment>>,
    /// These trees have no process left, and their containers are being removed.
    emptied: HashSet<TreeId>,
}

impl Reaper {
    fn is_ending(&self, tree: &TreeRecord) -> bool {
        tree.schedule.is_some() && !self.emptied.contains(&tree.id)
    }

    fn next_wake(&mut self, processes: &Processes) -> Option<Moment> {
        let mut table = processes.0.table.lock();
        self.signalled.retain(|id, _| table.record(*id).is_some());
        self.emptied.retain(|id| table.record(*id).is_some());
        let now = clock::now();
        let watchdog = table.replace_dead_watchdog();
        let wake = |tree: &TreeRecord| match tree.schedule? {
            _ if tree.exit.is_some() || self.signalled.contains_key(&tree.id) => Some(now + POLL_INTERVAL),
            schedule => Some(schedule.terminate),
        };
        table.records().filter(|tree| self.is_ending(tree)).filter_map(wake).chain(watchdog).min()
    }

    /// Sends the signals that are due, and finishes the trees that are empty. This blocks.
    fn sweep(mut self, processes: &Processes) -> Self {
        let ending: HashMap<_, _> = {
            let table = processes.0.table.lock();
            table
                .records()
                .filter(|tree| self.is_ending(tree))
                .filter_map(|tree| Some((tree.id, tree.schedule?)))
                .collect()
        };
        let found = processes.scan(|tree| ending.contains_key(&tree.id)).unwrap_or_default();
        let found: HashMap<_, _> = found.into_iter().map(|(id, found)| (id, found.members)).collect();
        let mut empty = HashSet::new();
        for (&id, &schedule) in &ending {
            let members = found.get(&id).map_or(&[][..], Vec::as_slice);
            self.send_due_signal(processes, id, schedule, members);
            empty.extend(members.is_empty().then_some(id));
        }
        // A process that forks and exits while `/proc` is read can slip past one scan, so it takes two to call a tree
        // empty.
        let again = processes.scan(|tree| empty.contains(&tree.id) && tree.exit.is_some()).unwrap_or_default();
        for (id, _) in again.iter().filter(|(_, found)| found.members.is_empty()) {
            self.finish(processes, *id);
        }
        self
    }

    fn send_due_signal(&mut self, processes: &Processes, id: TreeId, schedule: SignalTimes, members: &[Process]) {
        let send = |signal| match members {
            [] => processes.0.table.lock().signal_group(id, signal),
            _ => members.iter().for_each(|member| scan::signal(member.identity, signal)),
        };
        let pids = || members.iter().map(|member| member.identity.pid).collect::<Vec<_>>();
        let now = clock::now();
        match self.signalled.get_mut(&id) {
            None if now >= schedule.terminate => {
                log::debug!("a tree is due to end, so SIGTERM goes to what is left of it: pids {:?}", pids());
                send(Signal::TERM);
                // A stopped process acts on nothing but SIGKILL until it runs again.
                send(Signal::CONT);
                self.signalled.insert(id, None);
            }
            Some(first_kill) if now >= schedule.kill => {
                if first_kill.is_none() {
                    log::debug!("sending SIGKILL to pids {:?}, as their grace is over", pids());
                }
                send(Signal::KILL);
                processes.0.table.lock().signal_group(id, Signal::KILL);
                let cgroup = processes.0.table.lock().cgroup(id);
                cgroup.iter().for_each(Cgroup::kill);
                if now >= *first_kill.get_or_insert(now) + KILL_TIMEOUT {
                    self.give_up(processes, id, members);
                }
            }
            _ => {}
        }
    }

    fn give_up(&mut self, processes: &Processes, id: TreeId, members: &[Process]) {
        let pids: Vec<_> = members.iter().map(|member| member.identity.pid.to_string()).collect();
        processes.0.table.lock().warn(match pids.as_slice() {
            [] => "could not read /proc to confirm that a server's processes are gone".to_owned(),
            _ => format!("pid {} outlived SIGKILL: it is stuck in the kernel or another account's", pids.join(", ")),
        });
        self.finish(processes, id);
    }

    fn finish(&mut self, processes: &Processes, id: TreeId) {
        let mut table = processes.0.table.lock();
        match table.record(id).and_then(|tree| tree.container.clone()) {
            None => table.remove(id),
            Some(container) if self.emptied.insert(id) => {
                processes.0.runtime.spawn(container::remove(processes.clone(), id, container));
            }
            Some(_) => {}
        }
    }
}
