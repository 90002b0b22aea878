//! Reads and checks our config file, and turns a server's settings into what is started.

mod agents;
mod canary;
mod describe;
mod digest;
mod entry;
mod env_file;
mod environment;
mod error;
mod file;
mod files;
mod filter;
mod hosts;
mod keys;
mod launch;
mod nearest;
mod package;
mod pin;
mod rules;
mod saved;
mod secrets;
mod settings;
mod shape;
pub mod template;
#[cfg(test)]
mod tests;
mod units;
mod values;

use std::path::Path;
use std::sync::Arc;

use toml_edit::Document;

pub use agents::{AgentLimits, CallRate};
use entry::{Entry, Source};
pub use env_file::{read_env_file, read_foreign_env_file};
pub use environment::is_passed_on;
pub use error::ConfigError;
pub use file::{line_at, read_text};
pub use files::Files;
pub use filter::ToolFilter;
pub use hosts::{Host, SshDestination, select_hosts};
pub use launch::{Place, Program, Remote, Resolved};
pub use nearest::{nearest, no_such_server};
pub use package::Package;
pub use pin::Installer;
pub use saved::SavedStart;
pub use settings::*;
pub use values::{MAX_NAME_LENGTH, is_name_character};

/// This is the newest version of the file that this release reads.
pub const VERSION: i64 = 1;

pub fn load(path: &Path) -> Result<Config, ConfigError> {
    parse(&read_guarded(path)?, path)
}

/// Works like [`load`], but leaves the variables in the token and the alerts unexpanded. It is for commands that run
/// outside the supervisor, where those variables need not be set.
pub fn inspect(path: &Path) -> Result<Config, ConfigError> {
    inspect_text(&read_guarded(path)?, path)
}

/// Reads `text` as if it were the file at `path`.
pub fn parse(text: &str, path: &Path) -> Result<Config, ConfigError> {
    interpret(text, path, rules::expand_host_secrets)
}

pub fn inspect_text(text: &str, path: &Path) -> Result<Config, ConfigError> {
    interpret(text, path, |_, _| ())
}

/// Returns the file's text, unless another account could have written it.
pub fn read_guarded(path: &Path) -> Result<String, ConfigError> {
    file::read_guarded(path).map_err(|cause| ConfigError::Unreadable { path: path.to_owned(), cause })
}

fn interpret(text: &str, path: &Path, finish: fn(&mut Config, &Entry)) -> Result<Config, ConfigError> {
    let document = Document::parse(text).map_err(|error| ConfigError::syntax(path, text, &error))?;
    let source = Source::new(text, path);
    let root = source.root(document.as_item());
    rules::check_version(&root);
    source.fail_on_mistakes()?;

    let mut config = Config { source: text.to_owned(), ..Config::default() };
    shape::read_section(&mut config, &root);
    read_servers(&mut config, &root);
    config.hosts = hosts::read(&root);
    // Stop here if a value could not be read, since the rules between keys would then report false mistakes.
    source.fail_on_mistakes()?;

    rules::check(&config, &root);
    hosts::check(&config.hosts, &root);
    finish(&mut config, &root);
    source.fail_on_mistakes().map(|()| config)
}

/// Each server begins as a copy of `[defaults]`, so that its own keys replace them one by one, at any depth.
fn read_servers(config: &mut Config, root: &Entry) {
    let mut defaults = Server::default();
    defaults.launch.base = root.folder().to_owned();
    if let Some(entry) = root.get("defaults") {
        shape::read_section(&mut defaults, &entry);
    }
    for entry in root.get("servers").iter().flat_map(Entry::children) {
        let mut server = defaults.clone();
        entry.accept(values::server_name(entry.name()));
        shape::read_section(&mut server, &entry);
        canary::drop_if_unused(&mut server, &entry);
        rules::drop_unused_connect_keys(&mut server, &entry);
        rules::raise_default_limits(&mut server, &entry, root);
        environment::note_default_variables(&mut server.launch, &entry);
        config.servers.insert(entry.name().into(), Arc::new(server));
    }
}
