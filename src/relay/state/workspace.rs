//! Checks the workspace that an agent names against the configured roots.

use std::path::{Path, PathBuf};

use crate::model::{InstanceName, Text, Workspace};
use crate::relay::saved::SavedWorkspace;
use crate::sys::blocking;

/// What an agent's workspace turned out to be. It holds for as long as the roots stay the same.
#[derive(Debug)]
pub struct ResolvedWorkspace {
    pub roots: Vec<PathBuf>,
    /// The name of the workspace's instances is kept with it, so that no call has to compute it.
    pub found: Result<(Workspace, InstanceName), String>,
}

impl ResolvedWorkspace {
    pub async fn of(path: &Path, roots: &[PathBuf]) -> Self {
        let path = path.to_owned();
        let owned_roots = roots.to_vec();
        let found = blocking::run(move || resolve(&path, &owned_roots)).await;
        Self { roots: roots.to_vec(), found: found.map(|workspace| (workspace.clone(), workspace.instance_name())) }
    }

    pub fn save(&self) -> SavedWorkspace {
        let found = self.found.clone().map(|(workspace, name)| (workspace.path().into(), name.as_str().into()));
        SavedWorkspace { roots: self.roots.clone(), found }
    }

    pub fn restore(saved: SavedWorkspace) -> Self {
        Self { roots: saved.roots, found: saved.found.map(|(path, name)| (Workspace::new(path), name.into())) }
    }
}

/// Every failure gets the same sentence, so that an agent learns nothing of what exists outside the roots.
fn resolve(path: &Path, roots: &[PathBuf]) -> Result<Workspace, String> {
    let is_inside = |real: &Path| roots.iter().any(|root| root.canonicalize().is_ok_and(|root| real.starts_with(root)));
    match path.canonicalize() {
        // The path must be UTF-8, or two folders could come to share one instance name.
        Ok(real) if path.is_absolute() && real.is_dir() && is_inside(&real) && real.to_str().is_some() => {
            Ok(Workspace::new(real))
        }
        _ => {
            let name = Text::new(path.to_string_lossy());
            let remedy = "Give its full path, or add a root in [gateway]";
            Err(format!("The workspace {name} is not a folder inside workspace_roots. {remedy}."))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workspace_must_really_lie_inside_a_root() {
        let folder = tempfile::tempdir().unwrap();
        let base = folder.path().canonicalize().unwrap();
        ["root/tree", "root-sibling"].iter().for_each(|name| std::fs::create_dir_all(base.join(name)).unwrap());
        std::os::unix::fs::symlink(base.join("root-sibling"), base.join("root/out")).unwrap();
        std::os::unix::fs::symlink(base.join("root/tree"), base.join("in")).unwrap();
        let found = |name: &str| resolve(&base.join(name), &[base.join("root")]);
        assert_eq!(found("in").unwrap().path(), base.join("root/tree"));
        for name in ["root/out", "root/../root-sibling", "root-sibling", "root/missing"] {
            assert!(found(name).unwrap_err().contains(name), "{name}");
        }
    }
}
