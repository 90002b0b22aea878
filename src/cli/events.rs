//! Runs `events`.

use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::history::{PeriodArgs, Source};
use super::name::Name;
use super::output::{self, Format, LinkReporter};
use super::{Context, wrong_reply};
use crate::control::{self, Client};
use crate::model::Text;
use crate::model::time::stamp;
use crate::snapshot::{Answer, Command, CommandError, Event, EventKind, EventQuery, Period, Query, Reply};

const PAGE: usize = 1000;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Keep printing events as they happen, across restarts of the supervisor
    #[arg(short, long, conflicts_with = "until")]
    follow: bool,
    #[command(flatten)]
    period: PeriodArgs,
    /// Only those of SERVER, or of SERVER@INSTANCE
    #[arg(long, value_name = "NAME")]
    server: Option<Name>,
    /// Only those of this kind, such as evicted; may be repeated
    #[arg(long, value_parser = kinds(), hide_possible_values = true)]
    kind: Vec<EventKind>,
    /// Only the newest N [default: 1000, or all with --since]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    format: Format,
}

fn kinds() -> impl TypedValueParser<Value = EventKind> {
    let words = EventKind::ALL.iter().filter(|kind| **kind != EventKind::Other).map(|kind| kind.as_str());
    PossibleValuesParser::new(words).try_map(|word| serde_json::from_value(word.into()))
}

pub async fn run(args: Args, context: &Context) -> anyhow::Result<()> {
    let mut source = Source::open_to_follow(context, args.follow).await?;
    if let Some(name) = &args.server {
        source.ensure_known(name).await?;
    }
    let query = args.query(args.period.resolve(source.now())?);
    let limit = args.limit.or(query.since.is_none().then_some(PAGE));
    let published = match &source {
        Source::Supervisor(client) => client.snapshot().events.last().map_or(0, |event| event.seq),
        Source::Stored(_) => 0,
    };
    let mut printer = Printer { query, seen: 0, args };
    match limit {
        Some(limit) => printer.newest(limit, &mut source).await?,
        None => printer.catch_up(async |command| source.ask(command).await).await?,
    }
    printer.seen = printer.seen.max(published);
    match source {
        Source::Supervisor(client) if printer.args.follow => printer.follow(*client).await,
        _ => Ok(()),
    }
}

impl Args {
    fn query(&self, Period { since, until }: Period) -> EventQuery {
        let server = self.server.as_ref().map(|name| name.server().clone());
        let query = EventQuery { server, since, until, limit: PAGE, ..EventQuery::default() };
        match self.kind[..] {
            // A supervisor of the first release understands one kind.
            [kind] => EventQuery { kind: Some(kind), ..query },
            _ => EventQuery { kinds: self.kind.clone(), ..query },
        }
    }
}

struct Printer {
    args: Args,
    query: EventQuery,
    /// Every event up to this number has been printed or skipped.
    seen: u64,
}

impl Printer {
    async fn newest(&mut self, limit: usize, source: &mut Source) -> anyhow::Result<()> {
        let mut newest_first = Vec::new();
        let mut before = None;
        while newest_first.len() < limit {
            let page = page(source.ask(Query::Events(EventQuery { before, ..self.query.clone() })).await)?;
            let is_last = page.len() < PAGE;
            before = page.first().map(|event| event.seq);
            newest_first.extend(page.into_iter().rev().filter(|event| self.wants(event)));
            if is_last {
                break;
            }
        }
        newest_first.iter().take(limit).rev().try_for_each(|event| self.print(event))
    }

    async fn catch_up(&mut self, mut ask: impl AsyncFnMut(Command) -> Answer) -> anyhow::Result<()> {
        loop {
            let page =
                page(ask(Query::Events(EventQuery { after: Some(self.seen), ..self.query.clone() }).into()).await)?;
            page.iter().try_for_each(|event| self.print(event))?;
            if page.len() < PAGE {
                return Ok(());
            }
        }
    }

    /// A snapshot holds only the latest events. It therefore serves only as a sign of new ones, which are read from the
    /// history.
    async fn follow(mut self, client: Client) -> anyhow::Result<()> {
        let (mut snapshots, commander) = control::attach(client);
        let mut notes = LinkReporter::default();
        let mut caught_up_to = self.seen;
        while snapshots.changed().await.is_ok() {
            let snapshot = snapshots.borrow_and_update().clone();
            let newest = snapshot.events.last().map_or(0, |event| event.seq);
            if notes.report_change(&snapshot) && newest < caught_up_to {
                // The supervisor has lost its history, so its events are numbered from the start again.
                self.seen = 0;
            }
            if snapshot.attachment.lost.is_none() && newest != caught_up_to {
                match self.catch_up(async |command| commander.ask(command).await).await {
                    Ok(()) => caught_up_to = newest,
                    Err(error) if error.is::<CommandError>() => continue,
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }

    fn wants(&self, event: &Event) -> bool {
        let Some(name) = &self.args.server else { return true };
        event.subject().is_some_and(|key| name.matches(&key))
    }

    fn print(&mut self, event: &Event) -> anyhow::Result<()> {
        self.seen = event.seq;
        match (self.wants(event), self.args.format.json) {
            (false, _) => Ok(()),
            (true, true) => output::json(event),
            (true, false) => output::line(describe(event)),
        }
    }
}

pub fn page(answer: Answer) -> anyhow::Result<Vec<Event>> {
    let Reply::Events(events) = answer? else { return Err(wrong_reply()) };
    Ok(events)
}

pub fn describe(event: &Event) -> String {
    let kind = event.kind;
    let message = event.message.in_full();
    // The reason and the operator are added only if the message does not already name them.
    let note_if_missing = |label, word: &Option<Text>| {
        word.as_deref().filter(|word| !message.contains(*word)).map(|word: &str| format!(" [{label}: {word}]"))
    };
    let notes: String =
        [note_if_missing("reason", &event.reason), note_if_missing("by", &event.by)].into_iter().flatten().collect();
    let at = stamp(event.at);
    let about = super::table::or_dash(event.subject());
    let diagnosis = event.diagnosis.as_ref().map(|it| format!(" [diagnosis: {}]", it.message)).unwrap_or_default();
    let error = event.error.as_ref().map(|error| format!(" [error: {}]", error.words())).unwrap_or_default();
    format!("{at}  {about:<14}  {kind:<18}  {message}{notes}{diagnosis}{error}")
}
