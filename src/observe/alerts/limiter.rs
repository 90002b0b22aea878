//! Decides which events make an alert, and when. It has no clock and does no I/O.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::alert::Alert;
use super::news::News;
use super::trouble::Meaning;
use crate::model::{Moment, ServerName};
use crate::snapshot::saved::SavedEvent;
use crate::snapshot::{Event, Row};

/// Events within this time of the first share its alert.
const GATHER_TIME: Duration = Duration::from_secs(3);
const VERSION: u32 = 1;

#[derive(Default)]
pub struct AlertLimiter {
    servers: BTreeMap<ServerName, News>,
}

/// The stored form of what has been told, which may only gain `#[serde(default)]` fields.
#[derive(Serialize, Deserialize)]
pub struct SavedAlerts {
    version: u32,
    servers: BTreeMap<String, SavedNews>,
}

#[derive(Serialize, Deserialize)]
struct SavedNews {
    told: Vec<SavedEvent>,
    was_end_sent_last: bool,
}

impl AlertLimiter {
    /// Returns false if the event means nothing for alerts.
    pub fn offer(&mut self, event: &Arc<Event>, now: Moment) -> bool {
        let (Some(server), Some(meaning)) = (&event.server, Meaning::of(event)) else { return false };
        self.servers.entry(server.clone()).or_default().offer(event, meaning, now);
        true
    }

    pub fn deadline(&self) -> Option<Moment> {
        self.servers.values().filter_map(News::due).min().map(|due| due + GATHER_TIME)
    }

    pub fn take_due(&mut self, now: Moment) -> Option<Alert> {
        if self.deadline()? > now { None } else { self.take(now) }
    }

    /// Takes all that is gathered or withheld, for a supervisor that is about to end.
    pub fn take_all(&mut self) -> Option<Alert> {
        self.take(Moment::ZERO + Duration::MAX)
    }

    /// Lists the troubles that have been sent, and whose ends have not.
    pub fn told(&self) -> Vec<Arc<Event>> {
        self.servers.values().flat_map(|news| news.told.iter().cloned()).collect()
    }

    /// Gives the ends that nothing else will record, and forgets the servers that are gone.
    pub fn compare_with(&mut self, rows: &[Arc<Row>]) -> Vec<Event> {
        self.servers.retain(|name, news| !news.is_settled() || rows.iter().any(|row| row.key.server == *name));
        self.servers.values_mut().flat_map(|news| news.overdue_ends(rows)).collect()
    }

    pub fn save(&self) -> SavedAlerts {
        let save = |(name, news): (&ServerName, &News)| {
            let told = news.told.iter().map(|event| SavedEvent::from(&**event)).collect();
            (name.as_str().to_owned(), SavedNews { told, was_end_sent_last: news.was_end_sent_last })
        };
        let worth_saving = self.servers.iter().filter(|(_, news)| news.was_end_sent_last || !news.told.is_empty());
        SavedAlerts { version: VERSION, servers: worth_saving.map(save).collect() }
    }

    pub fn restore(saved: SavedAlerts) -> Self {
        if saved.version != VERSION {
            return Self::default();
        }
        let restore = |(name, news): (String, SavedNews)| {
            let told = news.told.into_iter().map(|event| Arc::new(event.into())).collect();
            (name.into(), News::inherit(told, news.was_end_sent_last))
        };
        Self { servers: saved.servers.into_iter().map(restore).collect() }
    }

    fn take(&mut self, now: Moment) -> Option<Alert> {
        let mut alert = Alert::default();
        for news in self.servers.values_mut().filter(|news| news.due().is_some_and(|due| due <= now)) {
            news.tell(now, &mut alert);
        }
        (!alert.items.is_empty()).then_some(alert)
    }
}
