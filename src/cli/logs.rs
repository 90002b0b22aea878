//! Runs `logs`.

use std::time::Duration;

use chrono::SecondsFormat;

use super::name::Name;
use super::output::{self, Format, LinkReporter};
use super::{Context, schema, wrong_reply};
use crate::control::{self, Client, Purpose};
use crate::model::{InstanceKey, time};
use crate::snapshot::{Answer, LogLine, Query, Reply};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// SERVER, or SERVER@INSTANCE
    name: Name,
    /// Keep printing lines as they come, across restarts of the supervisor
    #[arg(short, long)]
    follow: bool,
    /// Only the newest N lines
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: Args, context: &Context) -> anyhow::Result<()> {
    let mut client = context.client(Purpose::Watch).await?;
    let target = args.name.resolve(client.snapshot())?;
    let log = lines(client.ask(Query::Logs { target: target.clone(), after: None }).await)?;
    print(newest(&log, args.limit.unwrap_or(usize::MAX)), args.format)?;
    if args.follow {
        return follow(client, target, log.last().map(|line| line.seq), args.format).await;
    }
    if log.is_empty() {
        output::note(format_args!("{target} has logged nothing."));
    }
    Ok(())
}

async fn follow(client: Client, target: InstanceKey, mut after: Option<u64>, format: Format) -> anyhow::Result<()> {
    let mut started = client.snapshot().supervisor.started;
    let (snapshots, commander) = control::attach(client);
    let mut notes = LinkReporter::default();
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let snapshot = snapshots.borrow().clone();
        notes.report_change(&snapshot);
        // A supervisor that has restarted numbers its lines from the start again.
        if std::mem::replace(&mut started, snapshot.supervisor.started) != started {
            after = None;
        }
        match commander.ask(Query::Logs { target: target.clone(), after }).await {
            Err(failure) if !failure.misuse => continue,
            answer => {
                let log = lines(answer)?;
                print(&log, format)?;
                after = log.last().map(|line| line.seq).or(after);
            }
        }
    }
}

pub fn lines(answer: Answer) -> anyhow::Result<Vec<LogLine>> {
    let Reply::Logs(lines) = answer? else { return Err(wrong_reply()) };
    Ok(lines)
}

pub fn newest(log: &[LogLine], limit: usize) -> &[LogLine] {
    log.split_at(log.len().saturating_sub(limit)).1
}

fn print(log: &[LogLine], format: Format) -> anyhow::Result<()> {
    match format.json {
        true => log.iter().try_for_each(|line| output::json(&schema::log_line(line))),
        false => output::lines(log.iter().map(describe)),
    }
}

pub fn describe(line: &LogLine) -> String {
    format!("{}  {}", time::shown(line.at).to_rfc3339_opts(SecondsFormat::Millis, true), line.text)
}
