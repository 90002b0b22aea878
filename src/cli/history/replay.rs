//! Runs `report --replay`, which writes a period to one file.

use std::io::Write;
use std::path::Path;

use anyhow::Context as _;
use chrono::TimeDelta;
use serde_json::json;
use tempfile::NamedTempFile;

use super::{PeriodArgs, Source};
use crate::cli::output::{self, Format};
use crate::cli::schema::SCHEMA;
use crate::cli::{Context, wrong_reply};
use crate::model::time::stamp;
use crate::model::units;
use crate::snapshot::{CommandError, ExportCursor, ExportPiece, HistoryQuery, HistoryReply, Seek};
use crate::store::replay::Writer;

const USUAL_PERIOD: TimeDelta = TimeDelta::hours(1);

pub async fn write(path: &Path, period: PeriodArgs, format: Format, context: &Context) -> anyhow::Result<()> {
    let mut source = Source::open(context).await?;
    source.warn_if_behind().await?;
    let (since, until) = period.resolve_past(source.now(), USUAL_PERIOD)?;
    if source.seek(Seek::AtOrAfter(since)).await?.is_none_or(|first| first.wall > until) {
        let (since, until) = (stamp(since), stamp(until));
        anyhow::bail!(CommandError::failed(format!(
            "no supervisor ran from {since} to {until}, so there is nothing to replay"
        )));
    }
    let mut next_piece = async |cursor: Option<ExportCursor>| -> anyhow::Result<ExportPiece> {
        let reply = source.history(HistoryQuery::Export { since, until, cursor }).await?;
        if let HistoryReply::Export(piece) = reply { Ok(piece) } else { Err(wrong_reply()) }
    };
    let cannot_write = || format!("cannot write {}", path.display());
    let mut piece = next_piece(None).await?;
    let mut writer =
        Writer::new(draft_for(path).with_context(cannot_write)?, piece.version).with_context(cannot_write)?;
    loop {
        writer.add(&piece).with_context(cannot_write)?;
        let Some(cursor) = piece.next else { break };
        piece = next_piece(Some(cursor)).await?;
    }
    let bytes = writer.finish().and_then(|draft| put_in_place(draft, path)).with_context(cannot_write)?;
    if format.json {
        return output::json(
            &json!({"schema": SCHEMA, "file": path.to_string_lossy(), "since": since, "until": until, "bytes": bytes}),
        );
    }
    let (name, size) = (path.display(), units::size(bytes));
    output::line(format_args!(
        "{name} ({size}) now holds the time from {} to {}. `mcpwarden replay {name}` opens it.",
        stamp(since),
        stamp(until)
    ))
}

/// The file is private, and takes its name only when it is whole. That must never replace a device or a pipe.
fn draft_for(path: &Path) -> anyhow::Result<NamedTempFile> {
    anyhow::ensure!(!path.symlink_metadata().is_ok_and(|it| !it.is_file()), "it exists, and is not a plain file");
    let path = std::path::absolute(path)?;
    Ok(NamedTempFile::new_in(path.parent().unwrap_or(&path))?)
}

fn put_in_place(mut draft: NamedTempFile, path: &Path) -> std::io::Result<u64> {
    draft.flush()?;
    draft.as_file().sync_all()?;
    Ok(draft.persist(path)?.metadata()?.len())
}
