//! Reads which versions of which packages `npx` or `uvx` has installed for a start. Everything here blocks.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::config::{Installer, read_text};
use crate::process::Tree;

/// No more packages than this are remembered of one start.
const MAX_PACKAGES: usize = 2000;
const DIFFERENCES_TOLD: usize = 5;

/// Each package's version, by its name.
pub type Versions = BTreeMap<String, String>;

/// Finds the folder of packages that a process of the tree runs from.
pub fn folder_of_tree(installer: Installer, tree: &Tree) -> Option<PathBuf> {
    let mut pids = tree.pids().ok()?;
    pids.sort_unstable();
    pids.into_iter().find_map(|pid| {
        let line = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        let line = String::from_utf8_lossy(&line);
        // These are the program and, if that is an interpreter, its script.
        line.split('\0').take(2).find_map(|word| folder_above(installer, Path::new(word)))
    })
}

/// Finds the folder of packages that a line of a stack trace names.
pub fn folder_in_line(installer: Installer, line: &str) -> Option<PathBuf> {
    let words = line.split(['"', '\'', '(', ')', ' ']).map(|word| word.trim_start_matches("file://"));
    words.into_iter().find_map(|word| folder_above(installer, Path::new(word)))
}

fn folder_above(installer: Installer, path: &Path) -> Option<PathBuf> {
    let holds_packages = |folder: &&Path| match installer {
        Installer::Npx => folder.parent().is_some_and(|parent| parent.ends_with("_npx")),
        Installer::Uvx => is_tool_environment(folder),
    };
    if path.is_absolute() { path.ancestors().find(holds_packages).map(Into::into) } else { None }
}

/// uv runs programs from other virtual environments too, when it asks an interpreter its version or builds a package.
fn is_tool_environment(folder: &Path) -> bool {
    let is_cache = |name: &str| name.starts_with("archive-v") || name.starts_with("environments-v");
    let is_cached = folder.ancestors().skip(1).take(2).filter_map(|above| above.file_name()?.to_str()).any(is_cache);
    (is_cached || folder.join("uv-receipt.toml").is_file()) && folder.join("pyvenv.cfg").is_file()
}

pub fn read(installer: Installer, folder: &Path) -> Option<Versions> {
    let packages = match installer {
        Installer::Npx => node_packages(folder)?,
        Installer::Uvx => python_packages(folder)?,
    };
    (!packages.is_empty()).then(|| packages.into_iter().take(MAX_PACKAGES).collect())
}

fn node_packages(folder: &Path) -> Option<Versions> {
    #[derive(Deserialize)]
    struct Lock {
        packages: BTreeMap<String, Package>,
    }
    #[derive(Deserialize)]
    struct Package {
        version: Option<String>,
    }
    let lock: Lock = serde_json::from_str(&read_text(&folder.join("node_modules/.package-lock.json")).ok()?).ok()?;
    let version = |(path, package): (String, Package)| Some((path.replace("node_modules/", ""), package.version?));
    Some(lock.packages.into_iter().filter_map(version).collect())
}

fn python_packages(folder: &Path) -> Option<Versions> {
    let pythons = folder.join("lib").read_dir().ok()?.flatten();
    let entries = pythons.filter_map(|python| python.path().join("site-packages").read_dir().ok()).flatten().flatten();
    let version = |entry: std::fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let (package, version) = name.strip_suffix(".dist-info")?.rsplit_once('-')?;
        Some((package.replace('_', "-"), version.to_owned()))
    };
    Some(entries.filter_map(version).collect())
}

/// Names the packages that differ, with those whose major version has changed first.
pub fn differences(good: &Versions, now: &Versions) -> Option<String> {
    let major = |version: &str| version.split('.').next().map(str::to_owned);
    let mut changed: Vec<_> = good.iter().filter_map(|(name, old)| Some((name, old, now.get(name)?))).collect();
    changed.retain(|(_, old, new)| old != new);
    changed.sort_by_key(|(_, old, new)| major(old) == major(new));
    let only_in = |one: &Versions, other: &Versions, what: &str| -> Vec<String> {
        let own = one.iter().filter(|(name, _)| !other.contains_key(*name));
        own.map(|(name, version)| format!("{name} {version} {what}")).collect()
    };
    let mut all: Vec<_> = changed.into_iter().map(|(name, old, new)| format!("{name} {old} -> {new}")).collect();
    all.extend(only_in(now, good, "is new"));
    all.extend(only_in(good, now, "is gone"));
    if all.len() > DIFFERENCES_TOLD {
        let more = all.drain(DIFFERENCES_TOLD..).count();
        all.push(format!("and {more} more"));
    }
    (!all.is_empty()).then(|| all.join(", "))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn versions(list: &[(&str, &str)]) -> Versions {
        list.iter().map(|(name, version)| (name.to_string(), version.to_string())).collect()
    }

    #[test]
    fn a_traceback_leads_to_the_versions_of_its_environment() {
        let cache = tempfile::tempdir().unwrap();
        let packages = cache.path().join("archive-v0/Zq3/lib/python3.12/site-packages");
        for name in ["mcp-2.0.0.dist-info", "mcp_server_time-0.6.dist-info", "mcp"] {
            fs::create_dir_all(packages.join(name)).unwrap();
        }
        fs::write(cache.path().join("archive-v0/Zq3/pyvenv.cfg"), "").unwrap();
        let line = format!("  File \"{}/mcp/server.py\", line 3, in <module>", packages.display());
        let folder = folder_in_line(Installer::Uvx, &line).unwrap();
        assert_eq!(read(Installer::Uvx, &folder), Some(versions(&[("mcp", "2.0.0"), ("mcp-server-time", "0.6")])));
    }

    #[test]
    fn a_new_major_version_is_named_first() {
        let good = versions(&[("anyio", "4.1"), ("mcp", "1.9"), ("old", "1"), ("same", "1")]);
        let now = versions(&[("anyio", "4.2"), ("mcp", "2.0"), ("new", "3"), ("same", "1")]);
        let expected = "mcp 1.9 -> 2.0, anyio 4.1 -> 4.2, new 3 is new, old 1 is gone";
        assert_eq!(differences(&good, &now).as_deref(), Some(expected));
        assert_eq!(differences(&good, &good), None);
    }
}
