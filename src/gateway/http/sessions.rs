//! The sessions of legacy agents over HTTP.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use http::{HeaderValue, StatusCode};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::tape::{SavedTape, Tape};
use crate::gateway::limits;
use crate::gateway::problem::Problem;
use crate::model::Moment;
use crate::relay::{Peer, Relay, SavedPeer};
use crate::sys::clock;

/// Generic only so that its rules can be tested without a relay.
pub struct Sessions<P = Peer>(Mutex<HashMap<String, Session<P>>>);

struct Session<P> {
    peer: P,
    /// The route that it was opened on, and the only one that knows it.
    server: Option<String>,
    usage: Arc<Mutex<Usage>>,
}

#[derive(Default)]
struct Usage {
    calls: usize,
    streams: usize,
    last: Moment,
    /// Of its calls' streams that can be resumed.
    tapes: Vec<Weak<Tape>>,
}

#[derive(Serialize, Deserialize)]
pub struct SavedSession {
    id: String,
    peer: SavedPeer,
    server: Option<String>,
    last_used: Moment,
    tapes: Vec<SavedTape>,
}

#[derive(Clone, Copy)]
pub enum Purpose {
    Calls(usize),
    Stream,
}

/// Keeps its session from expiring.
pub struct Use {
    usage: Arc<Mutex<Usage>>,
    calls: usize,
    streams: usize,
    is_resumable: bool,
}

impl Use {
    pub fn resumable(mut self, is_resumable: bool) -> Self {
        self.is_resumable = is_resumable;
        self
    }

    pub fn new_tape(&self) -> Arc<Tape> {
        let tape = Arc::new(Tape::new(self.is_resumable.then(|| fastrand::u64(..))));
        let tapes = &mut self.usage.lock().tapes;
        tapes.retain(|tape| tape.strong_count() > 0);
        tapes.extend(tape.name.map(|_| Arc::downgrade(&tape)));
        tape
    }

    pub fn tape(&self, name: u64) -> Option<Arc<Tape>> {
        self.usage.lock().tapes.iter().filter_map(Weak::upgrade).find(|tape| tape.name == Some(name))
    }

    pub fn other_calls(&self) -> usize {
        self.usage.lock().calls - self.calls
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        let mut usage = self.usage.lock();
        usage.calls -= self.calls;
        usage.streams -= self.streams;
        usage.last = clock::now();
    }
}

impl<P> Session<P> {
    fn new(peer: P, server: Option<String>, last: Moment) -> Self {
        Self { peer, server, usage: Arc::new(Mutex::new(Usage { last, ..Usage::default() })) }
    }

    fn idle_since(&self) -> Option<Moment> {
        let usage = self.usage.lock();
        (usage.calls + usage.streams == 0).then_some(usage.last)
    }
}

impl<P> Default for Sessions<P> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<P: Clone> Sessions<P> {
    /// Gives the new session's id.
    pub fn open(&self, peer: P, server: Option<&str>, now: Moment) -> Result<HeaderValue, Problem> {
        let mut sessions = self.0.lock();
        if sessions.len() >= limits::SESSIONS {
            let idle = sessions.iter().filter_map(|(id, session)| Some((session.idle_since()?, id)));
            let spare = idle.min().filter(|&(since, _)| now - since >= limits::SPARE_SESSION).map(|(_, id)| id.clone());
            let why = format!("all {} sessions are in use; end some with DELETE, or try again later", limits::SESSIONS);
            sessions.remove(&spare.ok_or(Problem::new(StatusCode::SERVICE_UNAVAILABLE, why))?);
        }
        let failed = |error: String| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, format!("no session id: {error}"));
        let mut random = [0; 16];
        getrandom::fill(&mut random).map_err(|error| failed(error.to_string()))?;
        let id = format!("{:032x}", u128::from_ne_bytes(random));
        let header = HeaderValue::from_str(&id).map_err(|error| failed(error.to_string()))?;
        sessions.insert(id, Session::new(peer, server.map(Into::into), now));
        Ok(header)
    }

    pub fn enter(&self, id: &[u8], server: Option<&str>, purpose: Purpose) -> Result<(P, Use), Problem> {
        let sessions = self.0.lock();
        let found = str::from_utf8(id).ok().and_then(|id| sessions.get(id));
        let Some(session) = found.filter(|session| session.server.as_deref() == server) else {
            return Err(Problem::new(StatusCode::NOT_FOUND, "the session is unknown or has ended; initialize again"));
        };
        let (calls, streams) = match purpose {
            Purpose::Calls(calls) => (calls, 0),
            Purpose::Stream => (0, 1),
        };
        let mut usage = session.usage.lock();
        usage.calls += calls;
        usage.streams += streams;
        Ok((session.peer.clone(), Use { usage: session.usage.clone(), calls, streams, is_resumable: false }))
    }

    pub fn end(&self, id: &[u8], server: Option<&str>) -> Result<(), Problem> {
        // The last handle on the peer goes after the lock has.
        let _peer = self.enter(id, server, Purpose::Calls(0))?;
        self.0.lock().remove(&*String::from_utf8_lossy(id));
        Ok(())
    }

    pub fn sweep(&self, now: Moment) {
        self.0.lock().retain(|_, session| session.idle_since().is_none_or(|since| now - since < limits::IDLE_SESSION));
    }

    /// Also counts the calls whose agent has hung up.
    pub fn any_calling(&self) -> bool {
        self.0.lock().values().any(|session| session.usage.lock().calls > 0)
    }
}

impl Sessions {
    pub fn save(&self) -> Vec<SavedSession> {
        let save = |(id, session): (&String, &Session<Peer>)| {
            let (peer, usage) = (session.peer.save(), session.usage.lock());
            let tapes = usage.tapes.iter().filter_map(Weak::upgrade).map(|tape| tape.save()).collect();
            SavedSession { id: id.clone(), peer, server: session.server.clone(), last_used: usage.last, tapes }
        };
        self.0.lock().iter().map(save).collect()
    }

    pub fn restore(saved: Vec<SavedSession>, relay: &Relay) -> Self {
        let restore = |saved: SavedSession| {
            let session = Session::new(relay.restore_peer(saved.peer), saved.server, saved.last_used);
            session.usage.lock().tapes = saved.tapes.into_iter().map(Tape::restore).collect();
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
        sessions.sweep(Moment::ZERO + limits::IDLE_SESSION - INSTANT);
        assert!(knows(&sessions, &idle));
        sessions.sweep(Moment::ZERO + limits::IDLE_SESSION);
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
        let refused = sessions.open((), None, Moment::ZERO + limits::SPARE_SESSION - INSTANT).unwrap_err();
        assert_eq!(refused.status, StatusCode::SERVICE_UNAVAILABLE);

        sessions.open((), None, Moment::ZERO + limits::SPARE_SESSION).unwrap();
        assert!(knows(&sessions, &calling) && !knows(&sessions, &oldest));
        assert_eq!(sessions.0.lock().len(), limits::SESSIONS);
    }
}
