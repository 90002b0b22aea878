//! The environment of an agent's `connect`, which that agent's private servers may be started with.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::OsStrExt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use super::units;

/// This counts the names and the values. A larger environment is not kept, and starts no server.
pub const MAX_ENVIRONMENT_BYTES: usize = 256 << 10;

pub type Variables = BTreeMap<OsString, OsString>;

/// Its values go to a socket of the same account, an upgrade's handover and a server's process, and nowhere else.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Encoded", into = "Encoded")]
pub struct AgentEnvironment {
    /// The error is the size of an environment that was too large to keep.
    variables: Result<Variables, usize>,
    /// `connect --pass` named these, so the agent's values for them win over the config's.
    passed: BTreeSet<String>,
}

impl AgentEnvironment {
    pub fn new(variables: impl IntoIterator<Item = (OsString, OsString)>, passed: BTreeSet<String>) -> Self {
        let variables: Variables = variables.into_iter().collect();
        let size = variables.iter().map(|(name, value)| name.len() + value.len() + "=\0".len()).sum();
        Self { variables: if size <= MAX_ENVIRONMENT_BYTES { Ok(variables) } else { Err(size) }, passed }
    }

    pub fn of_this_process(passed: BTreeSet<String>) -> Self {
        Self::new(std::env::vars_os(), passed)
    }

    pub fn variables(&self) -> Result<&Variables, String> {
        self.variables.as_ref().map_err(|&size| {
            let (size, limit) = (units::size(size as u64), units::size(MAX_ENVIRONMENT_BYTES as u64));
            format!(
                "its agent's environment is too large, at {size} where the limit is {limit}; \
                 unset its largest variables where the agent starts"
            )
        })
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.variables.as_ref().ok()?.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    /// Gives the variables that `connect --pass` named, and that the agent has set.
    pub fn passed(&self) -> impl Iterator<Item = (&str, &OsStr)> {
        self.passed.iter().filter_map(|name| Some((name.as_str(), self.get(name)?)))
    }
}

/// Shows no value, since the debug log prints commands and agents.
impl fmt::Debug for AgentEnvironment {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "AgentEnvironment({} variables)", self.variables.as_ref().map_or(0, BTreeMap::len))
    }
}

/// Releases exchange this form, so it may gain optional fields and never changes otherwise.
#[derive(Serialize, Deserialize)]
struct Encoded {
    /// This is `NAME=value` and a NUL for each variable, in base64, since a variable need not be UTF-8.
    variables: String,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pass: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    too_large: Option<usize>,
}

impl From<AgentEnvironment> for Encoded {
    fn from(environment: AgentEnvironment) -> Self {
        let variables = environment.variables.iter().flatten();
        let parts: Vec<&[u8]> =
            variables.flat_map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes(), b"\0"]).collect();
        let variables = BASE64_STANDARD.encode(parts.concat());
        Self { variables, pass: environment.passed, too_large: environment.variables.err() }
    }
}

impl TryFrom<Encoded> for AgentEnvironment {
    type Error = base64::DecodeError;

    fn try_from(encoded: Encoded) -> Result<Self, Self::Error> {
        if let Some(size) = encoded.too_large {
            return Ok(Self { variables: Err(size), passed: encoded.pass });
        }
        let block = BASE64_STANDARD.decode(encoded.variables)?;
        Ok(Self::new(block.split(|&byte| byte == 0).filter_map(split_variable), encoded.pass))
    }
}

fn split_variable(variable: &[u8]) -> Option<(OsString, OsString)> {
    let equals = variable.iter().position(|&byte| byte == b'=')?;
    Some((OsStr::from_bytes(&variable[..equals]).into(), OsStr::from_bytes(&variable[equals + 1..]).into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn through_json(environment: &AgentEnvironment) -> AgentEnvironment {
        serde_json::from_str(&serde_json::to_string(environment).unwrap()).unwrap()
    }

    #[test]
    fn every_value_arrives_exactly_and_none_is_printed() {
        let values: [&[u8]; 4] = [b"", b"a=b\nc", b"caf\xe9", b"pistachio"];
        let variables = ["A", "B", "C", "D"].map(OsString::from).into_iter().zip(values.map(OsStr::from_bytes));
        let environment =
            AgentEnvironment::new(variables.map(|(name, value)| (name, value.into())), ["B".into()].into());
        assert_eq!(through_json(&environment), environment);
        assert_eq!(format!("{environment:?}"), "AgentEnvironment(4 variables)");
    }

    #[test]
    fn the_first_encoding_is_still_read() {
        let environment: AgentEnvironment =
            serde_json::from_str(r#"{"variables":"UE9SVD04MDgwAA==","pass":["PORT","UNSET"]}"#).unwrap();
        assert_eq!(environment.passed().collect::<Vec<_>>(), [("PORT", OsStr::new("8080"))]);
    }

    #[test]
    fn one_that_is_too_large_is_not_kept_whichever_side_finds_that() {
        let large = "x".repeat(MAX_ENVIRONMENT_BYTES);
        let by_sender = through_json(&AgentEnvironment::new([("A".into(), large.clone().into())], [].into()));
        let unchecked = serde_json::json!({"variables": BASE64_STANDARD.encode(format!("A={large}\0"))});
        for environment in [by_sender, serde_json::from_value(unchecked).unwrap()] {
            assert!(environment.variables().unwrap_err().contains("too large"));
            assert_eq!(environment.get("A"), None);
        }
    }

    #[test]
    fn one_of_exactly_the_limit_is_kept() {
        let is_kept = |size: usize| {
            let variable = ("A".into(), "x".repeat(size - "A=\0".len()).into());
            through_json(&AgentEnvironment::new([variable], [].into())).variables().is_ok()
        };
        assert_eq!([MAX_ENVIRONMENT_BYTES, MAX_ENVIRONMENT_BYTES + 1].map(is_kept), [true, false]);
    }
}
