//! Works out the command with which clients are to run `connect`.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, ensure};

use crate::cli::Context;
use crate::import::ConnectCommand;

pub fn find(context: &Context) -> anyhow::Result<ConnectCommand> {
    let text =
        |path: &Path| path.to_str().map(String::from).with_context(|| format!("{} is not UTF-8", path.display()));
    let running = std::env::current_exe()?;
    // A link on the PATH outlives the versioned file that it points to.
    let is_us = |path: &Path| path.is_absolute() && path.canonicalize().is_ok_and(|real| real == running);
    let program = which::which("mcpwarden").ok().filter(|path| is_us(path)).unwrap_or(running);
    let variable = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);

    let home = std::env::home_dir().unwrap_or_default();
    ensure!(
        !is_in_runner_cache(&program, &home, &variable),
        "{} is in the cache of uvx or `pipx run`, which may be emptied at any time, so nothing was changed; \
         install the wheel with `uv tool install` or `pipx install`, and apply from there",
        program.display()
    );
    let places = [
        ("--config", context.config_path()?, ".config/mcpwarden/config.toml"),
        ("--state-dir", context.state()?.path().to_owned(), ".local/state/mcpwarden"),
    ];
    // If the host has a shared supervisor, both paths are always named. `connect` would otherwise use that one rather
    // than start ours.
    let host_has_one = !context.agent_socket()?.ours;
    let mut options = Vec::new();
    for (flag, path, _) in places.iter().filter(|(_, path, usual)| host_has_one || *path != home.join(usual)) {
        options.extend([(*flag).to_owned(), text(path)?]);
    }
    Ok(ConnectCommand { program: text(&program)?, options })
}

fn is_in_runner_cache(program: &Path, home: &Path, variable: &dyn Fn(&str) -> Option<PathBuf>) -> bool {
    let shared = [Some(home.join(".cache")), variable("XDG_CACHE_HOME")].into_iter().flatten();
    let pipx = [Some(home.join(".local/pipx")), variable("PIPX_HOME")].into_iter().flatten();
    let caches = shared.flat_map(|cache| [cache.join("uv"), cache.join("pipx")]);
    let mut caches = caches.chain(pipx.map(|pipx| pipx.join(".cache"))).chain(variable("UV_CACHE_DIR"));
    // uv unpacks to `archive-vN/ID/bin`, wherever its cache has been put.
    let archive = program.ancestors().nth(3).and_then(|folder| folder.file_name()?.to_str()?.strip_prefix("archive-v"));
    let is_in_archive = archive.is_some_and(|version| version.parse::<u32>().is_ok());
    is_in_archive || caches.any(|cache| program.starts_with(cache.canonicalize().unwrap_or(cache)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_runners_cache_is_refused() {
        let variable = |name: &str| (name == "UV_CACHE_DIR").then(|| PathBuf::from("/fast/uv"));
        let is_refused =
            |folder: &str| is_in_runner_cache(&Path::new(folder).join("bin/mcpwarden"), "/h".as_ref(), &variable);
        assert!(
            ["/h/.cache/uv/x", "/h/.local/pipx/.cache/x", "/fast/uv/x", "/a/archive-v0/id"].into_iter().all(is_refused)
        );
        assert!(!["/h/.local/share/uv/tools/x", "/h/.cache/cargo", "/h/.cache/uvula"].into_iter().any(is_refused));
    }
}
