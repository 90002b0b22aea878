//! Finds a moment of the past, and puts its snapshot together.

use std::sync::Arc;

use rusqlite::OptionalExtension;

use super::{Read, Reader, Runs};
use crate::history::frame::{Chain, FrameError, MAX_CHAIN_BYTES, MAX_PATCHES};
use crate::history::{Millis, Run, duration, wall_time};
use crate::snapshot::saved::SavedEvent;
use crate::snapshot::{Event, PastFrame, RECENT_EVENTS, Seek, Snapshot};
use crate::store::database::unsigned;
use crate::store::records::stored_frame;

/// The frames from a full one up to a time, unpacked.
pub struct Unpacked {
    pub frames: Vec<String>,
    pub last_at: Millis,
}

impl Runs {
    fn at_or_before(&self, at: Millis) -> Option<Millis> {
        self.all.iter().filter(|run| run.from <= at).map(|run| run.to.min(at)).max()
    }

    fn at_or_after(&self, at: Millis) -> Option<Millis> {
        self.all.iter().filter(|run| run.to >= at).map(|run| run.from.max(at)).min()
    }
}

impl Reader {
    pub(super) fn seek(&self, seek: Seek) -> Read<Option<PastFrame>> {
        let runs = self.runs()?;
        let outline = match seek {
            Seek::IncidentBefore(at) => {
                self.outlines(&runs, None)?.into_iter().rfind(|outline| outline.span.from < at.timestamp_millis())
            }
            Seek::IncidentAfter(at) => {
                self.outlines(&runs, None)?.into_iter().find(|outline| outline.span.from > at.timestamp_millis())
            }
            _ => None,
        };
        let at = match seek {
            Seek::At(at) => Some(at.timestamp_millis()),
            Seek::AtOrBefore(at) => runs.at_or_before(at.timestamp_millis()),
            Seek::AtOrAfter(at) => runs.at_or_after(at.timestamp_millis()),
            Seek::ChangeBefore(at) => self.change(&runs, at.timestamp_millis(), "<", "DESC")?,
            Seek::ChangeAfter(at) => self.change(&runs, at.timestamp_millis(), ">", "ASC")?,
            Seek::IncidentBefore(_) | Seek::IncidentAfter(_) => outline.as_ref().map(|outline| outline.span.from),
            Seek::End => runs.all.last().map(|run| run.to),
        };
        let Some((at, run)) = at.and_then(|at| Some((at, runs.at(at)?))) else { return Ok(None) };
        let incident = match outline {
            Some(outline) => Some((unsigned(outline.id), self.instance_of(outline.first_spell)?)),
            None => None,
        };
        Ok(self.snapshot_at(run, at)?.map(|snapshot| PastFrame { snapshot, incident }))
    }

    /// A frame from before the start of its run is kept only because later ones are patches on it.
    fn change(&self, runs: &Runs, at: Millis, comparison: &str, order: &str) -> Read<Option<Millis>> {
        let sql =
            format!("SELECT at_ms, run FROM frames WHERE at_ms {comparison} ? AND is_change ORDER BY at_ms {order}");
        for found in self.connection().prepare(&sql)?.query_map([at], |row| Ok((row.get(0)?, row.get(1)?)))? {
            let (found, run) = found?;
            if runs.place(run, found, Some(found)).is_some() {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    pub(super) fn snapshot_at(&self, run: Run, at: Millis) -> Read<Option<Snapshot>> {
        let Some(unpacked) = self.unpack(run, at)? else { return Ok(None) };
        let recorded = Chain::parse(&unpacked.frames)?.snapshot()?;
        let now = recorded.now + duration(at - unpacked.last_at);
        let mut snapshot = Snapshot { now, wall: wall_time(at), events: self.events_until(at)?, ..recorded };
        snapshot.attachment.read_only = true;
        Ok(Some(snapshot))
    }

    /// A run begins a moment before its first frame, which then stands for that moment too.
    fn full_frame(&self, run: Run, at: Millis) -> Read<Option<(i64, Millis)>> {
        let find = |condition: &str| {
            let sql = format!("SELECT seq, at_ms FROM frames WHERE run = ?1 AND is_full AND {condition} LIMIT 1");
            self.connection().query_row(&sql, [run.id, at], |row| Ok((row.get(0)?, row.get(1)?))).optional()
        };
        match find("at_ms <= ?2 ORDER BY at_ms DESC")? {
            None => Ok(find("at_ms BETWEEN ?2 AND ?2 + 30000 ORDER BY at_ms")?),
            found => Ok(found),
        }
    }

    pub(super) fn unpack(&self, run: Run, at: Millis) -> Read<Option<Unpacked>> {
        let Some((first_seq, first_at)) = self.full_frame(run, at)? else { return Ok(None) };
        let mut select = self.connection().prepare(
            "SELECT at_ms, version, body FROM frames WHERE seq IN (
                 SELECT seq FROM frames WHERE at_ms BETWEEN ? AND ? AND run = ? AND +seq >= ?
             ) ORDER BY seq",
        )?;
        let mut rows = select.query([first_at, at.max(first_at), run.id, first_seq])?;
        let (mut unpacked, mut room) = (Unpacked { frames: Vec::new(), last_at: first_at }, MAX_CHAIN_BYTES);
        while let Some(row) = rows.next()? {
            // A foreign chain may have no end.
            if unpacked.frames.len() > 2 * MAX_PATCHES {
                return Err(FrameError::TooLarge.into());
            }
            let frame = stored_frame(row.get(1)?, row.get_ref(2)?.as_blob().unwrap_or_default(), room)?;
            room -= frame.len();
            unpacked.frames.push(frame);
            unpacked.last_at = row.get(0)?;
        }
        Ok(Some(unpacked))
    }

    fn events_until(&self, at: Millis) -> Read<Vec<Arc<Event>>> {
        let sql = "SELECT json FROM events WHERE at_micros < (? + 1) * 1000 ORDER BY at_micros DESC LIMIT ?";
        let mut events = self.database.documents::<SavedEvent, Event>(sql, [at, RECENT_EVENTS as i64])?;
        events.sort_by_key(|event| event.seq);
        Ok(events.into_iter().map(Arc::new).collect())
    }
}
