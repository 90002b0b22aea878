//! Runs `incidents`.

use chrono::{DateTime, Utc};
use serde_json::{Value, json};

use super::{PeriodArgs, Source, timeline};
use crate::cli::name::Name;
use crate::cli::output::{self, Format};
use crate::cli::table::{self, Column};
use crate::cli::{Context, wrong_reply};
use crate::model::time::stamp;
use crate::model::units;
use crate::snapshot::{HistoryQuery, HistoryReply, Incident};

const MAX_LISTED: usize = 10_000;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print this incident's timeline, in Markdown
    #[arg(conflicts_with_all = ["since", "until", "server"])]
    id: Option<u64>,
    #[command(flatten)]
    period: PeriodArgs,
    /// Only those of this server
    #[arg(long, value_name = "NAME")]
    server: Option<Name>,
    #[command(flatten)]
    format: Format,
}

const COLUMNS: &[Column<Incident, DateTime<Utc>>] = &[
    ("ID", |incident, _| incident.id.to_string()),
    ("FROM", |incident, _| stamp(incident.from)),
    ("LASTED", |incident, now| {
        format!("{}{}", units::duration(incident.length(*now)), if incident.to.is_none() { " so far" } else { "" })
    }),
    ("SERVERS", |incident, _| timeline::server_names(incident)),
    ("CALLS", |incident, _| incident.calls.to_string()),
    ("AGENTS", |incident, _| incident.agents.len().to_string()),
    ("CAUSE", |incident, _| format!("{}{}", if incident.planned { "planned: " } else { "" }, incident.cause.summary)),
];

pub async fn run(args: Args, context: &Context) -> anyhow::Result<()> {
    let mut source = Source::open(context).await?;
    source.warn_if_behind().await?;
    if let Some(id) = args.id {
        let HistoryReply::Timeline(found) = source.history(HistoryQuery::Incident { id }).await? else {
            return Err(wrong_reply());
        };
        if args.format.json {
            return output::json(&as_json(&found.incident));
        }
        return output::lines(timeline::markdown(&found, source.now()));
    }
    if let Some(name) = &args.server {
        source.ensure_known(name).await?;
    }
    let (period, server) = (args.period.resolve(source.now())?, args.server.map(|name| name.server().clone()));
    let HistoryReply::Incidents(incidents) =
        source.history(HistoryQuery::Incidents { period, server, limit: MAX_LISTED }).await?
    else {
        return Err(wrong_reply());
    };
    if incidents.len() >= MAX_LISTED {
        output::note(format_args!("mcpwarden: these are the newest {MAX_LISTED}; --until reaches earlier ones"));
    }
    if args.format.json {
        incidents.iter().try_for_each(|incident| output::json(&as_json(incident)))
    } else if incidents.is_empty() {
        output::line("No incident is on record for that period.")
    } else {
        output::lines(table::render(COLUMNS, &incidents, &source.now()))
    }
}

fn as_json(incident: &Incident) -> Value {
    let agents: Value = incident.agents.iter().map(|(name, calls)| json!({"name": name, "calls": calls})).collect();
    json!({
        "id": incident.id,
        "from": incident.from,
        "to": incident.to,
        "servers": incident.servers,
        "cause": incident.cause,
        "planned": incident.planned,
        "calls": incident.calls,
        "agents": agents,
    })
}
