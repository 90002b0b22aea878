//! Asks for confirmation of an action, and says what it will do to which servers.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::hosts::{HostId, Hosts, On};
use super::input::Key;
use crate::model::units::{count, parse_duration};
use crate::model::{InstanceKey, Text, ToolName};
use crate::snapshot::{CallView, Command, Row, ServerCommand, Snapshot};

const MAX_FIELD_CHARS: usize = 200;
const NAMES_SHOWN: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Trip,
    Reset,
    Evict,
    Restart,
    Drain,
    Cancel,
}

impl Verb {
    /// Returns the label and the placeholder of each field that can be filled in for this action.
    pub fn fields(self) -> &'static [(&'static str, &'static str)] {
        const FIELDS: &[(&str, &str)] = &[
            ("Reason", "agents are told this"),
            ("For", "such as 30m; empty is until reset"),
            ("Tool", "empty is all tools"),
        ];
        match self {
            Self::Trip => FIELDS,
            Self::Drain => &FIELDS[..2],
            _ => &[],
        }
    }

    pub fn can_force(self) -> bool {
        matches!(self, Self::Evict | Self::Restart)
    }
}

/// A dialog's targets are fixed when it opens, whatever then happens to the list behind it.
pub struct Dialog {
    pub verb: Verb,
    pub force: bool,
    pub form: Option<Form>,
    /// Nothing is confirmed before it has been on screen, so that text sent in one piece cannot act.
    pub seen: bool,
    targets: Vec<On<InstanceKey>>,
    call: Option<On<CallView>>,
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
        Self { verb, force: false, form: None, seen: false, targets, call: None }
    }

    pub fn on_call(call: On<CallView>) -> Self {
        Self { call: Some(call), ..Self::on_servers(Verb::Cancel, Vec::new()) }
    }

    /// Lists the host of each target.
    pub fn hosts(&self) -> impl Iterator<Item = HostId> {
        self.targets.iter().map(|target| target.host).chain(self.call.iter().map(|call| call.host))
    }

    pub fn press(&mut self, key: &Key) -> Decision {
        let fields = self.verb.fields().len();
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

    /// Returns the reason, the expiry and the tool exactly as they were typed. An empty field is `None`.
    fn typed(&self) -> [Option<&str>; 3] {
        let Some(form) = &self.form else { return [None; 3] };
        form.values.each_ref().map(|value| Some(value.trim()).filter(|value| !value.is_empty()))
    }

    fn expiry(&self) -> Result<Option<Duration>, String> {
        let [_, Some(typed), _] = self.typed() else { return Ok(None) };
        let duration = parse_duration(typed).ok().filter(|duration| !duration.is_zero());
        duration.map(Some).ok_or_else(|| format!("`{typed}` is no length of time. Try 90s, 30m or 1h30m."))
    }

    fn commands(&self, duration: Option<Duration>) -> Vec<On<Command>> {
        let command = |target: &InstanceKey| {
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
                Verb::Cancel => return None,
            })
        };
        let cancel = self.call.iter().map(|call| call.host.with(ServerCommand::Cancel { call: call.id }.into()));
        let on_its_host = |target: &On<InstanceKey>| Some(target.host.with(command(&target.item)?.into()));
        self.targets.iter().filter_map(on_its_host).chain(cancel).collect()
    }

    /// Returns a title such as `Trip postgres`, or `Trip postgres on prod-1, prod-2`.
    pub fn title(&self, hosts: &Hosts) -> String {
        let subject = match &self.call {
            Some(call) => format!("call {}{}", call.id, on_hosts([call.host], hosts)),
            None => names(&self.targets, hosts),
        };
        format!("{:?} {subject}", self.verb)
    }

    /// Says what is special about the hosts, and names them all if the title could not.
    fn about_hosts(&self, hosts: &Hosts) -> Vec<String> {
        let mut sentences = Vec::new();
        let names = hosts.names(self.hosts());
        if names.len() > NAMES_SHOWN {
            sentences.push(format!("The {} hosts are {}.", names.len(), names.join(", ")));
        }
        let lost = hosts.names(self.hosts().filter(|id| hosts[*id].is_lost()));
        if hosts.are_named() && !lost.is_empty() {
            sentences.push(format!("It will fail on {}, which cannot be reached.", first_few(&lost)));
        }
        if self.verb == Verb::Restart && names.len() > 1 {
            sentences.push("It goes host by host, and stops at the first failure.".into());
        }
        sentences
    }

    /// Says what the action will do. This is read from the latest snapshot, so that it stays true while the operator
    /// thinks.
    pub fn consequences(&self, hosts: &Hosts) -> Vec<String> {
        [self.about_hosts(hosts), self.effects(hosts)].concat()
    }

    fn effects(&self, hosts: &Hosts) -> Vec<String> {
        let rows = || self.targets.iter().flat_map(|target| instances(&hosts[target.host].snapshot, target));
        let in_flight = match (rows().map(|row| row.in_flight).sum::<usize>(), self.force) {
            (0, _) => "No call is in flight.".into(),
            (calls, false) => format!("{} in flight will finish.", count(calls, "call")),
            (calls, true) => format!("{} in flight will be CUT.", count(calls, "call")),
        };
        let [_, expiry, tool] = self.typed();
        let refused = format!(
            "New calls{} are refused {}.",
            tool.map(|tool| format!(" to {tool}")).unwrap_or_default(),
            expiry.map_or("until a reset (R)".into(), |expiry| format!("for {expiry}"))
        );
        let traffic = format!(
            "{} came in the last minute.",
            count(rows().map(|row| row.traffic.answered()).sum::<u64>(), "call")
        );
        let lost = "Whatever it keeps in memory is lost.";
        match self.verb {
            Verb::Trip => vec![format!("{refused} {traffic}"), in_flight, "It keeps running.".into()],
            Verb::Drain => vec![format!("{refused} {traffic}"), in_flight, format!("Then it is stopped. {lost}")],
            Verb::Evict => vec![in_flight, format!("Then it is stopped, until its next call. {lost}")],
            Verb::Restart => vec![in_flight, format!("Then it is stopped and started again. {lost}")],
            Verb::Reset => {
                let hold = rows().find_map(|row| row.breaker.hold.as_ref()).map(|hold| match &hold.reason {
                    Some(reason) => format!("This ends {}'s hold: {reason}", hold.by),
                    None => format!("This ends {}'s hold.", hold.by),
                });
                hold.into_iter().chain(["Its breaker closes, and calls go through at once.".into()]).collect()
            }
            Verb::Cancel => self.call.iter().flat_map(|call| cancelling(call)).collect(),
        }
    }
}

fn instances<'a>(snapshot: &'a Snapshot, target: &'a InstanceKey) -> impl Iterator<Item = &'a Arc<Row>> {
    let first = snapshot.servers.partition_point(|row| row.key < *target);
    snapshot.servers.iter().skip(first).take_while(|row| target.covers(&row.key))
}

fn cancelling(call: &CallView) -> [String; 2] {
    let what = call.label();
    [
        format!("The call to {what} on {} ends now, and {} is told so.", call.instance, call.agent),
        "The server may already have acted on it.".into(),
    ]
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
