//! Runs `status`, which shows the fleet as a table or one server in sentences.

use super::history::Source;
use super::name::Name;
use super::output::{self, Format};
use super::table::{self, Column, or_dash};
use super::{Context, schema};
use crate::control::Purpose;
use crate::model::Moment;
use crate::model::time::{TypedTime, stamp};
use crate::model::units::{self, count};
use crate::snapshot::{BreakerState, Health, Row, Snapshot, Step, elapsed, explain, remaining};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// SERVER, or SERVER@INSTANCE
    name: Option<Name>,
    /// As it was at this time: 90m (ago), 14:02, 2026-03-01, "2026-03-01 14:02" or RFC 3339
    #[arg(long, value_name = "TIME")]
    at: Option<TypedTime>,
    /// Exit with status 1 if any server is blocked or at risk; a hold alone does not count
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    format: Format,
}

const COLUMNS: &[Column<Row, Moment>] = &[
    ("NAME", |row, _| row.key.to_string()),
    ("STATE", |row, _| row.state.to_string()),
    ("BREAKER", breaker),
    ("PID", |row, _| or_dash(row.pid)),
    ("RTT", |row, _| or_dash(row.keepalive.last_rtt.map(units::duration))),
    ("PROBE", |row, now| or_dash(row.when(Step::Probe).map(|at| remaining(at - *now)))),
    ("BUSY", |row, _| row.in_flight.to_string()),
    ("ERRORS", |row, _| or_dash(row.traffic.error_percent().map(|n| format!("{n}%")))),
    ("P95", |row, _| or_dash(row.traffic.agents_p95().map(units::duration))),
    ("MEMORY", |row, _| or_dash(row.memory_bytes.map(units::size))),
    ("RESTARTS", |row, _| row.restarts.to_string()),
    ("RECONNECTS", |row, _| row.reconnects.to_string()),
    ("CPU", |row, _| or_dash(row.cpu_percent.map(|percent| format!("{percent}%")))),
];

pub async fn run(args: Args, context: &Context) -> anyhow::Result<()> {
    let snapshot = &match args.at {
        Some(at) => Source::open(context).await?.snapshot_at(at).await?,
        None => context.client(Purpose::Watch).await?.snapshot().clone(),
    };
    if args.at.is_some() && !args.format.json {
        output::line(format_args!("As it was at {}:\n", stamp(snapshot.wall)))?;
    }
    let rows = match &args.name {
        Some(name) => name.rows(snapshot)?,
        None => snapshot.servers.iter().map(AsRef::as_ref).collect(),
    };
    let checked = if args.check { check(&rows) } else { Ok(()) };
    let rows = rows.into_iter();
    let printed = if args.format.json {
        output::json(&schema::status(snapshot, rows))
    } else if args.name.is_some() {
        let sharing = rows.clone().next().and_then(|row| snapshot.sharing(&row.key.server));
        let instances = rows.map(|row| describe_instance(row, snapshot).join("\n"));
        output::line(instances.chain(sharing.map(|sharing| sharing.to_string())).collect::<Vec<_>>().join("\n\n"))
    } else {
        output::lines(overview(snapshot))
    };
    checked.and(printed)
}

fn check(rows: &[&Row]) -> anyhow::Result<()> {
    let unwell = rows.iter().filter(|row| health_apart_from_holds(row) != Health::Healthy);
    let names: Vec<_> = unwell.map(|row| row.key.to_string()).collect();
    anyhow::ensure!(names.is_empty(), "blocked or at risk: {}", names.join(", "));
    Ok(())
}

/// A hold hides the state of the breaker beneath it, but only one that is not closed has a cause.
fn health_apart_from_holds(row: &Row) -> Health {
    let mut row = row.clone();
    if row.breaker.state == BreakerState::Held {
        row.breaker.state = if row.breaker.cause.is_some() { BreakerState::Open } else { BreakerState::Closed };
    }
    row.tool_breakers.retain(|(_, breaker)| breaker.state != BreakerState::Held);
    row.health()
}

pub fn overview(snapshot: &Snapshot) -> Vec<String> {
    let mut lines = heading(snapshot);
    lines.push(String::new());
    if snapshot.servers.is_empty() {
        lines.push("The config has no servers. `mcpwarden import` adds those of your clients.".into());
        return lines;
    }
    let rows = || snapshot.servers.iter().map(AsRef::<Row>::as_ref);
    lines.extend(table::render(COLUMNS, rows(), &snapshot.now));
    let problem = |row: &Row| {
        let explanation = explain(row, snapshot, snapshot.now);
        format!("{}: {}. {}", row.key, explanation.headline, explanation.why)
    };
    let problems: Vec<_> = rows().filter(|row| row.health() != Health::Healthy).map(problem).collect();
    if !problems.is_empty() {
        lines.push(String::new());
        lines.extend(problems);
        lines.push("`mcpwarden status NAME` says whom it hurts and what happens next.".into());
    }
    lines
}

fn heading(snapshot: &Snapshot) -> Vec<String> {
    let Snapshot { supervisor, fleet, .. } = snapshot;
    let uptime = elapsed(snapshot.now - supervisor.started);
    let at_cap = if fleet.running >= fleet.max_servers { " (at cap)" } else { "" };
    let budget = fleet.max_memory_bytes.map(|budget| format!(" of {}", units::size(budget))).unwrap_or_default();
    let mut facts = vec![
        format!("{} of {} running{at_cap}", fleet.running, fleet.max_servers),
        format!("memory {}{budget}", units::size(fleet.memory_bytes)),
        format!("{} in flight", count(fleet.in_flight, "call")),
        format!("{} queued", fleet.queue.len()),
    ];
    facts.extend(fleet.next_out.as_ref().map(|key| format!("next out: {key}")));
    let mut lines = vec![
        format!(
            "mcpwarden {} on {}, pid {}, up {uptime}, generation {}",
            supervisor.version, supervisor.host, supervisor.pid, supervisor.generation
        ),
        format!("Fleet: {}", facts.join(", ")),
    ];
    if let Some(upgrade) = &fleet.upgrade {
        let waited = elapsed(snapshot.now - upgrade.since);
        lines.push(format!("Upgrade: begun by {} {waited} ago; {}", upgrade.by, upgrade.describe()));
    }
    if !fleet.queue.is_empty() {
        lines.push(format!("Queue: {}", fleet.queue.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")));
    }
    lines
}

/// Describes one instance, with a line of facts and then the same explanation that the console gives.
pub fn describe_instance(row: &Row, snapshot: &Snapshot) -> Vec<String> {
    let now = snapshot.now;
    let explanation = explain(row, snapshot, now);
    let facts = [
        Some(row.state.to_string()),
        Some(format!("breaker {}", breaker(row, &now))),
        row.server_version.as_ref().map(|version| format!("version {version}")),
        row.transport.as_ref().map(ToString::to_string),
        row.protocol.as_ref().map(|revision| format!("MCP {revision}")),
        row.pid.map(|pid| format!("pid {pid}")),
        row.started.map(|started| format!("up {}", elapsed(now - started))),
        row.memory_bytes.map(units::size),
        row.cpu_percent.map(|percent| format!("CPU {percent}%")),
        row.pinned.then(|| "pinned".into()),
        Some(format!("{} in flight", row.in_flight)),
        Some(count(row.restarts, "restart")),
        Some(count(row.reconnects, "reconnect")),
    ];
    let facts = ("STATE", facts.into_iter().flatten().collect::<Vec<_>>().join(", "));
    let labelled = [facts].into_iter().chain(explanation.lines()).map(|(label, text)| format!("  {label:<8}{text}"));
    [format!("{}: {}", row.key, explanation.headline)].into_iter().chain(labelled).collect()
}

fn breaker(row: &Row, now: &Moment) -> String {
    match (row.breaker.state, row.breaker.until) {
        (state @ (BreakerState::Open | BreakerState::Held), Some(end)) => format!("{state} {}", remaining(end - *now)),
        (state, _) => state.to_string(),
    }
}
