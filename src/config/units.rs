//! Reads and shows sizes, percentages and durations as the config file writes them.

use std::time::Duration;

pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    size.map(|size| size.0).map_err(|_| format!(r#"{text:?} is not a size; write it like "512MB" or "1.2GiB""#))
}

pub fn show_duration(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

/// Reads `"25%"` as 0.25. A percentage must be above 0 and at most 100.
pub fn parse_percentage(text: &str) -> Option<f64> {
    let percent: f64 = text.trim().strip_suffix('%')?.trim().parse().ok()?;
    (percent > 0.0 && percent <= 100.0).then_some(percent / 100.0)
}
