//! Times as people type them and read them.
//!
//! The process has one zone for both, which is UTC unless `--local` was given. JSON is always in UTC.

use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use chrono::{
    DateTime, Datelike, Days, FixedOffset, Local, MappedLocalTime, NaiveDate, NaiveDateTime, NaiveTime, SecondsFormat,
    TimeDelta, TimeZone, Utc,
};

use super::units::parse_duration;

const EXAMPLES: &str =
    "write it like 90m (ago), 14:02, 14:02:07, 2026-03-01, \"2026-03-01 14:02\" or 2026-03-01T14:02:07Z";

static IS_LOCAL: AtomicBool = AtomicBool::new(false);

pub fn use_local_zone() {
    IS_LOCAL.store(true, Ordering::Relaxed);
}

/// Gives a time in the zone that is shown.
pub fn shown(at: DateTime<Utc>) -> DateTime<FixedOffset> {
    if IS_LOCAL.load(Ordering::Relaxed) { at.with_timezone(&Local).fixed_offset() } else { at.fixed_offset() }
}

/// Gives RFC 3339 to the second, in the zone that is shown.
pub fn stamp(at: DateTime<Utc>) -> String {
    shown(at).to_rfc3339_opts(SecondsFormat::Secs, true)
}

/// Gives the time that is `length` after `at`, or `None` if the calendar does not reach that far.
pub fn after(at: DateTime<Utc>, length: Duration) -> Option<DateTime<Utc>> {
    at.checked_add_signed(TimeDelta::from_std(length).ok()?)
}

/// A time as it was typed. What it means may depend on the present, and on the zone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TypedTime {
    Ago(Duration),
    /// This is the latest such time that is past.
    OfDay(NaiveTime),
    WithoutZone(NaiveDateTime),
    Exact(DateTime<Utc>),
}

impl FromStr for TypedTime {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        let text = typed.split_whitespace().collect::<Vec<_>>().join(" ");
        if text.eq_ignore_ascii_case("now") {
            return Ok(Self::Ago(Duration::ZERO));
        }
        if let Some(time) = of_day(&text).map(Self::OfDay).or_else(|| with_date(&text.to_uppercase())) {
            return Ok(time);
        }
        let span = text.strip_suffix(" ago").unwrap_or(&text);
        parse_duration(span).map(Self::Ago).map_err(|problem| {
            // A mistake in a duration has a better explanation than that it is no time.
            let is_duration = span.ends_with('M') || humantime::parse_duration(span).is_ok();
            if is_duration {
                format!("{problem}, or {EXAMPLES}")
            } else {
                format!("{typed:?} is not a time; {EXAMPLES}")
            }
        })
    }
}

fn of_day(text: &str) -> Option<NaiveTime> {
    ["%H:%M", "%H:%M:%S%.f"].into_iter().find_map(|format| NaiveTime::parse_from_str(text, format).ok())
}

fn with_date(text: &str) -> Option<TypedTime> {
    let (date, rest) = NaiveDate::parse_and_remainder(text, "%Y-%m-%d").ok()?;
    if !(1970..=9999).contains(&date.year()) {
        return None;
    }
    if rest.is_empty() {
        return Some(TypedTime::WithoutZone(date.into()));
    }
    let time = rest.strip_prefix([' ', 'T'])?;
    if let Some(time) = of_day(time) {
        return Some(TypedTime::WithoutZone(date.and_time(time)));
    }
    let text = format!("{date} {time}");
    let exact =
        ["%F %H:%M:%S%.f %#z", "%F %H:%M %#z"].iter().find_map(|format| DateTime::parse_from_str(&text, format).ok());
    Some(TypedTime::Exact(exact?.to_utc()))
}

impl TypedTime {
    /// Fails for a local time that a change of the clocks skipped or repeated.
    pub fn resolve(self, now: DateTime<Utc>) -> Result<DateTime<Utc>, String> {
        if IS_LOCAL.load(Ordering::Relaxed) { self.resolve_in(now, &Local) } else { self.resolve_in(now, &Utc) }
    }

    fn resolve_in(self, now: DateTime<Utc>, zone: &impl TimeZone) -> Result<DateTime<Utc>, String> {
        match self {
            Self::Ago(span) => {
                let at = TimeDelta::from_std(span).ok().and_then(|span| now.checked_sub_signed(span));
                Ok(at.unwrap_or_default().max(DateTime::UNIX_EPOCH))
            }
            Self::OfDay(time) => {
                let today = now.with_timezone(zone).date_naive();
                let days = (0..3).filter_map(|ago| today.checked_sub_days(Days::new(ago)));
                let meanings = days.map(|day| zone.from_local_datetime(&day.and_time(time)));
                let times =
                    meanings.flat_map(|it| [it.clone().earliest(), it.latest()]).flatten().map(|at| at.to_utc());
                times.filter(|at| *at <= now).max().ok_or_else(|| format!("{time} has not been the time lately"))
            }
            Self::WithoutZone(time) => match zone.from_local_datetime(&time) {
                MappedLocalTime::Single(at) => Ok(at.to_utc()),
                MappedLocalTime::Ambiguous(one, other) => Err(format!(
                    "{time} came twice, since the clocks were put back; write {} or {}",
                    one.to_rfc3339(),
                    other.to_rfc3339()
                )),
                MappedLocalTime::None => Err(format!("there was no {time}, since the clocks were put forward")),
            },
            Self::Exact(at) => Ok(at),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(typed: &str, hours_east: i32) -> Result<String, String> {
        let (now, zone) = ("2026-03-02T10:00:00Z".parse().unwrap(), FixedOffset::east_opt(hours_east * 3600).unwrap());
        Ok(typed.parse::<TypedTime>()?.resolve_in(now, &zone)?.to_rfc3339_opts(SecondsFormat::AutoSi, true))
    }

    #[test]
    fn every_form_is_read_in_the_zone_that_is_shown() {
        for (typed, hours_east, expected) in [
            ("90m", 5, "2026-03-02T08:30:00Z"),
            (" 1h 30m  ago", 0, "2026-03-02T08:30:00Z"),
            ("9:59", 0, "2026-03-02T09:59:00Z"),
            ("10:00", 0, "2026-03-02T10:00:00Z"),
            ("14:02:07", 0, "2026-03-01T14:02:07Z"),
            ("14:02", 5, "2026-03-02T09:02:00Z"),
            ("23:30", -11, "2026-03-01T10:30:00Z"),
            ("2026-03-01", 1, "2026-02-28T23:00:00Z"),
            ("2026-03-01 14:02", 0, "2026-03-01T14:02:00Z"),
            ("2026-03-01T14:02:07", 2, "2026-03-01T12:02:07Z"),
            ("2026-03-01t14:02:07.250z", 2, "2026-03-01T14:02:07.250Z"),
            ("2026-03-01 14:02:07+05:30", 2, "2026-03-01T08:32:07Z"),
            ("2026-03-01T14:02Z", 2, "2026-03-01T14:02:00Z"),
        ] {
            assert_eq!(read(typed, hours_east).as_deref(), Ok(expected), "{typed}");
        }
    }

    #[test]
    fn a_time_that_cannot_be_read_gets_examples() {
        for typed in
            ["", "yesterday", "25:00", "90", "2026-02-30", "26-03-01", "01/03/2026", "2026-03-01 14", "3M", "99y"]
        {
            assert!(read(typed, 0).unwrap_err().contains("14:02:07, 2026-03-01"), "{typed}");
        }
    }
}
