//! Decides what of the present is worth keeping: finished calls, frames for rewind, spells of trouble, and usage.
//!
//! There is no I/O here and no clock. The supervisor shows the [`Recorder`] each call and each snapshot, and hands the
//! [`Records`] that it gives to the store.

mod calls;
mod first_errors;
pub mod frame;
mod frame_schedule;
mod patch;
mod recorder;
mod records;
mod shown_errors;
mod spells;
mod usage;

pub use recorder::{Earlier, LastIncident, Recorder};
pub use records::*;
pub use spells::Logs;
pub use usage::{Sample, Usage, server_hash};
