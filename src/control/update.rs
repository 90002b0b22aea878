//! The difference between two snapshots. A connection's first is the difference from an empty one.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::model::{InstanceKey, Moment};
use crate::snapshot::{Event, Fleet, Identity, RECENT_EVENTS, Row, Snapshot};
use crate::sys::clock;

#[derive(Debug, Serialize, Deserialize)]
pub struct Update {
    now: Moment,
    wall: DateTime<Utc>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    supervisor: Option<Identity>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    fleet: Option<Fleet>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rows: Vec<Arc<Row>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    removed: Vec<InstanceKey>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<Arc<Event>>,
}

impl Update {
    /// An update carries the present time, since an idle supervisor's newest snapshot may be old and still true.
    pub fn between(old: &Snapshot, new: &Snapshot) -> Self {
        let unchanged = |row: &Arc<Row>| find(old, &row.key).is_some_and(|was| Arc::ptr_eq(was, row) || was == row);
        let last_sent = old.events.last().map(|event| event.seq);
        Self {
            now: clock::now(),
            wall: Utc::now(),
            supervisor: (old.supervisor != new.supervisor).then(|| new.supervisor.clone()),
            fleet: (old.fleet != new.fleet).then(|| new.fleet.clone()),
            rows: new.servers.iter().filter(|row| !unchanged(row)).cloned().collect(),
            removed: old.servers.iter().map(|row| &row.key).filter(|key| find(new, key).is_none()).cloned().collect(),
            events: new.events.iter().filter(|event| Some(event.seq) > last_sent).cloned().collect(),
        }
    }

    pub fn apply(self, snapshot: &mut Snapshot) {
        (snapshot.now, snapshot.wall) = (self.now, self.wall);
        if let Some(supervisor) = self.supervisor {
            snapshot.supervisor = supervisor;
        }
        if let Some(fleet) = self.fleet {
            snapshot.fleet = fleet;
        }
        if !self.rows.is_empty() || !self.removed.is_empty() {
            let old_then_new = snapshot.servers.drain(..).chain(self.rows);
            let mut rows: BTreeMap<_, _> = old_then_new.map(|row| (row.key.clone(), row)).collect();
            for key in &self.removed {
                rows.remove(key);
            }
            snapshot.servers.extend(rows.into_values());
        }
        snapshot.events.extend(self.events);
        snapshot.events.drain(..snapshot.events.len().saturating_sub(RECENT_EVENTS));
    }
}

fn find<'a>(snapshot: &'a Snapshot, key: &InstanceKey) -> Option<&'a Arc<Row>> {
    snapshot.servers.get(snapshot.servers.binary_search_by(|row| row.key.cmp(key)).ok()?)
}
