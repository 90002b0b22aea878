//! Decides which events make an alert, and when. It has no clock and does no I/O.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::alert::{Alert, Item};
use crate::model::{InstanceName, Moment, ServerName, ToolName};
use crate::snapshot::{Event, EventKind};

/// Only these kinds of event cause an alert.
const ALERTING: &[EventKind] = &[
    EventKind::BreakerOpened,
    EventKind::BreakerClosed,
    EventKind::Failed,
    EventKind::NeedsAuth,
    EventKind::AtRisk,
    EventKind::FleetFull,
];
/// Events within this time of the first share its alert.
const GATHER_TIME: Duration = Duration::from_secs(3);
/// A server is reported this many times in a period. The latest of the rest is sent when the period ends.
const EVENTS_PER_PERIOD: u32 = 4;
const PERIOD: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct AlertLimiter {
    gathering: Option<(Moment, Alert)>,
    /// Each server has a period of its own. The key `None` is for events about the whole fleet.
    periods: BTreeMap<Option<ServerName>, Period>,
}

struct Period {
    ends: Moment,
    events_left: u32,
    /// This is the kind, instance and tool of the last event that was sent.
    last_sent: Option<(EventKind, Option<InstanceName>, Option<ToolName>)>,
    /// This is the latest event that was not sent. It is sent when the period ends.
    withheld: Option<Item>,
}

impl AlertLimiter {
    pub fn is_alerting(event: &Event) -> bool {
        ALERTING.contains(&event.kind)
    }

    pub fn offer(&mut self, event: &Arc<Event>, now: Moment) {
        self.end_periods(now);
        let (server, instance) = match event.kind {
            EventKind::FleetFull => (None, None),
            _ => (event.server.clone(), event.instance.clone()),
        };
        let fresh = Period { ends: now + PERIOD, events_left: EVENTS_PER_PERIOD, last_sent: None, withheld: None };
        let period = self.periods.entry(server).or_insert(fresh);
        let topic = Some((event.kind, instance, event.tool.clone()));
        let item = Item {
            event: event.clone(),
            withheld_before: period.withheld.take().map_or(0, |item| item.withheld_before + 1),
        };
        // A breaker that reopens after every cooldown only repeats itself, and must not use up the alert for its
        // closing.
        let is_repeat = period.last_sent == topic;
        if is_repeat || period.events_left == 0 {
            let why = if is_repeat { "it repeats the last one sent" } else { "this period's alerts are used up" };
            log::debug!("event {} ({}) is withheld from alerts, since {why}", event.seq, event.kind);
            period.withheld = Some(item);
        } else {
            log::debug!("event {} ({}) goes into the next alert", event.seq, event.kind);
            period.events_left -= 1;
            period.last_sent = topic;
            gather(&mut self.gathering, item, now);
        }
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.periods.values().map(|period| period.ends).chain(self.gathering.as_ref().map(|(due, _)| *due)).min()
    }

    pub fn take_due(&mut self, now: Moment) -> Option<Alert> {
        self.end_periods(now);
        self.gathering.take_if(|(due, _)| *due <= now).map(|(_, alert)| alert)
    }

    /// Takes all that is gathered or withheld, for a supervisor that is about to end.
    pub fn take_all(&mut self, now: Moment) -> Option<Alert> {
        for item in self.periods.values_mut().filter_map(|period| period.withheld.take()) {
            gather(&mut self.gathering, item, now);
        }
        self.gathering.take().map(|(_, alert)| alert)
    }

    fn end_periods(&mut self, now: Moment) {
        self.periods.retain(|_, period| {
            if period.ends > now {
                return true;
            }
            let Some(item) = period.withheld.take() else { return false };
            log::debug!("event {} goes into the next alert, since the period that withheld it is over", item.event.seq);
            gather(&mut self.gathering, item, now);
            // A server that flaps stays limited until it has been quiet for a whole period.
            period.ends = now + PERIOD;
            true
        });
    }
}

fn gather(gathering: &mut Option<(Moment, Alert)>, item: Item, now: Moment) {
    gathering.get_or_insert_with(|| (now + GATHER_TIME, Alert::default())).1.add(item);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::InstanceKey;
    use EventKind::{BreakerClosed, BreakerOpened, FleetFull};

    /// Plays events at their seconds, and gives each alert's second and the kinds in it.
    fn play(events: impl IntoIterator<Item = (u64, &'static str, EventKind)>) -> Vec<(u64, Vec<EventKind>)> {
        let (mut limiter, mut alerts) = (AlertLimiter::default(), Vec::new());
        let mut run_until = |limiter: &mut AlertLimiter, end: Moment| {
            while let Some(now) = limiter.deadline().filter(|deadline| *deadline <= end) {
                assert!(limiter.take_due(now - Duration::from_nanos(1)).is_none());
                alerts.extend(limiter.take_due(now).map(|alert| ((now - Moment::ZERO).as_secs(), alert.kinds())));
            }
        };
        for (second, server, kind) in events {
            let now = Moment::ZERO + Duration::from_secs(second);
            run_until(&mut limiter, now);
            limiter.offer(&Arc::new(Event::about(&InstanceKey::shared(server), kind, "why")), now);
        }
        run_until(&mut limiter, Moment::ZERO + Duration::MAX);
        alerts
    }

    #[test]
    fn events_within_seconds_share_an_alert() {
        let alerts = play([(0, "a", BreakerOpened), (2, "b", BreakerOpened), (4, "c", BreakerOpened)]);
        assert_eq!(alerts, [(3, vec![BreakerOpened; 2]), (7, vec![BreakerOpened])]);
    }

    #[test]
    fn a_flapping_server_is_summed_up_once_a_period_and_its_last_state_is_told() {
        let flaps = (0..120).map(|flap| (flap * 10, "a", [BreakerOpened, BreakerClosed][flap as usize % 2]));
        let alerts = play(flaps.chain([(1195, "calm", BreakerOpened)]));
        assert_eq!(alerts.iter().map(|(second, _)| *second).collect::<Vec<_>>(), [3, 13, 23, 33, 603, 1198, 1203]);
        assert_eq!(alerts.last().unwrap().1, [BreakerClosed]);
    }

    #[test]
    fn a_repeated_opening_is_withheld_and_does_not_delay_the_closing() {
        let alerts = play((0..8).map(|minute| (minute * 60, "a", BreakerOpened)).chain([(500, "a", BreakerClosed)]));
        assert_eq!(alerts, [(3, vec![BreakerOpened]), (503, vec![BreakerClosed])]);
    }

    #[test]
    fn each_tools_breaker_and_the_servers_are_reported_separately() {
        let (mut limiter, opened) =
            (AlertLimiter::default(), Event::about(&InstanceKey::shared("a"), BreakerOpened, ""));
        for tool in [Some("read"), Some("read"), Some("write"), None] {
            limiter.offer(&Arc::new(Event { tool: tool.map(Into::into), ..opened.clone() }), Moment::ZERO);
        }
        assert_eq!(limiter.take_due(Moment::ZERO + GATHER_TIME).unwrap().kinds().len(), 3);
    }

    #[test]
    fn a_full_fleet_is_limited_as_one_whichever_server_is_refused() {
        let alerts = play([(0, "a", FleetFull), (10, "b", FleetFull), (20, "c", FleetFull)]);
        assert_eq!(alerts, [(3, vec![FleetFull]), (603, vec![FleetFull])]);
    }
}
