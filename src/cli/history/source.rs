//! Where a command reads the past: from the supervisor or, if none runs, from the owner's state folder.

use chrono::{DateTime, Utc};

use crate::cli::name::Name;
use crate::cli::{Context, output, wrong_reply};
use crate::control::{self, Client, Purpose};
use crate::model::time::{TypedTime, stamp};
use crate::snapshot::{
    Answer, CallFilter, CallPage, CallQuery, Command, CommandError, EventQuery, HistoryQuery, HistoryReply, Query,
    Reply, Seek, Snapshot,
};
use crate::store::Reader;

pub enum Source {
    Supervisor(Box<Client>),
    Stored(Box<Reader>),
}

impl Source {
    pub async fn open(context: &Context) -> anyhow::Result<Self> {
        Self::open_for(context, Purpose::Watch).await
    }

    pub async fn open_for(context: &Context, purpose: Purpose) -> anyhow::Result<Self> {
        let error = match Client::open(&context.target()?, purpose).await {
            Ok(client) => return Ok(Self::Supervisor(Box::new(client))),
            Err(error) => error,
        };
        if matches!(error, control::Error::Absent(_)) && !context.is_remote() && context.control_socket()?.ours {
            let database = context.state()?.database();
            if database.exists() {
                return Ok(Self::Stored(Box::new(Reader::open(&database, None)?)));
            }
        }
        Err(error.into())
    }

    /// There is nothing to follow without a supervisor.
    pub async fn open_to_follow(context: &Context, follows: bool) -> anyhow::Result<Self> {
        if follows {
            Ok(Self::Supervisor(Box::new(context.client(Purpose::Watch).await?)))
        } else {
            Self::open(context).await
        }
    }

    /// This is on the clock that the history is on, which may be another host's.
    pub fn now(&self) -> DateTime<Utc> {
        match self {
            Self::Supervisor(client) => client.snapshot().wall,
            Self::Stored(_) => Utc::now(),
        }
    }

    pub async fn ask(&mut self, command: impl Into<Command>) -> Answer {
        match self {
            Self::Supervisor(client) => client.ask(command).await,
            Self::Stored(reader) => reader.answer(command.into()),
        }
    }

    pub async fn history(&mut self, query: HistoryQuery) -> anyhow::Result<HistoryReply> {
        let Reply::History(reply) = self.ask(query).await? else { return Err(wrong_reply()) };
        Ok(reply)
    }

    /// Says on stderr if the answers will lack what happened lately, as they do while the disk is full.
    pub async fn warn_if_behind(&mut self) -> anyhow::Result<()> {
        if let HistoryReply::Calls(CallPage { warning: Some(warning), .. }) =
            self.history(HistoryQuery::Calls(CallQuery::default())).await?
        {
            output::note(format_args!("mcpwarden: {warning}"));
        }
        Ok(())
    }

    pub async fn seek(&mut self, seek: Seek) -> anyhow::Result<Option<Snapshot>> {
        let HistoryReply::Frame(frame) = self.history(HistoryQuery::Frame(seek)).await? else {
            return Err(wrong_reply());
        };
        Ok(frame.map(|frame| frame.snapshot))
    }

    /// If no supervisor ran at that time, the error says when one did.
    pub async fn snapshot_at(&mut self, time: TypedTime) -> anyhow::Result<Snapshot> {
        let at = time.resolve(self.now()).map_err(CommandError::misuse)?;
        anyhow::ensure!(at <= self.now(), super::in_the_future(at));
        if let Some(snapshot) = self.seek(Seek::At(at)).await? {
            return Ok(snapshot);
        }
        self.warn_if_behind().await?;
        let mut sentence = format!("no supervisor ran at {}, as far as the history tells", stamp(at));
        if let Some(before) = self.seek(Seek::AtOrBefore(at)).await? {
            sentence += &format!("; the last record before it is of {}", stamp(before.wall));
        }
        if let Some(after) = self.seek(Seek::AtOrAfter(at)).await? {
            sentence += &format!(
                "; the first record after it is of {}",
                stamp(after.wall + chrono::TimeDelta::milliseconds(999))
            );
        }
        Err(CommandError::failed(sentence).into())
    }

    /// Refuses a name that is neither in the config nor in the history, which outlives a server's removal.
    pub async fn ensure_known(&mut self, name: &Name) -> anyhow::Result<()> {
        let known = match self {
            Self::Supervisor(client) => name.known_server(client.snapshot()),
            Self::Stored(reader) => name.known_server(&reader.last_snapshot()?.unwrap_or_default()),
        };
        let Err(unknown) = known else { return Ok(()) };
        let server = Some(name.server().clone());
        let any_event = EventQuery { server: server.clone(), limit: 1, ..EventQuery::default() };
        if matches!(self.ask(Query::Events(any_event)).await?, Reply::Events(events) if !events.is_empty()) {
            return Ok(());
        }
        let any_call =
            CallQuery { filter: CallFilter { server, ..CallFilter::default() }, limit: 1, ..CallQuery::default() };
        match self.history(HistoryQuery::Calls(any_call)).await {
            Ok(HistoryReply::Calls(page)) if !page.calls.is_empty() => Ok(()),
            _ => Err(unknown.into()),
        }
    }
}
