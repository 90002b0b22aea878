//! JSON-RPC envelopes and their framing. Messages stay bytes: they are scanned and spliced, never rebuilt.

mod arriving;
mod budget;
mod edit;
mod embedded;
pub mod era;
mod error_words;
mod field;
mod frame;
mod handshake;
pub mod json;
mod keys;
mod lines;
mod message;
mod nesting;
pub mod object;
mod partial;
mod payload;
pub mod saved;
mod scan;
pub mod schema;
pub mod spans;
mod spare;
mod specials;
mod sse;
#[cfg(test)]
mod tests;

pub use budget::{BUDGET, Charge, LARGE_BYTES, UNCOUNTED_BYTES};
pub use edit::Edit;
pub use embedded::Embedded;
pub use field::Field;
pub use frame::{Dropped, Excess, Frame, FrameCollector};
pub use handshake::{Era, Handshake};
pub use lines::LineFramer;
pub use message::{Kind, Message, WireError, WireErrorKind, batch};
pub use partial::PartialEnvelope;
pub use payload::Payload;
pub use spare::SPARE_BUFFER;
pub use sse::{SseEvent, SseFramer};
