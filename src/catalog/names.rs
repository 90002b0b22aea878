//! The names under which the fleet's endpoint shows tools, prompts and resources.

use sha2::{Digest, Sha256};

/// Clients add a prefix of their own, and allow only 64 characters in all.
const MAX_NAME: usize = 48;
const SEPARATOR: &str = "__";
const URI_PREFIX: &str = "mcpwarden://";

fn is_allowed(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '-')
}

/// Gives `SERVER__name`, if that is valid as it stands.
pub fn plain(server: &str, name: &str) -> Option<String> {
    let joined = [server, SEPARATOR, name].concat();
    (joined.len() <= MAX_NAME && joined.chars().all(is_allowed)).then_some(joined)
}

/// Makes a valid name that depends only on these two, so that it is always the same on every host.
pub fn shortened(server: &str, name: &str) -> String {
    let digest = Sha256::new().chain_update(server).chain_update([0]).chain_update(name).finalize();
    let suffix: String = digest.iter().take(4).map(|byte| format!("{byte:02x}")).collect();
    let room = MAX_NAME - suffix.len() - 1;
    // A long server name is cut first, so that a model can still read the tool's name.
    let server_room = (room - SEPARATOR.len()).saturating_sub(name.len()).max(room / 3);
    let joined = server.chars().take(server_room).chain(SEPARATOR.chars()).chain(name.chars());
    let readable: String = joined.map(|c| if is_allowed(c) { c } else { '_' }).take(room).collect();
    format!("{readable}_{suffix}")
}

/// Guesses the server that a name belongs to. Only that server's list can confirm it.
pub fn likely_server(exposed: &str) -> Option<&str> {
    let at = exposed.as_bytes().windows(SEPARATOR.len()).position(|pair| pair == SEPARATOR.as_bytes())?;
    exposed.get(..at)
}

/// Tells whether a name could have been made for this server, whose list may not be known yet.
pub fn could_belong(exposed: &str, server: &str) -> bool {
    exposed.strip_prefix(server).is_some_and(|rest| rest.starts_with(SEPARATOR))
}

/// Gives the server's own name for what is exposed under a plain name, or else the name as it is.
pub fn without_server<'a>(exposed: &'a str, server: &str) -> &'a str {
    exposed.strip_prefix(server).and_then(|rest| rest.strip_prefix(SEPARATOR)).unwrap_or(exposed)
}

/// Tells whether another server could make the same plain names, as `a` with `b__c` and `a__b` with `c` do.
pub fn is_contestable(server: &str) -> bool {
    server.contains(SEPARATOR) || server.ends_with('_')
}

/// Makes a distinct URI for a resource that an earlier server lists too.
pub fn qualified_uri(server: &str, uri: &str) -> String {
    format!("{URI_PREFIX}{server}/{uri}")
}

pub fn split_qualified_uri(uri: &str) -> Option<(&str, &str)> {
    uri.strip_prefix(URI_PREFIX)?.split_once('/')
}

/// Counts the literal characters of a URI template, if the URI fits it. Any text may stand for an expression.
pub fn template_fit(template: &str, uri: &str) -> Option<usize> {
    let mut literals = template.split(['{', '}']).step_by(2);
    let first = literals.next()?;
    let mut rest = uri.strip_prefix(first)?;
    let mut matched = first.len();
    let mut open_ended = false;
    for literal in literals {
        rest = rest.split_once(literal)?.1;
        matched += literal.len();
        open_ended = literal.is_empty() || uri.ends_with(literal);
    }
    (rest.is_empty() || open_ended).then_some(matched)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn awkward_names_become_valid_and_stay_distinct() {
        let long = "x".repeat(128);
        let pairs = [("db", "a.b"), ("db", "a/b"), ("db", "é"), ("db", &long), ("db", &long[1..]), (&long, "query")];
        let names: std::collections::BTreeSet<_> = pairs.iter().map(|(server, name)| shortened(server, name)).collect();
        assert_eq!(names.len(), pairs.len());
        assert!(names.iter().all(|name| name.len() <= MAX_NAME && name.chars().all(is_allowed)), "{names:?}");
        assert!(pairs.iter().all(|(server, name)| plain(server, name).is_none()));
        assert!(shortened(&long, "query").contains("__query_"));
    }

    #[test]
    fn the_more_literal_template_fits_better() {
        let uri = "db://tables/users/schema";
        assert!(template_fit("db://tables/{name}/schema", uri) > template_fit("db://{+path}", uri));
        assert!(template_fit("db://{+path}", uri).is_some());
        assert_eq!(template_fit("db://tables/{name}/rows", uri), None);
        assert_eq!(template_fit("db://tables", uri), None);
    }
}
