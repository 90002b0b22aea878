//! Counts and latencies of calls, as a zone stores them for each server.

use std::collections::BTreeMap;
use std::time::Duration;

use rusqlite::Row;

use super::calls::stored_outcome;
use super::database::unsigned;
use crate::model::Outcome;

/// The bounds of the buckets are 9% apart, and 256 of them reach past an hour.
const BUCKETS_AN_OCTAVE: f64 = 8.0;

#[derive(Debug, Default)]
pub struct Totals {
    pub calls: u64,
    pub ok: u64,
    pub cancelled: u64,
    latencies: BTreeMap<u8, u64>,
}

impl Totals {
    /// This gives the rows that `add_call` reads. Each begins with its time and its server, which is 0 for none.
    pub const SELECT_CALLS: &str = "SELECT at_ms, ifnull(server, 0), outcome, count, id, waited_us, took_us
                                    FROM calls WHERE seq BETWEEN ? AND ?";
    /// This gives the rows that `add_counts` and `add_latencies` read. Each begins with its server.
    pub const SELECT_ZONE: &str = "SELECT server, calls, ok, cancelled, latencies FROM call_totals
                                   WHERE zone = ?1 AND server BETWEEN ?2 AND ?3";

    pub fn add_call(&mut self, row: &Row) -> rusqlite::Result<()> {
        let (outcome, count) = (stored_outcome(row.get(2)?), unsigned(row.get(3)?));
        self.calls += count;
        match outcome {
            Outcome::Ok => self.ok += count,
            Outcome::Cancelled => self.cancelled += count,
            _ => {}
        }
        if outcome.is_timed() && row.get::<_, Option<i64>>(4)?.is_some() {
            let micros = row.get::<_, i64>(5)?.saturating_add(row.get(6)?);
            let bucket = ((micros.max(1) as f64).log2() * BUCKETS_AN_OCTAVE).ceil() as u8;
            *self.latencies.entry(bucket).or_default() += 1;
        }
        Ok(())
    }

    pub fn add_counts(&mut self, row: &Row) -> rusqlite::Result<()> {
        self.calls += unsigned(row.get(1)?);
        self.ok += unsigned(row.get(2)?);
        self.cancelled += unsigned(row.get(3)?);
        Ok(())
    }

    pub fn add_latencies(&mut self, row: &Row) -> rusqlite::Result<()> {
        for [bucket, low, high] in row.get_ref(4)?.as_blob().unwrap_or_default().as_chunks().0 {
            *self.latencies.entry(*bucket).or_default() += u64::from(u16::from_le_bytes([*low, *high]));
        }
        Ok(())
    }

    /// Gives three bytes for each bucket in use: its number, and its count. No zone has more calls than that can hold.
    pub fn stored_latencies(&self) -> Vec<u8> {
        let bytes = |(bucket, count): (&u8, &u64)| {
            let [low, high] = u16::try_from(*count).unwrap_or(u16::MAX).to_le_bytes();
            [*bucket, low, high]
        };
        self.latencies.iter().flat_map(bytes).collect()
    }

    pub fn percentile(&self, percent: u64) -> Option<Duration> {
        let rank = (self.latencies.values().sum::<u64>() * percent).div_ceil(100);
        let mut seen = 0;
        let (bucket, _) = self.latencies.iter().find(|(_, count)| {
            seen += **count;
            seen >= rank
        })?;
        Some(Duration::from_micros((f64::from(*bucket) / BUCKETS_AN_OCTAVE).exp2() as u64))
    }
}
