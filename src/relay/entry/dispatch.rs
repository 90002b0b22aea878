//! Picks what serves each of an agent's messages.

use std::sync::Arc;

use super::exchange::Work;
use crate::config::Scope;
use crate::relay::call::{self, SuspendedCalls};
use crate::relay::features::{handshake, lists, questions, subscriptions};
use crate::relay::state::{Agent, Answer, Hub, Request, Result};
use crate::wire::era::Method;
use crate::wire::object::Object;
use crate::wire::{Era, Field, Message};

/// All that the relay keeps. Suspended calls are not in the hub, since the state layer knows nothing of calls.
pub struct Shared {
    pub hub: Arc<Hub>,
    pub suspended: SuspendedCalls,
}

pub fn request(shared: Arc<Shared>, request: Arc<Request>) -> Work {
    match request.method {
        Method::Ping => Box::pin(std::future::ready(Ok(request.answer(Object::new())))),
        Method::Initialize => {
            let hello = handshake::note_hello(&request);
            Box::pin(async move {
                shared.hub.targets.resolve_workspace(&request.agent).await?;
                handshake::initialize(&shared.hub, &request, &*hello?).await
            })
        }
        method if method.is_call() => {
            Box::pin(async move { call::forward(&shared.hub, &shared.suspended, &request).await })
        }
        _ => Box::pin(serve(shared, request)),
    }
}

/// Serves a request that is no call. Each kind is boxed, so that none pays for the size of the others.
async fn serve(shared: Arc<Shared>, request: Arc<Request>) -> Result<Answer> {
    let hub = &shared.hub;
    hub.targets.resolve_workspace(&request.agent).await?;
    match request.method {
        Method::Discover => Box::pin(handshake::discover(hub, &request)).await,
        Method::List(kind) => Box::pin(lists::serve(hub, &request, kind)).await,
        Method::SetLevel => Box::pin(subscriptions::set_level(hub, &request)).await,
        Method::Subscribe => Box::pin(subscriptions::subscribe(hub, &request)).await,
        Method::Unsubscribe => Box::pin(subscriptions::unsubscribe(hub, &request)).await,
        Method::Listen => Box::pin(subscriptions::listen(hub, &request)).await,
        Method::ListTasks => Box::pin(call::list_tasks(hub, &request)).await,
        _ => Err(request.method_not_found()),
    }
}

pub fn notification(hub: &Hub, agent: &Arc<Agent>, message: &Message) {
    match message.method() {
        "notifications/initialized" => questions::agent_initialized(hub, agent),
        "notifications/cancelled" => {
            if let Some(id) = message.get(Field::RequestId) {
                agent.cancel_request(id);
                hub.watchers.cancel(agent, id);
            }
        }
        "notifications/progress" => hub.questions.report_progress(agent, message),
        // Only private legacy servers are ever told of an agent's roots.
        "notifications/roots/list_changed" => {
            pass_on(hub, agent, message, |scope, era| scope == Scope::Client && era == Era::Legacy);
        }
        // A request that is sent with no id would get past filters, holds and breakers.
        method if agent.sees_fleet() || Method::named(method, Era::Legacy) != Some(Method::Unknown) => {
            log::debug!("the notification {method} from {agent} is dropped, since no server may be sent it");
        }
        _ => pass_on(hub, agent, message, |_, _| true),
    }
}

/// A notification goes only to running servers, and starts none.
fn pass_on(hub: &Hub, agent: &Arc<Agent>, message: &Message, concerns: impl Fn(Scope, Era) -> bool) {
    for target in hub.targets.all(agent) {
        if let Some(link) = hub.supervisor.link(&target.key)
            && concerns(target.settings.scope, link.era())
        {
            link.send(message.clone().into());
        }
    }
}
