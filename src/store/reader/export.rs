//! Gives a period's history as the lines of a replay file, a piece at a time.

use std::ops::ControlFlow;

use rusqlite::Row;
use serde_json::value::RawValue;

use super::calls::{Search, stored_call};
use super::{Read, Reader, Span};
use crate::history::frame::{Chain, MAX_CHAIN_BYTES};
use crate::history::{Millis, Run, Sample, Spell, Standing, StderrLine, Trouble};
use crate::snapshot::saved::SavedEvent;
use crate::snapshot::{Event, ExportCursor, ExportPiece};
use crate::store::records::{stored_frame, stored_usage};
use crate::store::replay::{self, Line, SavedFrame};

const PIECE_BYTES: usize = 1 << 20;

/// Adds the lines that follow `piece.after`, until the piece is full.
type Part = fn(&Reader, Span, &mut Piece) -> Read<()>;

/// A replay file has these parts, in this order.
const PARTS: &[Part] = &[
    Reader::export_runs,
    Reader::export_spells,
    Reader::export_stderr,
    Reader::export_frames,
    Reader::export_samples,
    Reader::export_events,
    Reader::export_calls,
];

struct Piece {
    lines: Vec<String>,
    bytes: usize,
    /// This is the key of the last row that was exported.
    after: i64,
}

impl Piece {
    fn add(&mut self, line: &Line) -> Read<()> {
        let line = serde_json::to_string(line)?;
        self.bytes += line.len();
        self.lines.push(line);
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.bytes >= PIECE_BYTES
    }
}

impl Reader {
    pub(super) fn export(&self, period: Span, cursor: ExportCursor) -> Read<ExportPiece> {
        let mut piece = Piece { lines: Vec::new(), bytes: 0, after: cursor.after };
        for (part, export) in PARTS.iter().enumerate().skip(cursor.part) {
            export(self, period, &mut piece)?;
            if piece.is_full() {
                let next = Some(ExportCursor { part, after: piece.after });
                return Ok(ExportPiece { version: replay::VERSION, lines: piece.lines, next });
            }
            piece.after = 0;
        }
        Ok(ExportPiece { version: replay::VERSION, lines: piece.lines, next: None })
    }

    /// The query gets the last key and the period's two ends, and gives each row's key first.
    fn export_rows(
        &self,
        sql: &str,
        period: Span,
        piece: &mut Piece,
        mut export: impl FnMut(&Row, &mut Piece) -> Read<()>,
    ) -> Read<()> {
        let mut select = self.connection().prepare(sql)?;
        let mut rows = select.query([piece.after, period.from, period.to])?;
        while !piece.is_full()
            && let Some(row) = rows.next()?
        {
            export(row, piece)?;
            piece.after = row.get(0)?;
        }
        Ok(())
    }

    fn export_runs(&self, period: Span, piece: &mut Piece) -> Read<()> {
        for run in self.runs()?.all {
            if run.id > piece.after
                && !piece.is_full()
                && let Some(Span { from, to }) = period.overlap(run.into())
            {
                let run = Run { from, to, ..run };
                piece.add(&Line::Run(run))?;
                self.export_first_frame(run, piece)?;
                piece.after = run.id;
            }
        }
        Ok(())
    }

    /// A run that began before the period gets one full frame that stands for all of its earlier ones.
    fn export_first_frame(&self, run: Run, piece: &mut Piece) -> Read<()> {
        let unpacked = self.unpack(run, run.from - 1)?.filter(|unpacked| unpacked.last_at < run.from);
        let Some(unpacked) = unpacked else { return Ok(()) };
        let body = RawValue::from_string(Chain::parse(&unpacked.frames)?.flatten()?)?;
        piece.add(&Line::Frame(SavedFrame { run: run.id, at: unpacked.last_at, is_full: true, is_change: false, body }))
    }

    fn export_spells(&self, period: Span, piece: &mut Piece) -> Read<()> {
        let runs = self.runs()?;
        let sql = "SELECT * FROM spells WHERE id > ?1 AND from_ms <= ?3 AND ifnull(to_ms, ?2) >= ?2 ORDER BY id";
        self.export_rows(sql, period, piece, |row, piece| {
            let spell = stored_spell(row)?;
            if runs.place(spell.run, spell.from, spell.to).and_then(|(span, _)| span.overlap(period)).is_none() {
                return Ok(());
            }
            piece.add(&Line::Spell(Spell { to: spell.to.filter(|to| *to <= period.to), ..spell }))
        })
    }

    fn export_stderr(&self, period: Span, piece: &mut Piece) -> Read<()> {
        let sql = "SELECT stderr.rowid, spell, at_ms, text FROM stderr CROSS JOIN spells ON id = spell
                   WHERE stderr.rowid > ?1 AND from_ms BETWEEN ?2 AND ?3 AND at_ms <= ?3 ORDER BY stderr.rowid";
        self.export_rows(sql, period, piece, |row, piece| {
            piece.add(&Line::Stderr(StderrLine { spell: row.get(1)?, at: row.get(2)?, text: row.get(3)? }))
        })
    }

    fn export_frames(&self, period: Span, piece: &mut Piece) -> Read<()> {
        let runs = self.runs()?;
        let sql = "SELECT seq, run, at_ms, is_full, is_change, version, body FROM frames
                   WHERE seq IN (SELECT seq FROM frames WHERE +seq > ?1 AND at_ms BETWEEN ?2 AND ?3) ORDER BY seq";
        self.export_rows(sql, period, piece, |row, piece| {
            let (run, at): (i64, Millis) = (row.get(1)?, row.get(2)?);
            if runs.place(run, at, Some(at)).is_none() {
                return Ok(());
            }
            let json = stored_frame(row.get(5)?, row.get_ref(6)?.as_blob().unwrap_or_default(), MAX_CHAIN_BYTES)?;
            let body = RawValue::from_string(json)?;
            piece.add(&Line::Frame(SavedFrame { run, at, is_full: row.get(3)?, is_change: row.get(4)?, body }))
        })
    }

    fn export_samples(&self, period: Span, piece: &mut Piece) -> Read<()> {
        let sql = "SELECT rowid, * FROM samples WHERE rowid > ?1 AND +to_ms BETWEEN ?2 AND ?3 ORDER BY rowid";
        self.export_rows(sql, period, piece, |row, piece| {
            let usage = stored_usage(row.get_ref(3)?.as_blob().unwrap_or_default()).collect();
            piece.add(&Line::Sample(Sample { from: row.get(1)?, to: row.get(2)?, usage }))
        })
    }

    fn export_events(&self, period: Span, piece: &mut Piece) -> Read<()> {
        let sql = "SELECT seq, json FROM events WHERE seq > ?1 AND at_micros / 1000 BETWEEN ?2 AND ?3 ORDER BY seq";
        self.export_rows(sql, period, piece, |row, piece| {
            let Ok(saved) = serde_json::from_str::<SavedEvent>(&row.get::<_, String>(1)?) else { return Ok(()) };
            let mut event = Event::from(saved);
            event.withhold_error_text();
            piece.add(&Line::Event((&event).into()))
        })
    }

    fn export_calls(&self, period: Span, piece: &mut Piece) -> Read<()> {
        let mut names = self.names()?;
        self.scan(&self.zones()?, Search { after: piece.after, ..Search::within(period) }, "*", |row| {
            let (seq, call) = stored_call(row, &mut names)?;
            piece.add(&Line::Call(call.into()))?;
            piece.after = seq;
            Ok(if piece.is_full() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })
    }
}

fn stored_spell(row: &Row) -> Read<Spell> {
    let trouble = match row.get(6)? {
        None => None,
        Some(incident) => Some(Trouble {
            incident,
            opened_as: row.get(7)?,
            planned: row.get(8)?,
            lead: row.get(9)?,
            instance: row.get(10)?,
            cause: serde_json::from_str(&row.get::<_, String>(11)?)?,
        }),
    };
    Ok(Spell {
        id: row.get(0)?,
        run: row.get(1)?,
        server: row.get(2)?,
        standing: Standing::from_word(&row.get::<_, String>(3)?).unwrap_or(Standing::AtRisk),
        from: row.get(4)?,
        to: row.get(5)?,
        trouble,
    })
}
