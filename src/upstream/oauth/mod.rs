//! OAuth for hosted servers. rmcp finds the issuer and writes the address to visit. We ask for tokens ourselves, since
//! real issuers answer in more ways than it accepts.

mod client;
mod discovery;
mod grant;
mod http;
mod login;
mod redirect;
mod saved;
mod token;

use std::path::{Path, PathBuf};

pub use client::Client;
pub(super) use grant::{Grant, GrantFile};
pub use login::{Login, LoginOptions, log_in_as_client};
pub use redirect::RedirectListener;
pub(super) use token::{Lifetime, TokenError};

/// Gives the file in which a server's tokens are kept.
pub fn oauth_file(credentials_folder: &Path, server: &str) -> PathBuf {
    credentials_folder.join(format!("{server}.json"))
}
