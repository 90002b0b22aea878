//! Moves the whole console through time.
//!
//! A move is a search: every host is asked for its nearest moment in that direction, and the nearest of all is shown.
//! Each other host is then asked how it stood at that time.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};

use super::app::{App, Job, NoticeKind};
use super::dialog::first_few;
use super::hosts::{Host, HostId, On};
use crate::model::InstanceKey;
use crate::model::time::{TypedTime, stamp};
use crate::snapshot::{Answer, HistoryQuery, HistoryReply, PastFrame, Reply, Seek};

/// A step ends at the nearest change, or after this long if nothing changed.
const LONGEST_STEP: TimeDelta = TimeDelta::minutes(1);
/// Once one host has found a moment, a search waits no longer than this for the others.
const SEARCH_WAIT: Duration = Duration::from_secs(1);
const MAX_QUEUED_MOVES: usize = 32;
/// A host with this many seeks unanswered is left out of further searches.
const MAX_SEEKS_A_HOST: usize = 4;

/// Says where in time a console opens.
#[derive(Clone, Copy, Debug, Default)]
pub enum Start {
    #[default]
    Live,
    At(DateTime<Utc>),
    /// No supervisor runs behind the link, so there is no present. With no time, the console opens at the end.
    Recording(Option<DateTime<Utc>>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Move {
    StepBack,
    StepForward,
    PreviousIncident,
    NextIncident,
    To(DateTime<Utc>),
}

impl Move {
    fn seeks(self, from: DateTime<Utc>, host: &Host) -> Vec<Seek> {
        let shifted = |by| host.its_time(from.checked_add_signed(by).unwrap_or(from));
        let from = host.its_time(from);
        match self {
            Self::StepBack => vec![Seek::ChangeBefore(from), Seek::AtOrBefore(shifted(-LONGEST_STEP))],
            Self::StepForward => vec![Seek::ChangeAfter(from), Seek::AtOrBefore(shifted(LONGEST_STEP))],
            Self::PreviousIncident => vec![Seek::IncidentBefore(from)],
            Self::NextIncident => vec![Seek::IncidentAfter(from)],
            Self::To(at) => vec![Seek::AtOrBefore(host.its_time(at)), Seek::AtOrAfter(host.its_time(at))],
        }
    }

    /// Says how far a moment is from the one that is sought, unless it lies the wrong way.
    fn distance(self, from: DateTime<Utc>, found: DateTime<Utc>) -> Option<TimeDelta> {
        let distance = match self {
            Self::StepBack | Self::PreviousIncident => from - found,
            Self::StepForward | Self::NextIncident => found - from,
            Self::To(at) => return Some((found - at).abs()),
        };
        (distance > TimeDelta::zero()).then_some(distance)
    }

    fn when_nothing_is_found(self) -> &'static str {
        match self {
            Self::StepBack => "The history begins here.",
            Self::StepForward => "The history ends here.",
            Self::PreviousIncident => "No earlier incident is on record.",
            Self::NextIncident => "No later incident is on record.",
            Self::To(_) => "Nothing is on record yet.",
        }
    }
}

/// Says what a seek was sent for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SeekTicket {
    Search(u64),
    Frame(DateTime<Utc>),
}

struct Search {
    number: u64,
    movement: Move,
    from: DateTime<Utc>,
    began: Duration,
    unanswered: usize,
    nearest: Option<(TimeDelta, On<PastFrame>)>,
    failures: BTreeMap<HostId, String>,
}

#[derive(Default)]
pub struct Rewind {
    pub is_recording: bool,
    /// This server is selected when the frame of its host arrives.
    wanted: Option<On<InstanceKey>>,
    queued: VecDeque<Move>,
    search: Option<Search>,
    searches: u64,
    unanswered: BTreeMap<HostId, usize>,
}

impl Rewind {
    pub fn is_moving(&self) -> bool {
        self.search.is_some() || !self.queued.is_empty()
    }

    fn job(&mut self, ticket: SeekTicket, host: HostId, seek: Seek) -> Job {
        *self.unanswered.entry(host).or_default() += 1;
        Job::Seek { ticket, command: host.with(HistoryQuery::Frame(seek).into()) }
    }

    fn unanswered(&self, host: &Host) -> usize {
        self.unanswered.get(&host.id).copied().unwrap_or(0)
    }
}

impl App {
    /// A recording's snapshot must have been given already, since it tells where the recording ends.
    pub(super) fn start(&mut self, start: Start) {
        self.rewind.is_recording = matches!(start, Start::Recording(_));
        self.hosts.has_clock = !self.rewind.is_recording;
        let at = match start {
            Start::Live => return,
            Start::At(at) | Start::Recording(Some(at)) => at,
            Start::Recording(None) => self.hosts.present_wall(),
        };
        self.hosts.rewind_to(at);
        let ids: Vec<_> = self.hosts.iter().map(|host| host.id).collect();
        ids.into_iter().for_each(|id| self.hosts[id].show_nothing(None));
        self.server_list.arrange(&self.hosts);
    }

    pub(super) fn travel(&mut self, movement: Move) {
        let is_forward = matches!(movement, Move::StepForward | Move::NextIncident);
        if is_forward && !self.is_rewound() {
            self.notify(NoticeKind::Note, "This is the present. [ and { go back.");
        } else if self.rewind.queued.len() < MAX_QUEUED_MOVES {
            self.rewind.queued.push_back(movement);
        }
    }

    /// Goes to a time on the clock of the server's host, and selects the server there.
    pub(super) fn travel_to_server(&mut self, at: DateTime<Utc>, server: On<Option<InstanceKey>>) {
        self.rewind.wanted = server.item.map(|key| server.host.with(key));
        self.travel(Move::To(self.hosts[server.host].our_time(at)));
    }

    pub(super) fn travel_to_typed(&mut self, typed: &str) -> Result<(), String> {
        let present = self.hosts.present_wall();
        let at = typed.parse::<TypedTime>()?.resolve(present)?;
        if at > present && !self.rewind.is_recording {
            return Err(format!("{} is in the future.", stamp(at)));
        }
        self.travel(Move::To(at));
        Ok(())
    }

    /// This is true from the key that leaves the present, before any frame has come.
    pub(super) fn is_rewound(&self) -> bool {
        self.hosts.past.is_some() || self.rewind.is_moving()
    }

    pub(super) fn return_to_live(&mut self) {
        self.rewind.queued.clear();
        self.rewind.search = None;
        self.rewind.wanted = None;
        self.hosts.return_to_live();
        self.server_list.arrange(&self.hosts);
        self.view_data.restart_sources(&self.hosts);
        self.keep_to_selected_server();
    }

    /// Takes the seeks that are due: those of the next move, and one for each host whose frame is awaited.
    pub(super) fn seeks(&mut self) -> Vec<Job> {
        let mut jobs = Vec::new();
        if let Some(at) = self.hosts.past {
            for host in self.hosts.live() {
                if host.is_awaited && self.rewind.unanswered(host) == 0 {
                    jobs.push(self.rewind.job(SeekTicket::Frame(at), host.id, Seek::At(host.its_time(at))));
                }
            }
        }
        if self.rewind.search.is_none()
            && let Some(movement) = self.rewind.queued.pop_front()
        {
            jobs.extend(self.begin_search(movement));
        }
        jobs
    }

    fn begin_search(&mut self, movement: Move) -> Vec<Job> {
        self.rewind.searches += 1;
        let (number, from) = (self.rewind.searches, self.hosts.wall());
        let mut jobs = Vec::new();
        for host in self.hosts.live() {
            if self.rewind.unanswered(host) < MAX_SEEKS_A_HOST {
                let seeks = movement.seeks(from, host).into_iter();
                jobs.extend(seeks.map(|seek| self.rewind.job(SeekTicket::Search(number), host.id, seek)));
            }
        }
        if jobs.is_empty() {
            self.give_up(NoticeKind::Failed, "The past cannot be fetched until the link is back.".into());
            return jobs;
        }
        let (began, unanswered) = (self.hosts.elapsed, jobs.len());
        self.rewind.search =
            Some(Search { number, movement, from, began, unanswered, nearest: None, failures: BTreeMap::new() });
        jobs
    }

    pub(super) fn finish_seek(&mut self, ticket: SeekTicket, On { host, item: answer }: On<Answer>) {
        self.rewind.unanswered.entry(host).and_modify(|count| *count = count.saturating_sub(1));
        let frame = match answer {
            Ok(Reply::History(HistoryReply::Frame(frame))) => Ok(frame.map(|frame| *frame)),
            Ok(_) => Err("its answer does not fit the question".to_owned()),
            Err(failure) => Err(failure.lines.join(" ")),
        };
        match (ticket, &mut self.rewind.search) {
            (SeekTicket::Frame(at), _) if self.hosts.past == Some(at) => self.show_frame(host, frame),
            (SeekTicket::Search(number), Some(search)) if search.number == number => {
                search.unanswered -= 1;
                match frame {
                    Ok(Some(frame)) => {
                        search.consider(self.hosts[host].our_time(frame.snapshot.wall), host.with(frame))
                    }
                    Ok(None) => {}
                    Err(why) => drop(search.failures.insert(host, why)),
                }
                self.end_search_if_due();
            }
            _ => {}
        }
    }

    pub(super) fn end_search_if_due(&mut self) {
        let now = self.hosts.elapsed;
        let is_due = |it: &mut Search| it.unanswered == 0 || (it.nearest.is_some() && now >= it.began + SEARCH_WAIT);
        let Some(search) = self.rewind.search.take_if(is_due) else { return };
        let Some((distance, On { host, item: frame })) = search.nearest else {
            return self.report_nothing_found(search.movement, &search.failures);
        };
        if let Move::To(at) = search.movement
            && distance >= TimeDelta::seconds(1)
        {
            self.notify(NoticeKind::Note, format!("Nothing is on record for {}. This is the nearest time.", stamp(at)));
        }
        if let Some((id, key)) = &frame.incident {
            self.notify(NoticeKind::Note, format!("Incident {id} begins here."));
            self.rewind.wanted = Some(host.with(key.clone()));
        }
        self.hosts.rewind_to(self.hosts[host].our_time(frame.snapshot.wall));
        self.view_data.restart_sources(&self.hosts);
        self.show_frame(host, Ok(Some(frame)));
    }

    fn report_nothing_found(&mut self, movement: Move, failures: &BTreeMap<HostId, String>) {
        let nothing = movement.when_nothing_is_found();
        match failures.values().next() {
            None => self.give_up(NoticeKind::Note, nothing.into()),
            Some(why) if !self.hosts.are_named() => self.give_up(NoticeKind::Failed, format!("Cannot rewind: {why}")),
            Some(why) => {
                let names = first_few(&self.hosts.names(failures.keys().copied()));
                let lead = if failures.len() < self.hosts.live().count() { nothing } else { "Cannot rewind." };
                self.give_up(NoticeKind::Failed, format!("{lead} On {names}: {why}"));
            }
        }
    }

    fn give_up(&mut self, kind: NoticeKind, why: String) {
        self.rewind.queued.clear();
        self.rewind.wanted = None;
        self.notify(kind, why);
    }

    fn show_frame(&mut self, host: HostId, frame: Result<Option<PastFrame>, String>) {
        match frame {
            Ok(Some(frame)) => self.hosts[host].show_past(frame.snapshot),
            Ok(None) => self.hosts[host].show_nothing(Some("no supervisor ran at this time".into())),
            Err(why) => self.hosts[host].show_nothing(Some(why)),
        }
        self.server_list.arrange(&self.hosts);
        self.view_data.restart_source(host, &self.hosts);
        if let Some(wanted) = self.rewind.wanted.take_if(|wanted| wanted.host == host)
            && self.server_list.select(&wanted, &self.hosts)
        {
            self.follow_selection();
        }
        self.keep_to_selected_server();
    }
}

impl Search {
    fn consider(&mut self, at: DateTime<Utc>, frame: On<PastFrame>) {
        if let Some(distance) = self.movement.distance(self.from, at)
            && self.nearest.as_ref().is_none_or(|(nearest, _)| distance < *nearest)
        {
            self.nearest = Some((distance, frame));
        }
    }
}
