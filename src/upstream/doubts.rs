//! Finds out whether an HTTP server's JSON-RPC errors mean that it has forgotten us, as many say under status 200.

use std::sync::Arc;
use std::time::Duration;

use super::channel::{Channel, LinkTransport};
use super::probe::{self, ErrorCode};
use super::{LinkError, LinkErrorKind, LinkEvent, handshake};
use crate::config::ProbeMethod;
use crate::sys::clock;
use crate::sys::throttle::Throttle;
use crate::wire::era::code;
use crate::wire::{Era, Field, Kind, Message};

/// Errors count as signs of life and so put off the keepalive. After this many in a row we probe all the same.
const ERRORS_BEFORE_PROBE: u32 = 2;
const PROBE_GAP: Duration = Duration::from_secs(2);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Doubts {
    errors_in_a_row: u32,
    probes: Throttle,
    /// A new session answered a probe with this error too, so it says nothing about the session.
    usual_probe_error: ErrorCode,
}

#[derive(PartialEq)]
pub enum Handshaking {
    Done,
    LeftToNextLink,
}

impl Doubts {
    /// Notes the reply to a call, and returns true if a probe is due.
    pub fn note_reply(&mut self, reply: &Message) -> bool {
        if reply.kind() != Kind::Error {
            self.errors_in_a_row = 0;
            return false;
        }
        reply.integer(Field::Code) != Some(code::METHOD_NOT_FOUND) && self.note_error()
    }

    fn note_error(&mut self) -> bool {
        self.errors_in_a_row = self.errors_in_a_row.saturating_add(1);
        self.errors_in_a_row >= ERRORS_BEFORE_PROBE && self.probes.admits(clock::now(), PROBE_GAP)
    }
}

impl Channel {
    pub fn is_http(&self) -> bool {
        matches!(self.transport, LinkTransport::Streamable(_) | LinkTransport::EventSource(_))
    }

    /// Notes a call that was refused by an HTTP status alone, and could not be given a new session at once.
    pub fn note_refused_call(self: &Arc<Self>) {
        let is_due = self.state.lock().doubts.note_error();
        if is_due {
            self.probe_session();
        }
    }

    pub fn probe_session(self: &Arc<Self>) {
        if self.is_http() {
            log::debug!("link {}: its calls get only errors, so it is probed", self.id);
            let channel = self.clone();
            self.spawn(Box::pin(async move { drop(probe::probe(&channel, ProbeMethod::Auto, PROBE_TIMEOUT).await) }));
        }
    }

    /// Takes in the answer to a probe, and returns true if the session is in doubt.
    pub fn doubts_session_after(&self, error: ErrorCode) -> bool {
        let doubts = &mut self.state.lock().doubts;
        if error.is_none() {
            doubts.usual_probe_error = None;
        }
        self.is_http() && error != doubts.usual_probe_error
    }

    pub fn believe_probe_error(&self, error: ErrorCode) {
        self.state.lock().doubts.usual_probe_error = error;
    }

    /// A modern link has no session to renew, so it gives way to a new link, which finds the server's era afresh.
    pub async fn shake_hands_again(self: &Arc<Self>) -> Result<Handshaking, LinkError> {
        match (&self.transport, self.era()) {
            (LinkTransport::Streamable(http), Era::Legacy) => {
                http.renew_session(self, http.session.wait_for_renewal().await).await?;
            }
            (LinkTransport::EventSource(_), Era::Legacy) => {
                handshake::renew(self).await.inspect_err(|error| self.drop_if_idle(error.clone()))?;
                self.emit(LinkEvent::Renewed);
            }
            _ => {
                self.drop_if_idle(LinkErrorKind::Lost.before_delivery("it is closed, to shake hands again"));
                return Ok(Handshaking::LeftToNextLink);
            }
        }
        Ok(Handshaking::Done)
    }
}
