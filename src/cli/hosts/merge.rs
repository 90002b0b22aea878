//! Prints what several hosts answered as one result.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::capture::{Printed, Report};
use crate::cli::output;
use crate::cli::schema::SCHEMA;

/// Prints one object, in which each host's own stands under the command's name.
pub fn print_documents(command: &str, reports: &[Report]) -> anyhow::Result<()> {
    #[derive(Serialize)]
    struct Document<'a> {
        schema: u32,
        hosts: Vec<Host<'a>>,
    }
    #[derive(Serialize)]
    struct Host<'a> {
        name: &'a str,
        error: Option<String>,
        #[serde(flatten)]
        answer: std::collections::BTreeMap<&'a str, Option<&'a RawValue>>,
    }
    let mut hosts = Vec::new();
    for report in reports {
        let json = report.held.iter().find(|printed| matches!(printed, Printed::Json(_)));
        let answer = json.map(|json| serde_json::from_str(json.text())).transpose()?;
        let error = report.outcome.is_err().then(|| report.error_lines().join(" "));
        hosts.push(Host { name: &report.label.name, error, answer: [(command, answer)].into() });
    }
    output::json(&Document { schema: SCHEMA, hosts })?;
    reports.iter().try_for_each(print_notes)
}

/// Prints lines that have times in the order of those, and any others host by host.
pub fn print_lines(reports: &[Report]) -> anyhow::Result<()> {
    let Some(timeline) = in_order_of_time(reports) else { return reports.iter().try_for_each(print_host) };
    timeline.into_iter().try_for_each(|(_, report, printed)| printed.print(&report.label))?;
    reports.iter().try_for_each(print_notes)
}

fn print_host(report: &Report) -> anyhow::Result<()> {
    // A name before each line would spoil Markdown.
    if stdout_of(report).next().is_some_and(|first| first.text().starts_with("# ")) {
        output::line(format_args!("# Host {}\n", report.label.name))?;
        output::lines(stdout_of(report).map(Printed::text).chain([""]))?;
    } else {
        stdout_of(report).try_for_each(|printed| printed.print(&report.label))?;
    }
    print_notes(report)
}

fn print_notes(report: &Report) -> anyhow::Result<()> {
    let mut notes = report.held.iter().filter(|printed| matches!(printed, Printed::Note(_)));
    notes.try_for_each(|note| note.print(&report.label))?;
    report.error_lines().iter().try_for_each(|line| Printed::Note(line.to_string()).print(&report.label))
}

fn stdout_of(report: &Report) -> impl Iterator<Item = &Printed> {
    report.held.iter().filter(|printed| !matches!(printed, Printed::Note(_)))
}

/// Returns `None` unless every line has a time. Each host's lines keep their order, even if its clock stepped back.
fn in_order_of_time(reports: &[Report]) -> Option<Vec<(DateTime<Utc>, &Report, &Printed)>> {
    let mut timeline = Vec::new();
    for report in reports {
        let mut latest = DateTime::<Utc>::MIN_UTC;
        for printed in stdout_of(report) {
            latest = latest.max(time_of(printed)?);
            timeline.push((latest, report, printed));
        }
    }
    timeline.sort_by_key(|(at, ..)| *at);
    Some(timeline)
}

fn time_of(printed: &Printed) -> Option<DateTime<Utc>> {
    #[derive(Deserialize)]
    struct Times {
        at: Option<DateTime<Utc>>,
        from: Option<DateTime<Utc>>,
    }
    match printed {
        Printed::Json(text) => serde_json::from_str::<Times>(text).ok().and_then(|times| times.at.or(times.from)),
        _ => printed.text().split(' ').next()?.parse().ok(),
    }
}
