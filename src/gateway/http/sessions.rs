//! The sessions of legacy agents over HTTP.

use std::cmp::Reverse;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use http::{HeaderValue, StatusCode};
use parking_lot::Mutex;

use super::replay::ReplayBuffer;
use crate::gateway::error::GatewayError;
use crate::gateway::limits;
use crate::gateway::saved::SavedSession;
use crate::model::{Moment, ServerName};
use crate::relay::{Peer, PeerSaver, Relay};
use crate::sys::clock;

/// The peer's type is a parameter only so that the rules can be tested without a relay.
pub struct Sessions<P = Peer>(Mutex<HashMap<String, Session<P>>>);

struct Session<P> {
    peer: P,
    /// A session is valid only on the route that it was opened on.
    server: Option<ServerName>,
    usage: Arc<Mutex<SessionUsage>>,
}

#[derive(Default)]
struct SessionUsage {
    calls: usize,
    streams: usize,
    last_used: Moment,
    /// These belong to the session's calls whose streams can be resumed.
    replay_buffers: Vec<Weak<ReplayBuffer>>,
}

#[derive(Clone, Copy)]
pub enum Purpose {
    Calls(usize),
    Stream,
}

/// Counts a request's calls or stream against its session, and keeps the session from expiring until it is dropped.
pub struct SessionGuard {
    usage: Arc<Mutex<SessionUsage>>,
    calls: usize,
    streams: usize,
    is_resumable: bool,
}

impl SessionGuard {
    pub fn resumable(mut self, is_resumable: bool) -> Self {
        self.is_resumable = is_resumable;
        self
    }

    pub fn new_replay_buffer(&self) -> Arc<ReplayBuffer> {
        let buffer = Arc::new(ReplayBuffer::new(self.is_resumable.then(|| fastrand::u64(..))));
        let replay_buffers = &mut self.usage.lock().replay_buffers;
        replay_buffers.retain(|buffer| buffer.strong_count() > 0);
        if self.is_resumable {
            replay_buffers.push(Arc::downgrade(&buffer));
        }
        buffer
    }

    pub fn replay_buffer(&self, stream_id: u64) -> Option<Arc<ReplayBuffer>> {
        self.usage
            .lock()
            .replay_buffers
            .iter()
            .filter_map(Weak::upgrade)
            .find(|buffer| buffer.stream_id == Some(stream_id))
    }

    pub fn other_calls(&self) -> usize {
        self.usage.lock().calls - self.calls
    }
}

impl Drop for SessionGuard {
    fn drop(&mut self) {
        let mut usage = self.usage.lock();
        usage.calls -= self.calls;
        usage.streams -= self.streams;
        usage.last_used = clock::now();
    }
}

impl<P> Session<P> {
    fn new(peer: P, server: Option<ServerName>, last_used: Moment) -> Self {
        Self { peer, server, usage: Arc::new(Mutex::new(SessionUsage { last_used, ..SessionUsage::default() })) }
    }

    fn idle_since(&self) -> Option<Moment> {
        let usage = self.usage.lock();
        (usage.calls + usage.streams == 0).then_some(usage.last_used)
    }
}

impl<P> Default for Sessions<P> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<P: Clone> Sessions<P> {
    /// Opens a session and gives its id. At the limit, the longest idle session may be ended to make room.
    pub fn open(&self, peer: P, server: Option<&str>, now: Moment) -> Result<HeaderValue, GatewayError> {
        let mut sessions = self.0.lock();
        if sessions.len() >= limits::SESSIONS {
            let idle = sessions.iter().filter_map(|(id, session)| Some((session.idle_since()?, id)));
            let evicted =
                idle.min().filter(|&(since, _)| now - since >= limits::MIN_IDLE_TO_EVICT).map(|(_, id)| id.clone());
            let why = format!("all {} sessions are in use; end some with DELETE, or try again later", limits::SESSIONS);
            sessions.remove(&evicted.ok_or(GatewayError::new(StatusCode::SERVICE_UNAVAILABLE, why))?);
            log::debug!("ended the longest idle session, since the gateway is at its limit of sessions");
        }
        let failed =
            |error: String| GatewayError::new(StatusCode::INTERNAL_SERVER_ERROR, format!("no session id: {error}"));
        let mut random = [0; 16];
        getrandom::fill(&mut random).map_err(|error| failed(error.to_string()))?;
        let id = format!("{:032x}", u128::from_ne_bytes(random));
        let header = HeaderValue::from_str(&id).map_err(|error| failed(error.to_string()))?;
        sessions.insert(id, Session::new(peer, server.map(Into::into), now));
        Ok(header)
    }

    pub fn enter(&self, id: &[u8], server: Option<&str>, purpose: Purpose) -> Result<(P, SessionGuard), GatewayError> {
        let sessions = self.0.lock();
        let found = str::from_utf8(id).ok().and_then(|id| sessions.get(id));
        let Some(session) = found.filter(|session| session.server.as_ref().map(ServerName::as_str) == server) else {
            return Err(GatewayError::new(
                StatusCode::NOT_FOUND,
                "the session is unknown or has ended; initialize again",
            ));
        };
        let (calls, streams) = match purpose {
            Purpose::Calls(calls) => (calls, 0),
            Purpose::Stream => (0, 1),
        };
        let mut usage = session.usage.lock();
        usage.calls += calls;
        usage.streams += streams;
        Ok((session.peer.clone(), SessionGuard { usage: session.usage.clone(), calls, streams, is_resumable: false }))
    }

    pub fn end(&self, id: &[u8], server: Option<&str>) -> Result<(), GatewayError> {
        // Holding the peer here ensures that it is dropped only after the lock has been released.
        let _peer = self.enter(id, server, Purpose::Calls(0))?;
        self.0.lock().remove(&*String::from_utf8_lossy(id));
        Ok(())
    }

    pub fn sweep(&self, now: Moment) {
        self.0.lock().retain(|_, session| {
            let has_expired = session.idle_since().is_some_and(|since| now - since >= limits::IDLE_SESSION_TIMEOUT);
            if has_expired {
                log::debug!("ended a session that had been idle for {:?}", limits::IDLE_SESSION_TIMEOUT);
            }
            !has_expired
        });
    }

    /// This includes calls whose agent has hung up.
    pub fn any_calling(&self) -> bool {
        self.0.lock().values().any(|session| session.usage.lock().calls > 0)
    }
}

impl Sessions {
    /// The sessions that were used last come first, since there is room for the waiting logs of only a few.
    pub fn save(&self, peers: &mut PeerSaver) -> Vec<SavedSession> {
        let save = |(id, session): (&String, &Session<Peer>)| {
            let peer = peers.save(&session.peer);
            let server = session.server.as_ref().map(|server| server.as_str().to_owned());
            let usage = session.usage.lock();
            let replay_buffers =
                usage.replay_buffers.iter().filter_map(Weak::upgrade).map(|buffer| buffer.save()).collect();
            SavedSession { id: id.clone(), peer, server, last_used: usage.last_used, replay_buffers }
        };
        let sessions = self.0.lock();
        let mut sessions: Vec<_> = sessions.iter().collect();
        sessions.sort_by_cached_key(|(_, session)| Reverse(session.usage.lock().last_used));
        sessions.into_iter().map(save).collect()
    }

    pub fn restore(saved: Vec<SavedSession>, relay: &Relay) -> Self {
        let restore = |saved: SavedSession| {
            let peer = relay.restore_peer(saved.peer);
            let session = Session::new(peer, saved.server.map(ServerName::new), saved.last_used);
            session.usage.lock().replay_buffers = saved.replay_buffers.into_iter().map(ReplayBuffer::restore).collect();
            (saved.id, session)
        };
        Self(Mutex::new(saved.into_iter().map(restore).collect()))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const INSTANT: Duration = Duration::from_nanos(1);

    fn knows(sessions: &Sessions<()>, id: &HeaderValue) -> bool {
        sessions.0.lock().contains_key(id.to_str().unwrap())
    }

    #[test]
    fn a_session_expires_at_its_deadline_unless_it_is_in_use() {
        let sessions = Sessions::default();
        let [idle, listening] = [(); 2].map(|()| sessions.open((), None, Moment::ZERO).unwrap());
        let _stream = sessions.enter(listening.as_bytes(), None, Purpose::Stream).unwrap();
        sessions.sweep(Moment::ZERO + limits::IDLE_SESSION_TIMEOUT - INSTANT);
        assert!(knows(&sessions, &idle));
        sessions.sweep(Moment::ZERO + limits::IDLE_SESSION_TIMEOUT);
        assert!(!knows(&sessions, &idle) && knows(&sessions, &listening));
    }

    #[test]
    fn at_the_limit_only_a_session_that_has_long_been_idle_makes_room() {
        let sessions = Sessions::default();
        let [calling, oldest] = [(); 2].map(|()| sessions.open((), None, Moment::ZERO).unwrap());
        let _call = sessions.enter(calling.as_bytes(), None, Purpose::Calls(1)).unwrap();
        for _ in 2..limits::SESSIONS {
            sessions.open((), None, Moment::ZERO + INSTANT).unwrap();
        }
        let refused = sessions.open((), None, Moment::ZERO + limits::MIN_IDLE_TO_EVICT - INSTANT).unwrap_err();
        assert_eq!(refused.status, StatusCode::SERVICE_UNAVAILABLE);

        sessions.open((), None, Moment::ZERO + limits::MIN_IDLE_TO_EVICT).unwrap();
        assert!(knows(&sessions, &calling) && !knows(&sessions, &oldest));
        assert_eq!(sessions.0.lock().len(), limits::SESSIONS);
    }
}
