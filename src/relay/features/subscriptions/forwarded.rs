//! Forwards the part of an agent's filter that only a modern server can serve: tasks, and whatever we do not know.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::sync::oneshot;

use crate::model::{InstanceKey, ServerName};
use crate::relay::features::sync::{self, ACKNOWLEDGED, FILTER, RESOURCES};
use crate::relay::features::tasks;
use crate::relay::state::{Agent, ForwardedFilter, Hub, Job, Recipient, RelayError, Request, Result, Target, Watcher};
use crate::upstream::Replies;
use crate::wire::era::{ListKind, capabilities};
use crate::wire::object::{Object, array, at};
use crate::wire::{Era, Field, Message, json};

pub const TASKS: &str = "taskIds";

/// The part of a forwarded filter that a server has agreed to.
pub struct Grant {
    pub server: ServerName,
    pub filter: Vec<u8>,
}

/// A server's notifications are held back until this is dropped, so that our acknowledgement reaches the agent first.
pub type Gate = oneshot::Sender<()>;

/// Connects a new job to the request that waits for its server's acknowledgement.
pub struct Opening {
    grant: oneshot::Sender<Vec<u8>>,
    gate: oneshot::Receiver<()>,
}

/// Sends each server its part of the filter, and waits briefly for what they grant.
pub async fn forward_rest(
    hub: &Arc<Hub>,
    request: &Request,
    filter: &[u8],
    watcher: &mut Watcher,
) -> Result<(Vec<Grant>, Vec<Gate>)> {
    if at(filter, &[TASKS]).is_some() && !capabilities::has_tasks_extension(request.client().capabilities) {
        let needed = String::from_utf8_lossy(&capabilities::with_tasks_extension(b"{}")).into_owned();
        let server = request.agent.info.server.as_ref().map_or("mcpwarden", ServerName::as_str);
        return Err(RelayError::missing_capability(server, &needed));
    }
    let mut grants = Vec::new();
    let mut gates = Vec::new();
    for target in hub.targets.all(&request.agent) {
        let part = part_for(&request.agent, &target, filter);
        if part.is_empty() {
            continue;
        }
        let part = String::from_utf8_lossy(&part.finish()).into();
        let (grant, granted) = oneshot::channel();
        let (gate, opened) = oneshot::channel();
        watcher.forwarded.push(follow(hub, watcher, target.key.clone(), part, Some(Opening { grant, gate: opened })));
        gates.push(gate);
        grants.push(async move {
            sync::start_and_wait(hub, &target).await;
            let filter = tokio::time::timeout(sync::SUBSCRIBE_WAIT, granted).await.ok()?.ok()?;
            Some(Grant { server: target.key.server, filter })
        });
    }
    Ok((join_all(grants).await.into_iter().flatten().collect(), gates))
}

/// On its own endpoint a server gets all that we do not serve. In the fleet it gets only the ids of its own tasks.
fn part_for<'a>(agent: &Agent, target: &Target, filter: &'a [u8]) -> Object<'a> {
    if !agent.sees_fleet() {
        return Object::of(filter).without(&ListKind::ANNOUNCED.map(ListKind::filter)).without(&[RESOURCES]);
    }
    let ids = json::elements(at(filter, &[TASKS]).unwrap_or_default()).filter_map(json::string);
    let unqualified = |id: &str| Some(json::quote(id.strip_prefix(target.key.server.as_str())?.strip_prefix(':')?));
    let ids: Vec<_> = ids.filter_map(|id| unqualified(&id)).collect();
    Object::new().with_some(TASKS, (!ids.is_empty()).then(|| array(ids)))
}

/// Starts the job that listens with this filter on each link that the instance comes to have.
pub fn follow(
    hub: &Arc<Hub>,
    watcher: &Watcher,
    key: InstanceKey,
    filter: String,
    opening: Option<Opening>,
) -> ForwardedFilter {
    let forwarder = Forwarder {
        hub: hub.clone(),
        key: key.clone(),
        recipient: watcher.recipient.clone(),
        subscription: watcher.subscription.clone().unwrap_or_default(),
        opening,
    };
    ForwardedFilter { _job: Job::spawn(forwarder.run(filter.clone())), key, filter }
}

struct Forwarder {
    hub: Arc<Hub>,
    key: InstanceKey,
    recipient: Recipient,
    subscription: String,
    opening: Option<Opening>,
}

impl Forwarder {
    async fn run(mut self, filter: String) {
        let instance = self.hub.instance(&self.key);
        let mut links = instance.link.subscribe();
        loop {
            let link = links.borrow_and_update().clone();
            if let Some(link) = link {
                let opening = self.opening.take();
                if link.era() == Era::Modern {
                    self.pass_on(sync::listen(&link, filter.as_bytes()).1, opening).await;
                }
            }
            let _ = links.changed().await;
        }
    }

    async fn pass_on(&self, mut replies: Replies, mut opening: Option<Opening>) {
        while let Some(notice) = replies.next().await.ok().filter(|message: &Message| !message.is_reply()) {
            if let Some(Opening { grant, gate }) = opening.take() {
                let granted = notice.get(Field::Params).and_then(|params| at(params, &[FILTER]));
                let _ = grant.send(granted.unwrap_or_default().into());
                let _ = gate.await;
            }
            if tasks::is_final(&notice)
                && let Some(task) = notice.text(Field::TaskId)
            {
                self.hub.tasks.end(&self.key, &task);
            }
            let mut edit = notice.edit();
            if self.recipient.agent().sees_fleet() {
                tasks::qualify(&notice, &mut edit, &self.key.server);
            }
            if notice.method() != ACKNOWLEDGED {
                edit.set(Field::SubscriptionId, &self.subscription);
                self.recipient.with_mailbox(|mailbox| mailbox.send_if_room(edit.finish()));
            }
        }
    }
}
