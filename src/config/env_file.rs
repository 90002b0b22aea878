//! Reads an env file, which has a `NAME=value` on each line.

use std::collections::BTreeMap;
use std::path::Path;

use super::{file, line_at};

/// This takes the place of a `$`, so that the parser leaves it alone. No variable can hold a NUL.
const PLAIN_DOLLAR: &str = "\0";

type Variables = BTreeMap<String, String>;

/// Refuses a file that other accounts can write, since a variable such as PATH decides what runs.
pub fn read_env_file(path: &Path) -> Result<Variables, String> {
    let text = file::read_guarded(path).map_err(|error| format!("cannot use {}: {error}", path.display()))?;
    let text = format!("{}\n", text.trim_start_matches('\u{feff}'));
    let remedy = "put a value that has spaces or $ in single quotes, and write a variable as ${NAME}";
    let malformed = |line| format!("{}:{line}: expected NAME=value; {remedy}", path.display());
    let expanded = parse(&text).map_err(malformed)?;
    // In `pa$sword` a shell sees a variable, while systemd and Docker see a password. The file is read in both ways,
    // and refused if they disagree.
    let literal = parse(&without_bare_variables(&text)).map_err(malformed)?;
    let differs =
        |name: &&String| literal.get(*name).map(|it| it.replace(PLAIN_DOLLAR, "$")).as_ref() != expanded.get(*name);
    match expanded.keys().find(differs) {
        Some(name) => Err(format!("{}: the $ in {name} may or may not begin a variable; {remedy}", path.display())),
        None => Ok(expanded),
    }
}

/// Fails with the number of a line, since the parser's own message quotes it, and so the secret on it.
fn parse(text: &str) -> Result<Variables, usize> {
    dotenvy::from_read_iter(text.as_bytes()).collect::<Result<_, _>>().map_err(|error| {
        let offset = match error {
            dotenvy::Error::LineParse(written, _) => text.find(&written),
            _ => None,
        };
        line_at(text.as_bytes(), offset.unwrap_or_default())
    })
}

fn without_bare_variables(text: &str) -> String {
    text.replace('$', PLAIN_DOLLAR)
        .replace(&format!("{PLAIN_DOLLAR}{{"), "${")
        .replace(&format!("\\{PLAIN_DOLLAR}"), "\\$")
}
