//! The parts of MCP that the relay serves or steers itself. They work on the shared state, and make no calls.

pub mod announcements;
pub mod handshake;
pub mod lists;
pub mod notifications;
mod origin;
pub mod private;
pub mod questions;
mod resources;
pub mod route;
pub mod subscriptions;
pub mod sync;
pub mod tasks;
