//! Shows the recorder each snapshot, and answers questions about the past.

use tokio::sync::Semaphore;

use super::Handle;
use super::state::State;
use crate::snapshot::{CommandError, HistoryQuery, HistoryReply, Row, Snapshot};
use crate::store::{Live, Reader};
use crate::sys::blocking;

/// Further questions wait for their turn, so that searches cannot take every core or much memory.
static READERS: Semaphore = Semaphore::const_new(2);

impl Handle {
    pub(super) fn record_snapshot(&self, state: &mut State, snapshot: &Snapshot) {
        let State { recorder, policy, resources, .. } = state;
        // An instance whose name is redacted cannot be found by its row, which has only the last few lines.
        let logs = |row: &Row, after: u64, limit: usize| match policy.id(&row.key).and_then(|id| resources.get(&id)) {
            Some(resources) => resources.log.tail(after, limit),
            None => row.log_tail.iter().filter(|line| line.seq > after).take(limit).cloned().collect(),
        };
        self.0.store.add_records(recorder.observe(snapshot, &logs));
    }

    /// Hands the store all that has happened up to now, which also shows that we still ran.
    pub(super) fn checkpoint(&self) {
        self.publish();
        let records = self.0.state.lock().recorder.checkpoint();
        self.0.store.add_records(records);
    }

    pub(super) async fn answer_history(&self, query: HistoryQuery) -> Result<HistoryReply, CommandError> {
        let _turn = READERS.acquire().await;
        self.publish();
        let live = {
            let recorder = &self.0.state.lock().recorder;
            let is_chart = matches!(query, HistoryQuery::Chart { .. });
            Live { run: recorder.run(), recent_usage: if is_chart { recorder.recent_usage() } else { Vec::new() } }
        };
        let unsaved = self.0.store.flush().await.err();
        let path = self.0.state_dir.database();
        // What was not written is unknown, so the last record must not pass for the present.
        let live = unsaved.is_none().then_some(live);
        let mut reply = blocking::run(move || Reader::open(&path, live)?.history(query)).await?;
        if let HistoryReply::Calls(page) = &mut reply {
            page.warning =
                unsaved.map(|problem| format!("what happened lately is not in the history yet: {problem}").into());
            let recorder = &self.0.state.lock().recorder;
            page.calls
                .iter_mut()
                .filter(|call| call.error.is_none())
                .for_each(|call| call.error = recorder.error_of(call.id));
        }
        Ok(reply)
    }
}
