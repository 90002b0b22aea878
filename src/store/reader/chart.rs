//! Gives the series that charts draw.

use std::time::Duration;

use rusqlite::params;

use super::zones::Grouping;
use super::{Read, Reader, Span};
use crate::history::{Millis, Usage, millis, server_hash, wall_time};
use crate::model::ServerName;
use crate::snapshot::ChartStep;
use crate::store::calls::ZONE_SPAN;
use crate::store::records::stored_usage;

const MAX_STEPS: usize = 1000;
const LONGEST_SPAN: Millis = 366 * 86_400_000;

/// Equal steps that begin at multiples of their length, so that a chart keeps its shape as time moves on.
struct Axis {
    span: Span,
    step: Millis,
}

impl Axis {
    /// A step is rounded up to whole seconds, and a long one to whole zones, whose totals are then enough.
    fn new(until: Millis, span: Duration, steps: usize) -> Self {
        let span = millis(span).clamp(1, LONGEST_SPAN).unsigned_abs();
        let shortest = span.div_ceil(steps.clamp(1, MAX_STEPS) as u64);
        let unit = if shortest > ZONE_SPAN.unsigned_abs() / 2 { ZONE_SPAN.unsigned_abs() } else { 1000 };
        let step = shortest.next_multiple_of(unit);
        let (count, step) = (span.div_ceil(step) as i64, step as i64);
        Self { span: Span { from: (until.div_euclid(step) + 1 - count) * step, to: until }, step }
    }

    fn index(&self, at: Millis) -> i64 {
        (at - self.span.from) / self.step
    }

    /// Gives those of a list of steps that a span touches.
    fn touched<'a, T>(&self, steps: &'a mut [T], span: Span) -> &'a mut [T] {
        let Some(span) = span.overlap(self.span) else { return &mut [] };
        steps.get_mut(self.index(span.from) as usize..=self.index(span.to) as usize).unwrap_or_default()
    }
}

/// The sum and the number of a step's samples of CPU, and its peak of memory.
#[derive(Clone, Copy, Default)]
struct Used {
    cpu_permille: u64,
    cpu_samples: u64,
    memory_kib: Option<u64>,
}

impl Used {
    /// Adds up one sample, for one server or for all.
    fn of(usage: impl Iterator<Item = Usage>, server: Option<u32>) -> Self {
        let mut used = Self::default();
        for usage in usage.filter(|usage| server.is_none_or(|server| usage.server == server)) {
            *used.memory_kib.get_or_insert(0) += u64::from(usage.memory_kib);
            if let Some(permille) = usage.cpu_permille {
                used.cpu_permille += u64::from(permille);
                used.cpu_samples = 1;
            }
        }
        used
    }

    fn add(&mut self, sample: Self) {
        self.memory_kib = self.memory_kib.max(sample.memory_kib);
        self.cpu_permille += sample.cpu_permille;
        self.cpu_samples += sample.cpu_samples;
    }
}

impl Reader {
    pub(super) fn chart(
        &self,
        server: Option<&ServerName>,
        until: Millis,
        span: Duration,
        steps: usize,
    ) -> Read<Vec<ChartStep>> {
        let axis = Axis::new(until, span, steps);
        let step =
            |index: i64| ChartStep { start: wall_time(axis.span.from + index * axis.step), ..ChartStep::default() };
        let mut steps: Vec<_> = (0..=axis.index(until)).map(step).collect();
        for run in self.runs()?.all {
            axis.touched(&mut steps, run.into()).iter_mut().for_each(|step| step.is_known = true);
        }
        self.chart_calls(&axis, server, &mut steps)?;
        self.chart_marks(&axis, server, &mut steps)?;
        let used = self.chart_usage(&axis, server.map(server_hash), steps.len())?;
        for (step, used) in steps.iter_mut().zip(used) {
            step.memory_bytes = used.memory_kib.map(|kib| kib * 1024);
            step.cpu_percent =
                (used.cpu_samples > 0).then(|| used.cpu_permille as f64 / used.cpu_samples as f64 / 10.0);
        }
        Ok(steps)
    }

    fn chart_calls(&self, axis: &Axis, server: Option<&ServerName>, steps: &mut [ChartStep]) -> Read<()> {
        let server = server.map(|name| self.number_of(name.as_str())).transpose()?;
        let by_step = Grouping { span: axis.span, server, needs_latencies: true, group: &|at, _| axis.index(at) };
        for (index, totals) in self.add_up(&by_step)? {
            if let Some(step) = steps.get_mut(index as usize) {
                step.calls = totals.calls;
                step.errors = totals.calls.saturating_sub(totals.ok + totals.cancelled);
                step.p50 = totals.percentile(50);
                step.p95 = totals.percentile(95);
            }
        }
        Ok(())
    }

    fn chart_marks(&self, axis: &Axis, server: Option<&ServerName>, steps: &mut [ChartStep]) -> Read<()> {
        let mut select = self.connection().prepare(
            "SELECT at_micros / 1000, kind IN ('reloaded', 'upgraded') FROM events
             WHERE at_micros BETWEEN ?1 * 1000 AND ?2 * 1000 + 999 AND (?3 IS NULL OR ifnull(server, ?3) = ?3)
             AND kind IN ('reloaded', 'upgraded', 'exited', 'restarting', 'supervisor_started')",
        )?;
        let mut rows = select.query(params![axis.span.from, axis.span.to, server.map(ServerName::as_str)])?;
        while let Some(row) = rows.next()? {
            let Some(step) = steps.get_mut(axis.index(row.get(0)?) as usize) else { continue };
            let marks = if row.get(1)? { &mut step.reloads } else { &mut step.restarts };
            *marks += 1;
        }
        Ok(())
    }

    fn chart_usage(&self, axis: &Axis, server: Option<u32>, steps: usize) -> Read<Vec<Used>> {
        let mut used = vec![Used::default(); steps];
        let mut add = |from, to, sample| {
            axis.touched(&mut used, Span { from, to }).iter_mut().for_each(|step| step.add(sample));
        };
        let recent = self.live.as_ref().map_or(&[][..], |live| &live.recent_usage);
        let recent_from = recent.first().map_or(Millis::MAX, |sample| sample.from);
        let mut select =
            self.connection().prepare("SELECT from_ms, to_ms, usage FROM samples WHERE to_ms BETWEEN ? AND ?")?;
        // A sample that begins within the chart may end a minute or two after it.
        let mut rows = select.query([axis.span.from, axis.span.to + ZONE_SPAN])?;
        while let Some(row) = rows.next()? {
            let usage = stored_usage(row.get_ref(2)?.as_blob().unwrap_or_default());
            add(row.get(0)?, recent_from.min(row.get(1)?) - 1, Used::of(usage, server));
        }
        for sample in recent {
            add(sample.from, sample.to - 1, Used::of(sample.usage.iter().copied(), server));
        }
        // The newest reading stands until there is another.
        if let Some((live, newest)) = self.live.as_ref().zip(recent.last()) {
            add(newest.to, live.run.to, Used::of(newest.usage.iter().copied(), server));
        }
        Ok(used)
    }
}
