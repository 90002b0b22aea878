//! Picks what serves each of an agent's messages.

use std::sync::Arc;

use super::agent::Agent;
use super::exchange::Work;
use super::intake::Request;
use super::outcome::{Answer, Outcome};
use super::{call, greeting, listen, lists, tasks};
use crate::config::Scope;
use crate::wire::era::Method;
use crate::wire::object::Object;
use crate::wire::{Era, Field, Message};

/// The only servers that are told of an agent's roots.
const PRIVATE_LEGACY: (Scope, Era) = (Scope::Client, Era::Legacy);

pub fn request(request: Arc<Request>) -> Work {
    match request.method {
        Method::Initialize => {
            let hello = greeting::note_hello(&request);
            work(request, async |request| greeting::initialize(request, hello?).await)
        }
        Method::Discover => work(request, greeting::discover),
        Method::Ping => Box::pin(std::future::ready(Ok(Answer::of(&request, Object::new())))),
        Method::List(kind) => work(request, move |request| lists::serve(request, kind)),
        Method::SetLevel => work(request, listen::set_level),
        Method::Subscribe => work(request, listen::subscribe),
        Method::Unsubscribe => work(request, listen::unsubscribe),
        Method::Listen => work(request, listen::listen),
        Method::ListTasks => work(request, tasks::list),
        _ => work(request, call::forward),
    }
}

fn work<F>(request: Arc<Request>, serve: impl FnOnce(Arc<Request>) -> F + Send + 'static) -> Work
where
    F: Future<Output = Outcome> + Send,
{
    Box::pin(async move {
        if request.agent.info.workspace.is_some() {
            request.agent.locate().await?;
        }
        serve(request).await
    })
}

pub fn notification(agent: &Arc<Agent>, message: &Message) {
    match message.method() {
        "notifications/initialized" => {}
        "notifications/cancelled" => message.get(Field::RequestId).into_iter().for_each(|id| agent.cancel(id)),
        "notifications/progress" => agent.hub.questions.progress(agent, message),
        "notifications/roots/list_changed" => pass_on(agent, message, |scope, era| (scope, era) == PRIVATE_LEGACY),
        // A call with no id would get past filters, holds and breakers.
        method if agent.sees_fleet() || Method::named(method, Era::Legacy) != Some(Method::Unknown) => {}
        _ => pass_on(agent, message, |_, _| true),
    }
}

/// A notification starts no server.
fn pass_on(agent: &Arc<Agent>, message: &Message, concerns: impl Fn(Scope, Era) -> bool) {
    for target in agent.targets() {
        let link = agent.hub.supervisor.link(&target.key);
        if let Some(link) = link.filter(|link| concerns(target.settings.scope, link.era())) {
            link.send(message.clone().into());
        }
    }
}
