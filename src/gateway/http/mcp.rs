//! Streamable HTTP: in a session for the legacy era, and stateless for the modern.

use std::future::poll_fn;
use std::task::Poll;

use futures_util::StreamExt;
use http::header::ACCEPT;
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri};

use super::events::{EventStream, HEARTBEAT};
use super::response::{self, JSON, Response};
use super::sessions::{Purpose, SessionGuard};
use super::{ConnectionContext, request};
use crate::gateway::connections::Phase;
use crate::gateway::error::GatewayError;
use crate::gateway::submission::{ReplyStream, Submission};
use crate::relay::{self, Outgoing, Peer, PeerKind};
use crate::sys::clock;

pub static SESSION: HeaderName = HeaderName::from_static("mcp-session-id");
static LAST_EVENT: HeaderName = HeaderName::from_static("last-event-id");

pub async fn post(
    context: &ConnectionContext,
    server: Option<&str>,
    uri: &Uri,
    headers: HeaderMap,
    submission: Submission,
) -> Result<Response, GatewayError> {
    let message = submission.message();
    let answering = |error: GatewayError| error.answering(submission.request_id());
    if message.is_some_and(|message| relay::opens_session(message, &headers)) {
        let peer = context.shared.relay.peer(request::peer_info(server, uri, PeerKind::Session));
        let peer = peer.map_err(|rejection| answering(rejection.into()))?;
        return open_session(context, server, peer, submission, &headers).await;
    }
    // A modern request describes itself, so any session that it names is ignored.
    let (peer, session) = match session_id(&headers) {
        Some(id) if !message.is_some_and(relay::is_modern) => {
            let purpose = Purpose::Calls(submission.calls());
            let (peer, guard) = context.shared.sessions.enter(id, server, purpose).map_err(answering)?;
            let guard = guard.resumable(peer.takes_priming_events());
            (peer, Some(guard))
        }
        _ => {
            let rejected = || context.shared.relay.rejected_peer(request::peer_info(server, uri, PeerKind::Stateless));
            let peer = stateless_peer(context, server, uri);
            (peer.map_err(|error| submission.reject(&rejected(), Some(&headers), error))?, None)
        }
    };
    let call = submission.submit(&peer, session.as_ref().map_or(0, SessionGuard::other_calls), Some(&headers))?;
    // Only a stateless peer is kept alive here. A session's peer must go when the session ends, which cancels its
    // calls.
    let _stateless = session.is_none().then_some(peer);
    Ok(match call {
        Some(call) => answer(context, PendingResponse { call: Some(call), session }, headers).await,
        None => response::empty(StatusCode::ACCEPTED),
    })
}

/// Tells a server that waits for an agent's answer if this error has refused that answer.
pub fn end_question(context: &ConnectionContext, server: Option<&str>, head: &Parts, error: &GatewayError) {
    if !error.is_about_unusable_message() {
        return;
    }
    let enter = |id| context.shared.sessions.enter(id, server, Purpose::Calls(0)).ok();
    let in_session = session_id(&head.headers).and_then(enter).map(|(peer, _)| peer);
    if let Some(peer) = in_session.or_else(|| stateless_peer(context, server, &head.uri).ok()) {
        error.end_question(&peer);
    }
}

pub fn listen(
    context: &ConnectionContext,
    server: Option<&str>,
    headers: &HeaderMap,
) -> Result<Response, GatewayError> {
    let (peer, guard) =
        context.shared.sessions.enter(session_id(headers).unwrap_or_default(), server, Purpose::Stream)?;
    if context.status.phase() != Phase::Answering || !takes_events(headers) {
        return Err(GatewayError::new(
            StatusCode::NOT_ACCEPTABLE,
            "GET takes no body, and gives only text/event-stream",
        ));
    }
    if let Some(event_id) = headers.get(&LAST_EVENT) {
        let rest = EventStream::after(event_id.as_bytes(), &guard)?;
        return Ok(rest.map_or_else(|| response::empty(StatusCode::NO_CONTENT), response::events));
    }
    context.status.enter(Phase::Listening);
    Ok(response::events(EventStream::of_session(peer.notifications(), context.shared.clone(), guard)))
}

pub fn end(context: &ConnectionContext, server: Option<&str>, headers: &HeaderMap) -> Result<Response, GatewayError> {
    context.shared.sessions.end(session_id(headers).unwrap_or_default(), server)?;
    Ok(response::empty(StatusCode::OK))
}

fn session_id(headers: &HeaderMap) -> Option<&[u8]> {
    headers.get(&SESSION).map(HeaderValue::as_bytes)
}

fn takes_events(headers: &HeaderMap) -> bool {
    let names_them = |accept: &str| ["text/event-stream", "text/*", "*/*"].iter().any(|kind| accept.contains(kind));
    !headers.contains_key(ACCEPT) || headers.get_all(ACCEPT).iter().any(|accept| accept.to_str().is_ok_and(names_them))
}

fn stateless_peer(context: &ConnectionContext, server: Option<&str>, uri: &Uri) -> Result<Peer, GatewayError> {
    let mut last = context.stateless.lock();
    if let Some((_, peer)) = last.as_ref().filter(|(known, _)| known == uri) {
        return Ok(peer.clone());
    }
    let peer = context.shared.relay.peer(request::peer_info(server, uri, PeerKind::Stateless))?;
    *last = Some((uri.clone(), peer.clone()));
    Ok(peer)
}

/// Answers `initialize` without streaming, since only the reply tells whether there is a session to name in the
/// headers.
async fn open_session(
    context: &ConnectionContext,
    server: Option<&str>,
    peer: Peer,
    initialize: Submission,
    headers: &HeaderMap,
) -> Result<Response, GatewayError> {
    let request_id = initialize.request_id().map(<[u8]>::to_vec);
    let mut response = response::empty(StatusCode::ACCEPTED);
    if let Some(mut call) = initialize.submit(&peer, 0, Some(headers))? {
        while let Some(outgoing) = call.next().await {
            if let Outgoing::Reply(reply, status) = outgoing {
                response = response::whole(status, JSON, reply, HeaderMap::new());
            }
        }
    }
    if let Some(version) = peer.version() {
        log::debug!(
            "an agent agreed on revision {version}, so it needs a session on /mcp/{}",
            server.unwrap_or_default()
        );
        let id = context.shared.sessions.open(peer, server, clock::now());
        response.headers_mut().insert(&SESSION, id.map_err(|error| error.answering(request_id.as_deref()))?);
    }
    Ok(response)
}

/// Holds a call whose response has not begun. If the agent hangs up now, hyper drops this, and a call in a session goes
/// on in the background.
struct PendingResponse {
    call: Option<ReplyStream>,
    session: Option<SessionGuard>,
}

impl Drop for PendingResponse {
    fn drop(&mut self) {
        if let (Some(call), Some(session)) = (self.call.take(), self.session.take()) {
            drop(EventStream::of_call(call, None, Some(session)));
        }
    }
}

/// Answers with plain JSON if the reply comes first and soon. Otherwise it opens a stream, which heartbeats keep alive.
async fn answer(context: &ConnectionContext, mut pending: PendingResponse, headers: HeaderMap) -> Response {
    // A call that has only just begun needs no look at the clock.
    let mut is_new = true;
    let mut is_overdue =
        || !std::mem::take(&mut is_new) && clock::now() - context.status.activity.lock().since >= HEARTBEAT;
    let first = poll_fn(|cx| {
        let Some(call) = &mut pending.call else { return Poll::Ready(None) };
        loop {
            match call.poll_next_unpin(cx) {
                Poll::Ready(Some(Outgoing::Interim(_))) if !takes_events(&headers) => {}
                Poll::Pending if is_overdue() && takes_events(&headers) => return Poll::Ready(None),
                polled => return polled,
            }
        }
    })
    .await;
    match (first, pending.call.take()) {
        (Some(Outgoing::Reply(reply, status)), _) => response::whole(status, JSON, reply, headers),
        (first, Some(call)) => {
            if call.is_subscription() {
                context.status.enter(Phase::Listening);
            }
            response::events(EventStream::of_call(call, first, pending.session.take()))
        }
        (_, None) => response::empty(StatusCode::ACCEPTED),
    }
}
