//! Respelling a client's variables as ours. Whatever the client would leave alone is escaped.

use crate::config::template::{escape, is_variable_name, split_at_close};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    /// `${V}` and `${V:-default}`
    Braced,
    /// `$V`
    Bare,
    /// `${env:V}`
    EnvPrefixed,
    /// `${file:PATH}`
    File,
    /// `${userHome}`, `${workspaceFolder}` and their kin
    Editor,
    /// `{env:V}` and `{file:PATH}`
    Undollared,
}

const EDITOR_VARIABLES: &[(&str, &str)] = &[
    ("userHome", "${HOME}"),
    ("workspaceFolder", "${workspace}"),
    ("workspaceRoot", "${workspace}"),
    ("cwd", "${workspace}"),
    ("pathSeparator", "/"),
    ("/", "/"),
];
/// Beginnings of what only a running editor can supply.
const EDITOR_ONLY: &[&str] = &["input:", "command:", "config:", "workspaceFolder", "fileWorkspaceFolder", "execPath"];

pub struct Speller<'a> {
    pub forms: &'a [Form],
    /// Our template for the folder of the client's file, where the paths of `{file:}` begin.
    pub folder: String,
    /// Variables that the entry gives its server, which expands them by itself in its arguments.
    pub left_to_server: Vec<&'a str>,
}

impl Speller<'_> {
    pub fn respell(&self, text: &str) -> Result<String, String> {
        let (mut ours, mut literal, mut rest) = (String::new(), String::new(), text);
        while let Some(first) = rest.chars().next() {
            match self.reference(rest)? {
                Some(_) if literal.ends_with('$') => return Err("it has a `$` right before a variable".into()),
                Some((reference, after)) => {
                    ours += &(escape(&std::mem::take(&mut literal)) + &reference);
                    rest = after;
                }
                None => {
                    literal.push(first);
                    rest = &rest[first.len_utf8()..];
                }
            }
        }
        Ok(ours + &escape(&literal))
    }

    /// The reference that `text` begins with, in our spelling, and what follows it.
    fn reference<'t>(&self, text: &'t str) -> Result<Option<(String, &'t str)>, String> {
        if let Some((inner, after)) = text.strip_prefix("${").and_then(split_at_close) {
            return Ok(self.braced(inner)?.map(|ours| (ours, after)));
        }
        if let Some((inner, after)) =
            text.strip_prefix('{').filter(|_| self.has(Form::Undollared)).and_then(split_at_close)
        {
            return Ok(environment(inner).or_else(|| self.file(inner)).map(|ours| (ours, after)));
        }
        let bare = text.strip_prefix('$').filter(|_| self.has(Form::Bare)).map(split_name);
        Ok(bare.and_then(|(name, after)| Some((self.variable(name, name)?, after))))
    }

    fn braced(&self, inner: &str) -> Result<Option<String>, String> {
        if self.has(Form::Editor) {
            if let Some((_, ours)) = EDITOR_VARIABLES.iter().find(|(theirs, _)| *theirs == inner) {
                return Ok(Some((*ours).to_owned()));
            }
            if EDITOR_ONLY.iter().any(|beginning| inner.starts_with(beginning)) {
                return Err(format!(
                    "only the editor can supply ${{{inner}}}; use ${{env:NAME}} there, and import again"
                ));
            }
        }
        let name = inner.split_once(":-").map_or(inner, |(name, _)| name);
        let readings = [
            (Form::EnvPrefixed, environment(inner)),
            (Form::File, self.file(inner)),
            (Form::Braced, self.variable(name, inner)),
        ];
        Ok(readings.into_iter().find_map(|(form, ours)| ours.filter(|_| self.has(form))))
    }

    fn variable(&self, name: &str, inner: &str) -> Option<String> {
        (is_variable_name(name) && !self.left_to_server.contains(&name)).then(|| format!("${{{inner}}}"))
    }

    fn file(&self, inner: &str) -> Option<String> {
        let path = inner.strip_prefix("file:")?;
        let folder = if path.starts_with(['/', '~']) { String::new() } else { format!("{}/", self.folder) };
        Some(format!("${{file:{folder}{}}}", escape(path.trim_start_matches("./"))))
    }

    fn has(&self, form: Form) -> bool {
        self.forms.contains(&form)
    }
}

fn environment(inner: &str) -> Option<String> {
    inner.strip_prefix("env:").filter(|name| is_variable_name(name)).map(|name| format!("${{{name}}}"))
}

/// Splits after the letters, digits and underscores that `text` begins with.
pub fn split_name(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len()))
}
