//! Makes the shell completions and the man page from the tree of commands.

use clap::{Command, CommandFactory};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, italic, roman};

use super::commands::Cli;
use super::output;

const ENVIRONMENT: &[(&str, &str)] = &[
    ("MCPWARDEN_CONFIG", "The config file, unless --config names one."),
    ("MCPWARDEN_STATE_DIR", "The folder of sockets and history, unless --state-dir names one."),
    ("XDG_CONFIG_HOME, XDG_STATE_HOME", "Where those are by default, in place of ~/.config and ~/.local/state."),
    ("NO_COLOR", "The console uses no colours."),
];

/// Returns the tree without its hidden commands and options, which completions would otherwise offer.
fn public_tree() -> Command {
    public(&Cli::command()).version(env!("CARGO_PKG_VERSION"))
}

fn public(command: &Command) -> Command {
    let bare = Command::new(command.get_name().to_owned().leak() as &str);
    let arguments = command.get_arguments().filter(|argument| !argument.is_hide_set());
    let shown = bare.about(command.get_about().cloned().unwrap_or_default()).args(arguments);
    // An argument may refer to a group, and clap refuses a group with a member that is missing.
    let is_shown = |id| shown.get_arguments().any(|argument| argument.get_id() == id);
    let groups: Vec<_> = command.get_groups().filter(|group| group.get_args().all(is_shown)).cloned().collect();
    let commands = command.get_subcommands().filter(|command| !command.is_hide_set()).map(public);
    shown.groups(groups).subcommands(commands)
}

pub fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public_tree(), "mcpwarden", &mut script);
    output::bytes(&script)
}

/// Prints one man page that covers all the commands.
pub fn man_page() -> anyhow::Result<()> {
    let (man, mut page) = (Man::new(public_tree()), Vec::new());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    let mut roff = Roff::new();
    roff.control("SH", ["DESCRIPTION"]).text([roman(Cli::command().get_after_help().unwrap_or_default().to_string())]);
    roff.control("SH", ["COMMANDS"]);
    public_tree().get_subcommands().for_each(|command| describe(command, &mut roff));
    roff.control("SH", ["ENVIRONMENT"]);
    for (name, meaning) in ENVIRONMENT {
        roff.control("TP", []).text([bold(*name)]).text([roman(*meaning)]);
    }
    roff.to_writer(&mut page)?;
    man.render_options_section(&mut page)?;
    output::bytes(&page)
}

fn describe(command: &Command, roff: &mut Roff) {
    let mut command = command.clone().disable_help_flag(true).disable_help_subcommand(true);
    command.build();
    roff.control("SS", [command.get_name()]).text([roman(command.get_about().unwrap_or_default().to_string())]);
    for argument in command.get_arguments() {
        let meaning = argument.get_help().unwrap_or_default().to_string();
        roff.control("TP", []).text([italic(argument.to_string())]).text([roman(meaning)]);
    }
    for inner in command.get_subcommands() {
        let meaning = inner.get_about().unwrap_or_default().to_string();
        roff.control("TP", []).text([bold(inner.get_name())]).text([roman(meaning)]);
    }
}
