//! Keeps a flood of causes from becoming a flood of events.

use std::time::Duration;

use crate::snapshot::Moment;

/// When it last let something through.
#[derive(Clone, Copy, Debug, Default)]
pub struct Throttle(Option<Moment>);

impl Throttle {
    /// True the first time, and then whenever `gap` has passed since it was last true.
    pub fn admits(&mut self, now: Moment, gap: Duration) -> bool {
        let is_due = self.0.is_none_or(|last| now - last >= gap);
        if is_due {
            self.0 = Some(now);
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_held_back_does_not_put_off_the_next() {
        let (mut throttle, gap) = (Throttle::default(), Duration::from_secs(10));
        let admitted =
            [0, 0, 9, 10, 19, 20].map(|second| throttle.admits(Moment::ZERO + Duration::from_secs(second), gap));
        assert_eq!(admitted, [true, false, false, true, false, true]);
    }
}
