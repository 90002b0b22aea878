//! Sees that a call which ends before it is admitted still leaves its record.

use std::sync::Arc;

use super::admission;
use super::admitted::Call;
use crate::catalog::names;
use crate::model::{CallEnd, ErrorTextMode, InstanceKey, Moment, ServerName, ToolName};
use crate::relay::features::route;
use crate::relay::state::{Agent, Hub, RelayError, Request, Result, Route};
use crate::supervisor::CallStart;
use crate::wire::era::Method;
use crate::wire::{Field, Message};

/// A call that has no permit yet. Dropping it is a cancellation, unless it was refused or has become a [`Call`].
pub struct Arrival<'a> {
    hub: &'a Arc<Hub>,
    request: &'a Arc<Request>,
    arrived: Moment,
    route: Option<Route>,
    is_open: bool,
}

impl<'a> Arrival<'a> {
    pub fn new(hub: &'a Arc<Hub>, request: &'a Arc<Request>) -> Self {
        Self { hub, request, arrived: hub.now(), route: None, is_open: true }
    }

    /// Routes the call and has it admitted. From then on its permit answers for its record.
    pub async fn admit(&mut self) -> Result<Call> {
        let (hub, request) = (self.hub, self.request);
        hub.targets.resolve_workspace(&request.agent).await?;
        let route = match route::find(hub, request)? {
            Some(route) => route,
            None => Box::pin(route::search(hub, request)).await?,
        };
        let (instance, permit) = admission::admit(hub, request, self.route.insert(route), self.arrived).await?;
        let route = self.route.take().ok_or_else(|| RelayError::internal("The call has lost its route."))?;
        self.is_open = false;
        Ok(Call::new(hub.clone(), request.clone(), route, instance, permit.recorded()))
    }

    /// Records the error that the agent is about to get, and gives it the record's id.
    pub fn refuse(mut self, error: RelayError) -> RelayError {
        let mode = self.route.as_ref().map_or(ErrorTextMode::Shown, |route| route.target.settings.error_text);
        let id = self.finish(error.end(mode, false), error.server());
        error.with_call(Some(id))
    }

    fn finish(&mut self, end: CallEnd, refuser: Option<&ServerName>) -> u64 {
        self.is_open = false;
        let Request { agent, message, .. } = &**self.request;
        let (instance, tool) = match &self.route {
            Some(route) => (Some(route.target.key.clone()), admission::tool_of(self.request, route)),
            None => named_in(self.hub, agent, message, refuser),
        };
        self.hub.supervisor.finish_unadmitted(&self.request.call_start(self.arrived, tool), instance, end)
    }
}

impl Drop for Arrival<'_> {
    fn drop(&mut self) {
        if self.is_open {
            self.finish(CallEnd::cancelled(false), None);
        }
    }
}

/// Records a call that was turned away before it became a [`Request`].
pub fn record_rejected(hub: &Hub, agent: &Arc<Agent>, message: &Message, start: CallStart, end: CallEnd) -> u64 {
    let (instance, tool) = named_in(hub, agent, message, None);
    hub.supervisor.finish_unadmitted(&CallStart { tool, ..start }, instance, end)
}

/// Gives the instance and the tool that a call with no route names, by its endpoint or by the prefix of its subject.
fn named_in(
    hub: &Hub,
    agent: &Arc<Agent>,
    message: &Message,
    refuser: Option<&ServerName>,
) -> (Option<InstanceKey>, Option<ToolName>) {
    let name = message.text(Field::Name);
    let server = agent.info.server.as_ref().or(refuser).cloned().or_else(|| {
        let config = hub.supervisor.config();
        let name = name.as_deref()?;
        config.servers.keys().rfind(|server| names::could_belong(name, server)).map(ServerName::new)
    });
    let own_name = |name: &str| match &server {
        Some(server) if agent.sees_fleet() => ToolName::new(names::without_server(name, server.as_str())),
        _ => ToolName::new(name),
    };
    let tool = if message.method() == Method::CallTool.name() { name.as_deref().map(own_name) } else { None };
    let key_of = |server: ServerName| match hub.targets.named(agent, server.as_str()) {
        Ok(target) => target.key,
        Err(_) => InstanceKey::shared(server),
    };
    (server.map(key_of), tool)
}
