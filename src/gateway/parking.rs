//! Holds new calls back for an upgrade, and lets them go on.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Shared;
use super::connections::{Connections, Stage};
use super::submission::Submission;
use crate::catalog::names;
use crate::model::ServerName;
use crate::relay;
use crate::wire::era::Method;
use crate::wire::{Era, Field};

/// Says which new calls wait. None is refused.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum HoldBack {
    #[default]
    Nothing,
    CallsTo(BTreeSet<ServerName>),
    All,
}

/// Dropping this serves all that it has held back.
pub struct Parking {
    shared: Arc<Shared>,
    held: HoldBack,
}

impl Parking {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, held: HoldBack::Nothing }
    }

    pub fn hold_back(&mut self, held: HoldBack) {
        if held == self.held {
            return;
        }
        log::debug!("upgrade: of new calls, the gateway now holds back {held:?}");
        let connections = &self.shared.connections;
        match &held {
            HoldBack::Nothing => self.reopen(BTreeSet::new()),
            HoldBack::CallsTo(servers) => self.reopen(servers.clone()),
            HoldBack::All => connections.enter(Stage::Parked),
        }
        self.held = held;
    }

    /// A request that must still wait is parked again as soon as it has been parsed.
    fn reopen(&self, except: BTreeSet<ServerName>) {
        self.shared.connections.reopen(except).into_iter().for_each(|connection| connection.serve(&self.shared));
    }

    /// Takes the next step towards a handover, and tells whether every connection is now ready to be saved.
    pub fn wind_down(&self) -> bool {
        let Shared { connections, sessions, supervisor, relay, .. } = &*self.shared;
        // Streams end last, so that an upgrade which gives up on a slow call has disturbed nobody.
        let is_busy = || supervisor.open_calls() > 0 || connections.any_answering() || sessions.any_calling();
        if connections.stage() == Stage::Parked && !is_busy() {
            connections.enter(Stage::HandingOver);
        }
        if connections.stage() != Stage::HandingOver {
            return false;
        }
        relay.end_subscriptions();
        connections.live() == 0
    }
}

impl Drop for Parking {
    fn drop(&mut self) {
        self.hold_back(HoldBack::Nothing);
    }
}

impl Submission {
    /// Tells whether an upgrade holds this back. Answers and cancellations need not wait, since they let calls end.
    /// `route` is the server that its agent is connected to, or none for the whole fleet.
    pub fn must_wait(&self, route: Option<&str>, connections: &Connections) -> bool {
        let stage = connections.stage();
        if stage == Stage::Open || self.calls() == 0 {
            return false;
        }
        let is_answer = stage < Stage::HandingOver && self.message().is_some_and(relay::continues_a_call);
        !is_answer && connections.holds_back(self.called_server(route).as_ref())
    }

    /// Gives `None` if this is no call, or if only the relay can find its server.
    pub fn called_server(&self, route: Option<&str>) -> Option<ServerName> {
        let Self::One(message) = self else { return route.map(ServerName::new) };
        if Method::named(message.method(), Era::Legacy).is_some_and(|method| !method.is_call()) {
            return None;
        }
        route.map(ServerName::new).or_else(|| names::likely_server(&message.text(Field::Name)?).map(ServerName::new))
    }
}
