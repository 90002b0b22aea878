//! Reads the `[agents.NAME]` tables.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::entry::Entry;
use super::shape::{Map, Scalar, Section, Setting, Shape, read_section};
use super::units::show_duration;
use crate::model::units::parse_duration;

/// The table with this name is for every agent that has none of its own.
const EVERY_OTHER: &str = "*";
const MAX_CALLS: u32 = 1_000_000_000;
const WANTED: &str = r#"a number of calls and a time, such as "600/min", "10/s" or "100/5m""#;

/// What one agent may do, over all servers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AgentLimits {
    pub max_in_flight: Option<usize>,
    pub rate: Option<CallRate>,
    pub stop_loops: bool,
}

impl AgentLimits {
    /// An agent's own table replaces `"*"` as a whole, so an empty one frees it from all limits.
    pub fn of(agent: &str, tables: &BTreeMap<String, Self>) -> Self {
        tables.get(agent).or_else(|| tables.get(EVERY_OTHER)).copied().unwrap_or_default()
    }
}

/// So many calls may be made at once, and they come back evenly over the period.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CallRate {
    pub calls: u32,
    pub period: Duration,
}

impl CallRate {
    /// One more call may be made each time that this has passed.
    pub fn interval(self) -> Duration {
        self.period / self.calls.max(1)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let unreadable = || format!("expected {WANTED}, but found {text:?}");
        let (calls, period) = text.split_once('/').or_else(|| text.split_once(" per ")).ok_or_else(unreadable)?;
        let calls: u64 = calls.trim().parse().map_err(|_| unreadable())?;
        let period = period.trim();
        let one = if period.starts_with(|first: char| first.is_ascii_digit()) { "" } else { "1" };
        let period = parse_duration(&format!("{one}{period}")).map_err(|_| unreadable())?;
        match u32::try_from(calls) {
            Ok(0) => Err("must allow at least 1 call; `mcpwarden trip --agent` refuses all of an agent's calls".into()),
            _ if period.is_zero() => Err(unreadable()),
            Ok(calls @ ..=MAX_CALLS) => Ok(Self { calls, period }),
            _ => Err(format!("must allow at most {MAX_CALLS} calls; remove it to have no limit")),
        }
    }
}

impl fmt::Display for CallRate {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match show_duration(self.period).as_str() {
            "1s" => write!(formatter, "{}/s", self.calls),
            "1m" => write!(formatter, "{}/min", self.calls),
            "1h" => write!(formatter, "{}/h", self.calls),
            period => write!(formatter, "{}/{period}", self.calls),
        }
    }
}

impl Scalar for CallRate {
    type Value = Self;

    fn parse(entry: &Entry) -> Result<Self, String> {
        Self::parse(entry.item().as_str().ok_or_else(|| entry.expected(WANTED))?)
    }

    fn show(rate: &Self) -> String {
        rate.to_string()
    }
}

/// This is the `[agents]` table, which holds a table for each name.
pub struct AgentTables;

impl Shape for AgentTables {
    type Value = BTreeMap<String, AgentLimits>;

    fn read(tables: &mut Self::Value, entry: &Entry) {
        for child in entry.children() {
            let name = child.name();
            if child.item().is_value() && !child.item().is_table_like() {
                child.reject(r#"limits belong under [agents.NAME], or under [agents."*"] for every agent"#);
            } else if name.is_empty() || name != EVERY_OTHER && name.contains('*') {
                // A pattern would silently limit nobody.
                child.reject(r#"give one agent's exact name, or "*" for every agent that has no table of its own"#);
            } else {
                read_section(tables.entry(name.into()).or_default(), &child);
            }
        }
    }

    fn list(tables: &Self::Value, key: String, settings: &mut Vec<Setting>) {
        Map::<Section<AgentLimits>>::list(tables, key, settings);
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn limits(text: &str, agent: &str) -> Result<AgentLimits, String> {
        let config = crate::config::parse(text, Path::new("/config.toml")).map_err(|error| error.to_string())?;
        Ok(AgentLimits::of(agent, &config.agents))
    }

    #[test]
    fn a_rate_is_read_as_people_write_it() {
        for text in ["600/min", "600 / minute", "600/m", "600/MIN", "600 per minute", "600/60s", " 600/1min "] {
            assert_eq!(CallRate::parse(text).map(|rate| rate.to_string()), Ok("600/min".into()), "{text}");
        }
        for text in ["10/s", "10/sec", "10/second", "10/hour", "10/day", "10/5m"] {
            let rate = CallRate::parse(text).unwrap();
            assert_eq!(CallRate::parse(&rate.to_string()), Ok(rate), "{text}");
        }
    }

    #[test]
    fn a_limit_of_zero_or_an_unreadable_rate_is_a_mistake_with_its_line() {
        let rates = ["0/min", "600", "fast", "/min", "5/", "5/0s", "-1/s", "1.5/s", "5/fortnight", "99999999999/s"];
        let lines = rates.map(|rate| format!("rate = '{rate}'"));
        for line in lines.iter().map(String::as_str).chain(["rate = 600", "max_in_flight = 0", "stop_loop = true"]) {
            let mistake = limits(&format!("\n[agents.batch]\n{line}"), "batch").unwrap_err();
            assert!(mistake.contains(":3") && mistake.contains("agents.batch."), "{mistake}");
        }
        assert!(limits("[agents.'batch-*']", "batch").unwrap_err().contains("exact name"));
        assert!(limits("[agents]\nrate = '1/s'", "batch").unwrap_err().contains("[agents.NAME]"));
    }

    #[test]
    fn an_agents_own_table_replaces_the_one_for_all_others() {
        let text = "[agents.'*']\nmax_in_flight = 2\n[agents.trusted]";
        assert_eq!(limits(text, "anyone").unwrap().max_in_flight, Some(2));
        assert_eq!(limits(text, "trusted").unwrap(), AgentLimits::default());
    }
}
