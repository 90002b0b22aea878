use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

use super::*;
use crate::model::{ErrorText, ErrorTextMode};
use crate::store::replay::{self, Writer};

fn export(reader: &Reader, since: DateTime<Utc>, until: DateTime<Utc>) -> Vec<u8> {
    let (mut writer, mut cursor) = (Writer::new(Vec::new(), replay::VERSION).unwrap(), None);
    loop {
        let piece = ask!(reader, Export, HistoryQuery::Export { since, until, cursor });
        writer.add(&piece).unwrap();
        cursor = piece.next;
        if cursor.is_none() {
            return writer.finish().unwrap();
        }
    }
}

fn open(bytes: &[u8]) -> Result<Reader, String> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    replay::open(file.path()).map_err(|error| error.to_string())
}

fn packed(lines: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(b"mcpwarden-replay 1\n".to_vec(), Compression::fast());
    encoder.write_all(lines.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn a_file_answers_as_the_database_did_for_its_period_and_for_no_other_time() {
    let (mut rig, mut random) = (Rig::new(), fastrand::Rng::with_seed(5));
    let began = rig.wall();
    for _ in 0..60 {
        frames::change_anything(&mut rig, &mut random);
        (0..300).for_each(|_| _ = rig.call("db", "coder", CallEnd::OK));
        rig.call("wiki", "coder", refused());
        rig.pass(20);
    }
    let (since, until, stored) = (began + seconds(110), began + seconds(1010), rig.reader());
    let file = open(&export(&stored, since, until)).unwrap();
    for second in (110..=1010).step_by(100) {
        let at = Seek::At(began + seconds(second));
        assert_eq!(seek(&file, at).unwrap(), seek(&stored, at).unwrap(), "{second}");
    }
    assert_eq!((seek(&file, Seek::At(since - seconds(1))), file.last_snapshot().unwrap().unwrap().wall), (None, until));
    let period = Period { since: Some(since), until: Some(until) };
    for query in
        [HistoryQuery::Uptime { since, until }, HistoryQuery::Totals(CallFilter { period, ..Default::default() })]
    {
        assert_eq!(file.history(query.clone()), stored.history(query));
    }
    let failures = |reader, period| {
        let calls = newest_calls(reader, CallFilter { failed: true, period, ..CallFilter::default() }).calls;
        Vec::from_iter(calls.into_iter().map(|call| PastCall { seq: 0, ..call }))
    };
    assert_eq!(failures(&file, Period::default()), failures(&stored, period));
}

#[test]
fn even_kept_error_text_stays_out_of_a_file() {
    let mut rig = Rig::new();
    let words = ErrorText::read(ErrorTextMode::Kept, || Some("heron"));
    rig.event(Event { error: words.as_ref().unwrap().kept(), ..Event::new(EventKind::AtRisk, "errors") });
    rig.call("db", "coder", CallEnd::server_error(None, words));
    let query = HistoryQuery::Export { since: rig.wall(), until: rig.wall(), cursor: None };
    let lines = ask!(rig.reader(), Export, query).lines.concat();
    assert!(lines.contains("coder") && lines.contains("at_risk") && !lines.contains("heron"), "{lines}");
}

#[test]
fn a_bad_file_gets_an_error_that_names_the_cause() {
    let mut rig = Rig::new();
    let good = export(&rig.reader(), rig.wall(), rig.wall());
    let mut flipped = good.clone();
    flipped[good.len() - 6] ^= 1;
    for (bytes, cause) in [
        (Vec::new(), "not a replay file"),
        (std::fs::read(rig.path()).unwrap(), "not a replay file"),
        (b"mcpwarden-replay 2\nanything".to_vec(), "newer release"),
        (good[..good.len() / 2].to_vec(), "cut short"),
        (flipped, "damaged"),
        (packed("{\"run\":7}\n"), "line 1 is no record"),
        (packed("{\"run\":{\"id\":1,\"from\":-9000000000000000000,\"to\":9}}\n"), "impossible time"),
        (packed(&format!("{{\"call\":{{\"agent\":\"{}\"}}}}\n", "x".repeat(2 << 20))), "too long"),
    ] {
        let error = open(&bytes).err().unwrap();
        assert!(error.contains(cause), "{error}");
    }
    for length in 0..good.len() {
        assert!(open(&good[..length]).is_err(), "{length}");
    }
}

#[test]
fn a_file_that_unpacks_to_too_much_is_refused() {
    let mut encoder = GzEncoder::new(b"mcpwarden-replay 1\n".to_vec(), Compression::default());
    let [start, mebibyte] = [(); 2].map(|()| {
        encoder.write_all(&[b'\n'; 1 << 20]).unwrap();
        encoder.flush().unwrap();
        std::mem::take(encoder.get_mut())
    });
    let file = |mebibytes: u64| [start.clone(), mebibyte.repeat(mebibytes as usize - 1)].concat();
    let limit = replay::MAX_UNPACKED_BYTES >> 20;
    // Neither file has an end, so one that is within the limit is only cut short.
    assert!(open(&file(limit)).err().unwrap().contains("cut short"));
    assert!(open(&file(limit + 1)).err().unwrap().contains("too large"));
}

#[test]
fn foreign_text_is_stripped_and_a_huge_frame_is_refused() {
    let file = |row: &str| {
        let frame = format!(r#"{{"run":1,"at":5,"is_full":true,"is_change":true,"body":{{"db":[{row}]}}}}"#);
        open(&packed(&format!("{{\"run\":{{\"id\":1,\"from\":5,\"to\":9}}}}\n{{\"frame\":{frame}}}\n"))).unwrap()
    };
    let snapshot =
        file(r#"{"key":{"server":"d\u001b[2Jb"},"last_error":"\u001b]0;x\u0007bad","later":1}"#).last_snapshot();
    let row = snapshot.unwrap().unwrap().servers.remove(0);
    assert_eq!((row.key.to_string(), row.last_error.clone()), ("db".into(), Some("bad".into())));
    let huge = file(&format!("{{\"later\":[{}0]}}", "0,".repeat(1 << 20))).last_snapshot();
    assert!(huge.unwrap_err().to_string().contains("larger than any"));
}
