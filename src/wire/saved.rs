//! The saved forms of this module's types. Like every saved form, they may gain optional fields and never change.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::era::ListKind;
use super::partial::{EnvelopeScanner, Place};
use super::{BUDGET, Dropped, Era, Excess, Frame, FrameCollector, Handshake, LineFramer, PartialEnvelope, Payload};

/// These bytes are written as a Base64 string.
#[derive(Clone, Debug, Default)]
pub struct SavedBytes(Vec<u8>);

impl Serialize for SavedBytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for SavedBytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BASE64.decode(String::deserialize(deserializer)?).map(Self).map_err(D::Error::custom)
    }
}

impl From<Vec<u8>> for SavedBytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl From<Bytes> for SavedBytes {
    fn from(bytes: Bytes) -> Self {
        Self(bytes.into())
    }
}

impl From<Payload> for SavedBytes {
    fn from(payload: Payload) -> Self {
        payload.into_bytes().into()
    }
}

impl From<SavedBytes> for Vec<u8> {
    fn from(saved: SavedBytes) -> Self {
        saved.0
    }
}

impl From<SavedBytes> for Bytes {
    fn from(saved: SavedBytes) -> Self {
        saved.0.into()
    }
}

impl From<SavedBytes> for Payload {
    fn from(saved: SavedBytes) -> Self {
        saved.0.into()
    }
}

/// Declares the saved form of an enum whose variants hold nothing. A variant that is added to the live enum, or
/// renamed there, fails to compile until it has a saved word here.
macro_rules! saved_enum {
    ($saved:ident for $live:ident { $($variant:ident = $word:literal),+ $(,)? }) => {
        #[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
        pub enum $saved {
            $(#[serde(rename = $word)] $variant),+
        }

        impl From<$live> for $saved {
            fn from(live: $live) -> Self {
                match live {
                    $($live::$variant => Self::$variant),+
                }
            }
        }

        impl From<$saved> for $live {
            fn from(saved: $saved) -> Self {
                match saved {
                    $($saved::$variant => Self::$variant),+
                }
            }
        }
    };
}
pub(crate) use saved_enum;

saved_enum!(SavedEra for Era { Legacy = "legacy", Modern = "modern" });
saved_enum!(SavedListKind for ListKind {
    Tools = "tools",
    Prompts = "prompts",
    Resources = "resources",
    Templates = "templates",
});
saved_enum!(SavedPlace for Place {
    Start = "Start",
    Structure = "Structure",
    String = "String",
    Escape = "Escape",
    Done = "Done",
});

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedHandshake {
    era: SavedEra,
    version: String,
    result: SavedBytes,
}

impl From<&Handshake> for SavedHandshake {
    fn from(handshake: &Handshake) -> Self {
        Self { era: handshake.era.into(), version: handshake.version.clone(), result: handshake.result.clone().into() }
    }
}

impl From<SavedHandshake> for Handshake {
    fn from(saved: SavedHandshake) -> Self {
        Self { era: saved.era.into(), version: saved.version, result: saved.result.into() }
    }
}

/// Holds what was read from a stream and has not been used yet.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedLineFramer {
    partial: SavedCollector,
    ready: Vec<SavedFrame>,
}

impl From<&LineFramer> for SavedLineFramer {
    fn from(framer: &LineFramer) -> Self {
        Self { partial: (&framer.partial).into(), ready: framer.ready.iter().map(Into::into).collect() }
    }
}

impl From<SavedLineFramer> for LineFramer {
    fn from(saved: SavedLineFramer) -> Self {
        Self { partial: saved.partial.into(), ready: saved.ready.into_iter().map(Into::into).collect() }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum SavedFrame {
    Whole(SavedBytes),
    Oversized(SavedEnvelope),
}

impl From<&Frame> for SavedFrame {
    fn from(frame: &Frame) -> Self {
        match frame.bytes() {
            Ok(bytes) => Self::Whole(bytes.clone().into()),
            Err(dropped) => Self::Oversized((&dropped.envelope).into()),
        }
    }
}

impl From<SavedFrame> for Frame {
    fn from(saved: SavedFrame) -> Self {
        match saved {
            SavedFrame::Whole(bytes) => Self::Whole(BUDGET.count(bytes)),
            SavedFrame::Oversized(envelope) => Self::Dropped(Dropped { why: Excess::Size, envelope: envelope.into() }),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedCollector {
    limit: usize,
    held: SavedBytes,
    overflow: Option<SavedScanner>,
}

impl From<&FrameCollector> for SavedCollector {
    fn from(collector: &FrameCollector) -> Self {
        let overflow = collector.overflow.as_ref().map(|(_, scanner)| scanner.as_ref().into());
        Self { limit: collector.limit, held: collector.held.clone().into(), overflow }
    }
}

impl From<SavedCollector> for FrameCollector {
    fn from(saved: SavedCollector) -> Self {
        let mut collector = Self::new(saved.limit);
        collector.overflow = saved.overflow.map(|scanner| (Excess::Size, Box::new(scanner.into())));
        collector.held = saved.held.into();
        collector.note_growth();
        collector
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct SavedScanner {
    #[serde(rename = "remains")]
    envelope: SavedEnvelope,
    place: SavedPlace,
    depth: usize,
    /// Unlike other saved bytes, these are written as an array of numbers.
    token: Vec<u8>,
    token_is_id: bool,
}

impl From<&EnvelopeScanner> for SavedScanner {
    fn from(scanner: &EnvelopeScanner) -> Self {
        Self {
            envelope: (&scanner.envelope).into(),
            place: scanner.place.into(),
            depth: scanner.depth,
            token: scanner.token.clone(),
            token_is_id: scanner.token_is_id,
        }
    }
}

impl From<SavedScanner> for EnvelopeScanner {
    fn from(saved: SavedScanner) -> Self {
        let SavedScanner { envelope, place, depth, token, token_is_id } = saved;
        Self { envelope: envelope.into(), place: place.into(), depth, token, token_is_id, token_is_state: false }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SavedEnvelope {
    id: Option<String>,
    has_method: bool,
    has_version: bool,
}

impl From<&PartialEnvelope> for SavedEnvelope {
    fn from(envelope: &PartialEnvelope) -> Self {
        Self { id: envelope.id.clone(), has_method: envelope.has_method, has_version: envelope.has_version }
    }
}

impl From<SavedEnvelope> for PartialEnvelope {
    fn from(saved: SavedEnvelope) -> Self {
        Self { id: saved.id, has_method: saved.has_method, has_version: saved.has_version, request_state: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_oversized_line_that_the_first_release_had_half_read_still_gives_its_id() {
        let json = serde_json::json!({
            "partial": {"limit": 8, "held": "", "overflow": {
                "remains": {"id": null, "has_method": false, "has_version": true},
                "place": "Structure", "depth": 1, "token": b"4", "token_is_id": true,
            }},
            "ready": [{"Whole": "e30="}],
        });
        let mut framer = LineFramer::from(SavedLineFramer::deserialize(&json).unwrap());
        assert_eq!(serde_json::to_value(SavedLineFramer::from(&framer)).unwrap(), json);

        framer.push(b"1}\n");
        let envelope = PartialEnvelope { id: Some("41".into()), has_version: true, ..PartialEnvelope::default() };
        assert_eq!(framer.pop(), Some(Frame::Whole("{}".into())));
        assert_eq!(framer.pop(), Some(Frame::Dropped(Dropped { why: Excess::Size, envelope })));
    }
}
