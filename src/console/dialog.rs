//! Asks for confirmation of an action, and turns what was typed into commands.

use std::collections::BTreeSet;
use std::time::Duration;

use super::hosts::{HostId, Hosts, On};
use super::input::Key;
use crate::model::units::parse_duration;
use crate::model::{InstanceKey, ServerName, Text, ToolName};
use crate::snapshot::{AgentView, CallView, Command, DaemonCommand, ServerCommand};

const MAX_FIELD_CHARS: usize = 200;
pub const NAMES_SHOWN: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Trip,
    Reset,
    Evict,
    Restart,
    Drain,
    Rollback,
    Cancel,
    Reload,
}

/// A field of a form has a label and a placeholder.
pub type Field = (&'static str, &'static str);

const REASON: Field = ("Reason", "agents are told this");
const EXPIRY: Field = ("For", "such as 30m; empty is until reset");

impl Verb {
    pub fn word(self) -> &'static str {
        match self {
            Self::Trip => "Trip",
            Self::Reset => "Reset",
            Self::Evict => "Evict",
            Self::Restart => "Restart",
            Self::Drain => "Drain",
            Self::Rollback => "Roll back",
            Self::Cancel => "Cancel",
            Self::Reload => "Reload",
        }
    }

    pub fn can_force(self) -> bool {
        matches!(self, Self::Evict | Self::Restart)
    }
}

pub enum Targets {
    Servers(Vec<On<InstanceKey>>),
    Call(On<CallView>),
    Agent(Box<On<AgentView>>),
    /// These are what each host's dry run said. A host whose dry run failed is left out of the reload.
    Config(Vec<On<Result<Vec<Text>, String>>>),
}

/// A dialog's targets are fixed when it opens, whatever then happens to the list behind it.
pub struct Dialog {
    pub verb: Verb,
    pub force: bool,
    pub form: Option<Form>,
    /// Nothing is confirmed before it has been on screen, so that text sent in one piece cannot act.
    pub seen: bool,
    pub targets: Targets,
}

#[derive(Default)]
pub struct Form {
    pub values: [String; 3],
    pub focus: usize,
    pub error: Option<String>,
}

pub enum Decision {
    Pending,
    Cancelled,
    Confirmed(Vec<On<Command>>),
}

impl Dialog {
    pub fn on_servers(verb: Verb, mut targets: Vec<On<InstanceKey>>) -> Self {
        // Holds belong to the server, not to an instance.
        if !verb.can_force() {
            targets.iter_mut().for_each(|target| target.item.scope = None);
            targets.dedup();
        }
        Self::new(verb, Targets::Servers(targets))
    }

    pub fn new(verb: Verb, targets: Targets) -> Self {
        Self { verb, force: false, form: None, seen: false, targets }
    }

    /// Lists the host of each target.
    pub fn hosts(&self) -> Vec<HostId> {
        match &self.targets {
            Targets::Servers(targets) => targets.iter().map(|target| target.host).collect(),
            Targets::Call(call) => vec![call.host],
            Targets::Agent(agent) => vec![agent.host],
            Targets::Config(dry_runs) => dry_runs.iter().filter(|it| it.is_ok()).map(|it| it.host).collect(),
        }
    }

    pub fn fields(&self) -> &'static [Field] {
        match (self.verb, &self.targets) {
            (Verb::Trip, Targets::Agent(_)) => &[REASON, EXPIRY, ("Server", "empty is all servers")],
            (Verb::Trip, _) => &[REASON, EXPIRY, ("Tool", "empty is all tools")],
            (Verb::Drain, _) => &[REASON, EXPIRY],
            _ => &[],
        }
    }

    pub fn press(&mut self, key: &Key) -> Decision {
        let fields = self.fields().len();
        match (&mut self.form, key) {
            (None, Key::Char('y')) | (Some(_), Key::Enter) => return self.confirm(),
            (None, Key::Tab) if fields > 0 => self.form = Some(Form::default()),
            (None, Key::Tab) if self.verb.can_force() => self.force = !self.force,
            (None, _) | (Some(_), Key::Escape) => return Decision::Cancelled,
            (Some(form), Key::Tab | Key::Down) => form.focus = (form.focus + 1) % fields,
            (Some(form), Key::BackTab | Key::Up) => form.focus = (form.focus + fields - 1) % fields,
            (Some(form), key) => {
                form.error = None;
                form.values.get_mut(form.focus).into_iter().for_each(|value| edit(value, key));
            }
        }
        Decision::Pending
    }

    fn confirm(&mut self) -> Decision {
        match (self.expiry(), &mut self.form) {
            (Ok(expiry), _) if self.seen => return Decision::Confirmed(self.commands(expiry)),
            (Err(error), Some(form)) => (form.error, form.focus) = (Some(error), 1),
            _ => {}
        }
        Decision::Pending
    }

    /// Returns the reason, the expiry and the tool or server exactly as they were typed. An empty field is `None`.
    pub fn typed(&self) -> [Option<&str>; 3] {
        let Some(form) = &self.form else { return [None; 3] };
        form.values.each_ref().map(|value| Some(value.trim()).filter(|value| !value.is_empty()))
    }

    fn expiry(&self) -> Result<Option<Duration>, String> {
        let [_, Some(typed), _] = self.typed() else { return Ok(None) };
        let duration = parse_duration(typed).ok().filter(|duration| !duration.is_zero());
        duration.map(Some).ok_or_else(|| format!("`{typed}` is no length of time. Try 90s, 30m or 1h30m."))
    }

    fn commands(&self, duration: Option<Duration>) -> Vec<On<Command>> {
        match &self.targets {
            Targets::Servers(targets) => {
                let on_its_host = |it: &On<InstanceKey>| Some(it.host.with(self.for_server(it, duration)?.into()));
                targets.iter().filter_map(on_its_host).collect()
            }
            Targets::Call(call) => vec![call.host.with(ServerCommand::Cancel { call: call.id }.into())],
            Targets::Agent(agent) => vec![agent.host.with(self.for_agent(agent, duration).into())],
            Targets::Config(_) => {
                self.hosts().into_iter().map(|host| host.with(DaemonCommand::Reload.into())).collect()
            }
        }
    }

    fn for_server(&self, target: &InstanceKey, duration: Option<Duration>) -> Option<ServerCommand> {
        let server = target.server.clone();
        let target = target.clone();
        let [reason, _, tool] = self.typed();
        let reason = reason.map(Text::new);
        let tool = tool.map(ToolName::new);
        Some(match self.verb {
            Verb::Trip => ServerCommand::Trip { server, tool, reason, duration },
            Verb::Reset => ServerCommand::Reset { server, tool },
            Verb::Evict => ServerCommand::Evict { target, force: self.force },
            Verb::Restart => ServerCommand::Restart { target, force: self.force },
            Verb::Drain => ServerCommand::Drain { server, reason, duration },
            Verb::Rollback => ServerCommand::Rollback { server, to: None, duration: None },
            Verb::Cancel | Verb::Reload => return None,
        })
    }

    fn for_agent(&self, agent: &AgentView, duration: Option<Duration>) -> ServerCommand {
        let agent = agent.name.clone();
        let [reason, _, server] = self.typed();
        let server = server.map(ServerName::from);
        match self.verb {
            Verb::Trip => ServerCommand::TripAgent { agent, server, reason: reason.map(Text::new), duration },
            _ => ServerCommand::ResetAgent { agent, server },
        }
    }

    /// Returns a title such as `Trip postgres`, or `Trip postgres on prod-1, prod-2`.
    pub fn title(&self, hosts: &Hosts) -> String {
        let subject = match &self.targets {
            Targets::Servers(targets) => return format!("{} {}", self.verb.word(), names(targets, hosts)),
            Targets::Call(call) => format!("call {}", call.id),
            Targets::Agent(agent) => format!("the agent {}", agent.name),
            Targets::Config(_) => "the config".into(),
        };
        format!("{} {subject}{}", self.verb.word(), on_hosts(self.hosts(), hosts))
    }
}

/// Names the targets, each once, and then their hosts.
pub fn names(targets: &[On<InstanceKey>], hosts: &Hosts) -> String {
    let keys: BTreeSet<_> = targets.iter().map(|target| &target.item).collect();
    let keys: Vec<_> = keys.into_iter().collect();
    let ids: BTreeSet<_> = targets.iter().map(|target| target.host).collect();
    if keys.len() * ids.len() == targets.len() {
        return format!("{}{}", first_few(&keys), on_hosts(ids, hosts));
    }
    // Not every one of these servers is meant on every one of these hosts.
    let pair = |target: &On<InstanceKey>| format!("{} on {}", target.item, hosts[target.host].label());
    first_few(&targets.iter().map(pair).collect::<Vec<_>>())
}

fn on_hosts(ids: impl IntoIterator<Item = HostId>, hosts: &Hosts) -> String {
    if hosts.are_named() { format!(" on {}", first_few(&hosts.names(ids))) } else { String::new() }
}

pub fn first_few(names: &[impl ToString]) -> String {
    let shown = names.iter().take(NAMES_SHOWN).map(ToString::to_string).collect::<Vec<_>>().join(", ");
    match names.len().saturating_sub(NAMES_SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Applies a key to a line of text that is being typed.
pub fn edit(value: &mut String, key: &Key) {
    match key {
        Key::Char(character) => value.push(*character),
        Key::Paste(text) => value.push_str(&Text::new(text)),
        Key::Backspace => drop(value.pop()),
        Key::Ctrl('u') => value.clear(),
        Key::Ctrl('w') => value.truncate(value.trim_end().rfind(' ').map_or(0, |space| space + 1)),
        _ => {}
    }
    *value = value.chars().filter(|character| !character.is_control()).take(MAX_FIELD_CHARS).collect();
}
