//! Compares and condenses the ids that agents and servers choose.

use sha2::{Digest, Sha256};

use crate::wire::json;

/// Compares two raw JSON ids. The same string can be written with different escapes.
pub fn is_same_id(one: &[u8], other: &[u8]) -> bool {
    one == other || json::string(one).is_some_and(|text| Some(text) == json::string(other))
}

/// Identifies some text without keeping it. Fingerprints cross upgrades, so every release must compute the same one.
pub fn fingerprint(parts: &[&[u8]]) -> u64 {
    let digest = parts
        .iter()
        .fold(Sha256::new(), |digest, part| digest.chain_update((part.len() as u64).to_be_bytes()).chain_update(part));
    digest.finalize().first_chunk().map_or(0, |first| u64::from_be_bytes(*first))
}
