//! Decides which events make an alert, and when. It has no clock and does no I/O.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::alert::{Alert, Item};
use crate::model::{InstanceName, Moment, ServerName, ToolName};
use crate::snapshot::{Event, EventKind};

const ALERTING: &[EventKind] = &[
    EventKind::BreakerOpened,
    EventKind::BreakerClosed,
    EventKind::Failed,
    EventKind::NeedsAuth,
    EventKind::AtRisk,
    EventKind::FleetFull,
];
/// Events within this time of the first share its alert.
const GATHER: Duration = Duration::from_secs(3);
/// A server is reported this many times in a period. The latest of the rest is sent when the period ends.
const ALLOWANCE: u32 = 4;
const PERIOD: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Damper {
    gathering: Option<(Moment, Alert)>,
    /// By server, or `None` for the fleet.
    periods: BTreeMap<Option<ServerName>, Period>,
}

struct Period {
    ends: Moment,
    allowance: u32,
    /// With its instance and its tool.
    last_sent: Option<(EventKind, Option<InstanceName>, Option<ToolName>)>,
    withheld: Option<Item>,
}

impl Damper {
    pub fn is_alerting(event: &Event) -> bool {
        ALERTING.contains(&event.kind)
    }

    pub fn offer(&mut self, event: &Arc<Event>, now: Moment) {
        self.end_periods(now);
        let (server, instance) = match event.kind {
            EventKind::FleetFull => (None, None),
            _ => (event.server.clone(), event.instance.clone()),
        };
        let fresh = Period { ends: now + PERIOD, allowance: ALLOWANCE, last_sent: None, withheld: None };
        let period = self.periods.entry(server).or_insert(fresh);
        let news = Some((event.kind, instance, event.tool.clone()));
        let item =
            Item { event: event.clone(), stands_for: period.withheld.take().map_or(0, |item| item.stands_for + 1) };
        // A breaker that reopens after every cooldown is no news, and must leave the allowance for its closing.
        if period.allowance == 0 || period.last_sent == news {
            period.withheld = Some(item);
        } else {
            (period.allowance, period.last_sent) = (period.allowance - 1, news);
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

    /// All that is gathered or withheld, for a supervisor that is about to end.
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
            gather(&mut self.gathering, item, now);
            // A server that flaps stays damped until it has been quiet for a whole period.
            period.ends = now + PERIOD;
            true
        });
    }
}

fn gather(gathering: &mut Option<(Moment, Alert)>, item: Item, now: Moment) {
    gathering.get_or_insert_with(|| (now + GATHER, Alert::default())).1.add(item);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::InstanceKey;
    use EventKind::{BreakerClosed, BreakerOpened, FleetFull};

    /// Plays events at their seconds, and gives each alert's second and the kinds in it.
    fn play(events: impl IntoIterator<Item = (u64, &'static str, EventKind)>) -> Vec<(u64, Vec<EventKind>)> {
        let (mut damper, mut alerts) = (Damper::default(), Vec::new());
        let mut run_until = |damper: &mut Damper, end: Moment| {
            while let Some(now) = damper.deadline().filter(|deadline| *deadline <= end) {
                assert!(damper.take_due(now - Duration::from_nanos(1)).is_none());
                alerts.extend(damper.take_due(now).map(|alert| ((now - Moment::ZERO).as_secs(), alert.kinds())));
            }
        };
        for (second, server, kind) in events {
            let now = Moment::ZERO + Duration::from_secs(second);
            run_until(&mut damper, now);
            damper.offer(&Arc::new(Event::about(&InstanceKey::shared(server), kind, "why")), now);
        }
        run_until(&mut damper, Moment::ZERO + Duration::MAX);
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
    fn reopening_is_no_news_and_does_not_delay_the_closing() {
        let alerts = play((0..8).map(|minute| (minute * 60, "a", BreakerOpened)).chain([(500, "a", BreakerClosed)]));
        assert_eq!(alerts, [(3, vec![BreakerOpened]), (503, vec![BreakerClosed])]);
    }

    #[test]
    fn one_tools_breaker_hides_no_others_nor_its_servers() {
        let (mut damper, opened) = (Damper::default(), Event::about(&InstanceKey::shared("a"), BreakerOpened, ""));
        for tool in [Some("read"), Some("read"), Some("write"), None] {
            damper.offer(&Arc::new(Event { tool: tool.map(Into::into), ..opened.clone() }), Moment::ZERO);
        }
        assert_eq!(damper.take_due(Moment::ZERO + GATHER).unwrap().kinds().len(), 3);
    }

    #[test]
    fn a_full_fleet_is_one_matter_whoever_is_refused() {
        let alerts = play([(0, "a", FleetFull), (10, "b", FleetFull), (20, "c", FleetFull)]);
        assert_eq!(alerts, [(3, vec![FleetFull]), (603, vec![FleetFull])]);
    }
}
