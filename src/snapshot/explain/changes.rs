//! The sentences about a change under way, a pin, and a rollback that might help.

use crate::model::time::stamp;
use crate::snapshot::Row;

pub fn why(row: &Row) -> Vec<String> {
    let mut sentences = Vec::new();
    if let Some(offer) = &row.rollback_offer {
        let differences = offer.differences.as_ref().map(|list| format!(" Its packages have changed: {list}."));
        sentences.push(format!(
            "It started well with the same settings at {}.{} `mcpwarden rollback {}` starts it with the packages of {}.",
            stamp(offer.last_good_start),
            differences.unwrap_or_default(),
            row.key.server,
            stamp(offer.to),
        ));
    }
    sentences.extend(row.pinned_to.map(|to| format!("Its packages are pinned to {}.", stamp(to))));
    sentences
}

pub fn next(row: &Row) -> Vec<String> {
    let server = &row.key.server;
    let pin_end = |at| format!("Its pin ends at {}, or by `mcpwarden rollback {server} --end`.", stamp(at));
    row.rollout.iter().map(ToString::to_string).chain(row.pin_ends.map(pin_end)).collect()
}
