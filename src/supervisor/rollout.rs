//! Proves a new process before it gets any call, and puts a second life in the place of the first.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::canary::{judge_reply, unlisted_warning};
use super::listing::fetch_tools;
use super::runner::{Resources, Runner};
use super::state::State;
use super::{Handle, own_call};
use crate::model::{Cause, InstanceKey, Text, ToolName, units};
use crate::policy::{InstanceId, Life};
use crate::upstream::{Link, LinkError, LinkErrorKind};

pub const VERDICT_POLL: Duration = Duration::from_millis(20);

impl State {
    /// Finds the resources of a life, be it its instance's first or second.
    pub fn resources_of(&mut self, life: Life) -> Option<&mut Resources> {
        let both = [self.resources.get_mut(&life.instance), self.second_lives.get_mut(&life.instance)];
        both.into_iter().flatten().find(|resources| resources.life.as_ref().is_some_and(|(own, _)| *own == life))
    }

    pub fn all_resources(&self) -> impl Iterator<Item = &Resources> {
        self.resources.values().chain(self.second_lives.values())
    }

    /// This must be done before the policy's next decision is delivered, since that takes the instance's link.
    pub fn switch_lives(&mut self, id: InstanceId) {
        let (Some(first), Some(second)) = (self.resources.get_mut(&id), self.second_lives.get_mut(&id)) else { return };
        second.log.absorb(&first.log);
        std::mem::swap(first, second);
    }
}

impl Handle {
    /// Restarts an instance by overlap. `None` means that this could not be done, and that nothing has changed.
    pub(super) async fn restart_beside(
        &self,
        id: InstanceId,
        key: &InstanceKey,
        by: &Text,
    ) -> Option<Result<(), Cause>> {
        if !self.with(|state, now| state.policy.restart_beside(now, id, by)) {
            return None;
        }
        while self.0.state.lock().policy.is_on_trial(key) {
            sleep(VERDICT_POLL).await;
        }
        self.0.state.lock().policy.restart_result(id)
    }
}

impl Runner {
    pub fn is_second(&self) -> bool {
        self.handle.0.state.lock().policy.is_second(self.life)
    }

    /// A second life has a log of its own, so that the other's chatter is not taken for the cause of its failure.
    pub fn resolve_second(self) {
        let mut state = self.handle.0.state.lock();
        let place = state.resources.get(&self.life.instance).and_then(|first| first.place.clone());
        let life = Some((self.life, self.key.clone()));
        state.second_lives.insert(self.life.instance, Resources { place, life, ..Resources::default() });
        drop(state);
        self.begin_life();
    }

    /// Adds what a second life has logged to its instance's log.
    pub fn share_log(&self) {
        let state = self.handle.0.state.lock();
        let id = self.life.instance;
        if let Some((first, second)) = state.resources.get(&id).zip(state.second_lives.get(&id))
            && state.policy.is_second(self.life)
        {
            first.log.absorb(&second.log);
        }
    }

    pub fn forget_second_life(&self) {
        self.share_log();
        if self.is_second() {
            let resources = self.handle.0.state.lock().second_lives.remove(&self.life.instance);
            drop(resources);
        }
    }

    /// Tells the relay that this life's link has taken the place of the old one.
    pub fn take_over(self) {
        let Some(link) = self.link() else { return };
        self.handle.tell_listener(|listener| listener.unlinked(&self.key));
        self.pass_on_early();
        self.announce_link(&link);
        self.handle.0.measure_soon.notify_one();
    }

    /// Sends the canary that a life on trial must pass. It needs no permit, since the life takes no call yet.
    pub async fn prove(&self, link: &Link) -> Result<(), LinkError> {
        let Some(canary) = self.handle.0.state.lock().policy.canary_to_pass(self.life) else { return Ok(()) };
        let failure = |detail| LinkError { fault: LinkErrorKind::Rejected, delivered: true, detail, words: None };
        let tools = fetch_tools(self.key.server.as_str(), link).await;
        self.await_roots(link).await;
        if let Some(warning) = tools.as_ref().and_then(|tools| unlisted_warning(&canary, tools)) {
            return Err(failure(warning));
        }
        let settings = self.settings();
        let own_limit = settings.tools.get(&canary.tool).and_then(|tool| tool.call_timeout);
        let limit = own_limit.unwrap_or(settings.call_timeout);
        let call = own_call::without_permit(link, &canary.tool, &canary.arguments, tools.as_ref());
        let fault = match timeout(limit, call).await {
            Ok(reply) => judge_reply(&reply?, &canary, settings.error_text).await.map(|error| error.summary),
            Err(_) => Some(format!("it did not answer within {}", units::duration(limit)).into()),
        };
        let tool = ToolName::new(&canary.tool);
        fault.map_or(Ok(()), |fault| Err(failure(format!("its canary {tool} failed: {fault}"))))
    }
}
