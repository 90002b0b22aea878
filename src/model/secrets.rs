//! The values that no `Text` may hold. The list is process-wide, so that no path to a screen or a file can miss it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::{Bound, Range};
use std::sync::Arc;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use parking_lot::RwLock;

pub const MASK: &str = "[redacted]";
/// Shorter values, such as `1` or `true`, would blank out ordinary words.
const MIN_SECRET_BYTES: usize = 6;
/// An unfinished line that ends in this much of a secret's beginning has that masked.
const MIN_BEGINNING_BYTES: usize = 4;
/// At least this many values stay redacted after nothing uses them any more.
const RELEASED_KEPT: usize = 4096;

type Value = Arc<[u8]>;

static LIST: RwLock<List> = RwLock::new(List::EMPTY);

/// Keeps values redacted for as long as it lives. Whatever was given a secret holds one, such as a running server.
#[must_use]
#[derive(Default)]
pub struct Secrets(Vec<Value>);

impl Secrets {
    /// Each line of a value is a secret of its own, since logs are redacted line by line.
    pub fn new(values: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut lines = Vec::new();
        for value in values {
            let long_enough = value.as_ref().lines().map(str::trim).filter(|line| line.len() >= MIN_SECRET_BYTES);
            lines.extend(long_enough.map(|line| Value::from(line.as_bytes())));
        }
        LIST.write().hold(&lines);
        Self(lines)
    }
}

impl Drop for Secrets {
    fn drop(&mut self) {
        LIST.write().release(&self.0);
    }
}

/// A secret that is only a part of one of these names is left as it is there, so that the names stay readable.
pub fn spare_server_names<'a>(names: impl IntoIterator<Item = &'a str>) {
    let names = Finder::of(names.into_iter().map(|name| name.as_bytes().into()).collect());
    LIST.write().server_names = names;
}

pub fn found_in(text: &str) -> bool {
    !LIST.read().find(text.as_bytes()).is_empty()
}

/// Gives the values that are in use, and then those that are only remembered, for the next binary in an upgrade.
pub fn save() -> (Vec<String>, Vec<String>) {
    let (mut in_use, mut released) = (Vec::new(), Vec::new());
    for (value, usage) in &LIST.read().values {
        let list = if usage.holders > 0 { &mut in_use } else { &mut released };
        list.push(String::from_utf8_lossy(value).into_owned());
    }
    (in_use, released)
}

pub(super) fn redact(text: &str) -> Cow<'_, str> {
    let found = LIST.read().find(text.as_bytes());
    if found.is_empty() { text.into() } else { masked(text.as_bytes(), 0, &found).into() }
}

/// Redacts one piece of a line that is shown before the line has ended. `before` is what came earlier on that line.
pub fn redact_piece(before: &[u8], piece: &[u8], is_last: bool) -> String {
    let (list, line) = (LIST.read(), [before, piece].concat());
    let mut found = list.find(&line);
    if !is_last && let Some(start) = list.secret_begins_at(&line) {
        found.push(start..line.len());
    }
    masked(&line, before.len(), &merged(found))
}

/// Gives `text` from `start` on, with a mask for each range. The ranges are in order and apart.
fn masked(text: &[u8], mut start: usize, ranges: &[Range<usize>]) -> String {
    let mut masked = Vec::new();
    for range in ranges {
        if range.end > start {
            masked.extend_from_slice(&text[start..range.start.max(start)]);
            masked.extend_from_slice(MASK.as_bytes());
            start = range.end;
        }
    }
    masked.extend_from_slice(&text[start..]);
    String::from_utf8_lossy(&masked).into_owned()
}

fn merged(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|later, earlier| {
        let overlaps = later.start < earlier.end;
        if overlaps {
            earlier.end = earlier.end.max(later.end);
        }
        overlaps
    });
    ranges
}

struct List {
    values: BTreeMap<Value, Usage>,
    /// Each has under half the values of the one before it, so adding a few values seldom rebuilds a large one.
    finders: Vec<Finder>,
    server_names: Option<Finder>,
    /// This counts releases, which orders the released values by age.
    releases: u64,
    released_count: usize,
}

#[derive(Default)]
struct Usage {
    holders: usize,
    last_release: u64,
}

struct Finder {
    values: Vec<Value>,
    automaton: AhoCorasick,
}

impl Finder {
    fn of(values: Vec<Value>) -> Option<Self> {
        let automaton = AhoCorasick::builder().kind(Some(AhoCorasickKind::ContiguousNFA)).build(&values).ok()?;
        Some(Self { values, automaton })
    }

    fn find<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = Range<usize>> {
        self.automaton.find_overlapping_iter(text).map(|found| found.range())
    }
}

impl List {
    const EMPTY: Self =
        Self { values: BTreeMap::new(), finders: Vec::new(), server_names: None, releases: 0, released_count: 0 };

    fn hold(&mut self, values: &[Value]) {
        let mut new = Vec::new();
        for value in values {
            match self.values.get(value) {
                None => new.push(value.clone()),
                Some(usage) if usage.holders == 0 => self.released_count -= 1,
                Some(_) => {}
            }
            self.values.entry(value.clone()).or_default().holders += 1;
        }
        self.add_finder(new);
    }

    fn add_finder(&mut self, mut values: Vec<Value>) {
        if values.is_empty() {
            return;
        }
        while let Some(small) = self.finders.pop_if(|last| last.values.len() <= 2 * values.len()) {
            values.extend(small.values);
        }
        self.finders.extend(Finder::of(values));
    }

    fn release(&mut self, values: &[Value]) {
        for value in values {
            let Some(usage) = self.values.get_mut(value) else { continue };
            self.releases += 1;
            usage.holders -= 1;
            usage.last_release = self.releases;
            self.released_count += usize::from(usage.holders == 0);
        }
        if self.released_count > 2 * RELEASED_KEPT {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        let released = self.values.values().filter(|usage| usage.holders == 0);
        let mut ages: Vec<_> = released.map(|usage| usage.last_release).collect();
        let (_, &mut oldest_kept, _) = ages.select_nth_unstable(self.released_count - RELEASED_KEPT);
        self.values.retain(|_, usage| usage.holders > 0 || usage.last_release >= oldest_kept);
        self.released_count = RELEASED_KEPT;
        self.finders.clear();
        self.add_finder(self.values.keys().cloned().collect());
    }

    /// Gives the stretches of `text` that must be masked, in order and apart.
    fn find(&self, text: &[u8]) -> Vec<Range<usize>> {
        let mut found: Vec<_> = self.finders.iter().flat_map(|finder| finder.find(text)).collect();
        if let Some(names) = &self.server_names
            && !found.is_empty()
        {
            let names = merged(names.find(text).collect());
            found.retain(|secret| {
                let name = names.get(names.partition_point(|name| name.end < secret.end));
                name.is_none_or(|name| name.start > secret.start)
            });
        }
        merged(found)
    }

    /// Finds the longest end of `text` that a secret begins with.
    fn secret_begins_at(&self, text: &[u8]) -> Option<usize> {
        (0..=text.len().checked_sub(MIN_BEGINNING_BYTES)?).find(|&start| {
            let end = &text[start..];
            let next = self.values.range::<[u8], _>((Bound::Excluded(end), Bound::Unbounded)).next();
            next.is_some_and(|(value, _)| value.starts_with(end))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(prefix: &str, count: usize) -> Vec<Value> {
        (0..count).map(|number| format!("{prefix}-{number:06}").as_bytes().into()).collect()
    }

    fn shown(list: &List, text: &str) -> String {
        masked(text.as_bytes(), 0, &list.find(text.as_bytes()))
    }

    #[test]
    fn a_value_in_use_outlasts_any_number_of_released_ones() {
        let mut list = List::EMPTY;
        list.hold(&values("in-use", 1));
        for batch in values("rotated", 3 * RELEASED_KEPT).chunks(1000) {
            list.hold(batch);
            list.release(batch);
        }
        assert_eq!(shown(&list, "in-use-000000 rotated-000000 rotated-008192"), "[redacted] rotated-000000 [redacted]");
        assert!(list.values.len() <= 2 * RELEASED_KEPT + 1);
    }

    #[test]
    fn values_added_one_by_one_share_a_few_finders() {
        let mut list = List::EMPTY;
        values("token", 500).chunks(1).for_each(|value| list.hold(value));
        assert!((2..=9).contains(&list.finders.len()), "{}", list.finders.len());
        assert_eq!(shown(&list, "token-000000 token-000499"), "[redacted] [redacted]");
    }

    #[test]
    fn overlapping_secrets_are_masked_whole() {
        let mut list = List::EMPTY;
        list.hold(&[b"abc-middle"[..].into(), b"middle-xyz"[..].into()]);
        assert_eq!(shown(&list, "<abc-middle-xyz>"), "<[redacted]>");
    }

    #[test]
    fn a_secret_is_spared_only_inside_a_servers_name() {
        let mut list = List::EMPTY;
        list.hold(&[b"production"[..].into(), b"x:production-db:y"[..].into()]);
        list.server_names = Finder::of(vec![b"production-db"[..].into()]);
        assert_eq!(shown(&list, "production-db in production"), "production-db in [redacted]");
        assert_eq!(shown(&list, "at x:production-db:y"), "at [redacted]");
    }

    #[test]
    fn a_secret_in_two_pieces_is_masked_wherever_it_is_split() {
        let secret = "quince-0123456789";
        let _secrets = Secrets::new([secret]);
        for split in MIN_BEGINNING_BYTES..secret.len() {
            let (first, second) = (format!("key {}", &secret[..split]), format!("{} ok", &secret[split..]));
            assert_eq!(redact_piece(b"", first.as_bytes(), false), "key [redacted]");
            assert_eq!(redact_piece(first.as_bytes(), second.as_bytes(), true), "[redacted] ok");
        }
        assert_eq!(redact_piece(b"key qu", b"ince-0123456789", true), "[redacted]");
        assert_eq!(redact_piece(b"", b"Continue? ", false), "Continue? ");
    }
}
