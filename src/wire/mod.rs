//! JSON-RPC envelopes and their framing. Messages stay bytes: they are scanned and spliced, never rebuilt.

mod edit;
pub mod era;
mod field;
mod frame;
mod handshake;
pub mod json;
mod lines;
mod message;
pub mod object;
mod payload;
mod remains;
pub mod saved_bytes;
mod scan;
mod spare;
mod specials;
mod sse;
#[cfg(test)]
mod tests;

pub use edit::Edit;
pub use field::Field;
pub use frame::{Collector, Frame};
pub use handshake::{Era, Handshake};
pub use lines::LineFramer;
pub use message::{Flaw, Kind, Malformed, Message, batch};
pub use payload::Payload;
pub use remains::Remains;
pub use spare::SPARE;
pub use sse::{SseEvent, SseFramer};
