//! Finds out whether a client's file is shared through git.

use std::path::Path;
use std::process::{Command, Stdio};

/// Inside a repository, a file counts as tracked unless git can say that it is not.
pub fn is_tracked_by_git(path: &Path) -> bool {
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let Some(repository) = path.ancestors().find(|folder| folder.join(".git").exists()) else { return false };
    let mut git = Command::new("git");
    // A repository's own settings can name a program for git to run while it lists files.
    git.args(["-c", "core.fsmonitor=false", "--literal-pathspecs", "ls-files", "--error-unmatch", "--"]).arg(&path);
    let status = git.current_dir(repository).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status();
    log::debug!("asked whether git tracks {}, where exit status 1 means no: {status:?}", path.display());
    !status.is_ok_and(|status| status.code() == Some(1))
}
