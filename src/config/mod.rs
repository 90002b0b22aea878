//! Our config file: reading it, checking it, and turning a server's entry into what is started.

mod filter;
mod settings;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use filter::ToolFilter;
pub use settings::*;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl ConfigError {
    pub fn is_missing(&self) -> bool {
        todo!()
    }
}

pub fn load(_path: &Path) -> Result<Config, ConfigError> {
    todo!()
}

pub fn parse(_text: &str, _path: &Path) -> Result<Config, ConfigError> {
    todo!()
}

pub fn parse_duration(_text: &str) -> Result<Duration, String> {
    todo!()
}

pub fn parse_size(_text: &str) -> Result<u64, String> {
    todo!()
}

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Place {
    pub workspace: Option<Arc<Path>>,
    pub folder: Option<Arc<Path>>,
    pub connected: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Resolved {
    pub program: Option<Program>,
    pub remote: Option<Remote>,
    pub secrets: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    pub command: String,
    pub args: Vec<String>,
    pub env: BTreeMap<OsString, OsString>,
    pub cwd: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Remote {
    pub url: url::Url,
    pub headers: Vec<(String, String)>,
}

impl Launch {
    pub fn resolve(&self, _place: &Place) -> Result<Resolved, String> {
        todo!()
    }
}

impl Server {
    pub fn describe(&self) -> Vec<(String, String)> {
        todo!()
    }
}

impl Config {
    pub fn differences(&self, _new: &Config) -> Vec<String> {
        todo!()
    }
}
