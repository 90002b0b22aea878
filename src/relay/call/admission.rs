//! Decides whether a routed call may go to its server. Every call passes through [`admit`].

use std::sync::Arc;

use super::loops;
use crate::model::{Moment, ToolName};
use crate::relay::features::route;
use crate::relay::state::{Hub, Instance, Request, Result, Route, fingerprint};
use crate::supervisor::{CallKind, CallSpec, Lease, Permit};
use crate::wire::era::Method;
use crate::wire::{Field, Message};

/// Waits for the supervisor's permit, which may mean a start, a place among the calls in flight or room in the fleet.
pub async fn admit(
    hub: &Hub,
    request: &Request,
    route: &mut Route,
    arrived: Moment,
) -> Result<(Arc<Instance>, Permit)> {
    let instance = hub.instance(&route.target.key);
    // The lease of an awaited retry is kept until the permit takes over from it.
    let lease = take_awaited_retry(&instance, request);
    check_param_headers(request, route)?;
    let call = spec(request, route, arrived, lease.is_some());
    hub.supervisor.check_loop(&call, || loops::fingerprint(request))?;
    let permit = hub.supervisor.admit(call).await?;
    if request.method == Method::CallTool && (permit.has_waited() || route.item.is_none()) {
        let tool = request.required_text(Field::Name)?;
        if permit.has_waited() {
            route::ensure_still_allowed(hub, &request.agent, route, &tool)?;
        }
        // The server may have been started, and have listed its tools, just now.
        if route.item.is_none() {
            route.item = route::listed_tool(hub, &route.target, &tool);
            check_param_headers(request, route)?;
        }
    }
    Ok((instance, permit))
}

/// Gives the server's own name for the tool, if the request calls one.
pub fn tool_of(request: &Request, route: &Route) -> Option<ToolName> {
    match &route.item {
        _ if request.method != Method::CallTool => None,
        Some(item) => Some(item.label.clone()),
        None => request.message.text(Field::Name).map(ToolName::new),
    }
}

/// Builds all that the supervisor is told of a call.
fn spec(request: &Request, route: &Route, arrived: Moment, is_awaited_retry: bool) -> CallSpec {
    let kind = match request.method {
        Method::TaskResult => CallKind::Blocking,
        method if method.follows_task() || method == Method::ListTasks || is_awaited_retry => CallKind::FollowUp,
        _ => CallKind::Fresh,
    };
    CallSpec {
        instance: route.target.key.clone(),
        place: route.target.place.clone(),
        start: request.call_start(arrived, tool_of(request, route)),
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
