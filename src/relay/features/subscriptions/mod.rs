//! An agent's requests to hear of changes and logs. We keep them ourselves, so they outlast a server's restarts.

mod forwarded;
mod legacy;
mod modern;
mod watch;

pub use self::legacy::{set_level, subscribe, unsubscribe};
pub use self::modern::listen;
pub use self::watch::restore_watcher;
