//! The requests of one `connect` that wait for an upgrade.

use std::collections::VecDeque;

use super::READ_BYTES;
use crate::gateway::connections::Connections;
use crate::gateway::limits;
use crate::gateway::submission::Submission;
use crate::model::ServerName;
use crate::wire::{Field, Frame, json};

/// Each request has beside it the server that it calls, if that is known.
#[derive(Default)]
pub struct Held(VecDeque<(Frame, Option<ServerName>)>);

impl Held {
    /// Keeps a request that must wait, or the cancellation of one that is waiting, and tells whether it did.
    pub fn keep(&mut self, frame: &Frame, submission: &Submission, route: Option<&str>, all: &Connections) -> bool {
        let server = if submission.must_wait(route, all) {
            Some(submission.called_server(route))
        } else {
            self.cancelled_by(submission).cloned()
        };
        let Some(server) = server else { return false };
        self.0.push_back((frame.clone(), server));
        true
    }

    fn cancelled_by(&self, submission: &Submission) -> Option<&Option<ServerName>> {
        let id = submission.message()?.get(Field::RequestId)?;
        let has_id = |frame: &Frame| matches!(frame, Frame::Whole(line) if json::member(line, "id") == Some(id));
        self.0.iter().find(|(frame, _)| has_id(frame)).map(|(_, server)| server)
    }

    /// Takes the first that need wait no longer.
    pub fn release(&mut self, all: &Connections) -> Option<Frame> {
        let index = self.0.iter().position(|(_, server)| !all.holds_back(server.as_ref()))?;
        self.0.remove(index).map(|(frame, _)| frame)
    }

    pub fn has_room(&self) -> bool {
        let size = |frame: &Frame| if let Frame::Whole(line) = frame { line.len() } else { 0 };
        self.0.len() < limits::CALLS && self.frames().map(size).sum::<usize>() < READ_BYTES
    }

    pub fn frames(&self) -> impl Iterator<Item = &Frame> {
        self.0.iter().map(|(frame, _)| frame)
    }
}

impl FromIterator<Frame> for Held {
    fn from_iter<I: IntoIterator<Item = Frame>>(frames: I) -> Self {
        Self(frames.into_iter().map(|frame| (frame, None)).collect())
    }
}
