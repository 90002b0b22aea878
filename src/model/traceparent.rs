//! The `traceparent` of W3C Trace Context, which ties a call to its agent's trace.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TraceParent {
    pub trace_id: [u8; 16],
    pub span_id: [u8; 8],
    pub flags: u8,
}

impl TraceParent {
    /// An invalid value is ignored, as the standard demands. A later version may have more fields after ours.
    pub fn parse(text: &str) -> Option<Self> {
        let mut fields = text.trim().split('-');
        let [version] = hex(fields.next()?)?;
        let trace_id = hex(fields.next()?)?;
        let span_id = hex(fields.next()?)?;
        let [flags] = hex(fields.next()?)?;
        let is_known_form = if version == 0 { fields.next().is_none() } else { version != 0xff };
        (is_known_form && trace_id != [0; 16] && span_id != [0; 8]).then_some(Self { trace_id, span_id, flags })
    }
}

fn hex<const N: usize>(digits: &str) -> Option<[u8; N]> {
    if digits.len() != 2 * N || !digits.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')) {
        return None;
    }
    let bytes = u128::from_str_radix(digits, 16).ok()?.to_be_bytes();
    bytes.last_chunk().copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    const VALID: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

    #[test]
    fn a_valid_value_gives_its_ids_and_flags() {
        let parent = TraceParent::parse(VALID).unwrap();
        assert_eq!(u128::from_be_bytes(parent.trace_id), 0x4bf92f3577b34da6a3ce929d0e0e4736);
        assert_eq!((u64::from_be_bytes(parent.span_id), parent.flags), (0x00f067aa0ba902b7, 1));
        assert_eq!(TraceParent::parse(&format!("01{}-more", &VALID[2..])), Some(parent));
    }

    #[test]
    fn an_invalid_value_is_ignored() {
        let invalid = [
            VALID.to_uppercase(),
            format!("{VALID}-more"),
            format!("ff{}", &VALID[2..]),
            VALID.replace("00f067aa0ba902b7", "0000000000000000"),
            VALID.replace("4b", "é"),
            VALID[..50].to_owned(),
        ];
        for text in invalid {
            assert_eq!(TraceParent::parse(&text), None, "{text}");
        }
    }
}
