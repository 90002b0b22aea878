//! Runs `uptime`.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::{Value, json};

use super::{PeriodArgs, Source};
use crate::cli::output::{self, Format};
use crate::cli::schema::SCHEMA;
use crate::cli::table::{self, Column, or_dash};
use crate::cli::{Context, wrong_reply};
use crate::model::time::stamp;
use crate::model::units;
use crate::snapshot::{HistoryQuery, HistoryReply, Uptime};

const USUAL_PERIOD: TimeDelta = TimeDelta::days(7);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    period: PeriodArgs,
    #[command(flatten)]
    format: Format,
}

/// Each row is a server in the period, and in the one before if it was there.
const COLUMNS: &[Column<(Uptime, Option<Uptime>), ()>] = &[
    ("NAME", |(now, _), ()| now.name.to_string()),
    ("CALLS", |(now, _), ()| now.calls.to_string()),
    ("AVAILABILITY", |(now, _), ()| or_dash(now.availability().map(percent))),
    ("BEFORE", |(_, before), ()| or_dash(before.as_ref().and_then(Uptime::availability).map(percent))),
    ("BLOCKED", |(now, _), ()| length(now.blocked)),
    ("AT RISK", |(now, _), ()| length(now.at_risk)),
    ("HELD", |(now, _), ()| length(now.held)),
    ("UNKNOWN", |(now, _), ()| length(now.unknown)),
    ("INCIDENTS", |(now, _), ()| now.incidents.to_string()),
    ("BEFORE", |(_, before), ()| or_dash(before.as_ref().map(|before| before.incidents))),
];

/// This rounds down, so that one failure never reads as none.
fn percent(share: f64) -> String {
    format!("{}%", (share * 1e4 + 1e-9).floor() / 100.0)
}

fn length(span: Duration) -> String {
    if span.is_zero() { "0s".into() } else { units::duration(span) }
}

pub async fn run(args: Args, context: &Context) -> anyhow::Result<()> {
    let mut source = Source::open(context).await?;
    source.warn_if_behind().await?;
    let (since, until) = args.period.resolve_past(source.now(), USUAL_PERIOD)?;
    let servers = ask(&mut source, since, until).await?;
    if args.format.json {
        let servers: Value = servers.iter().map(as_json).collect();
        return output::json(&json!({"schema": SCHEMA, "since": since, "until": until, "servers": servers}));
    }
    if servers.is_empty() {
        return output::line("No server is on record for that period.");
    }
    let span = until - since;
    let mut earlier = ask(&mut source, since - span, since - TimeDelta::milliseconds(1)).await?;
    // A server of which nothing is known had no incidents that we know of, which is not the same as none.
    earlier.retain(|server| {
        server.calls > 0 || server.unknown + Duration::from_secs(1) < span.to_std().unwrap_or_default()
    });
    let with_earlier = |now: Uptime| {
        let before = earlier.iter().find(|before| before.name == now.name).cloned();
        (now, before)
    };
    let rows: Vec<_> = servers.into_iter().map(with_earlier).collect();
    let span = length(span.to_std().unwrap_or_default());
    output::line(format_args!("From {} to {}. BEFORE is the {span} before that.\n", stamp(since), stamp(until)))?;
    output::lines(table::render(COLUMNS, &rows, &()))
}

async fn ask(source: &mut Source, since: DateTime<Utc>, until: DateTime<Utc>) -> anyhow::Result<Vec<Uptime>> {
    let HistoryReply::Uptime(servers) = source.history(HistoryQuery::Uptime { since, until }).await? else {
        return Err(wrong_reply());
    };
    Ok(servers)
}

fn as_json(server: &Uptime) -> Value {
    let ms = |span: Duration| u64::try_from(span.as_millis()).unwrap_or(u64::MAX);
    json!({
        "name": server.name,
        "calls": server.calls,
        "ok": server.ok,
        "cancelled": server.cancelled,
        "availability": server.availability(),
        "blocked_ms": ms(server.blocked),
        "at_risk_ms": ms(server.at_risk),
        "held_ms": ms(server.held),
        "unknown_ms": ms(server.unknown),
        "incidents": server.incidents,
    })
}
