//! Opens whatever the selected line is about, and finds the way back.

use chrono::{DateTime, Utc};

use super::app::{App, NoticeKind, View};
use super::entry::Line;
use super::filter::Filter;
use super::hosts::{HostId, On};
use super::rewind::Move;
use super::view_data::Subject;
use crate::model::InstanceKey;

/// The way back is remembered for this many views.
const MAX_TRAIL: usize = 16;

/// A view as it was when something was opened from it.
pub struct Place {
    view: View,
    target: On<InstanceKey>,
    subject: Subject,
    filter: String,
    cursor: Option<On<u64>>,
    top: usize,
    was_live: bool,
    /// What was opened from here was a moment of the past.
    was_left_by_rewinding: bool,
}

impl View {
    /// Whether the view is about the server that is selected in the table.
    pub fn is_of_one_server(self) -> bool {
        matches!(self, Self::Detail | Self::Logs | Self::Tools)
    }
}

impl App {
    /// Goes to a view that a key names. Only a tab begins a new trail.
    pub(super) fn show(&mut self, view: View) {
        if self.tabs().contains(&view) {
            self.trail.clear();
            self.display(view, Subject::default());
        } else {
            self.descend(view, Subject::default());
        }
    }

    fn display(&mut self, view: View, subject: Subject) {
        let target = match (view, self.server_list.current()) {
            (View::Detail | View::Tools, Some(entry)) => entry.host.with(entry.row.key.clone()),
            (View::Logs, Some(entry)) => entry.target(),
            (_, None) if view.is_of_one_server() => return self.show(View::Servers),
            _ => On::default(),
        };
        self.view = view;
        self.viewport.top.set(0);
        self.view_data.open(view, target, subject, &self.hosts);
        self.aim_charts();
    }

    fn descend(&mut self, view: View, subject: Subject) {
        if view.is_of_one_server() && self.server_list.current().is_none() {
            return;
        }
        if self.trail.len() >= MAX_TRAIL {
            self.trail.remove(0);
        }
        let data = &self.view_data;
        self.trail.push(Place {
            view: self.view,
            target: data.target.clone(),
            subject: data.subject.clone(),
            filter: data.filter.0.clone(),
            cursor: data.selected_id(&self.hosts),
            top: self.viewport.top.get(),
            was_live: self.hosts.past.is_none(),
            was_left_by_rewinding: false,
        });
        self.display(view, subject);
    }

    /// Turns a view of one server to the server that is now selected.
    pub(super) fn follow_selection(&mut self) {
        if self.view.is_of_one_server() {
            self.display(self.view, Subject::default());
        }
    }

    /// Leaves a view of one server if that server is no longer there.
    pub(super) fn keep_to_selected_server(&mut self) {
        let target = &self.view_data.target;
        let is_shown =
            self.server_list.current().is_some_and(|it| it.host == target.host && it.key.server == target.server);
        if !is_shown && self.view.is_of_one_server() {
            self.show(View::Servers);
        }
    }

    /// Keeps the charts on the selected server. If the overview has no room for them, nothing is asked.
    pub(super) fn aim_charts(&mut self) {
        let is_wanted = match self.view {
            View::Servers => self.viewport.has_charts.get(),
            View::Charts => !self.view_data.choices.charts_whole_fleet,
            _ => return,
        };
        let target = match self.server_list.current() {
            Some(entry) if is_wanted => entry.host.with(entry.row.key.clone()),
            _ => On::default(),
        };
        if self.view_data.target != target {
            self.view_data.open(self.view, target, Subject::default(), &self.hosts);
        }
    }

    pub(super) fn switch_tab(&mut self, by: usize) {
        let tabs = self.tabs();
        let at = tabs.iter().position(|tab| *tab == self.current_tab()).unwrap_or(0);
        self.show(tabs[(at + by) % tabs.len()]);
    }

    /// Gives the view on screen if it is a tab, and otherwise the tab that it was opened from.
    pub(super) fn current_tab(&self) -> View {
        let mut views = self.trail.iter().map(|place| place.view).chain([self.view]);
        views.rfind(|view| self.tabs().contains(view)).unwrap_or_default()
    }

    pub(super) fn open(&mut self) {
        let (data, hosts) = (&self.view_data, &self.hosts);
        let index = data.selected(hosts);
        let on = |host| Subject { host: Some(host), ..Subject::default() };
        let next = match self.view {
            View::Servers => return self.open_line_of_table(),
            View::Hosts => return self.list_servers_of_host(),
            View::Calls => return self.open_call(index),
            View::Events | View::Evictions => return self.open_event(index),
            View::Call | View::Timeline => return self.rewind_to_subject(),
            View::Logs | View::Charts => Some((View::Detail, Subject::default())),
            View::Detail => Some((View::Tools, Subject::default())),
            View::Tools => data.listed_tools().get(index).map(|tool| {
                let (server, tool) = (Some(data.target.server.clone()), Some(tool.name.clone()));
                (View::Calls, Subject { server, tool, ..on(data.target.host) })
            }),
            View::Agents => data
                .selected_agent(hosts)
                .map(|agent| (View::Calls, Subject { agent: Some(agent.item), ..on(agent.host) })),
            View::Incidents => data
                .listed_incidents(hosts)
                .get(index)
                .map(|incident| (View::Timeline, Subject { incident: Some(incident.id), ..on(incident.host) })),
            View::Uptime => data
                .listed_uptime(hosts)
                .get(index)
                .map(|server| (View::Incidents, Subject { server: Some(server.name.clone()), ..on(server.host) })),
            View::Help => None,
        };
        if let Some((view, subject)) = next {
            self.descend(view, subject);
        }
    }

    fn open_line_of_table(&mut self) {
        match self.server_list.current_line() {
            Some(Line::Idle(_)) => self.server_list.toggle_idle(),
            Some(&Line::LostHost(host)) => {
                self.descend(View::Hosts, Subject::default());
                self.view_data.cursor = Some(host.with(0));
            }
            _ => self.descend(View::Detail, Subject::default()),
        }
    }

    fn list_servers_of_host(&mut self) {
        let listed = self.view_data.listed_hosts(&self.hosts);
        let Some(host) = listed.get(self.view_data.selected(&self.hosts)) else { return };
        self.server_list.filter = Filter(format!("={}", host.label()));
        self.server_list.lines.clear();
        self.server_list.selected = 0;
        self.descend(View::Servers, Subject::default());
    }

    fn open_call(&mut self, index: usize) {
        let in_flight = self.view_data.listed_calls(&self.hosts);
        if let Some(call) = in_flight.get(index) {
            return self.open_server(call.host.with(call.instance.clone()));
        }
        if let Some(call) = self.view_data.listed_finished_calls(&self.hosts).get(index - in_flight.len()) {
            let subject = Subject { host: Some(call.host), call: Some(call.item.clone()), ..Subject::default() };
            self.descend(View::Call, subject);
        }
    }

    /// An event of the supervisor's own is about the whole fleet, so it opens the table as it stood then.
    fn open_event(&mut self, index: usize) {
        let events = self.view_data.listed_events(&self.hosts);
        let Some(line) = events.get(index) else { return };
        let (host, at) = (line.host, line.event.at);
        match line.event.subject() {
            Some(key) => self.open_server(host.with(key)),
            None => self.open_moment(self.hosts[host].its_time(at), host.with(None)),
        }
    }

    fn open_server(&mut self, server: On<InstanceKey>) {
        if self.server_list.select(&server, &self.hosts) {
            self.descend(View::Detail, Subject::default());
        } else {
            self.notify(NoticeKind::Note, format!("{} is no longer in the config.", server.server));
        }
    }

    fn rewind_to_subject(&mut self) {
        let data = &self.view_data;
        let host: HostId = data.subject.host.unwrap_or_default();
        if let Some(call) = &data.subject.call {
            self.open_moment(call.at, host.with(call.instance.clone()));
        } else if let Some(timeline) = &data.records.timeline {
            let server = timeline.incident.servers.first().cloned().map(InstanceKey::shared);
            self.open_moment(timeline.incident.from, host.with(server));
        }
    }

    fn open_moment(&mut self, at: DateTime<Utc>, server: On<Option<InstanceKey>>) {
        self.descend(View::Servers, Subject::default());
        self.trail.last_mut().into_iter().for_each(|place| place.was_left_by_rewinding = true);
        self.travel_to_server(at, server);
    }

    /// In the calls, this hides or shows those that succeeded. Elsewhere it opens the selected server's failures.
    pub(super) fn show_failures(&mut self) {
        if self.view == View::Calls {
            self.view_data.subject.is_failed_only ^= true;
            self.view_data.cursor = None;
        } else if let Some(entry) = self.server_list.current() {
            let (host, server) = (Some(entry.host), Some(entry.key.server.clone()));
            self.descend(View::Calls, Subject { host, server, is_failed_only: true, ..Subject::default() });
        }
    }

    /// Whether going back would leave the past, which it does once nothing that was opened there is left to close.
    pub(super) fn back_returns_to_live(&self) -> bool {
        self.is_rewound()
            && !self.rewind.is_recording
            && self.trail.last().is_none_or(|place| place.was_live)
            && self.filter().0.is_empty()
    }

    pub(super) fn back(&mut self) {
        if self.back_returns_to_live() {
            let place = self.trail.pop_if(|place| place.was_left_by_rewinding);
            self.return_to_live();
            return place.into_iter().for_each(|place| self.restore(place));
        }
        if !self.filter().0.is_empty() {
            self.filter_mut().0.clear();
            // The filter is all that was opened from the hosts view.
            if self.trail.last().is_none_or(|place| place.view != View::Hosts) {
                return;
            }
        }
        match (self.trail.pop(), self.view) {
            (Some(place), _) => self.restore(place),
            (None, View::Servers) if self.server_list.marks.is_empty() && self.rewind.is_recording => {
                self.travel(Move::To(self.hosts.present_wall()));
            }
            (None, View::Servers) => self.server_list.marks.clear(),
            (None, _) => self.show(View::Servers),
        }
    }

    fn restore(&mut self, place: Place) {
        if place.view.is_of_one_server() && !self.server_list.select(&place.target, &self.hosts) {
            return self.show(View::Servers);
        }
        self.display(place.view, place.subject);
        self.view_data.filter = Filter(place.filter);
        self.view_data.cursor = place.cursor;
        self.viewport.top.set(place.top);
    }
}
