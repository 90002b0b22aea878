//! Reads an env file, which has a `NAME=value` on each line.
//!
//! A value is read as Node and python-dotenv read it, and refused where programs disagree about it. No crate does
//! this. With an unquoted value, `dotenvy` acts as a shell does, `dotenvor` and `dotenv-compat` cut it at any `#`,
//! `korni` cuts it at a space, and `dotenvpp-parser` undoes its backslashes. Only `korni` says how a value was quoted,
//! which we must know to expand `${NAME}` from an agent's environment and not from ours.

use std::collections::BTreeMap;
use std::path::Path;

use super::template::{is_variable_name, split_at_close};
use super::{Files, file, line_at};

type Variables = BTreeMap<String, String>;
type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A `${NAME}` that no earlier line sets is looked up in `outer`. A file that other accounts can write is refused, since
/// a variable such as PATH decides what runs. No error quotes a value.
pub fn read_env_file(path: &Path, outer: Lookup) -> Result<Variables, String> {
    read_remembered_env_file(path, &mut Files::default(), outer)
}

pub(super) fn read_remembered_env_file(path: &Path, files: &mut Files, outer: Lookup) -> Result<Variables, String> {
    let text =
        files.read(path, file::read_guarded).map_err(|error| format!("cannot use {}: {error}", path.display()))?;
    parse(&text, outer).map_err(|(line, problem)| format!("{}:{line}: {problem}", path.display()))
}

/// Reads a file that belongs to another program. A line that we would refuse is passed over, or taken as it is typed.
pub fn read_foreign_env_file(path: &Path) -> Variables {
    let text = normalised(&file::read_text(path).unwrap_or_default());
    let assignments = Assignments { text: &text, rest: &text }.filter_map(|(_, assignment)| assignment.ok());
    let read = |assignment: Assignment| {
        let value = assignment.value(&|name| std::env::var(name).ok());
        (assignment.name.to_owned(), value.unwrap_or_else(|_| assignment.typed.to_owned()))
    };
    assignments.map(read).collect()
}

fn parse(text: &str, outer: Lookup) -> Result<Variables, (usize, String)> {
    let text = normalised(text);
    let mut variables = Variables::new();
    for (offset, assignment) in (Assignments { text: &text, rest: &text }) {
        let on_its_line = |problem| (line_at(text.as_bytes(), offset), problem);
        let assignment = assignment.map_err(on_its_line)?;
        let value = assignment.value(&|name| variables.get(name).cloned().or_else(|| outer(name)));
        variables.insert(assignment.name.to_owned(), value.map_err(on_its_line)?);
    }
    Ok(variables)
}

fn normalised(text: &str) -> String {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    if text.contains('\n') { text } else { text.replace('\r', "\n") }
}

struct Assignment<'a> {
    name: &'a str,
    quote: Option<char>,
    /// This is the value without its quotes or its comment.
    typed: &'a str,
}

/// Yields each assignment with the offset at which it begins.
struct Assignments<'a> {
    text: &'a str,
    rest: &'a str,
}

impl<'a> Iterator for Assignments<'a> {
    type Item = (usize, Result<Assignment<'a>, String>);

    fn next(&mut self) -> Option<Self::Item> {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = split_line(self.rest).1.trim_start();
        }
        if self.rest.is_empty() {
            return None;
        }
        let offset = self.text.len() - self.rest.len();
        let found = split_assignment(self.rest);
        self.rest = found.as_ref().map_or(split_line(self.rest).1, |(_, rest)| *rest);
        Some((offset, found.map(|(assignment, _)| assignment)))
    }
}

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

/// Returns the assignment that `text` begins with, and the lines after it.
fn split_assignment(text: &str) -> Result<(Assignment<'_>, &str), String> {
    let malformed = "expected NAME=value; begin a comment with #, and put a value of several lines in quotes";
    let (left, _) = split_line(text).0.split_once('=').ok_or(malformed)?;
    let is_name = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
    let name = match left.split_whitespace().collect::<Vec<_>>()[..] {
        [name] | ["export", name] if is_name(name) => name,
        _ => return Err(malformed.into()),
    };
    let right = &text[left.len() + 1..];
    let value = right.trim_start_matches([' ', '\t']);
    let Some(quote @ ('"' | '\'')) = value.chars().next() else {
        let (line, rest) = split_line(right);
        let comment = [" #", "\t#"].iter().filter_map(|mark| line.find(mark)).min();
        return Ok((Assignment { name, quote: None, typed: line[..comment.unwrap_or(line.len())].trim() }, rest));
    };
    let (typed, after) =
        split_at_quote(&value[1..], quote).ok_or_else(|| format!("the {quote} that opens {name} is never closed"))?;
    let (trailing, rest) = split_line(after);
    if !trailing.trim().is_empty() && !trailing.trim().starts_with('#') {
        return Err(format!("{name} goes on after its closing {quote}; put the whole value in one pair of quotes"));
    }
    Ok((Assignment { name, quote: Some(quote), typed }, rest))
}

fn split_at_quote(text: &str, quote: char) -> Option<(&str, &str)> {
    let mut is_escaped = false;
    text.split_once(|c| {
        let closes = c == quote && !is_escaped;
        is_escaped = quote == '"' && c == '\\' && !is_escaped;
        closes
    })
}

impl Assignment<'_> {
    fn value(&self, lookup: Lookup) -> Result<String, String> {
        if self.typed.contains('\0') {
            return Err(format!("{} holds a NUL character, which no variable can", self.name));
        }
        if self.quote == Some('\'') {
            return Ok(self.typed.to_owned());
        }
        let mut value = String::new();
        let mut rest = self.typed;
        while let Some(special) = rest.find(['\\', '$']) {
            let (piece, after) = match rest[special..].split_at(1) {
                ("$", after) => self.variable(after, lookup)?,
                (_, after) => self.escape(after)?,
            };
            value.extend([&rest[..special], &piece]);
            rest = after;
        }
        Ok(value + rest)
    }

    /// Reads what follows a backslash, and returns its meaning and the remaining text.
    fn escape<'t>(&self, after: &'t str) -> Result<(String, &'t str), String> {
        let meaning = match (after.chars().next(), self.quote) {
            (Some('$'), _) => '$',
            (Some(c @ ('\\' | '"' | '\'')), Some(_)) => c,
            (Some('n'), Some(_)) => '\n',
            (Some('r'), Some(_)) => '\r',
            // Python reads these as control characters, and Node as two characters.
            (Some('a' | 'b' | 'f' | 't' | 'v'), Some(_)) => {
                let name = self.name;
                return Err(format!("a backslash in {name} may or may not begin an escape; use single quotes"));
            }
            _ => return Ok(("\\".into(), after)),
        };
        Ok((meaning.into(), &after[1..]))
    }

    /// Reads what follows a `$`. In `pa$sword` a shell sees a variable, while Node and systemd see a password.
    fn variable<'t>(&self, after: &'t str, lookup: Lookup) -> Result<(String, &'t str), String> {
        let doubtful = || {
            let remedy = "put a value that has a $ in single quotes, and write a variable as ${NAME}";
            format!("the $ in {} may or may not begin a variable; {remedy}", self.name)
        };
        let (inner, rest) = after.strip_prefix('{').and_then(split_at_close).ok_or_else(doubtful)?;
        let (name, default) = inner.split_once(":-").unwrap_or((inner, ""));
        if !is_variable_name(name) || default.contains('$') {
            return Err(doubtful());
        }
        Ok((lookup(name).filter(|value| !value.is_empty()).unwrap_or_else(|| default.to_owned()), rest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Variables, (usize, String)> {
        parse(text, &|name| ["OUTER", "EARLIER"].contains(&name).then(|| "outer".into()))
    }

    #[test]
    fn a_value_is_read_the_same_however_the_file_was_saved() {
        let cases = [
            (r#"V={"k":"v"}"#, r#"{"k":"v"}"#),
            ("V=Team  notes ", "Team  notes"),
            ("V=it's", "it's"),
            (r"V=^a\d+\n", r"^a\d+\n"),
            (r"V=\\host\docs\", r"\\host\docs\"),
            ("V=a#b #it's $5", "a#b"),
            ("V=#fff", "#fff"),
            ("V= # nothing", ""),
            ("export\tV = é=1", "é=1"),
            (r"V=5\$ \${OUTER}", "5$ ${OUTER}"),
            ("V=${OUTER}/${EARLIER}/${UNSET}/${UNSET:-a b}", "outer/own//a b"),
            (r"V='a $1 \n ${OUTER} # \' # note", r"a $1 \n ${OUTER} # \"),
            (r##"V="\"a\" # \$ \d\n${OUTER}\\""##, "\"a\" # $ \\d\nouter\\"),
            ("V=\"one\n# two\"", "one\n# two"),
        ];
        for (line, wanted) in cases {
            let clean = format!("# It's a note.\nEARLIER=own\n\n{line}\nLAST=1\n");
            for text in [clean.clone(), format!("\u{feff}{}", clean.replace('\n', "\r\n")), clean.trim_end().into()] {
                let variables = read(&text).unwrap();
                assert_eq!((&*variables["V"], &*variables["LAST"], variables.len()), (wanted, "1", 3), "{text}");
            }
        }
    }

    #[test]
    fn a_doubtful_line_is_refused_with_its_cause_and_without_its_value() {
        let cases = [
            ("V=pa$hunter", "the $ in V"),
            ("V=\"${hunter\"", "the $ in V"),
            ("V='hunter", "never closed"),
            ("V=\"a\" hunter", "after its closing"),
            (r#"V="C:\temp\hunter""#, "single quotes"),
            ("hunter", "NAME=value"),
            ("set hunter=1", "NAME=value"),
            ("V=hunter\0", "NUL"),
        ];
        for (line, cause) in cases {
            let (number, problem) = read(&format!("A=\"1\n2\"\n{line}\n")).unwrap_err();
            assert!(number == 3 && problem.contains(cause) && !problem.contains("hunter"), "{number}: {problem}");
        }
    }

    #[test]
    fn our_own_environment_is_never_consulted() {
        assert_eq!(read("V=${CARGO_PKG_NAME}").unwrap()["V"], "");
    }
}
