//! Turns the totals of a tree's CPU time into its recent share of a core.

use std::collections::VecDeque;
use std::time::Duration;

use crate::model::Moment;

/// The kernel counts CPU time in hundredths of a second, so a share over a shorter time would flicker.
const SHARE_WINDOW: Duration = Duration::from_secs(3);

/// The latest totals of one tree, oldest first.
#[derive(Default)]
pub struct RecentCpu(VecDeque<(Moment, Duration)>);

impl RecentCpu {
    /// Adds a total, and returns how much it has grown.
    pub fn add(&mut self, now: Moment, total: Duration) -> Duration {
        let growth = total.saturating_sub(self.0.back().map(|(_, last)| *last).unwrap_or_default());
        self.0.push_back((now, total));
        while self.0.get(1).is_some_and(|(at, _)| now - *at >= SHARE_WINDOW) {
            self.0.pop_front();
        }
        growth
    }

    /// One core is 100. There is no share until the totals span half a second.
    pub fn percent(&self) -> Option<u32> {
        let (from, first) = *self.0.front()?;
        let (to, last) = *self.0.back()?;
        let share = last.saturating_sub(first).div_duration_f64(to - from);
        (to - from >= Duration::from_millis(500)).then_some((share * 100.0).round() as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_share_is_over_the_last_three_seconds() {
        let mut recent = RecentCpu::default();
        let mut add = |second, total_ms| {
            let growth = recent.add(Moment::ZERO + Duration::from_secs(second), Duration::from_millis(total_ms));
            (growth.as_millis(), recent.percent())
        };
        assert_eq!(add(0, 400), (400, None));
        assert_eq!(add(1, 1900), (1500, Some(150)));
        assert_eq!(add(3, 1900), (0, Some(50)));
        assert_eq!(add(4, 1900), (0, Some(0)));
    }
}
