//! A replay file, which holds one period's history for another machine.
//!
//! Its first line is `mcpwarden-replay VERSION`. The rest is gzip, of one JSON value to a line. It is not a SQLite
//! file, because a foreign one of those could run anything that SQL can. It is loaded into a database of our own.

mod line;
mod load;

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

pub use line::{Line, SavedFrame};
pub use load::open;

use crate::model::units;
use crate::snapshot::ExportPiece;

pub const VERSION: u32 = 1;
const MAGIC: &str = "mcpwarden-replay ";
/// This holds a busy week of a hundred servers, and is loaded within a minute.
pub const MAX_UNPACKED_BYTES: u64 = 512 << 20;

/// Writes the pieces of an export as a file.
pub struct Writer<W: Write> {
    encoder: GzEncoder<W>,
    unpacked: u64,
}

impl<W: Write> Writer<W> {
    /// The version is that of the supervisor that makes the lines.
    pub fn new(mut file: W, version: u32) -> io::Result<Self> {
        writeln!(file, "{MAGIC}{version}")?;
        Ok(Self { encoder: GzEncoder::new(file, Compression::default()), unpacked: 0 })
    }

    pub fn add(&mut self, piece: &ExportPiece) -> io::Result<()> {
        let text: String = piece.lines.iter().flat_map(|line| [line, "\n"]).collect();
        self.unpacked += text.len() as u64;
        if self.unpacked > MAX_UNPACKED_BYTES {
            let limit = units::size(MAX_UNPACKED_BYTES);
            return Err(io::Error::other(format!("that period holds more than {limit}; choose a shorter one")));
        }
        self.encoder.write_all(text.as_bytes())
    }

    pub fn finish(self) -> io::Result<W> {
        self.encoder.finish()
    }
}
