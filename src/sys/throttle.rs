//! Keeps a flood of causes from becoming a flood of events.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::Moment;

/// Lets one thing through at a time, with a gap after each.
#[derive(Clone, Copy, Debug, Default)]
pub struct Throttle(Option<Moment>);

impl Throttle {
    /// Gives true the first time, and then whenever `gap` has passed since it was last true.
    pub fn admits(&mut self, now: Moment, gap: Duration) -> bool {
        let is_due = self.0.is_none_or(|last| now - last >= gap);
        if is_due {
            self.0 = Some(now);
        }
        is_due
    }
}

/// Counts things within one second, and starts again from zero in the next.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    second_began: Moment,
    count: usize,
}

impl Tally {
    pub fn this_second(&self, now: Moment) -> usize {
        if self.has_lapsed(now) { 0 } else { self.count }
    }

    /// Adds to the count, and gives what it was before.
    pub fn add(&mut self, now: Moment, more: usize) -> usize {
        if self.has_lapsed(now) {
            *self = Self { second_began: now, count: 0 };
        }
        let before = self.count;
        self.count = before.saturating_add(more);
        before
    }

    fn has_lapsed(&self, now: Moment) -> bool {
        now - self.second_began >= Duration::from_secs(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tally_begins_again_after_its_second() {
        let (mut tally, at) = (Tally::default(), |millis| Moment::ZERO + Duration::from_millis(millis));
        assert_eq!([5000, 5999, 6000, 6500].map(|millis| tally.add(at(millis), 3)), [0, 3, 0, 3]);
        assert_eq!([6999, 7000].map(|millis| tally.this_second(at(millis))), [6, 0]);
    }

    #[test]
    fn what_is_held_back_does_not_put_off_the_next() {
        let (mut throttle, gap) = (Throttle::default(), Duration::from_secs(10));
        let admitted =
            [0, 0, 9, 10, 19, 20].map(|second| throttle.admits(Moment::ZERO + Duration::from_secs(second), gap));
        assert_eq!(admitted, [true, false, false, true, false, true]);
    }
}
