//! Serves a legacy session's `logging/setLevel`, `resources/subscribe` and `resources/unsubscribe`.

use futures_util::future::join_all;
use http::StatusCode;

use super::watch::{can_watch_resources, watch_resource};
use crate::relay::features::{handshake, resources, sync};
use crate::relay::state::{Answer, Hub, RelayError, Request, Result};
use crate::wire::Field;
use crate::wire::era::Level;
use crate::wire::object::Object;

pub async fn set_level(hub: &Hub, request: &Request) -> Result<Answer> {
    let level = Level::of(&request.message).ok_or_else(|| RelayError::invalid("The log level is unknown."))?;
    request.agent.profile(|profile| profile.level = Some(level));
    let instances = hub.targets.all(&request.agent).into_iter().map(|target| hub.instance(&target.key));
    join_all(instances.filter(|instance| sync::want_level(instance, level)).map(sync::catch_up)).await;
    Ok(request.answer(Object::new()))
}

pub async fn subscribe(hub: &Hub, request: &Request) -> Result<Answer> {
    let uri = request.required_text(Field::Uri)?;
    let route = resources::route(hub, request, &uri).await?;
    let handshake = handshake::of_server(hub, &request.agent_name, &route.target).await;
    if handshake.is_some_and(|handshake| !can_watch_resources(&handshake)) {
        return Err(request.method_not_found());
    }
    let watch = watch_resource(hub, &route, &uri);
    let instance = watch.instance.clone();
    let server_uri = watch.server_uri.clone();
    hub.watchers.add_watch(&request.agent, watch)?;
    sync::start_and_wait(hub, &route.target).await;
    let Some(refusal) = instance.granted.borrow().refused.get(&server_uri).cloned() else {
        return Ok(request.answer(Object::new()));
    };
    hub.watchers.take_watch(&request.agent, &uri);
    Ok(Answer::Reply(refusal.edit().set(Field::Id, request.id()).finish(), StatusCode::OK))
}

pub async fn unsubscribe(hub: &Hub, request: &Request) -> Result<Answer> {
    let watch = hub.watchers.take_watch(&request.agent, &request.required_text(Field::Uri)?);
    if let Some(instance) = watch.map(|watch| watch.instance.clone()) {
        sync::wait_until_told(&instance).await;
    }
    Ok(request.answer(Object::new()))
}
