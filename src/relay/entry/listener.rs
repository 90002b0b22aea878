//! Takes news of links, lists and reloads from the supervisor.
//!
//! All references to the hub are weak here, since the hub holds the supervisor.

use std::sync::{Arc, Weak};

use tokio::sync::watch;

use crate::config::Config;
use crate::model::InstanceKey;
use crate::relay::features::{announcements, notifications, questions, sync};
use crate::relay::state::Hub;
use crate::supervisor::Listener;
use crate::sys::task;
use crate::upstream::Link;
use crate::wire::Message;

pub fn listen_to_supervisor(hub: &Arc<Hub>) {
    let weak = Arc::downgrade(hub);
    hub.supervisor.set_listener(Arc::new(SupervisorListener(weak.clone())));
    task::keep_running_with(&(weak.clone(), hub.supervisor.reconfigured()), |(hub, configs)| {
        announce_reloads(hub, configs)
    });
    hub.catalogs().observe(move |key, kind, change| {
        if let Some(hub) = weak.upgrade() {
            announcements::list_changed(&hub, key, kind, change);
        }
    });
}

async fn announce_reloads(hub: Weak<Hub>, mut configs: watch::Receiver<Arc<Config>>) {
    let mut old = configs.borrow_and_update().clone();
    while configs.changed().await.is_ok() {
        let Some(hub) = hub.upgrade() else { return };
        let new = configs.borrow_and_update().clone();
        announcements::reconfigured(&hub, &old, &new);
        old = new;
    }
}

struct SupervisorListener(Weak<Hub>);

impl Listener for SupervisorListener {
    fn capabilities(&self, key: &InstanceKey) -> serde_json::Value {
        self.0.upgrade().map_or_else(|| serde_json::json!({}), |hub| hub.targets.capabilities_for(key))
    }

    fn awaits_roots(&self, link: &Link) -> bool {
        self.0.upgrade().is_some_and(|hub| questions::awaits_roots(&hub, link))
    }

    fn linked(&self, key: &InstanceKey, link: &Link) {
        if let Some(hub) = self.0.upgrade() {
            let instance = hub.instance(key);
            sync::start(hub, instance, link.clone());
        }
    }

    fn heard(&self, key: &InstanceKey, link: &Link, message: Message) {
        if let Some(hub) = self.0.upgrade() {
            notifications::from_server(&hub, &hub.instance(key), link, message, None);
        }
    }

    fn unlinked(&self, key: &InstanceKey) {
        if let Some(hub) = self.0.upgrade() {
            hub.instances.unlink(key);
        }
    }

    fn credential_changed(&self, key: &InstanceKey) {
        if let Some(hub) = self.0.upgrade() {
            hub.catalogs().forget_private(key, hub.now());
        }
    }
}
