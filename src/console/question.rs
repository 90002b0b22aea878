//! Says what each view wants to know from the history.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};

use super::app::View;
use super::hosts::{Host, Hosts};
use super::view_data::ViewData;
use crate::model::ServerName;
use crate::snapshot::{CallFilter, CallQuery, HistoryQuery, Period};

/// The hosts share these equally.
const MAX_INCIDENTS: usize = 1000;
const MIN_ITEMS_A_HOST: usize = 50;
const CALLS_A_PAGE: usize = 500;

/// A length of time that charts and uptime can cover.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Window {
    pub name: &'static str,
    pub length: Duration,
    /// A longer window changes more slowly, and costs the supervisor more.
    poll_every: Duration,
}

const fn window(name: &'static str, seconds: u64, poll_seconds: u64) -> Window {
    Window { name, length: Duration::from_secs(seconds), poll_every: Duration::from_secs(poll_seconds) }
}

pub const WINDOWS: [Window; 4] =
    [window("5 minutes", 300, 2), window("hour", 3600, 10), window("day", 86_400, 60), window("week", 604_800, 60)];

/// A question stays the same while the present moves on. Its times are on the host's clock, and `None` is the present.
#[derive(Clone, Debug, PartialEq)]
pub enum Question {
    Calls(CallFilter),
    Agents { until: DateTime<Utc> },
    Incidents(Option<ServerName>),
    Timeline(u64),
    Uptime { until: Option<DateTime<Utc>>, window: Window },
    Chart { server: Option<ServerName>, until: Option<DateTime<Utc>>, window: Window, steps: usize },
}

impl Question {
    /// Gives the time after which it is asked again. The answer to one about the past cannot change.
    pub fn poll_every(&self) -> Option<Duration> {
        match self {
            Self::Calls(filter) if filter.period.until.is_none() => Some(Duration::from_millis(900)),
            Self::Incidents(_) | Self::Timeline(_) => Some(Duration::from_secs(3)),
            Self::Uptime { until: None, window } | Self::Chart { until: None, window, .. } => Some(window.poll_every),
            _ => None,
        }
    }

    pub fn query(&self, host: &Host, hosts: &Hosts) -> HistoryQuery {
        let or_now = |until: &Option<_>| until.unwrap_or_else(|| host.its_time(hosts.present_wall()));
        let before = |until: DateTime<Utc>, length| {
            until.checked_sub_signed(TimeDelta::from_std(length).unwrap_or_default()).unwrap_or(until)
        };
        match self {
            Self::Calls(filter) => {
                HistoryQuery::Calls(CallQuery { filter: filter.clone(), limit: calls_a_page(hosts), ..<_>::default() })
            }
            Self::Agents { until } => {
                let period = Period { since: Some(before(*until, Duration::from_secs(3600))), until: Some(*until) };
                HistoryQuery::Totals(CallFilter { period, ..CallFilter::default() })
            }
            Self::Incidents(server) => {
                let limit = share(MAX_INCIDENTS, hosts);
                HistoryQuery::Incidents { period: Period::default(), server: server.clone(), limit }
            }
            Self::Timeline(id) => HistoryQuery::Incident { id: *id },
            Self::Uptime { until, window } => {
                HistoryQuery::Uptime { since: before(or_now(until), window.length), until: or_now(until) }
            }
            Self::Chart { server, until, window, steps } => {
                HistoryQuery::Chart { server: server.clone(), until: or_now(until), span: window.length, steps: *steps }
            }
        }
    }
}

/// Gives one host's share of a bound.
pub fn share(bound: usize, hosts: &Hosts) -> usize {
    (bound / hosts.count()).max(MIN_ITEMS_A_HOST)
}

pub fn calls_a_page(hosts: &Hosts) -> usize {
    share(CALLS_A_PAGE, hosts)
}

impl ViewData {
    pub fn window(&self) -> Window {
        let index = if self.view == View::Uptime { self.choices.uptime_window } else { self.choices.chart_window };
        WINDOWS[index % WINDOWS.len()]
    }

    /// Gives what the view asks of this host's history, if anything.
    pub fn question(&self, host: &Host, hosts: &Hosts) -> Option<Question> {
        if !self.concerns(host.id) {
            return None;
        }
        let until = hosts.past.map(|at| host.its_time(at));
        let server = self.has_target().then(|| self.target.server.clone());
        let has_chart = match self.view {
            View::Charts => true,
            View::Servers | View::Detail => until.is_some() && self.has_target(),
            _ => false,
        };
        match self.view {
            // The number of steps is known once the chart's frame has been drawn.
            _ if has_chart && self.chart_steps.get() > 0 => {
                Some(Question::Chart { server, until, window: self.window(), steps: self.chart_steps.get() })
            }
            View::Calls => {
                Some(Question::Calls(CallFilter { period: Period { since: None, until }, ..self.call_filter() }))
            }
            View::Agents => until.map(|until| Question::Agents { until }),
            View::Incidents => Some(Question::Incidents(self.subject.server.clone())),
            View::Timeline => self.subject.incident.map(Question::Timeline),
            View::Uptime => Some(Question::Uptime { until, window: self.window() }),
            _ => None,
        }
    }

    /// Joins what the view was opened on with the names that were typed after `agent:`, `server:` and `tool:`.
    pub fn call_filter(&self) -> CallFilter {
        let subject = &self.subject;
        CallFilter {
            failed: subject.is_failed_only,
            server: self.filter.named("server").map(Into::into).or(subject.server.clone()),
            agent: self.filter.named("agent").map(Into::into).or(subject.agent.clone()),
            tool: self.filter.named("tool").map(Into::into).or(subject.tool.clone()),
            period: Period::default(),
        }
    }
}
