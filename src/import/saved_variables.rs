//! Finds and saves the variables that servers take from the user's shell, which a supervisor may not have.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::ours::{self, OurConfig};
use crate::config::template::WORKSPACE;
use crate::config::{self, Launch};
use crate::sys::disk;

/// Lists the variables that a server needs from outside the config. It needs none if the user gave it an env file.
pub fn needs(server: &str, launch: &Launch) -> BTreeSet<String> {
    if launch.env_file.as_ref().is_some_and(|path| *path != ours::env_file(server)) {
        return BTreeSet::new();
    }
    let saved = config::read_env_file(&launch.base.join(ours::env_file(server)), &|_| None).unwrap_or_default();
    let is_saved = |name: &str| launch.env_file.is_some() && saved.contains_key(name);
    let names = launch.variables().map(|(name, _)| name);
    names
        .filter(|name| !name.starts_with(WORKSPACE) && !config::is_passed_on(name) && !is_saved(name))
        .map(String::from)
        .collect()
}

/// Adds `values` to a private file that only this server reads. Each has its own, to keep their secrets apart.
pub fn save(ours: &mut OurConfig, server: &str, values: &BTreeMap<String, String>) -> anyhow::Result<PathBuf> {
    let path = ours.path.with_file_name(ours::env_file(server));
    let earlier = if path.exists() { config::read_text(&path)?.trim_end().to_owned() + "\n" } else { String::new() };
    let added: String = values.iter().map(|(name, value)| format!("{name}={}\n", quoted(value))).collect();
    ours.use_env_file(server)?;
    disk::replace(&path, &(earlier + &added), disk::PRIVATE)?;
    Ok(path)
}

fn quoted(value: &str) -> String {
    let escaped = value.replace('\\', r"\\").replace('"', "\\\"").replace('$', r"\$").replace('\n', r"\n");
    format!("\"{escaped}\"")
}
