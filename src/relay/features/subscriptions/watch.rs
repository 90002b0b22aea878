//! Sets up watches in the same way for both eras, and again after an upgrade.

use std::sync::Arc;

use super::forwarded;
use crate::relay::saved::SavedWatcher;
use crate::relay::state::{Agent, Hub, Recipient, ResourceWatch, Route, Watcher};
use crate::wire::era::capabilities;
use crate::wire::{Era, Handshake};

/// A legacy server with resources is left to answer for itself, since some watch them without saying so.
pub fn can_watch_resources(handshake: &Handshake) -> bool {
    let path: &[&str] = if handshake.era == Era::Legacy { &["resources"] } else { &["resources", "subscribe"] };
    capabilities::declared(handshake, path).is_some()
}

pub fn watch_resource(hub: &Hub, route: &Route, agent_uri: &str) -> ResourceWatch {
    let server_uri = route.subject.clone().unwrap_or_else(|| agent_uri.into());
    ResourceWatch::new(hub.instance(&route.target.key), server_uri, agent_uri.into())
}

pub fn restore_watcher(hub: &Arc<Hub>, agent: &Arc<Agent>, saved: SavedWatcher) {
    let lists = saved.lists.into_iter().map(Into::into).collect();
    let mut watcher = Watcher::new(Recipient::Agent(agent.clone()), saved.subscription, lists);
    for (key, server_uri, agent_uri) in saved.interests {
        watcher.resources.push(ResourceWatch::new(hub.instance(&key.into()), server_uri.into(), agent_uri));
    }
    for (key, filter) in saved.extensions {
        watcher.forwarded.push(forwarded::follow(hub, &watcher, key.into(), filter, None));
    }
    hub.watchers.insert(saved.number, watcher);
}
