//! Sends one canary, and judges what comes back.

use std::time::Duration;

use super::own_call::{self, Answered, OwnCall, OwnCallError};
use super::{CallKind, Handle, end_of_reply};
use crate::catalog::List;
use crate::config::{Canary, Place};
use crate::health::{CanaryError, CanaryResult};
use crate::model::{CallEnd, ErrorTextMode, InstanceKey, Reason, Refusal, ToolName};
use crate::sys::blocking;
use crate::wire::Message;
use crate::wire::era::ListKind;

pub type Verdict = Result<Duration, CanaryError>;

/// Says so if a server does not list the tool that its canary names.
pub fn unlisted_warning(canary: &Canary, tools: &List) -> Option<String> {
    let tool = ToolName::new(&canary.tool);
    let remedy = "correct `canary.tool` in the config";
    tools.get(&canary.tool).is_none().then(|| format!("its canary names {tool}, which it does not list; {remedy}"))
}

impl Handle {
    pub(super) fn unlisted_canary(&self, key: &InstanceKey, canary: &Canary) -> Option<String> {
        unlisted_warning(canary, &*self.catalogs().list(key, ListKind::Tools)?)
    }

    /// Reports the verdict to the health monitor, and gives it. A canary that was not sent, or was cancelled, has none.
    pub(super) async fn send_canary(
        &self,
        key: &InstanceKey,
        canary: &Canary,
        kind: CallKind,
    ) -> Result<Verdict, Refusal> {
        let call = OwnCall { key, place: &Place::default(), kind, tool: &canary.tool, arguments: &canary.arguments };
        let verdict = if self.unlisted_canary(key, canary).is_some() {
            Err(failure("the server lists no such tool"))
        } else {
            match call.make(self).await {
                Ok(answered) => self.judge(key, canary, answered).await,
                Err(OwnCallError::Failed(refusal)) if refusal.reason != Reason::Cancelled => {
                    Err(failure(&format!("it ended as {}", refusal.reason)))
                }
                Err(OwnCallError::Failed(refusal) | OwnCallError::NotAdmitted(refusal)) => return Err(refusal),
            }
        };
        log::debug!("the canary of {key} gives {verdict:?}");
        let result = CanaryResult { tool: canary.tool.as_str().into(), outcome: verdict.clone() };
        // A reload may have replaced the canary meanwhile.
        if self.settings(key).is_some_and(|server| server.canary.as_ref() == Some(canary)) {
            self.with(|state, now| state.canary_finished(now, key, result));
        }
        Ok(verdict)
    }

    async fn judge(&self, key: &InstanceKey, canary: &Canary, answered: Answered) -> Verdict {
        let Answered { reply, took, permit } = answered;
        let mode = self.error_text_mode(key);
        let verdict = judge_reply(&reply, canary, mode).await.map_or(Ok(took), Err);
        permit.answered(if verdict.is_ok() { CallEnd::OK } else { CallEnd::server_error(None, None) });
        verdict
    }
}

/// Says what is wrong with the reply to a canary, if anything is.
pub async fn judge_reply(reply: &Message, canary: &Canary, mode: ErrorTextMode) -> Option<CanaryError> {
    match (own_call::fault_in(reply), &canary.expect) {
        (Some(fault), _) => Some(CanaryError { summary: fault.into(), text: end_of_reply(reply, mode).error }),
        (None, Some(expected)) if !contains(reply.clone(), expected.clone()).await => {
            Some(failure("its result lacks the expected text"))
        }
        (None, _) => None,
    }
}

fn failure(summary: &str) -> CanaryError {
    CanaryError { summary: summary.into(), text: None }
}

async fn contains(reply: Message, expected: String) -> bool {
    blocking::run_if_large(reply.bytes().clone(), move |_| own_call::text_of(&reply).contains(&expected)).await
}
