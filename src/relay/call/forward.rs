//! Routes a call, has it admitted, sends it, and waits for what ends it.
//!
//! Each rare step is boxed, so that the future of a plain call stays small.

use std::sync::Arc;

use super::admitted::{Call, Step};
use super::suspend::{self, SuspendedCalls};
use super::{admission, bridge, reply};
use crate::relay::features::{route, sync};
use crate::relay::state::{Answer, Hub, Request, Result};

pub async fn forward(hub: &Arc<Hub>, suspended: &SuspendedCalls, request: Arc<Request>) -> Result<Answer> {
    if suspend::is_retry(&request) {
        return Box::pin(resume(suspended, request)).await;
    }
    let route = match route::find(hub, &request)? {
        Some(route) => route,
        None => Box::pin(route::search(hub, &request)).await?,
    };
    let mut call = admission::admit(hub, request, route).await?;
    if sync::is_behind(call.instance(), call.link(), call.request.level) {
        Box::pin(sync::catch_up(call.instance().clone())).await;
    }
    call.send(|_| {})?;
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
async fn resume(suspended: &SuspendedCalls, retry: Arc<Request>) -> Result<Answer> {
    let (call, unanswered) = suspended.resume(retry).await?;
    if unanswered.is_empty() || call.has_early_reply() {
        await_answer(suspended, call).await
    } else {
        suspended.suspend(call, unanswered)
    }
}
