//! Durations, sizes and counts as they read in a sentence, and durations as people type them.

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

/// At most two units: `0.4ms`, `350ms`, `1.5s`, `50s`, `2m 5s`, `3d 4h`.
pub fn duration(span: Duration) -> String {
    let pair = |major, major_unit, minor, minor_unit| match minor {
        0 => format!("{major}{major_unit}"),
        _ => format!("{major}{major_unit} {minor}{minor_unit}"),
    };
    let tenths = |value: f64, unit| format!("{}{unit}", (value * 10.0).round() / 10.0);
    match span.as_secs() {
        0 if span.as_millis() == 0 => tenths(span.as_secs_f64() * 1e3, "ms"),
        0 => format!("{}ms", span.as_millis()),
        1..10 => tenths(span.as_secs_f64(), "s"),
        seconds @ 10..120 => format!("{seconds}s"),
        seconds @ 120..3600 => pair(seconds / 60, "m", seconds % 60, "s"),
        seconds @ 3600..86400 => pair(seconds / 3600, "h", seconds / 60 % 60, "m"),
        seconds => pair(seconds / 86400, "d", seconds / 3600 % 24, "h"),
    }
}

/// In binary units: `72.0 MiB`.
pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// `1 call`, `2 calls`.
pub fn count<N: std::fmt::Display + PartialEq + From<u8>>(number: N, noun: &str) -> String {
    format!("{number} {noun}{}", if number == N::from(1) { "" } else { "s" })
}
