//! The digest in the comment above an imported server. A later import finds the server by it, however the user has
//! edited or renamed the server since. It is stored in users' configs, so its encoding is frozen.

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::syntax::Members;

/// Only these keys are digested. A key may be added only if no release has imported an entry that has it, since that
/// entry would no longer match its comment.
const KEYS: &[&str] =
    &["allow_tools", "args", "client_cert", "command", "cwd", "deny_tools", "env", "env_file", "headers", "url"];

/// Returns eight hexadecimal digits.
pub fn digest(identity: &Members) -> String {
    let members = identity.iter().filter(|(key, _)| KEYS.contains(&key.as_str()));
    let mut encoded = Value::Object(members.map(|(key, value)| (key.clone(), value.clone())).collect());
    // The encoding is compact JSON with sorted keys, even in a build whose maps keep their order of insertion.
    encoded.sort_all_objects();
    let digest = Sha256::digest(encoded.to_string());
    format!("{:08x}", digest.first_chunk().copied().map_or(0, u32::from_be_bytes))
}
