//! Holds the console's state, and applies keys, snapshots and answers to it. It has no I/O and no clock.

use std::cell::Cell;
use std::time::Duration;

use super::dialog::{self, Decision, Dialog, Verb};
use super::input::Key;
use super::keys::{self, Action, Motion};
use super::server_list::ServerList;
use super::view_data::ViewData;
use crate::model::{InstanceKey, Moment};
use crate::snapshot::{Answer, Command, Health, Reply, ServerCommand, Snapshot};

const MAX_PENDING_ACTIONS: usize = 16;
const NOTICE_DURATION: Duration = Duration::from_secs(6);
/// A snapshot that is a little late must not turn the countdowns back.
const CLOCK_JITTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum View {
    #[default]
    Servers,
    Detail,
    Logs,
    Calls,
    Agents,
    Evictions,
    Events,
    Help,
}

pub const TABS: [View; 5] = [View::Servers, View::Calls, View::Agents, View::Evictions, View::Events];

/// A filter is a list of words, all of which must be found, in any letter case.
#[derive(Default)]
pub struct Filter(pub String);

impl Filter {
    pub fn matches(&self, fields: &[&str]) -> bool {
        let found = |word: &str| fields.iter().any(|field| field.to_lowercase().contains(&word.to_lowercase()));
        self.0.split_whitespace().all(found)
    }
}

#[derive(Default)]
pub enum Focus {
    #[default]
    View,
    Filter,
    Dialog(Box<Dialog>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoticeKind {
    Working,
    Done,
    Failed,
}

pub struct Notice {
    pub kind: NoticeKind,
    pub text: String,
    at: Moment,
}

/// A job is something to ask of the supervisor, which the console's loop does in the background.
#[derive(Debug, PartialEq)]
pub enum Job {
    Query { epoch: u64, command: Command },
    Act(Vec<Command>),
}

pub enum JobResult {
    Answered { epoch: u64, answer: Answer },
    Acted(Vec<Answer>),
}

/// Drawing records these facts about the screen, so that keys can scroll by them.
#[derive(Default)]
pub struct Viewport {
    pub top: Cell<usize>,
    pub page: Cell<usize>,
    pub too_small: Cell<bool>,
}

#[derive(Default)]
pub struct App {
    pub(super) snapshot: Snapshot,
    /// This is the supervisor's clock, carried forward from the snapshot. It stands still while the link is down.
    pub(super) now: Moment,
    pub(super) age: Duration,
    pub(super) view: View,
    pub(super) focus: Focus,
    pub(super) server_list: ServerList,
    pub(super) view_data: ViewData,
    pub(super) notice: Option<Notice>,
    pub(super) viewport: Viewport,
    actions: Vec<Job>,
    pending_actions: usize,
    repaint: bool,
    done: bool,
}

impl App {
    pub fn new(snapshot: Snapshot) -> Self {
        let mut app = Self::default();
        app.update(snapshot);
        app.tick(Duration::ZERO);
        app
    }

    pub fn update(&mut self, snapshot: Snapshot) {
        let back = self.is_lost() && snapshot.attachment.lost.is_none();
        let replaced = snapshot.supervisor != self.snapshot.supervisor;
        self.snapshot = snapshot;
        self.server_list.arrange(&self.snapshot.servers);
        if back || replaced {
            // Another supervisor numbers its calls and its log lines afresh, and may have another clock.
            self.notice = None;
            // ssh may have written to the terminal meanwhile.
            self.repaint = true;
            self.reset_view_data(self.view_data.target.clone());
            if matches!(self.focus, Focus::Dialog(_)) {
                self.focus = Focus::View;
            }
        }
        let gone = self.server_list.current().is_none_or(|entry| entry.key.server != self.view_data.target.server);
        if gone && matches!(self.view, View::Detail | View::Logs) {
            self.show(View::Servers);
        }
    }

    /// `age` is the time since the supervisor was last heard from.
    pub fn tick(&mut self, age: Duration) {
        self.age = age;
        let estimate = self.snapshot.now + if self.is_lost() { Duration::ZERO } else { age };
        if estimate > self.now || self.now - estimate > CLOCK_JITTER {
            self.now = estimate;
        }
        let now = self.snapshot.now + age;
        self.notice.take_if(|notice| notice.kind == NoticeKind::Done && now - notice.at > NOTICE_DURATION);
    }

    pub(super) fn is_lost(&self) -> bool {
        self.snapshot.attachment.lost.is_some()
    }

    pub(super) fn is_done(&self) -> bool {
        self.done
    }

    pub(super) fn take_repaint(&mut self) -> bool {
        std::mem::take(&mut self.repaint)
    }

    pub(super) fn drawn(&mut self) {
        if let Focus::Dialog(dialog) = &mut self.focus {
            dialog.seen = true;
        }
    }

    /// Takes the jobs that should be started now.
    pub(super) fn jobs(&mut self) -> Vec<Job> {
        let query = if self.is_lost() { None } else { self.view_data.query(self.now) };
        self.actions.extend(query.map(|command| Job::Query { epoch: self.view_data.epoch, command }));
        std::mem::take(&mut self.actions)
    }

    pub(super) fn finish_job(&mut self, result: JobResult) {
        match result {
            JobResult::Answered { epoch, answer } if epoch == self.view_data.epoch => self.view_data.receive(answer),
            JobResult::Answered { .. } => {}
            JobResult::Acted(answers) => {
                self.pending_actions = self.pending_actions.saturating_sub(1);
                let (kind, text) = summary(&answers);
                self.notify(kind, text);
            }
        }
    }

    pub(super) fn press(&mut self, key: Key) {
        self.notice.take_if(|notice| notice.kind != NoticeKind::Working);
        match std::mem::take(&mut self.focus) {
            _ if key == Key::Ctrl('c') => self.done = true,
            // A terminal that is too small cannot show what a key would do, so only quitting works.
            _ if self.viewport.too_small.get() => self.done |= key == Key::Char('q'),
            Focus::Filter => self.type_filter(&key),
            Focus::Dialog(mut dialog) => match dialog.press(&key) {
                Decision::Pending => self.focus = Focus::Dialog(dialog),
                Decision::Cancelled => {}
                Decision::Confirmed(commands) => self.send(dialog.title(), commands),
            },
            Focus::View if matches!(key, Key::Paste(_)) => {
                self.notify(NoticeKind::Done, "Pasted text is not taken as keys.")
            }
            Focus::View => keys::action(&key, self.view).into_iter().for_each(|action| self.perform(action)),
        }
    }

    fn perform(&mut self, action: Action) {
        if action.changes_things() && !self.may_act() {
            return;
        }
        match action {
            Action::Move(motion) => self.go(motion),
            Action::NextProblem => self.next_problem(),
            Action::Show(View::Help) if self.view == View::Help => self.show(View::Servers),
            Action::Show(view) => self.show(view),
            Action::NextTab => self.switch_tab(1),
            Action::PreviousTab => self.switch_tab(TABS.len() - 1),
            Action::Filter => self.focus = Focus::Filter,
            Action::Sort => self.server_list.next_order(),
            Action::Invert => self.server_list.inverted ^= true,
            Action::Mark => self.server_list.toggle_mark(),
            Action::MarkAll => self.server_list.mark_all(),
            Action::Probe => self.probe(),
            Action::Confirm(verb) => self.ask(verb),
            Action::Back => self.back(),
            Action::Repaint => self.repaint = true,
            Action::Quit => self.done = true,
        }
        self.server_list.arrange(&self.snapshot.servers);
    }

    pub(super) fn filter(&self) -> &Filter {
        if self.view == View::Servers { &self.server_list.filter } else { &self.view_data.filter }
    }

    fn filter_mut(&mut self) -> &mut Filter {
        if self.view == View::Servers { &mut self.server_list.filter } else { &mut self.view_data.filter }
    }

    fn type_filter(&mut self, key: &Key) {
        match key {
            Key::Enter => {}
            Key::Escape => self.filter_mut().0.clear(),
            key => {
                dialog::edit(&mut self.filter_mut().0, key);
                self.focus = Focus::Filter;
            }
        }
        self.server_list.arrange(&self.snapshot.servers);
    }

    fn go(&mut self, motion: Motion) {
        let Viewport { top, page, .. } = &self.viewport;
        match self.view {
            View::Servers => self.server_list.go(motion, page.get()),
            // Drawing later clamps this to the length of the page.
            View::Detail | View::Help => top.set(motion.apply(top.get(), usize::from(u16::MAX), page.get())),
            _ => self.view_data.go(motion, page.get()),
        }
    }

    fn next_problem(&mut self) {
        let mut found = self.server_list.next_problem();
        if !found && self.snapshot.servers.iter().any(|row| row.health() != Health::Healthy) {
            self.server_list.filter = Filter::default();
            self.server_list.arrange(&self.snapshot.servers);
            found = self.server_list.next_problem();
        }
        match self.view {
            _ if !found => self.notify(NoticeKind::Done, "No server has a problem."),
            View::Servers => {}
            View::Detail | View::Logs => self.show(self.view),
            _ => self.show(View::Servers),
        }
    }

    fn show(&mut self, view: View) {
        let target = match (view, self.server_list.current()) {
            (View::Detail, Some(entry)) => entry.row.key.clone(),
            (View::Logs, Some(entry)) => entry.key.clone(),
            (View::Detail | View::Logs, None) => return,
            _ => InstanceKey::default(),
        };
        self.view = view;
        self.viewport.top.set(0);
        self.view_data.filter = Filter::default();
        self.reset_view_data(target);
    }

    fn reset_view_data(&mut self, target: InstanceKey) {
        let filter = std::mem::take(&mut self.view_data.filter);
        self.view_data = ViewData::new(self.view_data.epoch + 1, self.view, target, &self.snapshot);
        self.view_data.filter = filter;
    }

    fn switch_tab(&mut self, by: usize) {
        let at = TABS.iter().position(|tab| *tab == self.view).unwrap_or(0);
        self.show(TABS[(at + by) % TABS.len()]);
    }

    fn back(&mut self) {
        match self.view {
            _ if !self.filter().0.is_empty() => self.filter_mut().0.clear(),
            View::Servers => self.server_list.marks.clear(),
            _ => self.show(View::Servers),
        }
    }

    /// Returns the marked servers if the overview has any, and otherwise the server on screen.
    fn targets(&self) -> Vec<InstanceKey> {
        match self.view {
            View::Servers if !self.server_list.marks.is_empty() => self.server_list.marked(),
            View::Servers => self.server_list.current().map(|entry| entry.key.clone()).into_iter().collect(),
            _ => vec![self.view_data.target.clone()],
        }
    }

    fn probe(&mut self) {
        let targets = self.targets();
        let title = format!("Probe {}", dialog::names(&targets));
        self.send(title, targets.into_iter().map(|target| ServerCommand::Probe { target }.into()).collect());
    }

    fn ask(&mut self, verb: Verb) {
        let dialog = match verb {
            Verb::Cancel => {
                self.view_data.listed_calls().get(self.view_data.selected()).map(|&call| Dialog::on_call(call.clone()))
            }
            _ => Some(self.targets())
                .filter(|targets| !targets.is_empty())
                .map(|targets| Dialog::on_servers(verb, targets)),
        };
        self.focus = dialog.map_or(Focus::View, |dialog| Focus::Dialog(Box::new(dialog)));
    }

    fn may_act(&mut self) -> bool {
        let refusal = if self.snapshot.attachment.read_only {
            "This console is read-only."
        } else if self.is_lost() {
            "Nothing can be done until the link is back."
        } else if self.pending_actions >= MAX_PENDING_ACTIONS {
            "Too many actions are still under way."
        } else {
            return true;
        };
        self.notify(NoticeKind::Failed, refusal);
        false
    }

    fn send(&mut self, title: String, commands: Vec<Command>) {
        if !commands.is_empty() && self.may_act() {
            self.notify(NoticeKind::Working, format!("{title}: under way"));
            self.pending_actions += 1;
            self.actions.push(Job::Act(commands));
        }
    }

    fn notify(&mut self, kind: NoticeKind, text: impl Into<String>) {
        self.notice = Some(Notice { kind, text: text.into(), at: self.snapshot.now + self.age });
    }
}

/// Failures come first, since the notice may have no room for everything.
fn summary(answers: &[Answer]) -> (NoticeKind, String) {
    let failures: Vec<_> = answers.iter().filter_map(|answer| Some(answer.as_ref().err()?.lines.join(" "))).collect();
    let done = answers
        .iter()
        .filter_map(|answer| if let Ok(Reply::Done(lines)) = answer { Some(lines.join("; ")) } else { None });
    match (failures.len(), answers.len()) {
        (0, _) => (NoticeKind::Done, done.collect::<Vec<_>>().join("; ")),
        (_, 1) => (NoticeKind::Failed, failures.concat()),
        (failed, all) => (NoticeKind::Failed, format!("{failed} of {all} failed: {}", failures.join("; "))),
    }
}
