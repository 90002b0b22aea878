//! Runs `import --undo`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::bail;

use super::{print, with_tilde};
use crate::cli::Context;
use crate::import::{self, Change, OurConfig, UndoLog};
use crate::snapshot::CommandError;

pub fn run(named: &[PathBuf], context: &Context, undo_log: &mut UndoLog) -> anyhow::Result<()> {
    let is_known = |file: &&PathBuf| file.exists() || undo_log.changes.iter().any(|change| change.is_in(file));
    if let Some(unknown) = named.iter().find(|file| !is_known(file)) {
        return Err(CommandError::misuse(format!("{} does not exist, so nothing was undone", unknown.display())).into());
    }
    let wanted =
        undo_log.changes.iter().filter(|change| named.is_empty() || named.iter().any(|file| change.is_in(file)));
    let files: BTreeMap<_, _> = wanted.map(|change| (change.file.clone(), change.backup.clone())).collect();
    if files.is_empty() {
        return print(format!(
            "Nothing to undo: {} has no record of such an import.",
            with_tilde(context.state()?.path())
        ));
    }
    let mut restored = Vec::new();
    let mut failed_files = 0;
    for (file, backup) in files {
        print(with_tilde(&file))?;
        if !file.exists() {
            print(format!("  is gone. If it has moved, put it back and undo again, or see {}", with_tilde(&backup)))?;
            continue;
        }
        match import::undo(&file, undo_log) {
            Ok(undone) => {
                list("restored", &undone.restored)?;
                list("left as you have changed them since", &undone.superseded)?;
                restored.extend(undone.restored);
            }
            Err(error) => {
                failed_files += 1;
                print(format!("  not changed: {error:#}"))?;
            }
        }
    }
    // This is the way out in an emergency, so a broken config of ours must not fail it.
    let path = context.config_path()?;
    match OurConfig::open(&path).and_then(|mut ours| import::remove_added_servers(&restored, undo_log, &mut ours)) {
        Ok(names) if names.is_empty() => {}
        Ok(names) => print(format!("Removed from {}: {}", with_tilde(&path), names.join(", ")))?,
        Err(error) => print(format!("{} is left as it is: {error:#}", with_tilde(&path)))?,
    }
    if !restored.is_empty() {
        print("Close these clients and open them again. `mcpwarden stop` ends a supervisor that still runs.")?;
    }
    if failed_files > 0 {
        bail!("{failed_files} of the clients' files could not be restored; mend them and undo again");
    }
    Ok(())
}

fn list(what: &str, changes: &[Change]) -> anyhow::Result<()> {
    let names: Vec<&str> = changes.iter().filter_map(|change| change.keys.last()).map(String::as_str).collect();
    if names.is_empty() { Ok(()) } else { print(format!("  {what}: {}", names.join(", "))) }
}
