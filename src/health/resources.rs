//! Judges the symptoms `memory_growth` and `cpu_spin`, from samples of an instance's process tree.

use std::collections::VecDeque;
use std::time::Duration;

use super::Measurement;
use super::instance::Instance;
use super::symptoms::{Evidence, Finding, Subject};
use crate::model::{Moment, units};
use crate::snapshot::SymptomKind::{CpuSpin, MemoryGrowth};
use crate::snapshot::{Fleet, Row};

/// Memory is compared over this many steps, which together are a window or a little more. Most of them must rise.
const MEMORY_STEPS: usize = 5;
/// A change in one step of less than one part in this many is noise.
const LEAST_CHANGE: u64 = 2000;
/// So is a rise over all the steps of less than this many bytes.
const LEAST_GROWTH: u64 = 1 << 20;
/// Within a step, a drop of less than one part in this many is noise. Shared pages move a tree's size that much.
const LEAST_FALL: u64 = 50;
const GROWTH_HORIZON: Duration = Duration::from_secs(3600);
/// A tree spins if it is runnable for more than this share of the window, and serves calls for less than `SERVING_SHARE`.
const SPINNING_SHARE: f64 = 0.5;
const SERVING_SHARE: f64 = 0.25;
/// CPU samples that are closer than this part of the window are merged, which bounds their number.
const CPU_STEPS: u32 = 20;

#[derive(Debug, Default)]
pub struct Resources {
    /// This is the sample at which the next CPU step begins.
    last: Option<(Moment, Measurement)>,
    /// These are the sizes at the ends of the last steps since memory last fell, oldest first.
    sizes: VecDeque<(Moment, u64)>,
    /// This is the largest size since memory last fell.
    peak: u64,
    /// Memory has been seen to fall, so few sizes do not mean that little is known.
    has_fallen: bool,
    cpu_steps: VecDeque<CpuStep>,
}

#[derive(Clone, Copy, Debug)]
struct CpuStep {
    end: Moment,
    length: Duration,
    runnable: Duration,
    serving: Duration,
}

/// Says how much more memory an instance may take, and what stops it there.
struct Headroom {
    bytes: u64,
    bound: &'static str,
}

impl Resources {
    pub fn add(&mut self, now: Moment, sample: Measurement, window: Duration) {
        if self.last.is_some_and(|(_, last)| last.activity.spawned != sample.activity.spawned) {
            *self = Self::default();
        }
        if now - sample.activity.linked >= window {
            self.add_size(now, sample.memory_bytes, window);
        }
        self.add_cpu(now, sample, window);
    }

    fn add_size(&mut self, now: Moment, bytes: u64, window: Duration) {
        if bytes < self.peak - self.peak / LEAST_FALL {
            self.sizes.clear();
            self.peak = 0;
            self.has_fallen = true;
        }
        self.peak = self.peak.max(bytes);
        if self.sizes.back().is_none_or(|(at, _)| now - *at >= window / MEMORY_STEPS as u32) {
            self.sizes.push_back((now, bytes));
            self.sizes.drain(..self.sizes.len().saturating_sub(MEMORY_STEPS + 1));
        }
    }

    fn add_cpu(&mut self, now: Moment, sample: Measurement, window: Duration) {
        let (began, last) = *self.last.get_or_insert((now, sample));
        let length = now - began;
        if length < window / CPU_STEPS || length.is_zero() {
            return;
        }
        // Several threads can run at once, but a step holds no more running time than its own length.
        let runnable = sample.runnable.saturating_sub(last.runnable).min(length);
        let serving = sample.activity.serving.saturating_sub(last.activity.serving);
        self.cpu_steps.push_back(CpuStep { end: now, length, runnable, serving });
        while self.cpu_steps.pop_front_if(|step| now - step.end >= window).is_some() {}
        self.last = Some((now, sample));
    }

    /// Gives the rate that most steps reached, in bytes a second, if they rose and none fell. One leap does not move it.
    fn growth_rate(&self) -> Option<f64> {
        let mut rates = Vec::new();
        for (&(began, from), &(ended, to)) in self.sizes.iter().zip(self.sizes.iter().skip(1)) {
            match from.abs_diff(to) {
                change if change <= from / LEAST_CHANGE => {}
                _ if to < from => rates.clear(),
                rise => rates.push(rise as f64 / (ended - began).as_secs_f64()),
            }
        }
        rates.sort_unstable_by(|one, other| other.total_cmp(one));
        let growth = self.sizes.back()?.1.saturating_sub(self.sizes.front()?.1);
        if growth >= LEAST_GROWTH { rates.get(MEMORY_STEPS / 2).copied() } else { None }
    }

    /// Gives the rise without its largest step, spread over the window. One leap and a little garbage are not growth.
    fn rate_without_leap(&self, window: Duration) -> f64 {
        let rises = self.sizes.iter().zip(self.sizes.iter().skip(1)).map(|(from, to)| to.1.saturating_sub(from.1));
        let rest = rises.clone().sum::<u64>() - rises.max().unwrap_or(0);
        rest as f64 / window.as_secs_f64()
    }

    fn memory_finding(&self, headroom: Option<Headroom>, window: Duration) -> Finding {
        if let Some(rate) = self.growth_rate()
            && let Some(Headroom { bytes, bound }) = headroom
            && bytes as f64 <= rate.min(self.rate_without_leap(window)) * GROWTH_HORIZON.as_secs_f64()
            && let Some((&(began, from), &(seen_at, to))) = self.sizes.front().zip(self.sizes.back())
        {
            let message = format!(
                "its memory rose from {} to {} in {}, and at that rate reaches {bound} in {}",
                units::size(from),
                units::size(to),
                units::duration(seen_at - began),
                units::duration(Duration::from_secs((bytes as f64 / rate).ceil().max(1.0) as u64)),
            );
            return Finding::Present(Evidence { seen_at, message, error: None });
        }
        if self.has_fallen || self.sizes.len() > MEMORY_STEPS {
            Finding::Absent("its memory no longer grows at that rate")
        } else {
            Finding::Unknown
        }
    }

    /// A busy start and some calls after it can add up to most of a window, but they do not fill its second half.
    fn has_run_lately(&self) -> bool {
        let later = self.cpu_steps.iter().skip(self.cpu_steps.len() / 2);
        let seen: Duration = later.clone().map(|step| step.length).sum();
        later.map(|step| step.runnable).sum::<Duration>() > seen.mul_f64(SPINNING_SHARE)
    }

    fn cpu_finding(&self, window: Duration) -> Finding {
        let total = |part: fn(&CpuStep) -> Duration| self.cpu_steps.iter().map(part).sum::<Duration>();
        let (seen, runnable, serving) =
            (total(|step| step.length), total(|step| step.runnable), total(|step| step.serving));
        let spins = runnable > seen.mul_f64(SPINNING_SHARE) && serving < seen.mul_f64(SERVING_SHARE);
        match self.cpu_steps.back() {
            _ if seen < window => Finding::Unknown,
            Some(last) if spins && self.has_run_lately() => {
                let [runnable, serving] = [runnable, serving].map(|part| part.div_duration_f64(seen) * 100.0);
                let message = format!(
                    "it ran or waited for a CPU for {runnable:.0}% of {}, with calls in flight for {serving:.0}% of that time",
                    units::duration(seen)
                );
                Finding::Present(Evidence { seen_at: last.end, message, error: None })
            }
            _ => Finding::Absent("it no longer keeps a CPU busy between calls"),
        }
    }
}

impl Instance {
    pub fn judge_resources(&mut self, now: Moment, row: &Row, fleet: &Fleet) {
        let window = self.settings.health.window;
        let started = row.pid.and(row.started);
        if self.resources.last.is_some_and(|(_, sample)| Some(sample.activity.spawned) != started) {
            self.resources = Resources::default();
        }
        let memory = self.resources.memory_finding(self.headroom(row, fleet), window);
        for (kind, finding) in [(MemoryGrowth, memory), (CpuSpin, self.resources.cpu_finding(window))] {
            let subject = Subject::server(kind);
            if self.symptoms.get(subject).is_some_and(|symptom| started.is_none_or(|started| started > symptom.since)) {
                self.symptoms.end(now, subject, "that process has ended");
            }
            self.symptoms.update(now, subject, finding, window);
        }
    }

    fn headroom(&self, row: &Row, fleet: &Fleet) -> Option<Headroom> {
        Some(match self.settings.memory_limit {
            Some(limit) => Headroom { bytes: limit.saturating_sub(row.memory_bytes?), bound: "its memory_limit" },
            None => Headroom {
                bytes: fleet.max_memory_bytes?.saturating_sub(fleet.memory_bytes),
                bound: "the fleet's budget",
            },
        })
    }
}
