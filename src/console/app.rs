//! Holds the console's state, and applies keys, snapshots and answers to it. It has no I/O and no clock.

use std::cell::Cell;
use std::time::Duration;

use chrono::{DateTime, Utc};

use super::dialog::{self, Decision, Dialog};
use super::filter::Filter;
use super::hosts::{Host, HostId, Hosts, On};
use super::input::Key;
use super::keys::{self, Action, Motion};
use super::navigation::Place;
use super::rewind::{Rewind, SeekTicket};
use super::server_list::ServerList;
use super::traffic::TrafficHistory;
use super::view_data::ViewData;
use crate::model::Text;
use crate::snapshot::{Answer, Command, Snapshot};

const NOTICE_DURATION: Duration = Duration::from_secs(6);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum View {
    #[default]
    Servers,
    Detail,
    Tools,
    Logs,
    Calls,
    /// This tells the story of one finished call.
    Call,
    Agents,
    Evictions,
    Events,
    Incidents,
    Timeline,
    Charts,
    Uptime,
    Hosts,
    Help,
}

const TABS: &[View] = {
    use View::*;
    &[Servers, Calls, Agents, Evictions, Events, Incidents, Charts, Uptime, Hosts]
};

#[derive(Default)]
pub enum Focus {
    #[default]
    View,
    Filter,
    /// A time to go to is being typed.
    Time(String),
    Dialog(Box<Dialog>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoticeKind {
    Working,
    Done,
    Note,
    Failed,
}

pub struct Notice {
    pub kind: NoticeKind,
    pub text: String,
    /// This is the time since the console opened.
    at: Duration,
}

/// A job is something to ask of the supervisors, which the console's loop does in the background.
#[derive(Debug, PartialEq)]
pub enum Job {
    Query {
        ticket: u64,
        command: On<Command>,
    },
    Seek {
        ticket: SeekTicket,
        command: On<Command>,
    },
    Act(Vec<On<Command>>),
    /// Each of these hosts is asked what a reload would change.
    DryRun(Vec<HostId>),
}

pub enum JobResult {
    Answered {
        ticket: u64,
        answer: On<Answer>,
    },
    Found {
        ticket: SeekTicket,
        answer: On<Answer>,
    },
    /// These are in the order of their hosts.
    Acted(Vec<On<Answer>>),
    DryRun(Vec<On<Answer>>),
}

/// Drawing records these facts about the screen, so that keys can scroll by them.
#[derive(Default)]
pub struct Viewport {
    pub top: Cell<usize>,
    pub page: Cell<usize>,
    pub too_small: Cell<bool>,
    /// The overview had room for charts, which need the selected server's detail.
    pub has_charts: Cell<bool>,
}

#[derive(Default)]
pub struct Load {
    pub in_flight: usize,
    pub waiting: usize,
}

#[derive(Default)]
pub struct App {
    pub(super) hosts: Hosts,
    pub(super) view: View,
    pub(super) focus: Focus,
    pub(super) server_list: ServerList,
    pub(super) view_data: ViewData,
    pub(super) rewind: Rewind,
    pub(super) trail: Vec<Place>,
    pub(super) traffic: TrafficHistory,
    pub(super) notice: Option<Notice>,
    pub(super) viewport: Viewport,
    pub(super) actions: Vec<Job>,
    pub(super) pending_actions: usize,
    has_had_a_key: bool,
    repaint: bool,
    done: bool,
}

impl App {
    /// Opens on one supervisor.
    pub fn new(snapshot: Snapshot) -> Self {
        let mut app = Self::default();
        app.update(vec![HostId(0).with(snapshot)]);
        app
    }

    pub fn on_hosts(names: impl IntoIterator<Item = Option<Text>>) -> Self {
        Self { hosts: Hosts::new(names), ..Self::default() }
    }

    /// Takes the snapshots that have just arrived.
    pub fn update(&mut self, news: Vec<On<Snapshot>>) {
        if news.is_empty() {
            return;
        }
        // Until the operator chooses a line, the selection stays at the top while the hosts come in.
        if !self.has_had_a_key && self.hosts.iter().any(Host::is_connecting) {
            self.server_list.lines.clear();
        }
        for On { host, item: snapshot } in news {
            if self.hosts.update(host, snapshot) {
                self.start_afresh(host);
            }
        }
        self.server_list.arrange(&self.hosts);
        self.traffic.record(&self.hosts);
        self.keep_to_selected_server();
    }

    /// Forgets what was about the supervisor that this host had before.
    fn start_afresh(&mut self, host: HostId) {
        if !self.hosts.are_named() {
            self.notice = None;
            // ssh may have written to the terminal meanwhile.
            self.repaint = true;
        }
        self.view_data.restart_source(host, &self.hosts);
        if matches!(&self.focus, Focus::Dialog(dialog) if dialog.hosts().contains(&host)) {
            self.focus = Focus::View;
        }
    }

    /// `elapsed` is the time since the console opened, and `wall` is the time on this machine.
    pub fn tick(&mut self, elapsed: Duration, wall: DateTime<Utc>) {
        self.hosts.tick(elapsed, wall);
        let is_old = |notice: &Notice| elapsed > notice.at + NOTICE_DURATION;
        self.notice.take_if(|notice| matches!(notice.kind, NoticeKind::Done | NoticeKind::Note) && is_old(notice));
        self.end_search_if_due();
    }

    pub(super) fn tabs(&self) -> Vec<View> {
        TABS.iter().copied().filter(|tab| *tab != View::Hosts || self.hosts.are_named()).collect()
    }

    /// Whether a key for this action does anything in this console.
    pub(super) fn offers(&self, action: Action) -> bool {
        self.hosts.are_named() || !matches!(action, Action::Show(View::Hosts) | Action::MarkAcrossHosts)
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
        self.aim_charts();
        let seeks = self.seeks();
        self.actions.extend(seeks);
        self.actions.extend(self.view_data.queries(&self.hosts));
        std::mem::take(&mut self.actions)
    }

    /// The calls view has fresher figures than the snapshots, and the header must agree with it.
    pub(super) fn calls_in_flight(&self) -> Load {
        let mut load = Load::default();
        for host in self.hosts.iter().filter(|host| !host.is_stale()) {
            let (in_flight, waiting) = if self.view == View::Calls && self.view_data.has_answered(host.id) {
                let calls = || self.view_data.calls.iter().filter(|call| call.host == host.id);
                let waiting = calls().filter(|call| &*call.stage == "waiting").count();
                (calls().count() - waiting, waiting)
            } else {
                let waiting = host.snapshot.servers.iter().map(|row| row.waiting).fold(0, usize::saturating_add);
                (host.snapshot.fleet.in_flight, waiting)
            };
            load.in_flight = load.in_flight.saturating_add(in_flight);
            load.waiting = load.waiting.saturating_add(waiting);
        }
        load
    }

    pub(super) fn finish_job(&mut self, result: JobResult) {
        match result {
            JobResult::Answered { ticket, answer } => self.view_data.receive(ticket, answer, &self.hosts),
            JobResult::Found { ticket, answer } => self.finish_seek(ticket, answer),
            JobResult::DryRun(answers) => self.ask_to_reload(answers),
            JobResult::Acted(answers) => self.finish_action(&answers),
        }
    }

    pub(super) fn press(&mut self, key: Key) {
        self.has_had_a_key = true;
        self.notice.take_if(|notice| notice.kind != NoticeKind::Working);
        match std::mem::take(&mut self.focus) {
            _ if key == Key::Ctrl('c') => self.done = true,
            // A terminal that is too small cannot show what a key would do, so only quitting works.
            _ if self.viewport.too_small.get() => self.done |= key == Key::Char('q'),
            Focus::Filter => self.type_filter(&key),
            Focus::Time(typed) => self.type_time(typed, &key),
            Focus::Dialog(mut dialog) => match dialog.press(&key) {
                Decision::Pending => self.focus = Focus::Dialog(dialog),
                Decision::Cancelled => {}
                Decision::Confirmed(commands) => self.send(dialog.title(&self.hosts), commands),
            },
            Focus::View if matches!(key, Key::Paste(_)) => {
                self.notify(NoticeKind::Done, "Pasted text is not taken as keys.")
            }
            Focus::View => keys::action(&key, self.view).into_iter().for_each(|action| self.perform(action)),
        }
    }

    fn perform(&mut self, action: Action) {
        if !self.offers(action) {
            return;
        }
        match action {
            Action::Move(motion) => self.go(motion),
            Action::NextProblem => self.next_problem(),
            Action::Show(View::Help) if self.view == View::Help => self.back(),
            Action::Show(view) => self.show(view),
            Action::Open => self.open(),
            Action::NextTab => self.switch_tab(1),
            Action::PreviousTab => self.switch_tab(self.tabs().len() - 1),
            Action::Filter => self.focus = Focus::Filter,
            Action::Failures => self.show_failures(),
            Action::Travel(movement) => self.travel(movement),
            Action::TypeTime => self.focus = Focus::Time(String::new()),
            Action::NextWindow if self.view == View::Uptime => self.view_data.choices.uptime_window += 1,
            Action::NextWindow => self.view_data.choices.chart_window += 1,
            Action::WholeFleet => self.view_data.choices.charts_whole_fleet ^= true,
            Action::Sort if self.view == View::Agents => self.view_data.choices.agent_order += 1,
            Action::Invert if self.view == View::Agents => self.view_data.choices.inverts_agents ^= true,
            Action::Sort => self.server_list.next_order(),
            Action::Invert => self.server_list.inverted ^= true,
            Action::Mark => self.server_list.toggle_mark(),
            Action::MarkAll => self.server_list.mark_all(),
            Action::MarkAcrossHosts => self.server_list.mark_across_hosts(&self.hosts),
            Action::Fold if self.view == View::Servers => self.server_list.toggle_idle(),
            Action::Fold => self.view_data.shows_repeats ^= true,
            Action::Probe => self.probe(),
            Action::Confirm(verb) => self.ask(verb),
            Action::Back => self.back(),
            Action::Repaint => self.repaint = true,
            Action::Quit => self.done = true,
        }
        self.server_list.arrange(&self.hosts);
        if self.view == View::Charts {
            self.aim_charts();
        }
    }

    pub(super) fn filter(&self) -> &Filter {
        if self.view == View::Servers { &self.server_list.filter } else { &self.view_data.filter }
    }

    pub(super) fn filter_mut(&mut self) -> &mut Filter {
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
        self.server_list.arrange(&self.hosts);
    }

    fn type_time(&mut self, mut typed: String, key: &Key) {
        match key {
            Key::Escape => return,
            Key::Enter if typed.trim().is_empty() => return,
            Key::Enter => match self.travel_to_typed(&typed) {
                Ok(()) => return,
                Err(why) => self.notify(NoticeKind::Failed, why),
            },
            key => dialog::edit(&mut typed, key),
        }
        self.focus = Focus::Time(typed);
    }

    fn go(&mut self, motion: Motion) {
        let Viewport { top, page, .. } = &self.viewport;
        match self.view {
            View::Servers => self.server_list.go(motion, page.get()),
            View::Charts => {
                self.view_data.choices.charts_whole_fleet = false;
                self.server_list.go(motion, page.get());
            }
            // Drawing later clamps this to the length of the page.
            View::Detail | View::Call | View::Timeline | View::Help => {
                top.set(motion.apply(top.get(), usize::from(u16::MAX), page.get()));
            }
            _ => self.view_data.go(motion, page.get(), &self.hosts),
        }
    }

    fn next_problem(&mut self) {
        let mut found = self.server_list.next_problem(&self.hosts);
        if !found && self.has_problems() {
            self.server_list.filter = Filter::default();
            self.server_list.arrange(&self.hosts);
            found = self.server_list.next_problem(&self.hosts);
        }
        match self.view {
            _ if !found => self.notify(NoticeKind::Done, "No server has a problem."),
            View::Servers => {}
            View::Charts => self.view_data.choices.charts_whole_fleet = false,
            view if view.is_of_one_server() => self.follow_selection(),
            _ => self.show(View::Servers),
        }
    }

    pub(super) fn has_problems(&self) -> bool {
        !self.server_list.problems.is_empty() || (self.hosts.are_named() && self.hosts.iter().any(Host::has_failed))
    }

    pub(super) fn notify(&mut self, kind: NoticeKind, text: impl Into<String>) {
        self.notice = Some(Notice { kind, text: text.into(), at: self.hosts.elapsed });
    }
}
