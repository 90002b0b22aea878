//! The commands that look back: `calls --finished`, `calls ID`, `incidents`, `uptime` and `report --replay`.

mod call_story;
pub mod calls;
pub mod incidents;
pub mod replay;
mod source;
mod timeline;
pub mod uptime;

use chrono::{DateTime, Utc};

pub use self::source::Source;
use crate::model::time::{TypedTime, stamp};
use crate::snapshot::{CommandError, Period};

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct PeriodArgs {
    /// From this time on: 90m (ago), 14:02, 2026-03-01, "2026-03-01 14:02" or RFC 3339
    #[arg(long, value_name = "TIME")]
    pub since: Option<TypedTime>,
    /// Up to this time
    #[arg(long, value_name = "TIME")]
    pub until: Option<TypedTime>,
}

impl PeriodArgs {
    pub fn resolve(self, now: DateTime<Utc>) -> Result<Period, CommandError> {
        let resolve =
            |time: Option<TypedTime>| time.map(|time| time.resolve(now)).transpose().map_err(CommandError::misuse);
        let period = Period { since: resolve(self.since)?, until: resolve(self.until)? };
        match period.since.zip(period.until) {
            Some((since, until)) if since > until => Err(CommandError::misuse(format!(
                "--since means {}, which is after --until, {}; give the dates too",
                stamp(since),
                stamp(until)
            ))),
            _ => Ok(period),
        }
    }

    /// Gives both ends of a period that is over. It ends now at the latest, and lasts `usual` if it has no start.
    fn resolve_past(
        self,
        now: DateTime<Utc>,
        usual: chrono::TimeDelta,
    ) -> Result<(DateTime<Utc>, DateTime<Utc>), CommandError> {
        let period = self.resolve(now)?;
        let until = period.until.map_or(now, |until| until.min(now));
        let since = period.since.unwrap_or(until - usual);
        if since > until { Err(in_the_future(since)) } else { Ok((since, until)) }
    }
}

pub fn in_the_future(at: DateTime<Utc>) -> CommandError {
    CommandError::failed(format!("{} is in the future; times are in UTC unless you give --local", stamp(at)))
}
