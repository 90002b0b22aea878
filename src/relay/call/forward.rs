//! Routes a call, has it admitted, sends it, and waits for what ends it.
//!
//! Each rare step is boxed, so that the future of a plain call stays small.

use std::sync::Arc;

use super::admitted::{Call, Step};
use super::arrival::Arrival;
use super::suspend::{self, SuspendedCalls};
use super::{bridge, reply};
use crate::relay::features::{questions, sync};
use crate::relay::state::{Answer, Hub, Request, Result};

pub async fn forward(hub: &Arc<Hub>, suspended: &SuspendedCalls, request: &Arc<Request>) -> Result<Answer> {
    if suspend::is_retry(request) {
        return Box::pin(resume(hub, suspended, request)).await;
    }
    let mut arrival = Arrival::new(hub, request);
    let mut call = match arrival.admit().await {
        Ok(call) => call,
        Err(error) => return Err(arrival.refuse(error)),
    };
    if sync::is_behind(call.instance(), call.link(), call.request.level) {
        Box::pin(sync::catch_up(call.instance().clone())).await;
    }
    if let Err(error) = call.send(|_| {}) {
        return Err(call.abandon(error));
    }
    if call.route.target.place.connected {
        questions::ask_deferred(hub, call.instance(), call.in_flight());
    }
    await_answer(suspended, call).await
}

async fn await_answer(suspended: &SuspendedCalls, mut call: Call) -> Result<Answer> {
    loop {
        match call.next_step().await {
            Step::Reply(reply) if !bridge::is_needed(&call, &reply) => return reply::finish(call, &reply),
            Step::Reply(reply) => match Box::pin(bridge::advance(&mut call, reply)).await {
                Ok(Some(reply)) => return reply::finish(call, &reply),
                Ok(None) => {}
                Err(error) => return Err(Box::pin(call.fail(error)).await),
            },
            Step::Questions(questions) => return suspended.suspend(call, questions),
            Step::Failed(error) => return Err(Box::pin(call.fail(error)).await),
        }
    }
}

/// Goes on with a suspended call, whose agent has come back with answers.
async fn resume(hub: &Arc<Hub>, suspended: &SuspendedCalls, retry: &Arc<Request>) -> Result<Answer> {
    let claimed = suspended.claim(retry).map_err(|error| Arrival::new(hub, retry).refuse(error))?;
    let (call, unanswered) = claimed.resume(retry).await?;
    if unanswered.is_empty() || call.has_early_reply() {
        await_answer(suspended, call).await
    } else {
        suspended.suspend(call, unanswered)
    }
}
