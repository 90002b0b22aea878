//! Each test plants evidence in two samples of `sh` (pid 10) and its server `python3` (pid 11), which are both asleep.

use std::time::Duration;

use super::sample::{Connection, Lock, OpenFile, Pressure, Process, Sample, Samples, Thread, ThreadState};
use super::{Hang, diagnose};
use crate::model::Moment;
use crate::snapshot::DiagnosisKind::{self, *};

const SERVER: i32 = 11;
const WORKER: i32 = 12;
/// The server starts at 0, and these are in milliseconds from then.
const CALL: u64 = 60_005;
const FIRST: u64 = 90_000;
const SECOND: u64 = 90_250;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn at(millis: u64) -> Moment {
    Moment::ZERO + ms(millis)
}

fn process(pid: i32, parent: i32, program: &str, started: u64) -> Process {
    let threads = vec![Thread { id: pid, started: at(started), ..Thread::default() }];
    Process { pid, parent, program: program.into(), started: at(started), threads, files: Vec::new() }
}

/// Gives a connection that was answered, and then sent a request at this time.
fn request(sent: u64) -> Connection {
    Connection {
        pid: SERVER,
        inode: 1,
        peer: "10.0.0.5:5432".parse().unwrap(),
        is_connecting: false,
        is_retransmitting: false,
        has_sent: true,
        bytes_acknowledged: 100,
        bytes_received: 100,
        last_sent: at(sent),
        last_received: at(sent - 100),
        last_acknowledged: at(sent),
    }
}

fn lock(waiters: &[Option<i32>]) -> Lock {
    let holder_program = Some("backup".into());
    Lock { device: 1, inode: 500, is_exclusive: true, holder: Some(99), holder_program, waiters: waiters.into() }
}

struct Scene {
    hang: Hang,
    samples: Samples,
}

impl Scene {
    fn new() -> Self {
        let mut server = process(SERVER, 10, "python3", 0);
        server.threads.push(Thread { id: WORKER, ..Thread::default() });
        server.files.push(OpenFile { path: "/srv/orders.db".into(), device: 1, inode: 500 });
        let first = Sample { at: at(FIRST), processes: vec![process(10, 1, "sh", 0), server], ..Sample::default() };
        let second = Sample { at: at(SECOND), ..first.clone() };
        Self {
            hang: Hang { since: at(CALL), last_reply: at(CALL - 10), has_other_calls: false },
            samples: Samples { first, second },
        }
    }

    fn both(mut self, change: impl Fn(&mut Sample)) -> Self {
        change(&mut self.samples.first);
        self.second(change)
    }

    fn second(mut self, change: impl Fn(&mut Sample)) -> Self {
        change(&mut self.samples.second);
        self
    }

    fn with_process(self, process: Process) -> Self {
        self.both(|sample| sample.processes.push(process.clone()))
    }

    fn with_connection(self, connection: Connection) -> Self {
        self.both(|sample| sample.connections.push(connection.clone()))
    }

    fn with_lock(self, lock: Lock) -> Self {
        self.both(|sample| sample.locks.push(lock.clone()))
    }

    fn with_state(self, id: i32, state: ThreadState) -> Self {
        self.both(|sample| thread(sample, id).state = state)
    }

    /// Says what a thread did between the samples.
    fn with_work(self, id: i32, running: Duration, waiting: Duration, sleeps: u64) -> Self {
        self.second(|sample| {
            let thread = thread(sample, id);
            thread.running += running;
            thread.waiting_for_cpu += waiting;
            thread.sleeps += sleeps;
        })
    }

    fn with_spin(self, id: i32) -> Self {
        self.with_state(id, ThreadState::Runnable).with_work(id, ms(250), ms(0), 0)
    }

    fn under_pressure(self) -> Self {
        self.both(|sample| sample.pressure = Pressure { cpu: 95.0, memory: 60.0, io: 70.0 })
    }

    fn beside_other_calls(mut self) -> Self {
        self.hang.has_other_calls = true;
        self.hang.last_reply = at(SECOND);
        self
    }

    #[track_caller]
    fn is(&self, kind: DiagnosisKind, words: &str) {
        let diagnosis = diagnose(self.hang, &self.samples);
        assert!(diagnosis.kind == kind && diagnosis.message.contains(words), "{diagnosis:?}");
    }

    #[track_caller]
    fn is_unknown(&self) {
        self.is(Unknown, "Ruled out");
    }
}

fn thread(sample: &mut Sample, id: i32) -> &mut Thread {
    sample.processes.iter_mut().flat_map(|process| &mut process.threads).find(|thread| thread.id == id).unwrap()
}

#[test]
fn a_sleeping_tree_is_unknown_whatever_the_hosts_pressure() {
    Scene::new().under_pressure().is(Unknown, "a new child, a file lock, an unanswered TCP connection");
}

#[test]
fn what_could_not_be_read_is_not_said_to_be_ruled_out() {
    let scene = Scene::new().both(|sample| sample.unread.connections = true);
    scene.is(Unknown, "a file lock. Could not be checked: an unanswered TCP connection");
    Scene::new().second(|sample| sample.processes.clear()).is(Unknown, "ended before");
}

#[test]
fn a_stopped_process_is_named_unless_it_still_runs_under_a_tracer() {
    Scene::new().with_state(SERVER, ThreadState::Stopped).is(Stopped, "python3 (pid 11) is stopped by a signal");
    Scene::new().with_state(SERVER, ThreadState::Traced).is(Stopped, "debugger");
    Scene::new().with_state(SERVER, ThreadState::Traced).with_work(SERVER, ms(5), ms(0), 900).is_unknown();
}

#[test]
fn a_thread_that_never_sleeps_is_spinning_however_small_its_share() {
    Scene::new().with_spin(WORKER).is(Spinning, "python3 (pid 11) is spinning, on 100% of a core");
    let starved = Scene::new().under_pressure().with_state(SERVER, ThreadState::Runnable);
    starved.with_work(SERVER, ms(1), ms(200), 0).is(Spinning, "under 1% of a core");
}

#[test]
fn threads_that_take_turns_are_spinning_and_one_that_a_timer_wakes_is_not() {
    Scene::new().with_work(SERVER, ms(30), ms(90), 50).with_work(WORKER, ms(30), ms(90), 50).is(Spinning, "24%");
    Scene::new().with_work(SERVER, ms(1), ms(110), 25).with_work(WORKER, ms(1), ms(110), 25).is_unknown();
}

#[test]
fn an_event_loop_that_is_busy_with_other_calls_is_not_spinning() {
    Scene::new().beside_other_calls().with_spin(SERVER).is_unknown();
    Scene::new().beside_other_calls().with_spin(WORKER).is(Spinning, "pid 11");
}

#[test]
fn a_spin_that_is_older_than_the_hang_gives_way_to_other_evidence() {
    let old_spin = |id| Scene::new().both(|sample| thread(sample, id).running = ms(FIRST)).with_spin(id);
    old_spin(WORKER).is(Unknown, "as busy before the hang");
    old_spin(SERVER).is(Spinning, "pid 11");
    old_spin(SERVER).with_connection(request(CALL)).is(WaitingForNetwork, "also, python3 (pid 11) is spinning");
}

#[test]
fn a_child_is_named_only_if_it_started_after_the_call_began() {
    let child = |started| Scene::new().with_process(process(20, SERVER, "git", started));
    child(CALL + 5).is(WaitingForChild, "git (pid 20) is a child that has run for 30s");
    child(CALL - 5).is(WaitingForChild, "git");
    child(CALL - 15).is_unknown();
}

#[test]
fn a_server_that_was_launched_in_the_tick_of_its_first_call_is_no_child() {
    let start_now = |sample: &mut Sample| sample.processes.iter_mut().for_each(|it| it.started = at(CALL - 5));
    Scene::new().both(start_now).is_unknown();
}

#[test]
fn the_program_behind_a_childs_shell_is_named() {
    let scene = Scene::new().with_process(process(20, SERVER, "sh", CALL)).with_process(process(21, 20, "ssh", CALL));
    scene.is(WaitingForChild, "and is running ssh (pid 21)");
}

#[test]
fn a_young_child_or_request_may_be_another_calls() {
    let late_child = || Scene::new().with_process(process(20, SERVER, "git", FIRST - 5000));
    late_child().is(WaitingForChild, "git");
    late_child().beside_other_calls().is_unknown();
    Scene::new().with_process(process(20, SERVER, "git", FIRST - 100)).is_unknown();
    Scene::new().with_connection(request(FIRST - 5000)).beside_other_calls().is_unknown();
}

#[test]
fn the_servers_own_wait_goes_before_a_child_and_a_childs_wait_after_it() {
    let with_child = || Scene::new().with_process(process(20, SERVER, "curl", CALL));
    with_child().with_connection(request(CALL)).is(WaitingForNetwork, "also, curl (pid 20)");
    with_child().with_connection(Connection { pid: 20, ..request(CALL) }).is(WaitingForChild, "10.0.0.5:5432");
}

#[test]
fn an_awaited_lock_is_named_with_its_holder() {
    let words = "python3 (pid 11) is waiting for a lock on /srv/orders.db, which backup (pid 99) holds";
    Scene::new().with_lock(lock(&[Some(SERVER)])).is(WaitingForLock, words);
    Scene::new().with_lock(Lock { holder_program: None, ..lock(&[Some(SERVER)]) }).is(WaitingForLock, "it ended");
    Scene::new().second(|sample| sample.locks.push(lock(&[Some(SERVER)]))).is_unknown();
    Scene::new().with_lock(lock(&[Some(98)])).is_unknown();
}

#[test]
fn a_waiter_that_the_kernel_does_not_name_is_known_by_where_it_sleeps() {
    let scene = || Scene::new().with_lock(lock(&[None]));
    scene().is_unknown();
    scene().both(|sample| thread(sample, WORKER).wait_channel = "fcntl_setlk".into()).is(WaitingForLock, "orders.db");
}

#[test]
fn polling_is_a_wait_only_for_an_exclusive_lock_of_another_process() {
    let polling = |lock| {
        let asleep = Scene::new().both(|sample| thread(sample, WORKER).wait_channel = "hrtimer_nanosleep".into());
        asleep.with_work(WORKER, ms(0), ms(0), 3).with_lock(lock)
    };
    polling(lock(&[])).is(WaitingForLock, "/srv/orders.db, which backup (pid 99) holds");
    polling(Lock { is_exclusive: false, ..lock(&[]) }).is_unknown();
    polling(Lock { holder: Some(SERVER), ..lock(&[]) }).is_unknown();
    polling(Lock { device: 2, ..lock(&[]) }).is_unknown();
}

#[test]
fn a_request_without_a_reply_or_a_connection_attempt_is_named() {
    Scene::new().with_connection(request(CALL)).is(WaitingForNetwork, "sent to 10.0.0.5:5432 30s ago");
    let attempt = Connection { is_connecting: true, has_sent: false, ..request(100) };
    Scene::new().with_connection(attempt).is(WaitingForNetwork, "is connecting to 10.0.0.5:5432");
    let resent = Connection { is_retransmitting: true, ..request(FIRST) };
    Scene::new().with_connection(resent).is(WaitingForNetwork, "keeps resending");
}

#[test]
fn an_idle_answered_or_moving_connection_is_no_wait() {
    Scene::new().with_connection(request(CALL - 100)).is_unknown();
    Scene::new().with_connection(Connection { has_sent: false, bytes_received: 0, ..request(CALL) }).is_unknown();
    let answered = Connection { last_received: at(CALL + 4), ..request(CALL) };
    Scene::new().with_connection(answered).is(Unknown, "10.0.0.5:5432 was last active 30s ago");
    let uploading = Scene::new().with_connection(request(CALL));
    uploading.second(|sample| sample.connections[0].bytes_acknowledged += 1).is_unknown();
}

#[test]
fn a_request_and_a_reply_in_one_tick_are_ordered_by_the_acknowledgement() {
    let tie = |acknowledged| {
        let connection = Connection { last_received: at(CALL), last_acknowledged: at(acknowledged), ..request(CALL) };
        Scene::new().with_connection(connection)
    };
    tie(CALL + 40).is(WaitingForNetwork, "10.0.0.5");
    tie(CALL).is_unknown();
    // This is the answer to a TCP keepalive.
    tie(CALL + 15_000).is_unknown();
}

#[test]
fn uninterruptible_sleep_is_the_disks_unless_the_tree_is_paging_on_a_host_short_of_memory() {
    let blocked = || Scene::new().with_state(WORKER, ThreadState::Uninterruptible);
    let paging = || blocked().second(|sample| thread(sample, WORKER).major_faults += 9);
    blocked().under_pressure().is(WaitingForDisk, "python3 (pid 11) is in uninterruptible sleep");
    paging().is(WaitingForDisk, "pid 11");
    paging().under_pressure().is(HostPressure, "memory pressure is 60%");
}

#[test]
fn pressure_explains_only_a_tree_that_waits_for_that_resource() {
    let starved = || Scene::new().with_state(SERVER, ThreadState::Runnable);
    starved().is_unknown();
    starved().under_pressure().is(HostPressure, "CPU pressure is 95%");
    let slowed = Scene::new().second(|sample| thread(sample, WORKER).state = ThreadState::Uninterruptible);
    slowed.with_work(WORKER, ms(1), ms(0), 5).under_pressure().is(HostPressure, "I/O pressure is 70%");
}
