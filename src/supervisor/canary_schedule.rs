//! Sends each running instance's canary when it is due.

use std::time::Duration;

use foldhash::HashMap;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::{CallKind, Handle};
use crate::config::Canary;
use crate::model::Moment;
use crate::policy::{CanaryTarget, InstanceId};
use crate::snapshot::{Event, EventKind};
use crate::sys::clock;

/// A canary that could not be sent is tried again after this, and new instances are looked for as often.
const RETRY: Duration = Duration::from_millis(250);

/// When one instance's canary is next to be sent.
#[derive(Debug)]
struct Schedule {
    canary: Canary,
    last: Last,
    has_warned: bool,
}

#[derive(Clone, Copy, Debug)]
enum Last {
    Never,
    InFlight,
    Passed(Moment),
    Failed(Moment),
    NotSent(Moment),
}

impl Schedule {
    fn due(&self, on_trial_since: Option<Moment>) -> Option<Moment> {
        let interval = self.canary.interval;
        Some(match (self.last, on_trial_since) {
            (Last::InFlight, _) => return None,
            // A breaker may need several good trials.
            (Last::Never, _) | (Last::Passed(_), Some(_)) => Moment::ZERO,
            // One that failed and left the breaker half-open would do so again.
            (Last::Failed(at) | Last::NotSent(at), Some(since)) if at < since => Moment::ZERO,
            (Last::Passed(at) | Last::Failed(at), _) => at + interval,
            (Last::NotSent(at), _) => at + RETRY,
        })
    }
}

impl Handle {
    pub(super) async fn keep_sending_canaries(self) {
        let half_opened = self.0.state.lock().half_opened.clone();
        let mut configs = self.reconfigured();
        let mut schedules = HashMap::default();
        let mut in_flight = FuturesUnordered::new();
        loop {
            let has_canaries = configs.borrow_and_update().servers.values().any(|server| server.canary.is_some());
            let (due, next) = self.due_canaries(&mut schedules, clock::now());
            in_flight.extend(due.into_iter().map(|(target, canary)| self.send_scheduled(target, canary)));
            tokio::select! {
                Some((id, last)) = in_flight.next() => {
                    schedules.entry(id).and_modify(|schedule| schedule.last = last);
                }
                () = half_opened.notified() => {}
                _ = configs.changed() => {}
                () = tokio::time::sleep(next - clock::now()), if has_canaries => {}
            }
        }
    }

    /// Gives the canaries to send now, and the time at which to look again.
    fn due_canaries(
        &self,
        schedules: &mut HashMap<InstanceId, Schedule>,
        now: Moment,
    ) -> (Vec<(CanaryTarget, Canary)>, Moment) {
        let targets = self.0.state.lock().policy.canary_targets();
        // The interval outlasts a restart, or a canary that crashes its server would spend the whole restart budget.
        let is_target = |id: &InstanceId| targets.binary_search_by_key(id, |target| target.id).is_ok();
        schedules.retain(|id, schedule| is_target(id) || schedule.due(None).is_none_or(|at| at > now));
        let mut due = Vec::new();
        let mut next = now + RETRY;
        for target in targets {
            let settings = self.settings(&target.key);
            let Some(canary) = settings.as_ref().and_then(|settings| settings.canary.as_ref()) else { continue };
            let new = || Schedule { canary: canary.clone(), last: Last::Never, has_warned: false };
            let schedule = schedules.entry(target.id).or_insert_with(new);
            if schedule.canary != *canary && !matches!(schedule.last, Last::InFlight) {
                *schedule = new();
            }
            match schedule.due(target.on_trial_since) {
                Some(at) if at <= now => {
                    self.warn_if_unlisted(&target, schedule);
                    schedule.last = Last::InFlight;
                    due.push((target, canary.clone()));
                }
                Some(at) => next = next.min(at),
                None => {}
            }
        }
        (due, next)
    }

    fn warn_if_unlisted(&self, target: &CanaryTarget, schedule: &mut Schedule) {
        let warning = self.unlisted_canary(&target.key, &schedule.canary);
        let had_warned = std::mem::replace(&mut schedule.has_warned, warning.is_some());
        if !had_warned && let Some(warning) = warning {
            self.record(Event::about(&target.key, EventKind::Warning, warning));
        }
    }

    async fn send_scheduled(&self, target: CanaryTarget, canary: Canary) -> (InstanceId, Last) {
        let last = match self.send_canary(&target.key, &canary, CallKind::Canary).await {
            Ok(Ok(_)) => Last::Passed,
            Ok(Err(_)) => Last::Failed,
            Err(_) => Last::NotSent,
        };
        (target.id, last(clock::now()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Moment {
        Moment::ZERO + Duration::from_secs(seconds)
    }

    fn due(last: Last, on_trial_since: Option<Moment>) -> Option<Moment> {
        let canary = Canary { interval: Duration::from_secs(300), ..Canary::default() };
        Schedule { canary, last, has_warned: false }.due(on_trial_since)
    }

    #[test]
    fn the_interval_runs_from_the_end_of_the_last_one_and_none_overlap() {
        assert_eq!(due(Last::Passed(at(10)), None), Some(at(310)));
        assert_eq!(due(Last::Failed(at(10)), None), Some(at(310)));
        assert_eq!(due(Last::InFlight, Some(at(20))), None);
    }

    #[test]
    fn a_half_open_breaker_gets_its_trials_at_once_but_no_storm_of_failing_ones() {
        assert_eq!(due(Last::Failed(at(10)), Some(at(20))), Some(Moment::ZERO));
        assert_eq!(due(Last::Passed(at(21)), Some(at(20))), Some(Moment::ZERO));
        assert_eq!(due(Last::Failed(at(21)), Some(at(20))), Some(at(321)));
        assert_eq!(due(Last::NotSent(at(21)), Some(at(20))), Some(at(21) + RETRY));
    }
}
