//! The task that reaps children, and ends each tree on its schedule.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use rustix::process::Signal;
use tokio::signal::unix;

use super::census::{self, Process};
use super::ledger::{Record, Schedule};
use super::{Processes, TreeId, container};
use crate::model::Moment;
use crate::sys::clock;

/// SIGCHLD tells of nearly every end. This finds the rest, such as processes that are not our children.
const POLL: Duration = Duration::from_millis(50);
/// How long we wait for a process that outlives SIGKILL: one stuck in the kernel, or run by another account.
const PATIENCE: Duration = Duration::from_secs(10);

pub async fn keep(processes: Processes, mut deaths: unix::Signal) {
    let mut sweeper = Sweeper::default();
    loop {
        processes.0.ledger.lock().reap();
        if processes.0.ledger.lock().records().any(|tree| sweeper.is_ending(tree)) {
            let processes = processes.clone();
            let Ok(swept) = tokio::task::spawn_blocking(move || sweeper.sweep(&processes)).await else { return };
            sweeper = swept;
        }
        let wake = sweeper.next_wake(&processes);
        tokio::select! {
            _ = deaths.recv() => {}
            () = processes.0.changed.notified() => {}
            () = tokio::time::sleep(wake.unwrap_or_default() - clock::now()), if wake.is_some() => {}
        }
    }
}

#[derive(Default)]
struct Sweeper {
    /// Trees that have had their SIGTERM, with the time of their first SIGKILL.
    signalled: HashMap<TreeId, Option<Moment>>,
    /// Trees with no process left, whose containers are being removed.
    emptied: HashSet<TreeId>,
}

impl Sweeper {
    fn is_ending(&self, tree: &Record) -> bool {
        tree.schedule.is_some() && !self.emptied.contains(&tree.id)
    }

    fn next_wake(&mut self, processes: &Processes) -> Option<Moment> {
        let mut ledger = processes.0.ledger.lock();
        self.signalled.retain(|id, _| ledger.record(*id).is_some());
        self.emptied.retain(|id| ledger.record(*id).is_some());
        let (now, watchdog) = (clock::now(), ledger.guard());
        let wake = |tree: &Record| match tree.schedule? {
            _ if tree.exit.is_some() || self.signalled.contains_key(&tree.id) => Some(now + POLL),
            schedule => Some(schedule.terminate),
        };
        ledger.records().filter(|tree| self.is_ending(tree)).filter_map(wake).chain(watchdog).min()
    }

    fn sweep(mut self, processes: &Processes) -> Self {
        let ending: HashMap<_, _> = {
            let ledger = processes.0.ledger.lock();
            ledger
                .records()
                .filter(|tree| self.is_ending(tree))
                .filter_map(|tree| Some((tree.id, tree.schedule?)))
                .collect()
        };
        let found = processes.survey(|tree| ending.contains_key(&tree.id)).unwrap_or_default();
        let found: HashMap<_, _> = found.into_iter().map(|(id, found)| (id, found.members)).collect();
        let mut empty = HashSet::new();
        for (&id, &schedule) in &ending {
            let members = found.get(&id).map_or(&[][..], Vec::as_slice);
            self.press(processes, id, schedule, members);
            empty.extend(members.is_empty().then_some(id));
        }
        // A process that forks and exits while `/proc` is read slips one census, so it takes two to call a tree empty.
        let again = processes.survey(|tree| empty.contains(&tree.id) && tree.exit.is_some()).unwrap_or_default();
        for (id, _) in again.iter().filter(|(_, found)| found.members.is_empty()) {
            self.finish(processes, *id);
        }
        self
    }

    /// Sends whatever signal is due.
    fn press(&mut self, processes: &Processes, id: TreeId, schedule: Schedule, members: &[Process]) {
        let send = |signal| match members {
            [] => processes.0.ledger.lock().signal_group(id, signal),
            _ => members.iter().for_each(|member| census::signal(member.identity, signal)),
        };
        let now = clock::now();
        match self.signalled.get_mut(&id) {
            None if now >= schedule.terminate => {
                send(Signal::TERM);
                // A stopped process acts on nothing but SIGKILL until it runs again.
                send(Signal::CONT);
                self.signalled.insert(id, None);
            }
            Some(first_kill) if now >= schedule.kill => {
                send(Signal::KILL);
                processes.0.ledger.lock().signal_group(id, Signal::KILL);
                if now >= *first_kill.get_or_insert(now) + PATIENCE {
                    self.give_up(processes, id, members);
                }
            }
            _ => {}
        }
    }

    fn give_up(&mut self, processes: &Processes, id: TreeId, members: &[Process]) {
        let pids: Vec<_> = members.iter().map(|member| member.identity.pid.to_string()).collect();
        processes.0.ledger.lock().warn(match pids.as_slice() {
            [] => "could not read /proc to confirm that a server's processes are gone".to_owned(),
            _ => format!("pid {} outlived SIGKILL: it is stuck in the kernel or another account's", pids.join(", ")),
        });
        self.finish(processes, id);
    }

    fn finish(&mut self, processes: &Processes, id: TreeId) {
        let mut ledger = processes.0.ledger.lock();
        match ledger.record(id).and_then(|tree| tree.container.clone()) {
            None => ledger.remove(id),
            Some(container) if self.emptied.insert(id) => {
                processes.0.runtime.spawn(container::remove(processes.clone(), id, container));
            }
            Some(_) => {}
        }
    }
}
