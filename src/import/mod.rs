//! Reads clients' configs into ours, points the clients at us, and undoes that.

mod apply;
pub mod client_settings;
mod clients;
mod command;
mod digest;
mod draft;
mod entry;
mod found;
mod git;
mod handoff;
mod keys;
mod known_clients;
mod ours;
mod plan;
mod revision;
mod saved;
pub mod saved_variables;
mod server_table;
mod source;
mod switches;
mod syntax;
#[cfg(test)]
mod tests;
mod undo;
mod undo_log;
mod variables;

pub use apply::{Applied, ConnectCommand, apply};
pub use clients::{Client, Shell};
pub use draft::Draft;
pub use found::{Decision, FoundEntry};
pub use git::is_tracked_by_git;
pub use known_clients::CLIENTS;
pub use ours::OurConfig;
pub use plan::{Existing, Plan};
pub use revision::Reason;
pub use source::Source;
pub use undo::{remove_added_servers, undo, undo_some};
pub use undo_log::{Change, UndoLog};
