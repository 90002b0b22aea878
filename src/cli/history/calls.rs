//! Runs `calls`, which lists the calls in flight or the finished ones, or explains one.

use std::time::Duration;

use serde_json::{Value, json};

use super::{PeriodArgs, Source, call_story};
use crate::cli::name::Name;
use crate::cli::output::{self, Format, LinkReporter};
use crate::cli::table::{self, Column, or_dash};
use crate::cli::{Context, activity, wrong_reply};
use crate::control::{self, Client};
use crate::model::time::stamp;
use crate::model::units::{self, count};
use crate::model::{ErrorText, Text};
use crate::snapshot::{
    AgentTotals, Answer, CallFilter, CallPage, CallQuery, Command, CommandError, HistoryQuery, HistoryReply, PastCall,
    Reply,
};

const PAGE: usize = 1000;
const POLL_INTERVAL: Duration = Duration::from_millis(400);

#[derive(Debug, clap::Args)]
#[command(group(
    clap::ArgGroup::new("of_finished")
        .args(["failed", "server", "agent", "tool", "since", "until", "limit", "follow", "totals"])
        .multiple(true)
        .requires("finished")
))]
pub struct Args {
    /// Explain the finished call that has this ID
    #[arg(conflicts_with_all = ["finished", "of_finished"])]
    id: Option<u64>,
    /// List finished calls, oldest first
    #[arg(long)]
    finished: bool,
    /// Only those that did not succeed
    #[arg(long)]
    failed: bool,
    /// Only those to SERVER, or to SERVER@INSTANCE
    #[arg(long, value_name = "NAME")]
    server: Option<Name>,
    /// Only those of this agent
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only those of this tool
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    #[command(flatten)]
    period: PeriodArgs,
    /// Only the newest N [default: 1000, or all with --since]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    /// Keep printing calls as they end, across restarts of the supervisor
    #[arg(short, long, conflicts_with = "until")]
    follow: bool,
    /// Count each agent's calls instead, including those of a flood
    #[arg(long, conflicts_with_all = ["follow", "limit"])]
    totals: bool,
    #[command(flatten)]
    format: Format,
}

const TOTALS_COLUMNS: &[Column<AgentTotals, ()>] = &[
    ("AGENT", |agent, ()| agent.name.to_string()),
    ("CALLS", |agent, ()| agent.calls.to_string()),
    ("OK", |agent, ()| agent.ok.to_string()),
    ("FAILED", |agent, ()| agent.calls.saturating_sub(agent.ok).to_string()),
];

pub async fn run(args: Args, context: &Context) -> anyhow::Result<()> {
    if let Some(id) = args.id {
        return call_story::run(id, args.format, context).await;
    }
    if !args.finished {
        return activity::calls(args.format, context).await;
    }
    let mut source = Source::open_to_follow(context, args.follow).await?;
    if let Some(name) = &args.server {
        source.ensure_known(name).await?;
    }
    let filter = CallFilter {
        failed: args.failed,
        server: args.server.as_ref().map(|name| name.server().clone()),
        agent: args.agent.as_deref().map(Into::into),
        tool: args.tool.as_deref().map(Into::into),
        period: args.period.resolve(source.now())?,
    };
    if args.totals {
        return totals(filter, &args, &mut source).await;
    }
    let limit = args.limit.or(filter.period.since.is_none().then_some(PAGE));
    let mut listing = Listing { args, filter, seen: 0, printed: 0, counted_only: 0, warning: None };
    match limit {
        Some(limit) => listing.newest(limit, &mut source).await?,
        None => listing.catch_up(async |command| source.ask(command).await).await?,
    }
    listing.tell_what_is_missing();
    match source {
        Source::Supervisor(client) if listing.args.follow => return listing.follow(*client).await,
        _ if listing.printed == 0 && !listing.args.format.json => output::note("No finished call matches."),
        _ => {}
    }
    Ok(())
}

async fn totals(filter: CallFilter, args: &Args, source: &mut Source) -> anyhow::Result<()> {
    if args.server.as_ref().is_some_and(Name::is_of_instance) {
        anyhow::bail!(CommandError::misuse("--totals counts every instance of a server; name the server alone"));
    }
    let HistoryReply::Totals(agents) = source.history(HistoryQuery::Totals(filter)).await? else {
        return Err(wrong_reply());
    };
    if !args.format.json {
        return output::lines(table::render(TOTALS_COLUMNS, &agents, &()));
    }
    agents.iter().try_for_each(|AgentTotals { name, calls, ok }| {
        output::json(&json!({"agent": name, "calls": calls, "ok": ok, "failed": calls.saturating_sub(*ok)}))
    })
}

struct Listing {
    args: Args,
    filter: CallFilter,
    /// Every call up to this `seq` has been printed or passed over.
    seen: u64,
    printed: u64,
    counted_only: u64,
    warning: Option<Text>,
}

impl Listing {
    fn query(&self, after: Option<u64>, before: Option<u64>, limit: usize) -> Command {
        HistoryQuery::Calls(CallQuery { filter: self.filter.clone(), after, before, limit }).into()
    }

    fn page(&mut self, answer: Answer) -> anyhow::Result<CallPage> {
        let Reply::History(HistoryReply::Calls(page)) = answer? else { return Err(wrong_reply()) };
        self.counted_only += page.counted_only;
        if let Some(warning) = page.warning.as_ref().filter(|_| self.warning.is_none()) {
            output::note(format_args!("mcpwarden: {warning}"));
        }
        self.warning = page.warning.clone();
        Ok(page)
    }

    async fn newest(&mut self, limit: usize, source: &mut Source) -> anyhow::Result<()> {
        let (mut newest_first, mut before) = (Vec::new(), None);
        loop {
            let wanted = PAGE.min(limit - newest_first.len());
            let page = self.page(source.ask(self.query(None, before, wanted)).await)?;
            if before.is_none() {
                self.seen = page.last_seq;
            }
            let is_last = page.calls.len() < wanted;
            before = page.calls.first().map(|call| call.seq);
            newest_first.extend(page.calls.into_iter().rev().filter(|call| self.wants(call)));
            if is_last || newest_first.len() >= limit {
                return newest_first.iter().rev().try_for_each(|call| self.print(call));
            }
        }
    }

    async fn catch_up(&mut self, mut ask: impl AsyncFnMut(Command) -> Answer) -> anyhow::Result<()> {
        loop {
            let page = self.page(ask(self.query(Some(self.seen), None, PAGE)).await)?;
            page.calls.iter().try_for_each(|call| self.print(call))?;
            // A history that ends before what was seen has been replaced, and is numbered from the start again.
            self.seen = if page.last_seq < self.seen { 0 } else { page.last_seq };
            if page.calls.len() < PAGE {
                return Ok(());
            }
        }
    }

    async fn follow(mut self, client: Client) -> anyhow::Result<()> {
        let (snapshots, commander) = control::attach(client);
        let mut notes = LinkReporter::default();
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            notes.report_change(&snapshots.borrow());
            match self.catch_up(async |command| commander.ask(command).await).await {
                Err(error) if !error.is::<CommandError>() => return Err(error),
                _ => self.tell_what_is_missing(),
            }
        }
    }

    fn tell_what_is_missing(&mut self) {
        if self.counted_only > 0 {
            let calls = count(std::mem::take(&mut self.counted_only), "more call");
            output::note(format_args!(
                "mcpwarden: not listed: {calls} that came in a flood, of which only counts were kept; --totals includes them"
            ));
        }
    }

    fn wants(&self, call: &PastCall) -> bool {
        self.args.server.as_ref().is_none_or(|name| call.instance.as_ref().is_some_and(|key| name.matches(key)))
    }

    fn print(&mut self, call: &PastCall) -> anyhow::Result<()> {
        if !self.wants(call) {
            return Ok(());
        }
        self.printed += 1;
        if self.args.format.json { output::json(&as_json(call)) } else { output::line(describe(call)) }
    }
}

pub fn as_json(call: &PastCall) -> Value {
    let ms = |span: Duration| span.as_micros() as f64 / 1e3;
    json!({
        "id": call.id,
        "at": call.at,
        "server": call.instance.as_ref().map(|key| &key.server),
        "instance": call.instance.as_ref().and_then(|key| key.scope.as_ref()),
        "agent": call.agent,
        "method": call.method,
        "tool": call.tool,
        "outcome": call.outcome,
        "reason": call.reason,
        "code": call.code,
        "delivered": call.delivered,
        "waited_ms": ms(call.waited),
        "took_ms": ms(call.took),
        "error": call.error.as_ref().map(ErrorText::for_operator),
        "trace_id": call.trace_id,
    })
}

fn describe(call: &PastCall) -> String {
    let PastCall { id, agent, outcome, .. } = call;
    let (at, server, what) = (stamp(call.at), or_dash(call.instance.as_ref()), call.label());
    let took = units::duration(call.waited.saturating_add(call.took));
    let notes = [
        call.reason.filter(|reason| reason.as_str() != outcome.as_str()).map(|reason| reason.to_string()),
        call.code.map(|code| format!("code {code}")),
        call.error.as_ref().map(|error| error.for_operator().to_string()),
    ];
    let notes = notes.into_iter().flatten().collect::<Vec<_>>().join(": ");
    format!("{at}  {id}  {server:<14}  {agent:<14}  {what:<18}  {outcome:<9}  {took:>6}  {notes}").trim_end().into()
}
