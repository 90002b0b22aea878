//! The NAME that commands take: `server`, or `server@instance`.

use std::collections::BTreeSet;
use std::path::Path;
use std::str::FromStr;

use crate::config::no_such_server;
use crate::model::{InstanceKey, InstanceName, ServerName};
use crate::snapshot::{CommandError, Snapshot};

#[derive(Clone, Debug)]
pub struct Name(InstanceKey);

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (server, scope) = text.split_once('@').map_or((text, None), |(server, scope)| (server, Some(scope)));
        if server.is_empty() || scope == Some("") {
            return Err("expected SERVER or SERVER@INSTANCE");
        }
        Ok(Self(InstanceKey { server: server.into(), scope: scope.map(InstanceName::new) }))
    }
}

impl Name {
    pub fn server(&self) -> &ServerName {
        &self.0.server
    }

    /// Whether it names this instance. A workspace may be named by the end of its path.
    pub fn matches(&self, server: &str, scope: Option<&str>) -> bool {
        let is_end = |wanted: &InstanceName| scope.is_some_and(|scope| Path::new(scope).ends_with(wanted.as_str()));
        self.0.server.as_str() == server && self.0.scope.as_ref().is_none_or(is_end)
    }

    /// The server, with the one instance that is meant if any is named.
    pub fn resolve(&self, snapshot: &Snapshot) -> Result<InstanceKey, CommandError> {
        let server = self.known_server(snapshot)?;
        let keys = || snapshot.servers.iter().map(|row| &row.key);
        if self.0.scope.is_none() || keys().any(|key| *key == self.0) {
            return Ok(self.0.clone());
        }
        let meant: Vec<_> = keys()
            .filter(|key| self.matches(key.server.as_str(), key.scope.as_ref().map(InstanceName::as_str)))
            .collect();
        match meant[..] {
            [key] => Ok(key.clone()),
            [] => Err(CommandError::misuse(format!(
                "{} does not exist; `mcpwarden status {server}` lists its instances",
                self.0
            ))),
            [first, second, ..] => Err(CommandError::misuse(format!("{} could be {first} or {second}", self.0))),
        }
    }

    /// For holds, which cover every instance of a server.
    pub fn whole_server(&self, snapshot: &Snapshot) -> Result<ServerName, CommandError> {
        let server = self.known_server(snapshot)?;
        match self.0.scope {
            None => Ok(server),
            Some(_) => {
                Err(CommandError::misuse(format!("this acts on every instance of a server; name {server} alone")))
            }
        }
    }

    pub fn known_server(&self, snapshot: &Snapshot) -> Result<ServerName, CommandError> {
        let wanted = &self.0.server;
        let servers: BTreeSet<_> = snapshot.servers.iter().map(|row| &row.key.server).collect();
        if servers.contains(wanted) {
            return Ok(wanted.clone());
        }
        Err(CommandError::misuse(no_such_server(wanted.as_str(), servers.into_iter().map(ServerName::as_str))))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::snapshot::Row;

    fn resolve(name: &str) -> Result<String, String> {
        let row = |scope: &str| {
            let key = InstanceKey { server: "files".into(), scope: Some(scope.into()) };
            Arc::new(Row { key, ..Row::default() })
        };
        let snapshot = Snapshot { servers: ["/a/main", "/a/x@y", "/b/main"].map(row).into(), ..Snapshot::default() };
        let key = name.parse::<Name>()?.resolve(&snapshot);
        key.map(|key| key.to_string()).map_err(|failure| failure.to_string())
    }

    #[test]
    fn a_workspace_is_named_by_any_end_of_its_path_that_is_unique() {
        assert_eq!(resolve("files@/a/main").unwrap(), "files@/a/main");
        assert_eq!(resolve("files@b/main").unwrap(), "files@/b/main");
        assert_eq!(resolve("files@x@y").unwrap(), "files@/a/x@y");
        assert_eq!(resolve("files@main").unwrap_err(), "files@main could be files@/a/main or files@/b/main");
        assert!(resolve("files@ain").unwrap_err().contains("does not exist"));
    }

    #[test]
    fn an_empty_instance_does_not_mean_all_of_them() {
        assert!(resolve("files@").is_err());
    }
}
