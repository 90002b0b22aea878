//! Writes the recorder's records: runs, spells, frames, samples and calls.

use std::io::{Read, Write};

use flate2::Compression;
use flate2::read::ZlibDecoder;
use flate2::write::ZlibEncoder;
use rusqlite::{Connection, OptionalExtension, params};

use super::calls;
use super::database::{StoreError, number};
use crate::history::{
    Call, Earlier, Frame, Kept, LastIncident, Millis, Records, Run, Sample, Spell, StderrLine, Usage, frame,
};
use crate::snapshot::Snapshot;

/// The frame that was written last, which the next one is a patch on.
#[derive(Clone)]
pub struct LastFrame {
    run: i64,
    snapshot: Snapshot,
    patches: usize,
    patch_bytes: usize,
}

/// A frame as it is stored, before it is compressed.
pub struct EncodedFrame<'a> {
    pub run: i64,
    pub at: Millis,
    pub is_full: bool,
    pub is_change: bool,
    pub json: &'a str,
}

/// The caller must put `last_frame` back as it was, unless the transaction is committed.
pub fn write(connection: &Connection, records: &Records, last_frame: &mut Option<LastFrame>) -> Result<(), StoreError> {
    write_runs(connection, records.runs.values())?;
    write_spells(connection, records.spells.values())?;
    for (later, earlier) in &records.merges {
        connection.execute("UPDATE spells SET incident = ? WHERE incident = ?", [earlier, later])?;
    }
    records.stderr.iter().try_for_each(|line| write_stderr(connection, line))?;
    records.samples.iter().try_for_each(|sample| write_sample(connection, sample))?;
    records.frames.iter().try_for_each(|frame| encode_frame(connection, frame, last_frame))?;

    let counted = records.counted.iter().map(|((_, key), (at, count))| Call {
        at: *at,
        key: key.clone(),
        kept: Kept::Counted(*count),
    });
    let counted: Vec<_> = counted.collect();
    let mut all: Vec<_> = records.calls.iter().chain(&counted).collect();
    if !counted.is_empty() {
        all.sort_by_key(|call| call.at);
    }
    Ok(calls::write(connection, all)?)
}

pub fn write_runs<'a>(connection: &Connection, runs: impl IntoIterator<Item = &'a Run>) -> rusqlite::Result<()> {
    // A run's beginning is not written again, since it moves forward as old history is deleted.
    let upsert = "INSERT INTO runs VALUES (?1, ?2, ?3) ON CONFLICT (id) DO UPDATE SET to_ms = ?3";
    runs.into_iter().try_for_each(|run| connection.execute(upsert, [run.id, run.from, run.to]).map(drop))
}

pub fn write_spells<'a>(
    connection: &Connection,
    spells: impl ExactSizeIterator<Item = &'a Spell>,
) -> Result<(), StoreError> {
    if spells.len() == 0 {
        return Ok(());
    }
    let mut upsert = connection.prepare(
        "INSERT INTO spells VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12)
         ON CONFLICT (id) DO UPDATE SET to_ms = ?6 WHERE to_ms IS NOT ?6",
    )?;
    for spell in spells {
        let trouble = spell.trouble.as_ref();
        upsert.execute(params![
            spell.id,
            spell.run,
            spell.server,
            spell.standing.as_str(),
            spell.from,
            spell.to,
            trouble.map(|trouble| trouble.incident),
            trouble.map(|trouble| trouble.opened_as),
            trouble.map(|trouble| trouble.planned),
            trouble.map(|trouble| trouble.lead),
            trouble.and_then(|trouble| trouble.instance.as_deref()),
            trouble.map(|trouble| serde_json::to_string(&trouble.cause)).transpose()?,
        ])?;
    }
    Ok(())
}

pub fn write_stderr(connection: &Connection, line: &StderrLine) -> rusqlite::Result<()> {
    connection.execute("INSERT INTO stderr VALUES (?, ?, ?)", params![line.spell, line.at, line.text]).map(drop)
}

/// Each server takes ten bytes: its hash, its memory and its CPU, which is all ones if it is unknown.
pub fn write_sample(connection: &Connection, sample: &Sample) -> rusqlite::Result<()> {
    let mut bytes = Vec::new();
    for usage in &sample.usage {
        bytes.extend(usage.server.to_le_bytes());
        bytes.extend(usage.memory_kib.to_le_bytes());
        bytes.extend(usage.cpu_permille.map_or(u16::MAX, |cpu| cpu.min(u16::MAX - 1)).to_le_bytes());
    }
    connection.execute("INSERT INTO samples VALUES (?, ?, ?)", params![sample.from, sample.to, bytes]).map(drop)
}

pub fn stored_usage(bytes: &[u8]) -> impl Iterator<Item = Usage> {
    bytes.as_chunks().0.iter().map(|&[s0, s1, s2, s3, m0, m1, m2, m3, c0, c1]| Usage {
        server: u32::from_le_bytes([s0, s1, s2, s3]),
        memory_kib: u32::from_le_bytes([m0, m1, m2, m3]),
        cpu_permille: Some(u16::from_le_bytes([c0, c1])).filter(|cpu| *cpu != u16::MAX),
    })
}

fn encode_frame(connection: &Connection, next: &Frame, last: &mut Option<LastFrame>) -> Result<(), StoreError> {
    let has_room = |last: &LastFrame| last.patches < frame::MAX_PATCHES && last.patch_bytes < frame::MAX_PATCH_BYTES;
    let base = last.take().filter(|last| last.run == next.run && has_room(last));
    let json = frame::encode(base.as_ref().map(|base| &base.snapshot), &next.snapshot)?;
    let is_full = base.is_none();
    write_frame(
        connection,
        &EncodedFrame { run: next.run, at: next.at, is_full, is_change: next.is_change, json: &json },
    )?;
    let (patches, patch_bytes) = base.map_or((0, 0), |base| (base.patches + 1, base.patch_bytes + json.len()));
    *last = Some(LastFrame { run: next.run, snapshot: next.snapshot.clone(), patches, patch_bytes });
    Ok(())
}

pub fn write_frame(connection: &Connection, frame: &EncodedFrame) -> Result<(), StoreError> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(frame.json.as_bytes())?;
    connection.execute(
        "INSERT INTO frames (run, at_ms, is_full, is_change, version, body) VALUES (?, ?, ?, ?, ?, ?)",
        params![frame.run, frame.at, frame.is_full, frame.is_change, frame::VERSION, encoder.finish()?],
    )?;
    Ok(())
}

/// Unpacks no more than `limit` bytes.
pub fn stored_frame(version: i64, body: &[u8], limit: usize) -> Result<String, StoreError> {
    if version > frame::VERSION {
        return Err(StoreError::Unusable(format!("a newer release recorded that time (frame version {version})")));
    }
    let mut json = String::new();
    ZlibDecoder::new(body).take(limit as u64 + 1).read_to_string(&mut json)?;
    if json.len() > limit { Err(frame::FrameError::TooLarge.into()) } else { Ok(json) }
}

pub fn load_earlier(connection: &Connection) -> rusqlite::Result<Earlier> {
    let last_run = "SELECT id, from_ms, to_ms FROM runs ORDER BY id DESC LIMIT 1";
    let last_run = connection.query_row(last_run, [], stored_run).optional()?;
    // SQLite takes the other columns from the row that has the maximum.
    let mut incidents = connection.prepare(
        "SELECT server, incident, ifnull(spells.to_ms, runs.to_ms), max(spells.id)
         FROM spells JOIN runs ON runs.id = run
         WHERE spells.id IN (SELECT id FROM spells WHERE incident IS NOT NULL ORDER BY incident DESC LIMIT 5000)
         GROUP BY server",
    )?;
    let incident = |row: &rusqlite::Row| {
        Ok(LastIncident { server: row.get::<_, String>(0)?.into(), id: row.get(1)?, ended: row.get(2)? })
    };
    Ok(Earlier {
        last_run,
        last_spell: number(connection, "SELECT max(id) FROM spells")?,
        last_incident: number(connection, "SELECT max(opened_as) FROM spells WHERE opened_as IS NOT NULL")?,
        incidents: incidents.query_map([], incident)?.collect::<Result<_, _>>()?,
    })
}

pub fn stored_run(row: &rusqlite::Row) -> rusqlite::Result<Run> {
    Ok(Run { id: row.get(0)?, from: row.get(1)?, to: row.get(2)? })
}
