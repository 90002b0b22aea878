//! Turns calls and snapshots into records.

use chrono::{DateTime, Utc};

use super::calls::Allowance;
use super::frame_schedule::FrameSchedule;
use super::shown_errors::ShownErrors;
use super::spells::{Logs, Spells};
use super::usage::Meter;
use super::{Millis, Records, Run, Sample};
use crate::config::Config;
use crate::model::{CallRecord, ErrorText, Moment, ServerName};
use crate::snapshot::Snapshot;

/// An idle supervisor writes this often, to sample its figures and to show that it still runs.
const SAMPLE_INTERVAL: Millis = 60_000;
/// If the wall clock moves by this much more or less than the monotonic one, it was set or the host slept.
const CLOCK_JUMP: Millis = 2000;
/// Snapshots come every second or two, so after this long without one the supervisor was not running.
const LONGEST_PAUSE: Millis = 30_000;

/// What a recorder needs to know of those before it.
#[derive(Debug, Default)]
pub struct Earlier {
    pub last_run: Option<Run>,
    pub last_spell: i64,
    pub last_incident: i64,
    pub incidents: Vec<LastIncident>,
}

/// A server's latest incident, which a new spell may still join.
#[derive(Debug)]
pub struct LastIncident {
    pub server: ServerName,
    pub id: i64,
    pub ended: Millis,
}

#[derive(Debug)]
pub struct Recorder {
    run: Run,
    /// This is one instant on both clocks, by which a call's end is put on the wall clock.
    anchor: (Moment, DateTime<Utc>),
    last_call_at: Millis,
    sampled_at: Option<Millis>,
    is_stopping: bool,
    allowance: Allowance,
    shown_errors: ShownErrors,
    spells: Spells,
    frame_schedule: FrameSchedule,
    meter: Meter,
    pending: Records,
}

impl Recorder {
    /// After an upgrade, the run before is continued up to this one, since agents saw no gap.
    pub fn new(now: Moment, wall: DateTime<Utc>, earlier: Earlier, is_upgrade: bool) -> Self {
        let at = wall.timestamp_millis();
        let continued = earlier.last_run.filter(|run| is_upgrade && (0..LONGEST_PAUSE).contains(&(at - run.to)));
        let mut pending = Records::default();
        pending.runs.extend(continued.map(|run| (run.id, Run { to: at, ..run })));
        let mut spells = Spells::default();
        // Ids that start from the time do not repeat even if the earlier ones could not be read.
        spells.last_spell = earlier.last_spell.max(at.saturating_mul(1000));
        spells.last_incident = earlier.last_incident;
        for last in earlier.incidents {
            let ended = if continued.is_some_and(|run| run.to == last.ended) { at } else { last.ended };
            spells.remember(LastIncident { ended, ..last });
        }
        Self {
            run: next_run(earlier.last_run, at),
            anchor: (now, wall),
            last_call_at: at,
            sampled_at: None,
            is_stopping: false,
            allowance: Allowance::default(),
            shown_errors: ShownErrors::default(),
            spells,
            frame_schedule: FrameSchedule::default(),
            meter: Meter::new(at),
            pending,
        }
    }

    pub fn configure(&mut self, config: &Config) {
        self.spells.configure(config);
    }

    /// A server in trouble that is then stopped with its supervisor has not recovered.
    pub fn begin_to_stop(&mut self) {
        self.is_stopping = true;
    }

    pub fn called(&mut self, call: &CallRecord) {
        let at = self.wall_of(call.ended).max(self.last_call_at);
        self.last_call_at = at;
        self.spells.called(at, call);
        self.frame_schedule.called();
        let is_whole = self.allowance.add(at, call, &mut self.pending);
        if is_whole && let Some(error) = &call.end.error {
            self.shown_errors.add(call.id, &call.agent, error);
        }
    }

    /// Takes each snapshot that is published, and gives what is to be stored.
    pub fn observe(&mut self, snapshot: &Snapshot, logs: Logs) -> Records {
        self.follow_clock(snapshot);
        let now = self.run.to;
        if !self.is_stopping {
            self.spells.observe(snapshot, self.run, logs, &mut self.pending);
        }
        self.meter.observe(snapshot, now);
        let must_sample = self.sampled_at.is_none_or(|at| now - at >= SAMPLE_INTERVAL);
        if must_sample {
            self.sampled_at = Some(now);
            self.pending.samples.extend(self.meter.summarize());
            // They are given again in case the database has been replaced meanwhile.
            self.pending.spells.extend(self.spells.open().map(|spell| (spell.id, spell.clone())));
        }
        self.pending.frames.extend(self.frame_schedule.observe(snapshot, self.run, must_sample));
        let Records { spells, merges, stderr, frames, calls, counted, .. } = &self.pending;
        let news = spells.len() + merges.len() + stderr.len() + frames.len() + calls.len() + counted.len();
        if news > 0 { self.take() } else { Records::default() }
    }

    /// Gives all that is still held back, for when the supervisor may be about to end.
    pub fn checkpoint(&mut self) -> Records {
        self.pending.samples.extend(self.meter.summarize());
        self.take()
    }

    /// Its `to` is the time of the last snapshot.
    pub fn run(&self) -> Run {
        self.run
    }

    /// Gives the last few minutes' usage, which is finer than what is stored.
    pub fn recent_usage(&self) -> Vec<Sample> {
        self.meter.readings.iter().cloned().collect()
    }

    pub fn error_of(&self, call: u64) -> Option<ErrorText> {
        self.shown_errors.get(call).cloned()
    }

    fn take(&mut self) -> Records {
        self.pending.runs.insert(self.run.id, self.run);
        std::mem::take(&mut self.pending)
    }

    fn wall_of(&self, moment: Moment) -> Millis {
        let (anchor, wall) = self.anchor;
        let passed = i64::try_from((moment - anchor).as_micros()).unwrap_or(i64::MAX);
        wall.timestamp_micros().saturating_add(passed) / 1000
    }

    /// Within a run, time never goes back, and every duration is true.
    fn follow_clock(&mut self, snapshot: &Snapshot) {
        let at = snapshot.wall.timestamp_millis();
        let has_jumped = (at - self.wall_of(snapshot.now)).abs() > CLOCK_JUMP;
        self.anchor = (snapshot.now, snapshot.wall);
        if !has_jumped && at - self.run.to < LONGEST_PAUSE {
            self.run.to = self.run.to.max(at);
            return;
        }
        self.pending.runs.insert(self.run.id, self.run);
        self.pending.samples.extend(self.meter.summarize());
        self.run = next_run(Some(self.run), at);
        self.last_call_at = at;
        self.sampled_at = None;
        self.spells.end_run();
        self.frame_schedule = FrameSchedule::default();
        self.meter = Meter::new(at);
    }
}

fn next_run(last: Option<Run>, at: Millis) -> Run {
    Run { id: last.map_or(at, |last| at.max(last.id + 1)), from: at, to: at }
}
