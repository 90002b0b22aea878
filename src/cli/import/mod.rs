//! Runs `import`.

mod add;
mod apply;
mod connect_command;
mod report;
mod undo;

use std::path::{Path, PathBuf};

use anyhow::Context as _;
use clap::builder::PossibleValuesParser;
use etcetera::base_strategy::{BaseStrategy, Xdg};

use super::{Context, output};
use crate::import::{CLIENTS, Client, Existing, OurConfig, Plan, Shell, Source, UndoLog};
use crate::model::Text;
use crate::snapshot::CommandError;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A client's config file [default: all that are found in your home and this project]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Also point the clients at mcpwarden, for each server that passes its check
    #[arg(long)]
    apply: bool,

    /// Give the clients their own entries back
    #[arg(long, conflicts_with_all = ["apply", "save_env", "client"])]
    undo: bool,

    /// Save the variables that servers take from this shell, in a private file for each
    #[arg(long)]
    save_env: bool,

    /// Whose file FILE is; without FILE, import this client only
    #[arg(long, value_parser = PossibleValuesParser::new(CLIENTS.iter().map(|client| client.id)))]
    client: Option<String>,
}

pub fn run(args: Args, context: &Context) -> anyhow::Result<()> {
    let state = context.state()?;
    state.create().with_context(|| format!("cannot use {}", state.path().display()))?;
    let mut undo_log = UndoLog::open(state.path())?;
    if args.undo {
        return undo::run(&args.files, context, &mut undo_log);
    }

    let sources = sources(&args)?;
    let mut ours = OurConfig::open(&context.config_path()?)?;
    let plan = Plan::new(&sources, Existing { ours: &ours, changes: &undo_log.changes, is_applying: args.apply });
    if args.apply {
        let apply = apply::Apply::prepare(&plan, !args.files.is_empty(), context)?;
        add::run(&plan, &mut ours, &mut undo_log, args.save_env)?;
        return apply.run(&mut ours, &mut undo_log);
    }
    add::run(&plan, &mut ours, &mut undo_log, args.save_env)?;
    if undo_log.changes.iter().any(|change| !change.keeps_environment) {
        print(
            "\nAn earlier release applied some entries. Add --apply to give their servers each agent's own variables.",
        )?;
    }
    if apply::is_supervisor_too_old(context).unwrap_or_default() {
        print("\nThe running supervisor is too old for these settings: `mcpwarden upgrade` it, rather than reload it.")
    } else if plan.found_entries.iter().any(|found| found.server().is_some()) {
        print(
            "\nYour clients are unchanged. Add --apply to point them at mcpwarden; a running supervisor needs a `reload`.",
        )
    } else if args.save_env {
        print("\nA running supervisor needs a `reload`.")
    } else {
        Ok(())
    }
}

fn sources(args: &Args) -> anyhow::Result<Vec<Source>> {
    let xdg = Xdg::new().context("this account has no home folder; set HOME")?;
    let variables =
        std::env::vars_os().map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()));
    let shell = Shell {
        home: xdg.home_dir().into(),
        settings: xdg.config_dir(),
        current: std::env::current_dir()?,
        variables: variables.collect(),
    };
    let client = args.client.as_deref().and_then(Client::by_id);
    let sources = match &args.files[..] {
        [] => Source::discover(client, &shell),
        files => files.iter().map(|file| Source::named(file, client, &shell)).collect(),
    };
    let remedy = if args.files.is_empty() { " Mend that file, or name the others." } else { "" };
    let sources = sources.map_err(|error| CommandError::misuse(format!("{error}\nNothing was imported.{remedy}")))?;
    let none = "found no client's config with servers, in your home or this project; name one: mcpwarden import FILE";
    if sources.is_empty() { Err(CommandError::failed(none).into()) } else { Ok(sources) }
}

/// Cleans each line before printing it, since the names in a client's file may hold any text.
fn print(text: impl AsRef<str>) -> anyhow::Result<()> {
    match text.as_ref().split('\n').try_for_each(|line| output::line(Text::new(line))) {
        // An import must not stop halfway just because nobody reads its output.
        Err(error) if error.is::<output::Closed>() => Ok(()),
        written => written,
    }
}

/// Shows a path with `~` in place of the home folder.
fn with_tilde(path: &Path) -> String {
    let below_home = std::env::home_dir().and_then(|home| Some(path.strip_prefix(home).ok()?.to_owned()));
    below_home.map_or(path.to_owned(), |rest| Path::new("~").join(rest)).display().to_string()
}
