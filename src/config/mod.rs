//! Our config file: reading it, checking it, and turning a server's entry into what is started.

mod describe;
mod entry;
mod env_file;
mod error;
mod file;
mod filter;
mod keys;
mod launch;
mod nearest;
mod rules;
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

use entry::{Entry, Source};
pub use env_file::read_env_file;
pub use error::ConfigError;
pub use file::{line_at, read_text};
pub use filter::ToolFilter;
pub use launch::{Place, Program, Remote, Resolved, is_passed_on};
pub use nearest::no_such_server;
pub use settings::*;
pub use values::{MAX_NAME_LENGTH, is_name_character};

/// The newest form of the file that this release reads.
pub const VERSION: i64 = 1;

pub fn load(path: &Path) -> Result<Config, ConfigError> {
    parse(&read_guarded(path)?, path)
}

/// Like [`load`], but leaves the variables in the token and the alerts as written. It is for commands that run
/// outside the supervisor, where those variables need not be set.
pub fn inspect(path: &Path) -> Result<Config, ConfigError> {
    inspect_text(&read_guarded(path)?, path)
}

/// Reads `text` as if it stood at `path`.
pub fn parse(text: &str, path: &Path) -> Result<Config, ConfigError> {
    interpret(text, path, rules::expand_host_secrets)
}

pub fn inspect_text(text: &str, path: &Path) -> Result<Config, ConfigError> {
    interpret(text, path, |_, _| ())
}

/// The file's text, unless another account could have written it.
pub fn read_guarded(path: &Path) -> Result<String, ConfigError> {
    file::read_guarded(path).map_err(|cause| ConfigError::Unreadable { path: path.to_owned(), cause })
}

fn interpret(text: &str, path: &Path, finish: fn(&mut Config, &Entry)) -> Result<Config, ConfigError> {
    let document = Document::parse(text).map_err(|error| ConfigError::syntax(path, text, &error))?;
    let source = Source::new(text, path);
    let root = source.root(document.as_item());
    rules::check_version(&root);
    source.verdict()?;

    let mut config = Config { source: text.to_owned(), ..Config::default() };
    shape::read_section(&mut config, &root);
    read_servers(&mut config, &root);
    // A value that could not be read would only make the rules between keys report mistakes that are none.
    source.verdict()?;

    rules::check(&config, &root);
    finish(&mut config, &root);
    source.verdict().map(|()| config)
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
        rules::lift_unset_ceilings(&mut server, &entry, root);
        config.servers.insert(entry.name().into(), Arc::new(server));
    }
}
