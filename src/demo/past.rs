//! Makes up the hours before the demo began, so that there is something to rewind into.
//!
//! The rows, calls and events are invented. The real recorder finds the incidents in them, and the real store keeps them.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;

use super::agents::WORKLOADS;
use super::episodes::{EPISODES, Episode};
use super::profiles::{self, PROFILES, ServerProfile};
use crate::config::Config;
use crate::history::Recorder;
use crate::model::{CallEnd, CallRecord, InstanceKey, Moment, Refusal, Text};
use crate::snapshot::{Event, EventKind, Identity, Row, Snapshot, State, Traffic};
use crate::store::Store;

const MINUTE: Duration = Duration::from_secs(60);
const LENGTH_IN_MINUTES: u32 = 180;
/// No supervisor runs between these numbers of minutes ago.
const GAP: (u32, u32) = (130, 118);
/// The config is reloaded so many minutes ago, just before `slack` fails.
const RELOAD: u32 = 48;
const STEPS_A_MINUTE: u32 = 3;
const CALLS_A_STEP: f64 = 8.0;

struct Past {
    store: Store,
    recorder: Recorder,
    snapshot: Snapshot,
    random: fastrand::Rng,
    last_call: u64,
}

pub async fn write(database: &Path, config: &Config) -> Result<(), String> {
    let mut past = Past::new(database, config);
    for minutes_ago in (1..=LENGTH_IN_MINUTES).rev() {
        if (GAP.1 + 1..GAP.0).contains(&minutes_ago) {
            past.pass(MINUTE);
            continue;
        }
        past.begin_minute(minutes_ago);
        (0..STEPS_A_MINUTE).for_each(|_| past.step(minutes_ago));
        past.snapshot.servers.iter_mut().for_each(|row| Arc::make_mut(row).traffic = Traffic::default());
        if minutes_ago == GAP.0 || minutes_ago == 1 {
            past.tell(Event::new(EventKind::SupervisorStopped, "the supervisor stopped"));
            past.store.add_records(past.recorder.checkpoint());
        }
        // The store holds only so much that is not yet written.
        if minutes_ago % 60 == 1 {
            past.store.flush().await?;
        }
    }
    Ok(())
}

impl Past {
    fn new(database: &Path, config: &Config) -> Self {
        // It ends a little before the demo's own supervisor starts.
        let (now, wall) = (Moment::ZERO + MINUTE, Utc::now() - MINUTE * LENGTH_IN_MINUTES - Duration::from_secs(5));
        let (store, loaded) = Store::open(database);
        let mut recorder = Recorder::new(now, wall, loaded.earlier, false);
        recorder.configure(config);
        let host = Text::from_bytes(rustix::system::uname().nodename().to_bytes());
        let supervisor = Identity { host, generation: 1, ..Identity::default() };
        let mut snapshot = Snapshot { now, wall, supervisor, ..Snapshot::default() };
        snapshot.fleet.max_servers = config.fleet.max_servers.unwrap_or(PROFILES.len());
        Self { store, recorder, snapshot, random: fastrand::Rng::with_seed(1), last_call: 0 }
    }

    fn pass(&mut self, span: Duration) {
        self.snapshot.now = self.snapshot.now + span;
        self.snapshot.wall += span;
    }

    fn begin_minute(&mut self, minutes_ago: u32) {
        let now = self.snapshot.now;
        if [LENGTH_IN_MINUTES, GAP.1].contains(&minutes_ago) {
            self.snapshot.supervisor.started = now;
            self.snapshot.servers = PROFILES.iter().map(|profile| Arc::new(healthy(profile, now))).collect();
            self.tell(Event::new(EventKind::SupervisorStarted, "the supervisor started"));
        }
        if minutes_ago == RELOAD {
            self.tell(Event::new(EventKind::Reloaded, "changed: slack").by(Some(super::script::OPERATOR.into())));
        }
        for episode in EPISODES {
            let Some(index) = PROFILES.iter().position(|profile| profile.name == episode.server) else { continue };
            let row = Arc::make_mut(&mut self.snapshot.servers[index]);
            if minutes_ago == episode.minutes_ago {
                let event = (episode.begin)(row, now, self.snapshot.wall, MINUTE * episode.minutes);
                self.tell(event);
            } else if minutes_ago == episode.minutes_ago - episode.minutes {
                *row = Row { restarts: row.restarts, ..healthy(&PROFILES[index], row.started.unwrap_or(now)) };
                let event = Event::about(&row.key, episode.end.0, episode.end.1);
                self.tell(event);
            }
        }
    }

    fn tell(&mut self, event: Event) {
        let seq = self.snapshot.events.len() as u64 + 1;
        let event = Arc::new(Event { seq, at: self.snapshot.wall, ..event });
        self.store.record(event.clone());
        self.snapshot.events.push(event);
        self.publish();
    }

    fn publish(&mut self) {
        let running = || self.snapshot.servers.iter().filter_map(|row| row.memory_bytes);
        (self.snapshot.fleet.running, self.snapshot.fleet.memory_bytes) = (running().count(), running().sum());
        let logs = |row: &Row, after, _| row.log_tail.iter().filter(|line| line.seq > after).cloned().collect();
        self.store.add_records(self.recorder.observe(&self.snapshot, &logs));
    }

    fn step(&mut self, minutes_ago: u32) {
        // The load rises and falls about twice an hour.
        let load = 1.0 + 0.5 * (f64::from(minutes_ago) / 5.0).sin();
        let calls = (CALLS_A_STEP * load).round() as u32;
        let (step, began) = (MINUTE / STEPS_A_MINUTE, self.snapshot.now);
        (0..calls).for_each(|number| self.call(minutes_ago, began + step * number / calls));
        self.pass(step);
        for (row, profile) in self.snapshot.servers.iter_mut().zip(PROFILES) {
            if row.state == State::Ready {
                let row = Arc::make_mut(row);
                row.memory_bytes = Some((profile.mebibytes as f64 * (1.0 + load / 8.0) * f64::from(1 << 20)) as u64);
                row.cpu_percent = Some(row.traffic.calls as u32 + self.random.u32(..2));
                row.keepalive.last_ok = Some(self.snapshot.now);
            }
        }
        self.publish();
    }

    fn call(&mut self, minutes_ago: u32, ended: Moment) {
        let workload = &WORKLOADS[self.random.usize(..WORKLOADS.len())];
        let Some(profile) = profiles::named(workload.server) else { return };
        let mut rows = self.snapshot.servers.iter_mut();
        let Some(row) = rows.find(|row| row.key.server.as_str() == profile.name).map(Arc::make_mut) else { return };
        let is_under_way = |it: &&Episode| it.server == profile.name && it.is_under_way(minutes_ago);
        let episode = EPISODES.iter().find(is_under_way);
        if episode.is_none() && row.state != State::Ready {
            return;
        }
        let (tool, millis) = profile.tools[self.random.usize(..profile.tools.len())];
        let mut took = Duration::from_millis(millis).mul_f64(0.5 + self.random.f64());
        let mut end = CallEnd::OK;
        if let Some(Episode { refusal: (reason, sentence), .. }) = episode {
            took = Duration::ZERO;
            end = CallEnd::incomplete(&Refusal::new(*reason, row.key.server.clone(), *sentence), false);
            row.traffic.refused += 1;
            super::episodes::note_refusal(row, workload.agent, ended);
        } else {
            row.traffic.calls += 1;
            row.traffic.p95 = row.traffic.p95.max(Some(took));
        }
        self.last_call += 1;
        self.recorder.called(&CallRecord {
            id: self.last_call,
            ended,
            instance: Some(row.key.clone()),
            agent: workload.agent.into(),
            method: "tools/call".into(),
            tool: Some(tool.into()),
            traceparent: None,
            waited: Duration::ZERO,
            took,
            has_paused: false,
            end,
        });
    }
}

/// `memory` is seldom wanted, and stays stopped, which keeps the fleet within its cap.
fn healthy(profile: &ServerProfile, started: Moment) -> Row {
    let stopped = Row { key: InstanceKey::shared(profile.name), owned: true, since: started, ..Row::default() };
    if profile.name == "memory" {
        return stopped;
    }
    let memory_bytes = Some((profile.mebibytes as u64) << 20);
    Row { state: State::Ready, transport: Some("stdio".into()), started: Some(started), memory_bytes, ..stopped }
}
