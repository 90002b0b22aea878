//! Decides whether a routed call may go to its server. Every call passes through [`admit`].

use std::sync::Arc;

use super::admitted::Call;
use crate::model::ToolName;
use crate::relay::features::route;
use crate::relay::state::{Hub, Instance, Request, Result, Route, fingerprint};
use crate::supervisor::{CallKind, CallSpec, Lease};
use crate::wire::era::Method;
use crate::wire::{Field, Message};

/// Waits for the supervisor's permit, which may mean a start, a place among the calls in flight or room in the fleet.
pub async fn admit(hub: &Arc<Hub>, request: Arc<Request>, mut route: Route) -> Result<Call> {
    let instance = hub.instance(&route.target.key);
    // The lease of an awaited retry is kept until the permit takes over from it.
    let lease = take_awaited_retry(&instance, &request);
    check_param_headers(&request, &route)?;
    let tool = if request.method == Method::CallTool { request.message.text(Field::Name) } else { None };
    let permit = hub.supervisor.admit(spec(&request, &route, tool.as_deref(), lease.is_some())).await?;
    if let Some(tool) = tool {
        if permit.has_waited() {
            route::ensure_still_allowed(hub, &request.agent, &route, &tool)?;
        }
        // The server may have been started, and have listed its tools, just now.
        if route.item.is_none() {
            route.item = route::listed_tool(hub, &route.target, &tool);
            check_param_headers(&request, &route)?;
        }
    }
    Ok(Call::new(hub.clone(), request, route, instance, permit))
}

/// Builds all that the supervisor is told of a call.
fn spec(request: &Request, route: &Route, tool: Option<&str>, is_awaited_retry: bool) -> CallSpec {
    let kind = match request.method {
        Method::TaskResult => CallKind::Blocking,
        method if method.follows_task() || method == Method::ListTasks || is_awaited_retry => CallKind::FollowUp,
        _ => CallKind::Fresh,
    };
    CallSpec {
        instance: route.target.key.clone(),
        place: route.target.place.clone(),
        agent: request.agent_name.clone(),
        method: request.method_label(),
        tool: tool.map(|name| route.item.as_ref().map_or_else(|| ToolName::new(name), |item| item.label.clone())),
        kind,
    }
}

/// Checks the agent's `Mcp-Param-*` headers against the arguments that the tool's schema marks for them.
fn check_param_headers(request: &Request, route: &Route) -> Result<()> {
    let (Some(sent), Some(tool)) = (&request.param_headers, &route.item) else { return Ok(()) };
    let arguments = request.message.get(Field::Arguments).unwrap_or_default();
    Ok(tool.marks.iter().try_for_each(|mark| mark.check(sent, arguments))?)
}

fn take_awaited_retry(instance: &Instance, request: &Request) -> Option<Lease> {
    let message = &request.message;
    let is_retry = message.get(Field::RequestState).is_some() || message.get(Field::InputResponses).is_some();
    if is_retry { instance.take_retry(retry_fingerprint(request, message)) } else { None }
}

/// Pairs an `input_required` with its retry. `carrier` is either of the two, since both carry the server's state.
pub fn retry_fingerprint(request: &Request, carrier: &Message) -> u64 {
    let subject = request.method.subject().and_then(|field| request.message.text(field));
    let state = carrier.text(Field::RequestState);
    fingerprint(&[subject.unwrap_or_default().as_bytes(), state.unwrap_or_default().as_bytes()])
}
