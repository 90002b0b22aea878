//! Durations and sizes as people type them.

use std::time::Duration;

/// Keeps every deadline far from overflow.
const MAX_DURATION: Duration = Duration::from_secs(3650 * 86400);

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    match humantime::parse_duration(&text.to_lowercase()) {
        // Lowered, it would silently mean minutes, and as it stands months.
        _ if text.ends_with('M') => Err(format!("{text:?} could be minutes or months; write m for minutes")),
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err(format!("{text:?} is longer than ten years")),
        Err(_) if text.parse::<u64>().is_ok() => {
            Err(format!(r#"{text} needs a unit, such as "{text}s" or "{text}ms""#))
        }
        Err(_) => Err(format!(r#"{text:?} is not a duration; write it like "90s", "1m30s" or "500ms""#)),
    }
}

pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<bytesize::ByteSize>();
    size.map(|size| size.0).map_err(|_| format!(r#"{text:?} is not a size; write it like "512MB" or "1.2GiB""#))
}

pub fn show_duration(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

pub fn show_size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// `"25%"` as 0.25, if it lies above 0 and at most at 100.
pub fn parse_percentage(text: &str) -> Option<f64> {
    let percent: f64 = text.trim().strip_suffix('%')?.trim().parse().ok()?;
    (percent > 0.0 && percent <= 100.0).then_some(percent / 100.0)
}
