//! Reads clients' configs into ours, points the clients at us, and undoes that.

mod apply;
mod clients;
mod command;
mod digest;
mod entry;
mod git;
mod ours;
mod plan;
mod saved;
pub mod shell;
mod source;
mod syntax;
#[cfg(test)]
mod tests;
mod undo;
mod undo_log;
mod variables;

pub use apply::{Applied, ConnectCommand, apply};
pub use clients::{CLIENTS, Client, Folders};
pub use git::is_tracked_by_git;
pub use ours::OurConfig;
pub use plan::{Decision, FoundEntry, Plan};
pub use source::Source;
pub use undo::{remove_added_servers, undo};
pub use undo_log::{Change, UndoLog};
