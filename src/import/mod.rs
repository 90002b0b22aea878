//! Reading clients' configs into ours, pointing the clients at us, and pointing them back.

mod apply;
mod clients;
mod command;
mod entry;
mod git;
mod ledger;
mod ours;
mod plan;
pub mod shell;
mod source;
mod syntax;
#[cfg(test)]
mod tests;
mod undo;
mod variables;

pub use apply::{Applied, Bridge, apply};
pub use clients::{CLIENTS, Client, Folders};
pub use git::is_tracked_by_git;
pub use ledger::{Change, Ledger};
pub use ours::OurConfig;
pub use plan::{Fate, Finding, Plan};
pub use source::Source;
pub use undo::{undo, withdraw};
