//! Translates a client's variables into our syntax. Whatever the client would leave alone is escaped.

use std::collections::BTreeMap;

use crate::config::template::{self, escape, is_variable_name, split_at_close};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum VariableSyntax {
    /// The client expands `${V}` and `${V:-default}`.
    Braced,
    /// The client expands `$V`.
    Bare,
    /// The client expands `${env:V}`.
    EnvPrefixed,
    /// The client expands `${file:PATH}`.
    File,
    /// The client expands an editor's variables, such as `${userHome}` and `${workspaceFolder}`.
    Editor,
    /// The client expands `{env:V}` and `{file:PATH}`.
    WithoutDollar,
}

const EDITOR_VARIABLES: &[(&str, &str)] = &[
    ("userHome", "${HOME}"),
    ("workspaceFolder", "${workspace}"),
    // The client computes this one, and hands it over in a variable of the same name.
    ("workspaceFolderBasename", "${workspaceFolderBasename}"),
    ("workspaceRoot", "${workspace}"),
    ("cwd", "${workspace}"),
    ("pathSeparator", "/"),
    ("/", "/"),
];
/// Only a running editor can supply a variable whose name begins with one of these.
const EDITOR_ONLY: &[&str] = &["input:", "command:", "config:", "workspaceFolder", "fileWorkspaceFolder", "execPath"];

pub struct VariableTranslator<'a> {
    pub forms: &'a [VariableSyntax],
    /// This is the folder of the client's file, as a template. The paths in `{file:PATH}` begin there.
    pub folder: String,
    /// The entry gives these variables to its server, which expands them in its arguments by itself.
    pub left_to_server: Vec<&'a str>,
}

impl VariableTranslator<'_> {
    pub fn translate(&self, text: &str) -> Result<String, String> {
        let mut ours = String::new();
        let mut literal = String::new();
        let mut rest = text;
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

    /// Maps each variable that `text` uses without a default to the way that it is first written there.
    pub fn spellings(&self, text: &str) -> BTreeMap<String, String> {
        let mut spellings = BTreeMap::new();
        for (start, _) in text.match_indices(['$', '{']) {
            let Ok(Some((ours, after))) = self.reference(&text[start..]) else { continue };
            if let [(name, false)] = template::variables(&ours)[..] {
                spellings.entry(name.to_owned()).or_insert_with(|| text[start..text.len() - after.len()].to_owned());
            }
        }
        spellings
    }

    /// If `text` begins with a variable, returns that variable in our syntax and the text that follows it.
    fn reference<'t>(&self, text: &'t str) -> Result<Option<(String, &'t str)>, String> {
        if let Some((inner, after)) = text.strip_prefix("${").and_then(split_at_close) {
            return Ok(self.braced(inner)?.map(|ours| (ours, after)));
        }
        if self.has(VariableSyntax::WithoutDollar)
            && let Some((inner, after)) = text.strip_prefix('{').and_then(split_at_close)
        {
            return Ok(environment(inner).or_else(|| self.file(inner)).map(|ours| (ours, after)));
        }
        if !self.has(VariableSyntax::Bare) {
            return Ok(None);
        }
        let bare = text.strip_prefix('$').map(split_name);
        Ok(bare.and_then(|(name, after)| Some((self.variable(name, name)?, after))))
    }

    fn braced(&self, inner: &str) -> Result<Option<String>, String> {
        if self.has(VariableSyntax::Editor) {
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
            (VariableSyntax::EnvPrefixed, environment(inner)),
            (VariableSyntax::File, self.file(inner)),
            (VariableSyntax::Braced, self.variable(name, inner)),
        ];
        Ok(readings.into_iter().filter(|(form, _)| self.has(*form)).find_map(|(_, ours)| ours))
    }

    fn variable(&self, name: &str, inner: &str) -> Option<String> {
        (is_variable_name(name) && !self.left_to_server.contains(&name)).then(|| format!("${{{inner}}}"))
    }

    fn file(&self, inner: &str) -> Option<String> {
        let path = inner.strip_prefix("file:")?;
        let folder = if path.starts_with(['/', '~']) { String::new() } else { format!("{}/", self.folder) };
        Some(format!("${{file:{folder}{}}}", escape(path.trim_start_matches("./"))))
    }

    fn has(&self, form: VariableSyntax) -> bool {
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
