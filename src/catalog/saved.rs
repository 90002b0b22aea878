//! The saved forms of catalogs. Like every saved form, they may gain optional fields and never change.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{List, ListMetadata, Listing};
use crate::model::Moment;
use crate::model::saved::SavedKey;
use crate::wire::saved::{SavedEra, SavedHandshake, SavedListKind};

/// This is the version of `StoredCatalog`.
pub const VERSION: u32 = 1;

/// The state database holds one of these under each server's name.
#[derive(Serialize, Deserialize)]
pub struct StoredCatalog {
    pub version: u32,
    /// This is a digest of the server's launch settings. The catalog is used only while they stay the same.
    pub launch: u32,
    pub handshake: SavedHandshake,
    pub lists: Vec<SavedList>,
}

/// An upgrade hands this over. Unlike the database, it includes private lists and those of scoped instances.
#[derive(Serialize, Deserialize)]
pub struct SavedCatalog {
    pub(super) key: SavedKey,
    pub(super) handshake: SavedHandshake,
    pub(super) lists: Vec<SavedList>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedList {
    kind: SavedListKind,
    #[serde(rename = "terms")]
    metadata: SavedMetadata,
    items: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct SavedMetadata {
    era: SavedEra,
    needs_headers: bool,
    private: bool,
    ttl: Option<Duration>,
    extra: String,
}

impl From<&List> for SavedList {
    fn from(list: &List) -> Self {
        let ListMetadata { era, needs_headers, private, ttl, extra, fetched: _ } = list.terms.clone();
        let metadata = SavedMetadata { era: era.into(), needs_headers, private, ttl, extra };
        Self { kind: list.kind.into(), metadata, items: list.raw_items() }
    }
}

impl From<SavedList> for Listing {
    fn from(saved: SavedList) -> Self {
        let SavedMetadata { era, needs_headers, private, ttl, extra } = saved.metadata;
        // A restored list counts as old, so that it is fetched again once its server has a link.
        let terms = ListMetadata { era: era.into(), needs_headers, private, ttl, extra, fetched: Moment::ZERO };
        Self { kind: saved.kind.into(), terms, items: saved.items }
    }
}
