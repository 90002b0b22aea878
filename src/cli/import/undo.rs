//! `import --undo`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::bail;

use super::{say, short};
use crate::cli::Context;
use crate::import::{self, Change, Ledger, OurConfig};
use crate::snapshot::CommandError;

pub fn run(named: &[PathBuf], context: &Context, ledger: &mut Ledger) -> anyhow::Result<()> {
    let is_known = |file: &&PathBuf| file.exists() || ledger.changes.iter().any(|change| change.is_in(file));
    if let Some(unknown) = named.iter().find(|file| !is_known(file)) {
        return Err(CommandError::misuse(format!("{} does not exist, so nothing was undone", unknown.display())).into());
    }
    let wanted = ledger.changes.iter().filter(|change| named.is_empty() || named.iter().any(|file| change.is_in(file)));
    let files: BTreeMap<_, _> = wanted.map(|change| (change.file.clone(), change.backup.clone())).collect();
    if files.is_empty() {
        return say(format!("Nothing to undo: {} has no record of such an import.", short(context.state()?.path())));
    }
    let (mut restored, mut troubles) = (Vec::new(), 0);
    for (file, backup) in files {
        say(short(&file))?;
        if !file.exists() {
            say(format!("  is gone. If it has moved, put it back and undo again, or see {}", short(&backup)))?;
            continue;
        }
        match import::undo(&file, ledger) {
            Ok(undone) => {
                list("restored", &undone.restored)?;
                list("left as you have changed them since", &undone.superseded)?;
                restored.extend(undone.restored);
            }
            Err(error) => {
                troubles += 1;
                say(format!("  not changed: {error:#}"))?;
            }
        }
    }
    // This is the way out in an emergency, so a broken config of ours must not fail it.
    let path = context.config_path()?;
    match OurConfig::open(&path).and_then(|mut ours| import::withdraw(&restored, ledger, &mut ours)) {
        Ok(names) if names.is_empty() => {}
        Ok(names) => say(format!("Removed from {}: {}", short(&path), names.join(", ")))?,
        Err(error) => say(format!("{} is left as it is: {error:#}", short(&path)))?,
    }
    if !restored.is_empty() {
        say("Close these clients and open them again. `mcpwarden stop` ends a supervisor that still runs.")?;
    }
    if troubles > 0 {
        bail!("{troubles} of the clients' files could not be restored; mend them and undo again");
    }
    Ok(())
}

fn list(what: &str, changes: &[Change]) -> anyhow::Result<()> {
    let names: Vec<&str> = changes.iter().filter_map(|change| change.keys.last()).map(String::as_str).collect();
    if names.is_empty() { Ok(()) } else { say(format!("  {what}: {}", names.join(", "))) }
}
