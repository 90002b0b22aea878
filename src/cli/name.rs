//! Reads the NAME that commands take, which is `SERVER` or `SERVER@INSTANCE`.

use std::collections::BTreeSet;
use std::path::Path;
use std::str::FromStr;

use crate::config::no_such_server;
use crate::model::secrets::MASK;
use crate::model::{InstanceKey, InstanceName, ServerName};
use crate::snapshot::{CommandError, Row, Snapshot};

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

    pub fn is_of_instance(&self) -> bool {
        self.0.scope.is_some()
    }

    /// Tells whether this is the whole name of the instance, given exactly or as it is shown.
    fn is_whole_name_of(&self, key: &InstanceKey) -> bool {
        match (&self.0.scope, &key.scope) {
            (Some(given), Some(shown)) => self.0.server == key.server && (shown == given || shown.is_shown_for(given)),
            _ => false,
        }
    }

    /// Tells whether this name may mean the instance. A workspace may also be named by the end of its path.
    pub fn matches(&self, key: &InstanceKey) -> bool {
        let (Some(given), Some(shown)) = (&self.0.scope, &key.scope) else { return self.0.covers(key) };
        let mut paths = [shown.as_str()].into_iter().chain(shown.without_suffix());
        let is_end_of_path = paths.any(|path| Path::new(path).ends_with(given.as_str()));
        self.0.server == key.server && (is_end_of_path || self.is_whole_name_of(key))
    }

    /// Returns the rows that the name means, which are all of a server's or one instance's.
    pub fn rows<'a>(&self, snapshot: &'a Snapshot) -> Result<Vec<&'a Row>, CommandError> {
        self.known_server(snapshot)?;
        let rows: Vec<&Row> =
            snapshot.servers.iter().map(AsRef::as_ref).filter(|row: &&Row| self.matches(&row.key)).collect();
        if let Some(row) = rows.iter().find(|row| self.is_whole_name_of(&row.key)) {
            return Ok(vec![row]);
        }
        match rows[..] {
            [] => Err(CommandError::misuse(format!(
                "{} does not exist; `mcpwarden status {}` lists its instances",
                self.0, self.0.server
            ))),
            [first, second, ..] if self.0.scope.is_some() => {
                Err(CommandError::misuse(format!("{} could be {} or {}", self.0, first.key, second.key)))
            }
            _ => Ok(rows),
        }
    }

    /// Returns the target to send to the supervisor. Only the end of a path is completed. Any other name is sent as it
    /// was typed, since the supervisor alone knows what lies behind a name that it redacts.
    pub fn resolve(&self, snapshot: &Snapshot) -> Result<InstanceKey, CommandError> {
        let keys = || snapshot.servers.iter().map(|row| &row.key).filter(|key| key.server == self.0.server);
        let is_redacted = |scope: &InstanceName| scope.without_suffix().is_some() || scope.as_str().contains(MASK);
        if !keys().any(|key| self.matches(key)) && keys().flat_map(|key| &key.scope).any(is_redacted) {
            return Ok(self.0.clone());
        }
        match self.rows(snapshot)?[..] {
            [row] if self.0.scope.is_some() && !self.is_whole_name_of(&row.key) => Ok(row.key.clone()),
            _ => Ok(self.0.clone()),
        }
    }

    /// Refuses the name of one instance, since a hold covers all the instances of a server.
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
    use crate::model::Secrets;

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
    fn a_redacted_instance_is_named_exactly_or_as_shown_and_the_supervisor_decides_the_rest() {
        let secrets = Secrets::new(["pistachio", "macadamia"]);
        let keys = ["/pistachio/api", "/macadamia/api", "/pistachio/web", "/plain/web", "/pistachio/docs"]
            .map(|scope| InstanceKey { server: "files".into(), scope: Some(scope.into()) }.as_shown());
        drop(secrets);
        let servers = keys.iter().map(|key| Arc::new(Row { key: key.clone(), ..Row::default() })).collect();
        let snapshot = Snapshot { servers, ..Snapshot::default() };
        let name = |typed: &str| typed.parse::<Name>().unwrap();

        for typed in ["files@/macadamia/api", &keys[1].to_string()] {
            assert_eq!(name(typed).resolve(&snapshot).unwrap(), name(typed).0);
            assert_eq!(Vec::from_iter(name(typed).rows(&snapshot).unwrap().iter().map(|row| &row.key)), [&keys[1]]);
        }
        assert_eq!(name("files@docs").resolve(&snapshot).unwrap(), keys[4]);
        assert!(name("files@web").resolve(&snapshot).unwrap_err().to_string().contains("could be"));
        let unknown = name("files@/pistachio/other");
        assert_eq!(unknown.resolve(&snapshot).unwrap(), unknown.0);
        assert!(unknown.rows(&snapshot).is_err());
    }

    #[test]
    fn an_empty_instance_does_not_mean_all_of_them() {
        assert!(resolve("files@").is_err());
    }
}
