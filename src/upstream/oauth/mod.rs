//! OAuth for hosted servers. rmcp speaks the protocol; this keeps what it yields.

mod grant;
mod login;
mod manager;
mod redirect;
mod saved;

use std::path::{Path, PathBuf};

pub(super) use grant::{Grant, GrantFile};
pub use login::{Client, Login, LoginOptions};
pub use redirect::RedirectListener;

/// Gives the file in which a server's tokens are kept.
pub fn oauth_file(credentials_folder: &Path, server: &str) -> PathBuf {
    credentials_folder.join(format!("{server}.json"))
}
