//! Reads a replay file, which is foreign input, within a bounded time and memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use flate2::read::GzDecoder;
use rusqlite::Connection;

use super::{Line, MAGIC, MAX_UNPACKED_BYTES, VERSION};
use crate::history::frame::MAX_CHAIN_BYTES;
use crate::history::{Call, Millis};
use crate::model::{ServerName, Text, units};
use crate::snapshot::{CommandError, Event};
use crate::store::database::{Database, StoreError, write_event};
use crate::store::records::{self, EncodedFrame};
use crate::store::{Reader, calls};

const MAX_HEADER_BYTES: u64 = 64;
const MAX_FRAME_LINE_BYTES: usize = MAX_CHAIN_BYTES;
/// Every line but a frame is far shorter than this.
const MAX_LINE_BYTES: usize = 1 << 20;
/// A reader holds all runs and incidents in memory.
const MAX_RUNS_AND_SPELLS: usize = 500_000;
const LOAD_TIMEOUT: Duration = Duration::from_secs(60);
const CALLS_A_WRITE: usize = 1000;
/// Times are from 1970 to 9999, so that no sum of them overflows.
const TIMES: Range<Millis> = 0..253_402_300_800_000;

#[derive(Debug, thiserror::Error)]
enum LoadError {
    #[error("{0}")]
    Unreadable(#[from] io::Error),
    #[error("it is not a replay file; `mcpwarden report --since 1h --replay FILE` writes one")]
    Foreign,
    #[error("it is from a newer release (replay version {0}, and this one reads {VERSION}); install that release")]
    Newer(u32),
    #[error("it is cut short; copy it again")]
    Truncated,
    #[error("it is damaged ({0}); copy it again")]
    Damaged(Text),
    #[error("it is too large: {0}; record a shorter period")]
    TooLarge(String),
    #[error("there is no room to unpack it: {0}")]
    Store(#[from] StoreError),
}

impl From<rusqlite::Error> for LoadError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Store(error.into())
    }
}

pub fn open(path: &Path) -> Result<Reader, CommandError> {
    let database =
        load(path).map_err(|error| CommandError::failed(format!("cannot open {}: {error}", path.display())))?;
    Ok(Reader::of(database, path.display().to_string()))
}

fn load(path: &Path) -> Result<Database, LoadError> {
    // Opening a pipe could wait for ever, and the file is read twice.
    if !path.metadata()?.is_file() {
        return Err(LoadError::Foreign);
    }
    let mut file = File::open(path)?;
    let start = SeekFrom::Start(read_header(&file)?);
    file.seek(start)?;
    check_whole(&file)?;
    file.seek(start)?;

    let mut database = Database::temporary()?;
    let transaction = database.connection.transaction()?;
    Loader { connection: &transaction, calls: Vec::new(), runs_and_spells: 0 }.load(BufReader::new(unpack(&file)))?;
    transaction.commit()?;
    Ok(database)
}

/// Gives the length of the header.
fn read_header(file: &File) -> Result<u64, LoadError> {
    let mut header = Vec::new();
    BufReader::new(file.take(MAX_HEADER_BYTES)).read_until(b'\n', &mut header)?;
    let version = str::from_utf8(&header).ok().and_then(|header| header.strip_prefix(MAGIC)?.trim().parse().ok());
    match version.ok_or(LoadError::Foreign)? {
        ..=VERSION => Ok(header.len() as u64),
        newer => Err(LoadError::Newer(newer)),
    }
}

/// Gzip can be padded without end, so the packed bytes are bounded too.
fn unpack(file: &File) -> impl Read {
    GzDecoder::new(file.take(MAX_UNPACKED_BYTES)).take(MAX_UNPACKED_BYTES + 1)
}

/// Finds a wrong checksum or an enormous size far sooner than loading would.
fn check_whole(file: &File) -> Result<(), LoadError> {
    match io::copy(&mut unpack(file), &mut io::sink()) {
        Ok(..=MAX_UNPACKED_BYTES) => Ok(()),
        Ok(_) => Err(LoadError::TooLarge(format!("it unpacks to more than {}", units::size(MAX_UNPACKED_BYTES)))),
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(LoadError::Truncated),
        Err(error) => Err(LoadError::Damaged(error.to_string().into())),
    }
}

struct Loader<'a> {
    connection: &'a Connection,
    calls: Vec<Call>,
    runs_and_spells: usize,
}

impl Loader<'_> {
    fn load(mut self, mut lines: impl BufRead) -> Result<(), LoadError> {
        let (began, mut text) = (Instant::now(), Vec::new());
        for number in 1_u64.. {
            text.clear();
            if lines.by_ref().take(MAX_FRAME_LINE_BYTES as u64).read_until(b'\n', &mut text)? == 0 {
                break;
            }
            let damaged = |problem: &str| LoadError::Damaged(format!("line {number} {problem}").into());
            if !text.ends_with(b"\n") || (text.len() > MAX_LINE_BYTES && !text.starts_with(br#"{"frame""#)) {
                return Err(damaged("is too long, or has no end"));
            }
            let line = serde_json::from_slice(&text).map_err(|_| damaged("is no record"))?;
            if !times(&line).iter().all(|at| TIMES.contains(at)) {
                return Err(damaged("has an impossible time"));
            }
            self.add(line)?;
            if began.elapsed() > LOAD_TIMEOUT {
                return Err(LoadError::TooLarge(format!("it was not read within {}", units::duration(LOAD_TIMEOUT))));
            }
        }
        Ok(calls::write(self.connection, &self.calls)?)
    }

    /// Text is stripped when it is read back, as all text from a database is.
    fn add(&mut self, line: Line) -> Result<(), LoadError> {
        self.runs_and_spells += usize::from(matches!(line, Line::Run(_) | Line::Spell(_)));
        if self.runs_and_spells > MAX_RUNS_AND_SPELLS {
            return Err(LoadError::TooLarge(format!("it has more than {MAX_RUNS_AND_SPELLS} spells")));
        }
        match line {
            Line::Run(run) => records::write_runs(self.connection, [&run])?,
            Line::Spell(mut spell) => {
                spell.server = ServerName::new(spell.server).to_string();
                records::write_spells(self.connection, [&spell].into_iter())?;
            }
            Line::Stderr(line) => records::write_stderr(self.connection, &line)?,
            Line::Sample(sample) => records::write_sample(self.connection, &sample)?,
            Line::Event(event) => write_event(self.connection, &Event::from(event))?,
            Line::Frame(frame) => {
                let (is_full, is_change, json) = (frame.is_full, frame.is_change, frame.body.get());
                let frame = EncodedFrame { run: frame.run, at: frame.at, is_full, is_change, json };
                records::write_frame(self.connection, &frame)?;
            }
            Line::Call(call) => self.calls.push(call.into()),
        }
        if self.calls.len() >= CALLS_A_WRITE {
            calls::write(self.connection, &std::mem::take(&mut self.calls))?;
        }
        Ok(())
    }
}

fn times(line: &Line) -> [Millis; 3] {
    match line {
        Line::Run(run) => [run.from, run.to, 0],
        Line::Spell(spell) => [spell.from, spell.to.unwrap_or(0), spell.trouble.as_ref().map_or(0, |it| it.lead)],
        Line::Stderr(line) => [line.at; 3],
        Line::Frame(frame) => [frame.at; 3],
        Line::Sample(sample) => [sample.from, sample.to, 0],
        Line::Call(call) => [call.at; 3],
        Line::Event(_) => [0; 3],
    }
}
