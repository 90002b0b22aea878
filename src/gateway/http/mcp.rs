//! Streamable HTTP: in a session for the legacy era, and stateless for the modern.

use std::future::poll_fn;
use std::task::Poll;

use futures_util::StreamExt;
use http::header::ACCEPT;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, Uri};

use super::events::{Events, HEARTBEAT};
use super::response::{self, JSON, Response};
use super::sessions::{Purpose, Use};
use super::{Client, request};
use crate::gateway::call::{Call, Submission};
use crate::gateway::connections::Phase;
use crate::gateway::problem::Problem;
use crate::relay::{self, Outgoing, Peer, PeerKind};
use crate::sys::clock;

pub static SESSION: HeaderName = HeaderName::from_static("mcp-session-id");
static LAST_EVENT: HeaderName = HeaderName::from_static("last-event-id");

pub async fn post(
    client: &Client,
    server: Option<&str>,
    uri: &Uri,
    headers: HeaderMap,
    submission: Submission,
) -> Result<Response, Problem> {
    let message = submission.message();
    let answering = |problem: Problem| problem.answering(submission.request_id());
    if message.is_some_and(|message| relay::opens_session(message, &headers)) {
        let peer = client.shared.relay.peer(request::peer_info(server, uri, PeerKind::Session));
        let peer = peer.map_err(|rejection| answering(rejection.into()))?;
        return open_session(client, server, peer, submission, &headers).await;
    }
    let (peer, session) = match session_id(&headers).filter(|_| !message.is_some_and(relay::is_modern)) {
        Some(id) => {
            let purpose = Purpose::Calls(submission.calls());
            let (peer, using) = client.shared.sessions.enter(id, server, purpose).map_err(answering)?;
            let using = using.resumable(peer.takes_priming_events());
            (peer, Some(using))
        }
        None => (stateless_peer(client, server, uri).map_err(answering)?, None),
    };
    let call = submission.submit(&peer, session.as_ref().map_or(0, Use::other_calls), Some(&headers))?;
    // A session's peer is not kept, so that ending the session cancels its calls.
    let _stateless = Some(peer).filter(|_| session.is_none());
    Ok(match call {
        Some(call) => answer(client, Running { call: Some(call), session }, headers).await,
        None => response::empty(StatusCode::ACCEPTED),
    })
}

pub fn listen(client: &Client, server: Option<&str>, headers: &HeaderMap) -> Result<Response, Problem> {
    let (peer, using) =
        client.shared.sessions.enter(session_id(headers).unwrap_or_default(), server, Purpose::Stream)?;
    if client.status.phase() != Phase::Answering || !takes_events(headers) {
        return Err(Problem::new(StatusCode::NOT_ACCEPTABLE, "GET takes no body, and gives only text/event-stream"));
    }
    if let Some(event_id) = headers.get(&LAST_EVENT) {
        let rest = Events::after(event_id.as_bytes(), &using)?;
        return Ok(rest.map_or_else(|| response::empty(StatusCode::NO_CONTENT), response::events));
    }
    client.status.enter(Phase::Listening);
    Ok(response::events(Events::of_session(peer.notifications(), client.shared.clone(), using)))
}

pub fn end(client: &Client, server: Option<&str>, headers: &HeaderMap) -> Result<Response, Problem> {
    client.shared.sessions.end(session_id(headers).unwrap_or_default(), server)?;
    Ok(response::empty(StatusCode::OK))
}

fn session_id(headers: &HeaderMap) -> Option<&[u8]> {
    headers.get(&SESSION).map(HeaderValue::as_bytes)
}

fn takes_events(headers: &HeaderMap) -> bool {
    let names_them = |accept: &str| ["text/event-stream", "text/*", "*/*"].iter().any(|kind| accept.contains(kind));
    !headers.contains_key(ACCEPT) || headers.get_all(ACCEPT).iter().any(|accept| accept.to_str().is_ok_and(names_them))
}

fn stateless_peer(client: &Client, server: Option<&str>, uri: &Uri) -> Result<Peer, Problem> {
    let mut last = client.stateless.lock();
    if let Some((_, peer)) = last.as_ref().filter(|(known, _)| known == uri) {
        return Ok(peer.clone());
    }
    let peer = client.shared.relay.peer(request::peer_info(server, uri, PeerKind::Stateless))?;
    *last = Some((uri.clone(), peer.clone()));
    Ok(peer)
}

/// Always answered whole, since only the reply tells whether there is a session to name in the headers.
async fn open_session(
    client: &Client,
    server: Option<&str>,
    peer: Peer,
    initialize: Submission,
    headers: &HeaderMap,
) -> Result<Response, Problem> {
    let request_id = initialize.request_id().map(<[u8]>::to_vec);
    let mut response = response::empty(StatusCode::ACCEPTED);
    if let Some(mut call) = initialize.submit(&peer, 0, Some(headers))? {
        while let Some(outgoing) = call.next().await {
            if let Outgoing::Reply(reply, status) = outgoing {
                response = response::whole(status, JSON, reply, HeaderMap::new());
            }
        }
    }
    if peer.version().is_some() {
        let id = client.shared.sessions.open(peer, server, clock::now());
        response.headers_mut().insert(&SESSION, id.map_err(|problem| problem.answering(request_id.as_deref()))?);
    }
    Ok(response)
}

/// A call whose response has not begun. If the agent hangs up now, hyper drops this.
struct Running {
    call: Option<Call>,
    session: Option<Use>,
}

impl Drop for Running {
    fn drop(&mut self) {
        if let (Some(call), Some(session)) = (self.call.take(), self.session.take()) {
            drop(Events::of_call(call, None, Some(session)));
        }
    }
}

/// One JSON reply if that is the first thing to come, and soon. Otherwise a stream, which heartbeats keep open.
async fn answer(client: &Client, mut running: Running, headers: HeaderMap) -> Response {
    let is_overdue = || clock::now() - client.status.activity.lock().since >= HEARTBEAT;
    let first = poll_fn(|cx| {
        let Some(call) = &mut running.call else { return Poll::Ready(None) };
        loop {
            match call.poll_next_unpin(cx) {
                Poll::Ready(Some(Outgoing::Interim(_))) if !takes_events(&headers) => {}
                Poll::Pending if is_overdue() && takes_events(&headers) => return Poll::Ready(None),
                polled => return polled,
            }
        }
    })
    .await;
    match (first, running.call.take()) {
        (Some(Outgoing::Reply(reply, status)), _) => response::whole(status, JSON, reply, headers),
        (first, Some(call)) => {
            if call.is_subscription() {
                client.status.enter(Phase::Listening);
            }
            response::events(Events::of_call(call, first, running.session.take()))
        }
        (_, None) => response::empty(StatusCode::ACCEPTED),
    }
}
