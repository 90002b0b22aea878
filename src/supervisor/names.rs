//! Finds what an operator means by a name, which they may have typed exactly or copied as it is shown.

use super::Handle;
use crate::config::no_such_server;
use crate::model::{InstanceKey, ServerName, ToolName};
use crate::policy::InstanceId;
use crate::snapshot::CommandError;

pub fn check_server(supervisor: &Handle, server: &ServerName) -> Result<(), CommandError> {
    let config = supervisor.config();
    if config.servers.contains_key(server.as_str()) {
        return Ok(());
    }
    Err(CommandError::misuse(no_such_server(server.as_str(), config.servers.keys().map(|name| &**name))))
}

/// A target with no scope means every instance of its server, of which there may be none.
pub fn instances(supervisor: &Handle, target: &InstanceKey) -> Result<Vec<(InstanceId, InstanceKey)>, CommandError> {
    check_server(supervisor, &target.server)?;
    let mut instances = supervisor.0.state.lock().policy.targets(&InstanceKey::shared(target.server.clone()));
    if let Some(given) = &target.scope {
        instances.retain(|(_, key)| key.scope.as_ref().is_some_and(|scope| scope.is_meant_by(given)));
        if instances.is_empty() {
            return Err(CommandError::misuse(format!("there is no instance {target}; `mcpwarden status` lists them")));
        }
    }
    Ok(instances)
}

/// Gives the tools that any instance of a server is known to list.
pub fn listed_tools(supervisor: &Handle, server: &ServerName) -> Vec<ToolName> {
    let shared = InstanceKey::shared(server.clone());
    let instances = supervisor.0.state.lock().policy.targets(&shared);
    let keys = instances.iter().map(|(_, key)| key).chain([&shared]);
    keys.flat_map(|key| supervisor.catalogs().tool_names(key)).map(ToolName::from).collect()
}

/// A name that matches no tool that is listed, held or has been called is taken as it is.
pub fn tool(supervisor: &Handle, server: &ServerName, given: ToolName) -> ToolName {
    let mut known = listed_tools(supervisor, server);
    let state = supervisor.0.state.lock();
    known.extend(state.policy.holds().into_iter().filter(|hold| hold.server == *server).filter_map(|hold| hold.tool));
    for (_, key) in state.policy.targets(&InstanceKey::shared(server.clone())) {
        known.extend(state.stats.tools(&key).into_iter().map(|tool| tool.name));
    }
    if known.contains(&given) {
        given
    } else {
        known.into_iter().find(|tool| tool.is_meant_by(&given)).unwrap_or(given)
    }
}
