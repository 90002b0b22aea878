//! Parses an agent's lines one at a time, and a large one on another thread.

use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::gateway::Shared;
use crate::gateway::error::GatewayError;
use crate::gateway::submission::Submission;
use crate::sys::blocking::INLINE_BYTES;
use crate::wire::Frame;

type Parsed = Result<Submission, GatewayError>;

#[derive(Default)]
pub struct Parser {
    line: Option<Frame>,
    scan: Option<BoxFuture<'static, Parsed>>,
}

impl Parser {
    pub fn is_busy(&self) -> bool {
        self.scan.is_some()
    }

    /// Gives the line for which `poll` was pending. It must be polled again before any other.
    pub fn take_unfinished(&mut self) -> Option<Frame> {
        self.line.take()
    }

    pub fn poll(&mut self, cx: &mut Context, frame: &Frame, shared: &Shared) -> Poll<Parsed> {
        let line = match frame.bytes() {
            Ok(line) if line.len() <= INLINE_BYTES => return Poll::Ready(Submission::parse(line.clone())),
            Ok(line) => line,
            Err(dropped) => {
                let error = GatewayError::dropped(dropped.clone(), shared.supervisor.config().gateway.max_message);
                return Poll::Ready(Err(error));
            }
        };
        let polled = self.scan.get_or_insert_with(|| Submission::scan(line.clone()).boxed()).poll_unpin(cx);
        match polled {
            Poll::Ready(_) => self.scan = None,
            Poll::Pending => self.line = Some(frame.clone()),
        }
        polled
    }
}
