//! Lets only one instance of a command start until one has shaken hands. A first start may be filling a package cache,
//! which a second at the same time would spoil for both.

use super::instance::{Instance, Phase};
use super::{InstanceId, Policy};
use crate::config::Package;
use crate::model::Moment;

impl Policy {
    /// Remembers the instance's package as installed, if the instance has shaken hands.
    pub(super) fn note_installed(&mut self, id: InstanceId) {
        let linked = self.instances.get(&id).filter(|instance| instance.phase == Phase::Ready);
        self.installed.extend(linked.and_then(|instance| instance.settings.launch.package()));
    }

    pub(super) fn forget_unconfigured_packages(&mut self) {
        let configured: Vec<_> = self.servers.values().filter_map(|server| server.launch.package()).collect();
        self.installed.retain(|package| configured.contains(package));
    }

    /// Gives the instance's package, unless that is known to be installed.
    pub(super) fn package_to_install(&self, instance: &Instance) -> Option<Package> {
        instance.settings.launch.package().filter(|package| !self.installed.contains(package))
    }

    /// Lists the packages whose first start is under way.
    pub(super) fn installing(&self) -> Vec<Package> {
        let starting = self.with_tree().filter(|instance| instance.phase == Phase::Starting);
        starting.filter_map(|instance| self.package_to_install(instance)).collect()
    }
}

impl Instance {
    /// A queued instance waits for its siblings until then, so that a line of hung starts does not keep it for ever.
    pub fn sibling_deadline(&self) -> Moment {
        self.since + self.settings.start_timeout
    }
}
