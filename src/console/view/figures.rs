//! Formats figures in five columns or fewer. A `-` means no data, never zero.

use std::time::Duration;

use chrono::{DateTime, Utc};
use ratatui::style::Style;

use super::pane::{StyledSpan, span};
use crate::console::hosts::Host;
use crate::console::theme::{BAD, FAINT, PLAIN, WARN};
use crate::model::InstanceKey;
use crate::model::time::shown;
use crate::snapshot::Traffic;

pub fn or_dash(figure: Option<String>) -> StyledSpan {
    figure.map_or_else(|| span("-", FAINT), |figure| span(figure, PLAIN))
}

/// Zero is faint, so that the eye finds the rest.
pub fn counter(number: u64, style: Style) -> StyledSpan {
    match number {
        0 => span("0", FAINT),
        1..10_000 => span(number.to_string(), style),
        10_000..10_000_000 => span(format!("{}k", number / 1000), style),
        _ => span(format!("{}M", number / 1_000_000), style),
    }
}

pub fn age(span: Duration) -> String {
    match span.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

pub fn countdown(span: Duration) -> String {
    age(span.saturating_add(Duration::from_nanos(999_999_999)))
}

pub fn latency(span: Duration) -> String {
    match span.as_micros() {
        micros @ ..9_950 => format!("{:.1}ms", micros as f64 / 1e3),
        micros @ ..999_500 => format!("{:.0}ms", micros as f64 / 1e3),
        ..99_950_000 => format!("{:.1}s", span.as_secs_f64()),
        _ => age(span),
    }
}

pub fn size(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mebibytes @ ..9.95 => format!("{mebibytes:.1}M"),
        mebibytes @ ..999.5 => format!("{mebibytes:.0}M"),
        mebibytes @ ..102_000.0 => format!("{:.1}G", mebibytes / 1024.0),
        mebibytes => format!("{:.0}G", mebibytes / 1024.0),
    }
}

/// One core is 100%. Ten cores and more are given as their number.
pub fn cpu(percent: u32) -> String {
    if percent < 1000 { format!("{percent}%") } else { format!("{}x", percent / 100) }
}

pub fn error_rate(traffic: &Traffic) -> StyledSpan {
    match traffic.error_percent() {
        None => or_dash(None),
        Some(0) => span("0%", FAINT),
        Some(percent @ ..10) => span(format!("{percent}%"), PLAIN),
        Some(percent @ ..50) => span(format!("{percent}%"), WARN),
        Some(percent) => span(format!("{percent}%"), BAD),
    }
}

/// Returns the last part of a workspace's path.
pub fn last_path_part(scope: &str) -> &str {
    scope.rsplit('/').find(|part| !part.is_empty()).unwrap_or(scope)
}

pub fn short_name(key: &InstanceKey) -> String {
    key.scope
        .as_ref()
        .map_or_else(|| key.server.to_string(), |scope| format!("{}@{}", key.server, last_path_part(&scope.shown())))
}

/// Gives `db on prod-1`, or `db` alone in a console on one supervisor.
pub fn name_on_host(key: &InstanceKey, host: &Host) -> String {
    host.name.as_ref().map_or_else(|| short_name(key), |name| format!("{} on {name}", short_name(key)))
}

pub fn day_and_time(at: DateTime<Utc>) -> String {
    shown(at).format("%b %d %H:%M").to_string()
}

/// Gives the time of day of something on a host's clock, or its date if it is over a day before the time on screen.
pub fn time_or_day(at: DateTime<Utc>, host: &Host) -> String {
    let format = if (host.snapshot.wall - at).num_days() == 0 { "%H:%M:%S" } else { "%b %d" };
    shown(host.our_time(at)).format(format).to_string()
}
