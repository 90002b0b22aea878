//! Durations, sizes and counts as they read in a sentence.

use std::time::Duration;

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

/// Gives an enum the words that name its variants in JSON, in metrics and on screen.
macro_rules! named_enum {
    ($(#[$outer:meta])* $name:ident { $($(#[$inner:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$outer])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name { $($(#[$inner])* #[serde(rename = $word)] $variant,)+ }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word,)+ }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.pad(self.as_str())
            }
        }
    };
}
pub(crate) use named_enum;
