//! Remembers the last good start of each `npx` and `uvx` server, and the time that a `rollback` has pinned it to.
//!
//! A server's record is stored as it is, so its types may gain optional fields and nothing else.

use std::collections::BTreeMap;
use std::path::PathBuf;

use chrono::{DateTime, TimeDelta, Utc};
use serde::{Deserialize, Serialize};

use super::versions::Versions;
use crate::model::{ServerName, Text};
use crate::snapshot::RollbackOffer;

const VERSION: u32 = 1;
/// `uvx` caches an index for this long, so a good start can come after a broken upload.
const INDEX_CACHE_TIME: TimeDelta = TimeDelta::minutes(10);

#[derive(Default)]
pub struct KnownGood {
    records: BTreeMap<ServerName, Record>,
    /// This is how the packages of each server's last failed start differed from its good ones.
    differences: BTreeMap<ServerName, Text>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Record {
    version: u32,
    good: Option<GoodStart>,
    pin: Option<Pin>,
}

/// A start that became stable, with no pin in force.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GoodStart {
    pub at: DateTime<Utc>,
    /// This is the first good start that had the same versions.
    pub first_at: DateTime<Utc>,
    pub launch_digest: u32,
    /// These are `None` if they could not be seen.
    pub versions: Option<Versions>,
    pub folder: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pin {
    pub to: DateTime<Utc>,
    pub until: DateTime<Utc>,
}

impl GoodStart {
    /// Gives the time that `rollback` goes back to, unless it is told another.
    pub fn safe_time(&self) -> DateTime<Utc> {
        if self.versions.is_some() {
            self.first_at
        } else {
            self.at.checked_sub_signed(INDEX_CACHE_TIME).unwrap_or(self.at)
        }
    }
}

impl KnownGood {
    /// Takes in stored records. One that cannot be read, or is from a later release, is left out.
    pub fn load(&mut self, stored: impl IntoIterator<Item = (String, String)>) {
        for (server, json) in stored {
            let record = serde_json::from_str::<Record>(&json).ok().filter(|record| record.version == VERSION);
            self.records.extend(record.map(|record| (server.into(), record)));
        }
    }

    /// Gives a server's record as JSON, or `None` if there is nothing to store.
    pub fn stored(&self, server: &ServerName) -> Option<String> {
        serde_json::to_string(self.records.get(server)?).ok()
    }

    pub fn save(&self) -> Vec<(String, String)> {
        self.records.keys().filter_map(|server| Some((server.as_str().into(), self.stored(server)?))).collect()
    }

    pub fn good(&self, server: &ServerName) -> Option<&GoodStart> {
        self.records.get(server)?.good.as_ref()
    }

    pub fn pin(&self, server: &ServerName) -> Option<Pin> {
        self.records.get(server)?.pin
    }

    pub fn pins(&self) -> impl Iterator<Item = (&ServerName, Pin)> {
        self.records.iter().filter_map(|(server, record)| Some((server, record.pin?)))
    }

    fn record(&mut self, server: &ServerName) -> &mut Record {
        self.records.entry(server.clone()).or_insert(Record { version: VERSION, good: None, pin: None })
    }

    /// Gives the pin that it had.
    pub fn set_pin(&mut self, server: &ServerName, pin: Option<Pin>) -> Option<Pin> {
        std::mem::replace(&mut self.record(server).pin, pin)
    }

    pub fn add_good_start(&mut self, server: &ServerName, mut start: GoodStart) {
        self.differences.remove(server);
        let record = self.record(server);
        if let Some(earlier) = record.good.as_ref().filter(|earlier| earlier.versions == start.versions) {
            start.first_at = earlier.first_at.min(start.first_at);
        }
        record.good = Some(start);
    }

    pub fn set_differences(&mut self, server: &ServerName, differences: Option<String>) {
        self.differences.remove(server);
        self.differences.extend(differences.map(|text| (server.clone(), text.into())));
    }

    /// A server whose settings have changed since its good start has a likelier cause than its packages.
    pub fn offer(&self, server: &ServerName, launch_digest: u32) -> Option<RollbackOffer> {
        let good = self.good(server).filter(|good| good.launch_digest == launch_digest)?;
        let differences = self.differences.get(server).cloned();
        self.pin(server).is_none().then(|| RollbackOffer {
            to: good.safe_time(),
            last_good_start: good.at,
            differences,
        })
    }

    /// Forgets the servers that have no pin and are not wanted, and names them.
    pub fn retain(&mut self, is_wanted: impl Fn(&ServerName) -> bool) -> Vec<ServerName> {
        self.differences.retain(|server, _| is_wanted(server));
        let unwanted = self.records.extract_if(.., |server, record| record.pin.is_none() && !is_wanted(server));
        unwanted.map(|(server, _)| server).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(hour: u32) -> DateTime<Utc> {
        format!("2026-03-01T{hour:02}:00:00Z").parse().unwrap()
    }

    fn safe_time_after(starts: &[(u32, Option<&str>)]) -> DateTime<Utc> {
        let (mut known, server) = (KnownGood::default(), ServerName::new("time"));
        for &(hour, version) in starts {
            let versions = version.map(|version| [("mcp".into(), version.into())].into());
            let start = GoodStart { at: at(hour), first_at: at(hour), launch_digest: 7, versions, folder: None };
            known.add_good_start(&server, start);
        }
        known.offer(&server, 7).unwrap().to
    }

    #[test]
    fn the_time_is_the_first_good_start_of_the_last_good_versions() {
        assert_eq!(safe_time_after(&[(1, Some("1.8")), (2, Some("1.9")), (3, Some("1.9"))]), at(2));
    }

    #[test]
    fn with_no_versions_it_is_ten_minutes_before_the_last_good_start() {
        assert_eq!(safe_time_after(&[(1, Some("1.8")), (2, None), (3, None)]), at(3) - INDEX_CACHE_TIME);
    }

    #[test]
    fn a_record_of_the_first_version_is_read_and_offered_only_for_its_own_settings() {
        let (mut known, server) = (KnownGood::default(), ServerName::new("time"));
        known.load([("time".into(), include_str!("../../tests/fixtures/known-good-1.json").into())]);
        assert_eq!(known.offer(&server, 7), None, "it is pinned already");
        assert_eq!(known.set_pin(&server, None), Some(Pin { to: at(2), until: at(9) }));
        assert_eq!(known.offer(&server, 7).map(|offer| offer.to), Some(at(2)));
        assert_eq!(known.offer(&server, 8), None);
    }
}
