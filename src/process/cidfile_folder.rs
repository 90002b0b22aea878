//! Makes a private folder for a `--cidfile`, where both we and the container runtime can see it.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::Spec;

pub fn create(spec: &Spec) -> io::Result<PathBuf> {
    let mut builder = tempfile::Builder::new();
    builder.prefix("mcpwarden-").permissions(Permissions::from_mode(0o700));
    let Some(parent) = snap_folder(spec) else { return Ok(builder.tempdir()?.keep()) };
    match fs::create_dir_all(&parent).and_then(|()| builder.tempdir_in(&parent)) {
        Ok(folder) => Ok(folder.keep()),
        Err(error) => {
            let cause = format!("a snap needs its --cidfile in {}, which cannot be written: {error}", parent.display());
            Err(io::Error::new(error.kind(), cause))
        }
    }
}

/// A snap has a `/tmp` of its own and cannot see hidden folders, but may always write to `~/snap/NAME/common`. snapd
/// makes that folder at the snap's first run, which also gives away a snap behind a wrapper script.
fn snap_folder(spec: &Spec) -> Option<PathBuf> {
    let home = spec.env.get(OsStr::new("HOME")).map(PathBuf::from).or_else(std::env::home_dir)?;
    let own_folder = home.join("snap").join(spec.program.file_name()?);
    (is_snap(&spec.program) || own_folder.is_dir()).then(|| own_folder.join("common"))
}

/// A snap's command is a link in `snap/bin` to the program `snap`.
fn is_snap(program: &Path) -> bool {
    program.parent().is_some_and(|folder| folder.ends_with("snap/bin"))
        || program.canonicalize().is_ok_and(|target| target.ends_with("snap"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snaps_cidfile_is_in_its_own_folder_of_the_home() {
        let home = tempfile::tempdir().unwrap();
        let is_in_snap_folder = |program: &str| {
            let env = [("HOME".into(), home.path().into())].into();
            let folder = create(&Spec { program: home.path().join(program), env, ..Spec::default() }).unwrap();
            fs::remove_dir(&folder).unwrap();
            folder.parent() == Some(home.path().join("snap/docker/common").as_path())
        };
        assert!(!is_in_snap_folder("usr/bin/docker"));
        assert!(is_in_snap_folder("snap/bin/docker"));
        assert!(is_in_snap_folder("wrapper/docker") && !is_in_snap_folder("usr/bin/podman"));
    }
}
