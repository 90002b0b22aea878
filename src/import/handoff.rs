//! Arranges for a server to get what its client would have given it.
//!
//! The client goes on computing the environment and the folder, and `connect` hands them over. Our config holds a copy,
//! which serves the agents that bring none.

use std::collections::{BTreeMap, BTreeSet};

use hyper_util::client::proxy::matcher::Matcher;
use serde_json::{Value, json};

use super::clients::{Shell, Unset};
use super::draft::Draft;
use super::keys::{ENV, SURROUNDINGS};
use super::source::Source;
use super::syntax::Members;
use super::variables::VariableSyntax;
use crate::config::template::{self, WORKSPACE, escape};

/// Our config expands variables in these keys, besides `env`.
const TEMPLATE_KEYS: &[&str] =
    &["command", "args", "cwd", "env_file", "url", "headers", "proxy", "ca_file", "client_cert"];
/// Every client gives a server these.
const ALWAYS_GIVEN: &[&str] = &["HOME", "PATH"];

/// Says what an applied entry must have, besides `connect NAME`.
#[derive(Clone, Debug, Default)]
pub struct Handoff {
    /// With these keys the client computes the environment and the folder.
    pub entry_keys: Members,
    /// The entry sets these variables, so the client's values win over our copy.
    pub passed: BTreeSet<String>,
    /// The client expands this to the value of `${workspace}`.
    pub workspace: Option<String>,
    /// The entry's `cwd` is this path from wherever the client runs, which our config cannot say.
    pub relative_cwd: Option<String>,
}

impl Handoff {
    pub fn options(&self) -> Vec<String> {
        let workspace = self.workspace.iter().map(|path| ("--workspace", path));
        let options = workspace.chain(self.passed.iter().map(|name| ("--pass", name)));
        options.flat_map(|(flag, value)| [flag.to_owned(), value.clone()]).collect()
    }
}

pub struct Entry<'a> {
    pub source: &'a Source,
    pub members: &'a Members,
    /// This maps each variable that the entry names to the way that it is written there.
    pub spellings: BTreeMap<String, String>,
    /// These are the names in Codex's `env_vars`.
    pub forwarded: Vec<String>,
}

/// Fills in the draft's `handoff`, and makes its `launch` mean what the entry means to its client.
pub fn arrange(draft: &mut Draft, entry: &Entry) {
    if draft.launch.contains_key("command") {
        keep_surroundings(draft, entry);
    } else if let Some(variable) =
        draft.launch.get("url").and_then(Value::as_str).and_then(|url| proxy_variable(url, &entry.source.shell))
    {
        // The supervisor may be started by a client that gives it no proxy.
        draft.launch.insert("proxy".into(), format!("${{{variable}:-off}}").into());
    }
    mark_optional(&mut draft.launch, entry);
    name_workspace(draft, entry);
    for (key, value) in &mut draft.launch {
        if key == "env" || TEMPLATE_KEYS.contains(&key.as_str()) {
            for_each_text(value, &mut |text| *text = with_fallbacks(text, key, entry));
        }
    }
    add_named_variables(draft, entry);
}

fn keep_surroundings(draft: &mut Draft, entry: &Entry) {
    let kept = ENV.iter().chain(SURROUNDINGS).filter_map(|key| entry.members.get_key_value(*key));
    draft.handoff.entry_keys = kept.map(|(key, value)| (key.clone(), value.clone())).collect();

    let blocked = entry.source.client.blocked_variables;
    let is_blocked = |name: &str| blocked.iter().any(|blocked| blocked.eq_ignore_ascii_case(name));
    let set = entry.variables().filter(|(_, value)| !value.is_null()).map(|(name, _)| name);
    draft.handoff.passed = set.chain(&entry.forwarded).filter(|name| !is_blocked(name)).cloned().collect();
    if let Some(Value::Object(env)) = draft.launch.get_mut("env") {
        env.retain(|name, _| !is_blocked(name));
        if env.is_empty() {
            draft.launch.remove("env");
        }
    }
}

/// Returns the variable that sends this shell's requests for `url` through a proxy, if one does.
fn proxy_variable(url: &str, shell: &Shell) -> Option<&'static str> {
    let url: http::Uri = url.split("${").next()?.parse().ok()?;
    let first_set = |names: &[&'static str]| {
        names.iter().find_map(|name| Some((*name, shell.variables.get(*name).filter(|value| !value.is_empty())?)))
    };
    let own =
        if url.scheme_str() == Some("https") { ["HTTPS_PROXY", "https_proxy"] } else { ["HTTP_PROXY", "http_proxy"] };
    let (variable, proxy) = first_set(&own).or_else(|| first_set(&["ALL_PROXY", "all_proxy"]))?;
    let exceptions = first_set(&["NO_PROXY", "no_proxy"]).map_or("", |(_, hosts)| hosts);
    Matcher::builder().all(proxy).no(exceptions).build().intercept(&url).map(|_| variable)
}

/// Marks the variables and headers that the client leaves out while they are unset. Those are all that the entry gives
/// no value of its own: the names in `env_vars` and `env_http_headers`, and the ones that the command reads by itself.
fn mark_optional(launch: &mut Members, entry: &Entry) {
    let env = launch.get_mut("env").and_then(Value::as_object_mut).into_iter().flatten();
    for (name, value) in env.filter(|(name, _)| !entry.sets(name)) {
        *value = template::optional(name).into();
    }
    for (header, variable) in entry.members.get("env_http_headers").and_then(Value::as_object).into_iter().flatten() {
        let value = launch.get_mut("headers").and_then(|headers| headers.get_mut(header));
        let is_bearer = header == "Authorization" && entry.members.contains_key("bearer_token_env_var");
        if let (Some(value), Some(variable), false) = (value, variable.as_str(), is_bearer) {
            *value = template::optional(variable).into();
        }
    }
}

fn name_workspace(draft: &mut Draft, entry: &Entry) {
    // We read an editor's variables in Claude Code's files too, but Claude Code itself would not expand them.
    let is_editor = entry.source.client.id != "claude-code" || entry.source.guessed;
    if let (Some(spelling), true) = (entry.spellings.get(WORKSPACE), is_editor) {
        draft.handoff.workspace = Some(spelling.clone());
        return;
    }
    let cwd = draft.launch.get("cwd").and_then(Value::as_str);
    if let Some(relative) = cwd.and_then(|cwd| cwd.strip_prefix("${workspace}/")).map(String::from) {
        // The client starts `connect` in that folder already, so a copy of ours would go down the path twice.
        draft.launch.retain(|key, value| key != "cwd" && !(key == "env_file" && uses_workspace(value)));
        draft.handoff.relative_cwd = Some(relative);
        if let Some(Value::String(program)) = draft.launch.get_mut("command")
            && program.contains('/')
            && !program.starts_with(['/', '~', '$'])
        {
            *program = format!("${{workspace}}/{}", program.trim_start_matches("./"));
        }
    }
    draft.handoff.workspace = draft.launch.values().any(uses_workspace).then(|| ".".into());
}

fn uses_workspace(value: &Value) -> bool {
    value.to_string().contains("${workspace}")
}

/// Gives each variable that this shell lacks the default that the client would use, so that it stops no server.
fn with_fallbacks(text: &str, key: &str, entry: &Entry) -> String {
    let mut text = text.to_owned();
    for (name, spelling) in entry
        .spellings
        .iter()
        .filter(|(name, _)| *name != WORKSPACE && !entry.source.shell.variables.contains_key(*name))
    {
        if ALWAYS_GIVEN.contains(&name.as_str()) {
            continue;
        }
        let is_kept = match entry.source.client.unset {
            // Such a file may be any client's, and most read an unset variable as empty.
            _ if entry.source.guessed => false,
            Unset::Empty => false,
            Unset::Kept => true,
            Unset::EmptyInTables => !["env", "headers"].contains(&key),
        };
        let with_default = format!("${{{name}:-{}}}", if is_kept { escape(spelling) } else { String::new() });
        let parts: Vec<_> =
            text.split("$${").map(|part| part.replace(&format!("${{{name}}}"), &with_default)).collect();
        text = parts.join("$${");
    }
    text
}

/// Has the client pass on each variable that our config names outside `env`, which it might otherwise withhold.
fn add_named_variables(draft: &mut Draft, entry: &Entry) {
    let client = entry.source.client;
    let mut named = BTreeMap::new();
    for mut value in TEMPLATE_KEYS.iter().filter_map(|key| draft.launch.get(*key).cloned()) {
        for_each_text(&mut value, &mut |text| {
            for (name, has_default) in template::variables(text) {
                *named.entry(name.to_owned()).or_insert(true) &= has_default;
            }
        });
    }
    named.retain(|name, _| name != WORKSPACE && !ALWAYS_GIVEN.contains(&name.as_str()));
    // Adding a variable that has a default would only turn an unset one into an empty one.
    named.retain(|_, has_default| !(*has_default && client.passes_environment && !entry.source.guessed));

    for name in named.into_keys() {
        let (keys, spelling) = (&mut draft.handoff.entry_keys, entry.spellings.get(&name));
        if let Some((_, own)) = entry.variables().find(|(own, _)| **own == name) {
            if spelling.is_some_and(|spelling| own != spelling) {
                draft.differences.push(format!("{name} has the entry's own value in its arguments too"));
            }
            continue;
        }
        if client.id == "codex" {
            if let Value::Array(names) = keys.entry("env_vars").or_insert(json!([])) {
                names.push(json!(name));
            }
        } else if let Some(reference) = spelling.cloned().or_else(|| reference_to(&name, client.variables)) {
            if let Value::Object(env) = keys.entry(client.env_key).or_insert(json!({})) {
                env.insert(name.clone(), reference.into());
            }
        } else {
            continue;
        }
        if draft.launch.contains_key("command") && !client.passes_environment {
            draft.differences.push(format!("{name} is in its environment too, since its arguments need it"));
        }
        draft.handoff.passed.insert(name);
    }
}

/// Writes a reference that is empty while the variable is unset, if the client has a way to.
fn reference_to(name: &str, forms: &[VariableSyntax]) -> Option<String> {
    forms.iter().find_map(|form| match form {
        VariableSyntax::Braced => Some(format!("${{{name}:-}}")),
        VariableSyntax::EnvPrefixed => Some(format!("${{env:{name}}}")),
        _ => None,
    })
}

impl Entry<'_> {
    fn variables(&self) -> impl Iterator<Item = (&String, &Value)> {
        ENV.iter().find_map(|key| self.members.get(*key)?.as_object()).into_iter().flatten()
    }

    fn sets(&self, variable: &str) -> bool {
        self.variables().any(|(name, value)| name == variable && !value.is_null())
    }
}

fn for_each_text(value: &mut Value, visit: &mut impl FnMut(&mut String)) {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => items.iter_mut().for_each(|item| for_each_text(item, visit)),
        Value::Object(members) => members.values_mut().for_each(|member| for_each_text(member, visit)),
        _ => {}
    }
}
