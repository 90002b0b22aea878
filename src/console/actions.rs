//! Chooses what an action is aimed at, sends it, and tells what each host answered.

use std::collections::BTreeMap;

use super::app::{App, Focus, Job, NoticeKind, View};
use super::dialog::{self, Dialog, Targets, Verb};
use super::entry::Entry;
use super::hosts::{Host, HostId, Hosts, On};
use crate::model::InstanceKey;
use crate::snapshot::{Answer, Command, Reply, ServerCommand};

const MAX_PENDING_ACTIONS: usize = 16;

impl App {
    /// Returns the marked servers if the overview has any, and otherwise the server on screen.
    fn targets(&self) -> Vec<On<InstanceKey>> {
        match self.view {
            View::Servers if !self.server_list.marks.is_empty() => self.server_list.marked(),
            View::Servers => self.server_list.current().map(Entry::target).into_iter().collect(),
            _ => vec![self.view_data.target.clone()],
        }
    }

    pub(super) fn probe(&mut self) {
        let targets = self.targets();
        let title = format!("Probe {}", dialog::names(&targets, &self.hosts));
        let probe = |On { host, item: target }: On<InstanceKey>| host.with(ServerCommand::Probe { target }.into());
        self.send(title, targets.into_iter().map(probe).collect());
    }

    pub(super) fn ask(&mut self, verb: Verb) {
        let selected = self.view_data.selected(&self.hosts);
        let dialog = match (verb, self.view) {
            _ if self.is_rewound() => return self.notify(NoticeKind::Failed, self.refusal_in_the_past()),
            (Verb::Reload, _) => return self.begin_dry_run(),
            (Verb::Cancel, _) => match self.view_data.listed_calls(&self.hosts).get(selected) {
                Some(&call) => Dialog::new(verb, Targets::Call(call.clone())),
                None => return self.notify(NoticeKind::Note, "Only a call in flight can be cancelled."),
            },
            (_, View::Agents) => match self.view_data.listed_agents(&self.hosts).get(selected) {
                Some(&agent) => Dialog::new(verb, Targets::Agent(Box::new(agent.clone()))),
                None => return,
            },
            _ => Dialog::on_servers(verb, self.targets()),
        };
        if self.may_act(dialog.hosts()) {
            self.focus = Focus::Dialog(Box::new(dialog));
        }
    }

    /// In the hosts view a reload is of the selected host, and elsewhere of them all.
    fn begin_dry_run(&mut self) {
        let mut hosts: Vec<_> = self.hosts.iter().map(|host| host.id).collect();
        if self.view == View::Hosts {
            let listed = self.view_data.listed_hosts(&self.hosts);
            hosts = listed.get(self.view_data.selected(&self.hosts)).map(|host| host.id).into_iter().collect();
        }
        if self.may_act(hosts.clone()) {
            self.notify(NoticeKind::Working, "Finding what a reload would change");
            self.pending_actions += 1;
            self.actions.push(Job::DryRun(hosts));
        }
    }

    pub(super) fn ask_to_reload(&mut self, answers: Vec<On<Answer>>) {
        if answers.iter().all(|answer| answer.is_err()) {
            return self.finish_action(&answers);
        }
        self.pending_actions = self.pending_actions.saturating_sub(1);
        // A question must not take the keys of whatever the operator has begun meanwhile.
        if !matches!(self.focus, Focus::View) || self.is_rewound() {
            return self.notify(NoticeKind::Note, "Nothing was reloaded. L asks again.");
        }
        let lines = |On { host, item: answer }: On<Answer>| {
            host.with(match answer {
                Ok(Reply::Done(lines)) => Ok(lines),
                Ok(_) => Err("its answer does not fit the question".into()),
                Err(failure) => Err(failure.lines.join(" ")),
            })
        };
        let dry_runs = Targets::Config(answers.into_iter().map(lines).collect());
        self.notice = None;
        self.focus = Focus::Dialog(Box::new(Dialog::new(Verb::Reload, dry_runs)));
    }

    /// An action goes ahead if any of its hosts can take it. The others then refuse it, and are reported.
    fn may_act(&mut self, targets: Vec<HostId>) -> bool {
        let mut hosts: Vec<&Host> = targets.iter().map(|id| &self.hosts[*id]).collect();
        if hosts.is_empty() {
            hosts.extend(self.hosts.iter());
        }
        let refusal = if self.is_rewound() {
            self.refusal_in_the_past()
        } else if hosts.iter().all(|host| host.snapshot.attachment.read_only) {
            if self.hosts.are_named() {
                "This console is read-only on that host."
            } else {
                "This console is read-only."
            }
        } else if hosts.iter().all(|host| host.is_lost()) {
            "Nothing can be done until the link is back."
        } else if self.pending_actions >= MAX_PENDING_ACTIONS {
            "Too many actions are still under way."
        } else {
            return !targets.is_empty();
        };
        self.notify(NoticeKind::Failed, refusal);
        false
    }

    fn refusal_in_the_past(&self) -> &'static str {
        if self.rewind.is_recording {
            "This is a recording, so nothing can be done here."
        } else {
            "Nothing can be done in the past. Esc returns to live."
        }
    }

    pub(super) fn send(&mut self, title: String, commands: Vec<On<Command>>) {
        if self.may_act(commands.iter().map(|command| command.host).collect()) {
            self.notify(NoticeKind::Working, format!("{title}: under way"));
            self.pending_actions += 1;
            self.actions.push(Job::Act(commands));
        }
    }

    pub(super) fn finish_action(&mut self, answers: &[On<Answer>]) {
        self.pending_actions = self.pending_actions.saturating_sub(1);
        let by_host = || answers.chunk_by(|one, other| one.host == other.host);
        let outcomes: Vec<_> =
            by_host().filter_map(|answers| Some(answers.first()?.host.with(summary(answers)))).collect();
        for outcome in &outcomes {
            self.hosts[outcome.host].last_action = Some(outcome.item.clone());
        }
        match if self.hosts.are_named() { summary_of_hosts(&outcomes, &self.hosts) } else { summary(answers) } {
            Ok(text) => self.notify(NoticeKind::Done, text),
            Err(text) => self.notify(NoticeKind::Failed, text),
        }
    }
}

/// Failures come first, since the notice may have no room for everything.
fn summary(answers: &[On<Answer>]) -> Result<String, String> {
    let failure = |answer: &On<Answer>| Some(answer.item.as_ref().err()?.lines.join(" "));
    let done =
        |answer: &On<Answer>| if let Ok(Reply::Done(lines)) = &answer.item { Some(lines.join("; ")) } else { None };
    let failures: Vec<_> = answers.iter().filter_map(failure).collect();
    match (failures.len(), answers.len()) {
        (0, _) => Ok(answers.iter().filter_map(done).collect::<Vec<_>>().join("; ")),
        (_, 1) => Err(failures.concat()),
        (failed, all) => Err(format!("{failed} of {all} failed: {}", failures.join("; "))),
    }
}

/// Hosts that gave the same answer are named together, and those that failed come first.
fn summary_of_hosts(outcomes: &[On<Result<String, String>>], hosts: &Hosts) -> Result<String, String> {
    let mut alike: BTreeMap<_, Vec<HostId>> = BTreeMap::new();
    for outcome in outcomes {
        alike.entry(&outcome.item).or_default().push(outcome.host);
    }
    let mut alike: Vec<_> = alike.into_iter().collect();
    alike.sort_by_key(|(outcome, ids)| (outcome.is_ok(), ids.first().copied()));
    let tell = |(outcome, ids): (&Result<String, String>, Vec<HostId>)| {
        let (Ok(text) | Err(text)) = outcome;
        format!("{}: {text}", dialog::first_few(&hosts.names(ids)))
    };
    let told = alike.into_iter().map(tell).collect::<Vec<_>>().join(" · ");
    match (outcomes.iter().filter(|outcome| outcome.is_err()).count(), outcomes.len()) {
        (0, _) => Ok(told),
        (_, 1) => Err(told),
        (failed, all) => Err(format!("On {failed} of {all} hosts (o lists each). {told}")),
    }
}
