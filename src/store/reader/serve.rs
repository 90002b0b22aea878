//! Makes a reader look like a supervisor, for a command or a console that has none.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::Reader;
use crate::model::Text;
use crate::snapshot::{Answer, Command, CommandError, Commander, Query, Reply, Request, Seek, Snapshot};
use crate::sys::blocking;

impl Reader {
    /// Answers the queries about the past, and refuses all else.
    pub fn answer(&self, command: Command) -> Answer {
        match command {
            Command::Query(Query::History(query)) => self.history(query).map(Reply::History),
            Command::Query(Query::Events(query)) => self.events(query).map(Reply::Events),
            Command::Query(_) => Err(CommandError::failed("that is not recorded; only a running supervisor knows it")),
            _ => Err(CommandError::failed("this is a recording, so nothing can be done here")),
        }
    }

    /// Gives the last moment that was recorded, unless nothing was.
    pub fn last_snapshot(&self) -> Result<Option<Snapshot>, CommandError> {
        let frame = self.seek(Seek::End).map_err(|error| self.failure(&error))?;
        Ok(frame.map(|frame| frame.snapshot))
    }

    /// Gives what a console needs. The snapshot is the last one recorded, and never changes. This needs a runtime.
    pub fn serve(self) -> Result<(watch::Receiver<Snapshot>, Commander), CommandError> {
        let empty = || CommandError::failed(format!("{} holds no time at which a supervisor ran", self.source));
        let (sender, snapshots) = watch::channel(self.last_snapshot()?.ok_or_else(empty)?);
        let (commander, mut requests) = Commander::channel(Text::default());
        let reader = Arc::new(Mutex::new(self));
        tokio::spawn(async move {
            // A console would take the end of the snapshots for the end of its supervisor.
            let _sender = sender;
            while let Some(Request { command, reply, .. }) = requests.recv().await {
                let reader = reader.clone();
                let _ = reply.send(blocking::run(move || reader.lock().answer(command)).await);
            }
        });
        Ok((snapshots, commander))
    }
}
