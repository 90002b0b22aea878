//! Examines an entry's command line, to find its program and the variables that it takes from the shell.

use std::path::Path;

use super::variables::split_name;
use crate::config::template::{Expander, is_variable_name};

const SHELLS: &[&str] = &["sh", "bash", "zsh", "dash", "fish"];
const CONTAINER_RUNNERS: &[&str] = &["docker", "podman", "nerdctl"];
const SHELL_OPERATORS: &[&str] = &["|", "||", "&&", ";", ">", "<", "2>", "2>&1"];
/// A shell sets these by itself.
const SET_BY_SHELL: &[&str] = &["PWD", "OLDPWD", "UID", "EUID", "PPID", "RANDOM", "IFS", "HOSTNAME", "BASH_SOURCE"];

/// A `command` with a space in it is one path if that file exists, and otherwise a whole command line.
pub fn split(command: &str, folder: &Path) -> Result<Vec<String>, String> {
    let exists = |template: &str| {
        let mut expander = Expander::new(folder);
        expander.workspace = Some(folder);
        expander.path(template).is_ok_and(|path| path.is_file())
    };
    if !command.contains(char::is_whitespace) || exists(command) {
        return Ok(vec![command.to_owned()]);
    }
    let words = shlex::split(command).unwrap_or_default();
    let needs_shell =
        |program: &str| program.contains('=') || words.iter().any(|word| SHELL_OPERATORS.contains(&&**word));
    match words.first() {
        Some(program) if needs_shell(program) => {
            Err(r#"its command needs a shell; write it as command "sh" with args ["-c", "..."]"#.into())
        }
        Some(program) if !program.contains('/') || exists(program) => Ok(words),
        _ => Err("its command has a space, and is neither a file nor a program followed by arguments; \
             mend the path, or move the arguments to `args`"
            .into()),
    }
}

pub fn runs_mcpwarden(words: &[String]) -> bool {
    let is_this_file = |word: &str| {
        Path::new(word).canonicalize().is_ok_and(|path| std::env::current_exe().is_ok_and(|us| us == path))
    };
    let is_us = |word: &String| base_name(word) == "mcpwarden" || is_this_file(word);
    let mut wrapped =
        words.iter().flat_map(|word| word.split_whitespace()).skip_while(|word| base_name(word) != "mcpwarden");
    words.first().is_some_and(is_us) || wrapped.any(|word| word == "connect")
}

/// Lists the variables that the command reads from its environment by name, each with the template that passes it on.
pub fn inherited(words: &[String]) -> Vec<(String, String)> {
    let runs = |programs: &[&str]| words.iter().position(|word| programs.contains(&base_name(word)));
    let after = |programs| runs(programs).and_then(|program| words.get(program..)).unwrap_or_default();
    let required = forwarded_to_container(after(CONTAINER_RUNNERS)).map(|name| (name.into(), format!("${{{name}}}")));
    let optional = read_by_script(after(SHELLS)).map(|name| (name.into(), format!("${{{name}:-}}")));
    required.chain(optional).collect()
}

/// Finds the names in `-e NAME`, `--env NAME` and `--env=NAME`, which take their values from the environment.
fn forwarded_to_container(words: &[String]) -> impl Iterator<Item = &str> {
    let pairs = words.iter().zip(words.iter().skip(1));
    let names = pairs.filter_map(|(before, word)| match before.as_str() {
        "-e" | "--env" => Some(word.as_str()),
        _ => word.strip_prefix("--env=").or(word.strip_prefix("-e=")),
    });
    names.filter(|name| is_variable_name(name))
}

fn read_by_script(words: &[String]) -> impl Iterator<Item = &str> {
    // In a template we expand `${NAME}` ourselves, and a variable that is left to the script is written `$${NAME}`.
    let names = words.iter().flat_map(|word| word.split("$${").skip(1).chain(word.split('$').skip(1)));
    let is_exported = |name: &&str| is_variable_name(name) && !name.contains(char::is_lowercase) && name.len() > 1;
    names.map(|rest| split_name(rest).0).filter(is_exported).filter(|name| !SET_BY_SHELL.contains(name))
}

fn base_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}
