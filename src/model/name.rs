//! The identities of servers, instances, tools, agents and workspaces.
//!
//! A name is kept exactly as it was given, and is compared that way. Only its `Display` and `Serialize` forms are
//! stripped and redacted, so a secret can change how a name is shown but never what it means.

use std::borrow::Borrow;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest, Sha256};

use super::Text;
use super::secrets::MASK;

/// This leaves room for a suffix within the length of a `Text`.
const MAX_NAME_BYTES: usize = 4000;

macro_rules! name_type {
    ($(#[$doc:meta])* $name:ident, shown by $show:ident) => {
        $(#[$doc])*
        #[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn new(exact: impl AsRef<str>) -> Self {
                Self(bounded(exact.as_ref()))
            }

            /// Gives the exact name, which may hold a secret or an escape sequence and must not be shown.
            pub fn as_str(&self) -> &str {
                &self.0
            }

            pub fn shown(&self) -> Text {
                $show(&self.0)
            }

            /// Whether an operator who gives `given` means this one, having typed its name or copied it as shown.
            pub fn is_meant_by(&self, given: &Self) -> bool {
                self == given || self.shown().as_str() == given.as_str()
            }
        }

        impl From<&str> for $name {
            fn from(exact: &str) -> Self {
                Self::new(exact)
            }
        }

        impl From<String> for $name {
            fn from(exact: String) -> Self {
                Self::new(exact)
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                self.shown().fmt(formatter)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
                fmt::Debug::fmt(&self.shown(), formatter)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                self.shown().serialize(serializer)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer).map(Self::new)
            }
        }
    };
}

name_type! {
    /// A server's name in the config. It is never redacted, since agents and operators must be able to use it.
    ServerName, shown by unredacted
}
name_type! {
    /// Tells the instances of a scoped server apart. It is a workspace's path, or an agent's name and number.
    InstanceName, shown by redacted
}
name_type! {
    /// A tool's name as its own server lists it.
    ToolName, shown by redacted
}
name_type! {
    /// The name that an agent gives itself. Several connections may share one.
    AgentName, shown by redacted
}

fn bounded(exact: &str) -> Arc<str> {
    if exact.len() <= MAX_NAME_BYTES + "~000000".len() { exact.into() } else { with_suffix(exact, exact).into() }
}

fn unredacted(exact: &str) -> Text {
    Text::unredacted(exact)
}

fn redacted(exact: &str) -> Text {
    let text = Text::new(exact);
    if text.as_str() == exact { text } else { Text::unredacted(&with_suffix(&text, exact)) }
}

/// The suffix keeps names apart that would otherwise read alike. It is too short to give a secret away.
fn with_suffix(readable: &str, exact: &str) -> String {
    format!("{}{}", &readable[..readable.floor_char_boundary(MAX_NAME_BYTES)], suffix(exact))
}

fn suffix(exact: &str) -> String {
    let digits: String = Sha256::digest(exact).iter().take(3).map(|byte| format!("{byte:02x}")).collect();
    format!("~{digits}")
}

/// A client has only the shown names, and knows none of the supervisor's secrets.
impl InstanceName {
    /// If this name was changed in order to be shown, returns it without its suffix.
    pub fn without_suffix(&self) -> Option<&str> {
        let (readable, digits) = self.0.rsplit_once('~')?;
        (digits.len() == 6 && digits.bytes().all(|digit| digit.is_ascii_hexdigit())).then_some(readable)
    }

    /// Tells from its suffix whether this is how the supervisor shows `exact`.
    pub fn is_shown_for(&self, exact: &Self) -> bool {
        self.0.ends_with(&suffix(&exact.0))
    }
}

impl ToolName {
    /// Whether a hold on this name applies to `tool`. The first release stored a held name with its secrets
    /// masked, and then any text may stand where a mask does.
    pub fn covers(&self, tool: &Self) -> bool {
        let Some((first, rest)) = self.0.split_once(MASK) else { return self == tool };
        let (middle, last) = rest.rsplit_once(MASK).unwrap_or(("", rest));
        let between = tool.0.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
        middle.split(MASK).fold(between, |rest, part| Some(rest?.split_once(part)?.1)).is_some()
    }
}

/// The real path of a folder that agents work in. A server with `scope = "workspace"` has an instance for each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workspace(Arc<Path>);

impl Workspace {
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self(path.as_ref().into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn instance_name(&self) -> InstanceName {
        InstanceName::new(self.0.to_string_lossy())
    }
}

/// Identifies one instance. A shared server's only instance has no scope.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct InstanceKey {
    pub server: ServerName,
    pub scope: Option<InstanceName>,
}

impl InstanceKey {
    pub fn shared(server: impl Into<ServerName>) -> Self {
        Self { server: server.into(), scope: None }
    }

    /// As the target of a command, a key with no scope means every instance of its server.
    pub fn covers(&self, other: &Self) -> bool {
        self.server == other.server && (self.scope.is_none() || self.scope == other.scope)
    }

    /// Gives the key that a reader of the control socket knows this instance by.
    pub fn as_shown(&self) -> Self {
        let scope = self.scope.as_ref().map(|scope| InstanceName::new(scope.shown().as_str()));
        Self { server: self.server.clone(), scope }
    }
}

impl fmt::Display for InstanceKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.scope {
            Some(scope) => write!(formatter, "{}@{scope}", self.server),
            None => self.server.fmt(formatter),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Secrets;

    #[test]
    fn names_that_differ_only_in_a_secret_stay_apart_and_can_be_given_as_shown() {
        let _secrets = Secrets::new(["walnut-alpha", "walnut-omega"]);
        let (one, other) = (ToolName::new("drop_walnut-alpha"), ToolName::new("drop_walnut-omega"));
        let sent: ToolName = serde_json::from_value(serde_json::to_value(&one).unwrap()).unwrap();
        assert!(sent.as_str().starts_with("drop_[redacted]~"), "{sent}");
        assert_ne!(one.shown(), other.shown());
        assert!(one.is_meant_by(&sent) && !other.is_meant_by(&sent));
        assert_eq!(sent.shown(), one.shown());
    }

    #[test]
    fn a_servers_name_is_stripped_and_not_redacted() {
        let _secrets = Secrets::new(["hazelnut"]);
        assert_eq!(ServerName::new("hazelnut\x1b[2J").to_string(), "hazelnut");
    }

    #[test]
    fn long_names_are_cut_and_stay_apart() {
        let [one, other] = ["a", "b"].map(|end| AgentName::new("é".repeat(MAX_NAME_BYTES) + end));
        assert!(one != other && one.as_str().len() < 4096);
        assert_eq!(AgentName::new(one.as_str()), one);
    }

    #[test]
    fn a_hold_that_was_stored_with_a_mask_covers_the_tool_that_it_was_meant_for() {
        let covers = |held: &str, tool: &str| ToolName::new(held).covers(&tool.into());
        assert!(covers("drop_[redacted]_table", "drop_production_table"));
        assert!(covers("[redacted]_to_[redacted]", "staging_to_production"));
        assert!(!covers("drop_[redacted]_table", "read_production_table"));
        assert!(!covers("[redacted]_to_[redacted]", "staging_and_production"));
        assert!(!covers("drop", "drop_table"));
    }
}
