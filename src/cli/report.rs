//! Runs `report`, which gathers what a ticket needs. All of it was redacted before the supervisor kept it.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::history::{PeriodArgs, replay};
use super::output::{self, Format};
use super::schema::{self, SCHEMA};
use super::{Context, events, logs, status};
use crate::control::{Client, Purpose};
use crate::model::{Text, time};
use crate::snapshot::{Event, EventQuery, Health, LogLine, Query, Reply, Row, Snapshot};

const EVENTS: usize = 100;
const LOG_LINES: usize = 30;
/// This many instances get a section of their own, unhealthy ones first. The table still lists them all.
const SERVERS_IN_FULL: usize = 30;

#[derive(Debug, clap::Args)]
#[command(group(clap::ArgGroup::new("of_replay").args(["since", "until"]).multiple(true).requires("replay")))]
pub struct Args {
    /// Instead, write a period to this file for `mcpwarden replay`; by default the last hour
    #[arg(long, value_name = "FILE")]
    replay: Option<PathBuf>,
    #[command(flatten)]
    period: PeriodArgs,
    #[command(flatten)]
    format: Format,
}

struct Section<'a> {
    row: &'a Row,
    settings: Vec<(Text, Text)>,
    /// This is empty for a viewer, who may not read logs.
    log: Vec<LogLine>,
}

pub async fn run(Args { replay, period, format }: Args, context: &Context) -> anyhow::Result<()> {
    if let Some(path) = replay {
        return replay::write(&path, period, format, context).await;
    }
    let mut client = context.client(Purpose::Watch).await?;
    let mut snapshot = client.snapshot().clone();
    let mut events = events::page(client.ask(Query::Events(EventQuery { limit: EVENTS, ..Default::default() })).await)?;
    // A report is passed on, and the words of an error can quote an agent's data.
    snapshot.withhold_error_text();
    events.iter_mut().for_each(Event::withhold_error_text);
    let mut rows: Vec<&Row> = snapshot.servers.iter().map(AsRef::as_ref).collect();
    rows.sort_by_key(|row| row.health() == Health::Healthy);
    let mut sections = Vec::new();
    for row in rows.into_iter().take(SERVERS_IN_FULL) {
        sections.push(Section::gather(row, &mut client).await);
    }
    match format.json {
        true => output::json(&as_json(&snapshot, &sections, &events)),
        false => output::lines(as_markdown(&snapshot, &sections, &events)),
    }
}

impl<'a> Section<'a> {
    /// An instance may be gone by now, which must not spoil the report.
    async fn gather(row: &'a Row, client: &mut Client) -> Self {
        let settings = match client.ask(Query::Detail { target: row.key.clone() }).await {
            Ok(Reply::Detail(detail)) => detail.settings,
            _ => Vec::new(),
        };
        let log = logs::lines(client.ask(Query::Logs { target: row.key.clone(), after: None }).await);
        Self { row, settings, log: logs::newest(&log.unwrap_or_default(), LOG_LINES).to_vec() }
    }
}

fn as_json(snapshot: &Snapshot, sections: &[Section], events: &[Event]) -> Value {
    let detail = |Section { row, settings, log }: &Section| {
        let settings: Value = settings.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect();
        let log: Value = log.iter().map(schema::log_line).collect();
        json!({"name": row.key.server, "instance": row.key.scope, "settings": settings, "log": log})
    };
    json!({
        "schema": SCHEMA,
        "status": schema::status(snapshot, snapshot.servers.iter().map(AsRef::as_ref)),
        "details": sections.iter().map(detail).collect::<Value>(),
        "events": events,
    })
}

fn as_markdown(snapshot: &Snapshot, sections: &[Section], events: &[Event]) -> Vec<String> {
    let mut lines = vec![format!("# mcpwarden report, {}", time::stamp(snapshot.wall))];
    // Each block is indented rather than fenced, so that no text from a server can end it and become markup.
    let mut block = |title: &str, body: Vec<String>| {
        lines.extend([String::new(), format!("## {title}"), String::new()]);
        lines.extend(body.into_iter().map(|line| format!("    {line}").trim_end().to_owned()));
    };
    block("Status", status::overview(snapshot));
    block("Recent events", events.iter().map(events::describe).collect());
    for Section { row, settings, log } in sections {
        let mut body = status::describe_instance(row, snapshot);
        body.push("Settings".into());
        body.extend(settings.iter().map(|(key, value)| format!("  {key} = {value}")));
        body.extend((!log.is_empty()).then(|| "Log".into()));
        body.extend(log.iter().map(|line| format!("  {}", logs::describe(line))));
        block(&format!("Server {}", row.key.server), body);
    }
    lines
}
