//! Joins the pages of a listing, and decides where it ends.

use std::collections::HashSet;
use std::time::Duration;

use super::{ListMetadata, Listing};
use crate::model::Moment;
use crate::wire::era::ListKind;
use crate::wire::object::Object;
use crate::wire::{Era, Field, json};

const MAX_PAGES: usize = 2_000;
const MAX_ITEMS: usize = 20_000;
const MAX_BYTES: usize = 32 << 20;

pub struct Pages {
    listing: Listing,
    cursors: HashSet<Vec<u8>>,
    bytes: usize,
}

#[derive(Debug, PartialEq)]
pub enum Next {
    /// Ask again with this raw cursor.
    Page(Vec<u8>),
    End,
    /// The list goes on past our bounds, and is kept as far as it came.
    Endless,
    /// The page's items are not an array.
    Malformed,
}

impl Pages {
    pub fn new(kind: ListKind, era: Era, needs_headers: bool, fetched: Moment) -> Self {
        let terms = ListMetadata { era, needs_headers, private: false, ttl: None, extra: "{}".into(), fetched };
        Self { listing: Listing { kind, terms, items: Vec::new() }, cursors: HashSet::new(), bytes: 0 }
    }

    /// Takes the raw result of one page.
    pub fn add(&mut self, result: &[u8]) -> Next {
        let page = Object::of(result);
        let Listing { kind, terms, items } = &mut self.listing;
        // Go writes an empty list as `null`.
        if !matches!(page.get(kind.member()), None | Some([b'[', ..] | b"null")) {
            return Next::Malformed;
        }
        if terms.era == Era::Modern {
            let millis = page.get(Field::TtlMs.key()).and_then(json::integer).unwrap_or(0);
            terms.ttl = Some(terms.ttl.unwrap_or(Duration::MAX).min(Duration::from_millis(millis)));
            terms.private |= page.get(Field::CacheScope.key()).and_then(json::string).as_deref() != Some("public");
        }
        if self.cursors.is_empty() {
            let known = [kind.member(), "nextCursor", "resultType", "ttlMs", "cacheScope"];
            terms.extra = String::from_utf8_lossy(&page.clone().without(&known).finish()).into_owned();
        }
        for item in json::elements(page.get(kind.member()).unwrap_or_default()) {
            self.bytes += item.len();
            if items.len() == MAX_ITEMS || self.bytes > MAX_BYTES {
                return Next::Endless;
            }
            items.push(String::from_utf8_lossy(item).into_owned());
        }
        match page.get("nextCursor").filter(|&cursor| cursor != b"null" && !self.cursors.contains(cursor)) {
            None => Next::End,
            Some(cursor) => {
                self.bytes += cursor.len();
                self.cursors.insert(cursor.to_vec());
                let is_bounded = self.cursors.len() < MAX_PAGES && self.bytes <= MAX_BYTES;
                if is_bounded { Next::Page(cursor.to_vec()) } else { Next::Endless }
            }
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn finish(self) -> Listing {
        self.listing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pages(era: Era) -> Pages {
        Pages::new(ListKind::Tools, era, false, Moment::ZERO)
    }

    #[test]
    fn an_empty_cursor_continues_and_a_repeated_or_null_one_ends() {
        let mut listing = pages(Era::Legacy);
        assert_eq!(listing.add(br#"{"tools":[],"nextCursor":""}"#), Next::Page(br#""""#.to_vec()));
        assert_eq!(listing.add(br#"{"tools":[],"nextCursor":""}"#), Next::End);
        assert_eq!(pages(Era::Legacy).add(br#"{"tools":[],"nextCursor":null}"#), Next::End);
    }

    #[test]
    fn a_listing_that_never_ends_is_cut() {
        let mut listing = pages(Era::Legacy);
        let last = (1..=MAX_PAGES).map(|page| listing.add(format!(r#"{{"nextCursor":"{page}"}}"#).as_bytes())).last();
        assert_eq!(last, Some(Next::Endless));
    }

    #[test]
    fn a_listing_of_too_many_bytes_keeps_the_items_that_fit() {
        let (mut listing, item) = (pages(Era::Legacy), "x".repeat(MAX_BYTES / 8));
        let mut add = |page| listing.add(format!(r#"{{"tools":["{item}"],"nextCursor":"{page}"}}"#).as_bytes());
        assert_eq!((1..=9).find(|&page| add(page) == Next::Endless), Some(8));
        assert_eq!(listing.finish().items.len(), 7);
    }

    #[test]
    fn the_strictest_page_sets_the_lifetime_and_privacy() {
        let mut listing = pages(Era::Modern);
        listing.add(br#"{"ttlMs":5,"cacheScope":"private","nextCursor":"a"}"#);
        listing.add(br#"{"ttlMs":9,"cacheScope":"public"}"#);
        let terms = listing.finish().terms;
        assert_eq!((terms.ttl, terms.private), (Some(Duration::from_millis(5)), true));
    }
}
