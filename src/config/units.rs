//! Sizes, shares and durations as the file spells them.

use std::time::Duration;

pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    size.map(|size| size.0).map_err(|_| format!(r#"{text:?} is not a size; write it like "512MB" or "1.2GiB""#))
}

pub fn show_duration(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

/// `"25%"` as 0.25, if it lies above 0 and at most at 100.
pub fn parse_percentage(text: &str) -> Option<f64> {
    let percent: f64 = text.trim().strip_suffix('%')?.trim().parse().ok()?;
    (percent > 0.0 && percent <= 100.0).then_some(percent / 100.0)
}
