//! The black-box tests use this harness to run a supervisor, mock servers and agents.
//!
//! ```ignore
//! let lab = Lab::new();
//! let db = lab.mock("db", Legacy);
//! let warden = lab.serve(&db.entry("breaker = { failures = 1 }"));
//! let mut agent = warden.agent("/mcp/db", Modern);
//! assert_eq!(agent.call("echo", json!({"text": "hi"})).text(), "hi");
//! warden.expect("db", json!({"breaker": {"state": "closed"}}));
//! ```

mod agent;
mod http;
mod lab;
mod mock;
mod transports;
mod warden;

use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use tokio::net::TcpSocket;

pub use Era::{Legacy, Modern};
pub use agent::{Agent, Reply};
pub use http::{Connection, Response};
pub use lab::{Lab, Process, Run};
pub use mock::Mock;
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
pub use transports::{Bridge, Http, Transport};
pub use warden::Warden;

/// Every wait ends after this long. Only a failing test waits for all of it.
pub const TIMEOUT: Duration = Duration::from_secs(40);
/// Under `ulimit -d`, a process that allocates more than this aborts.
pub const MEMORY_CAP_KIB: usize = 512 << 10;
pub const ERAS: [Era; 2] = [Legacy, Modern];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Era {
    Legacy,
    Modern,
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

#[track_caller]
pub fn wait_for<T>(what: &str, find: impl FnMut() -> Option<T>) -> T {
    let Some(found) = try_wait_for(find) else { panic!("waited in vain until {what}") };
    found
}

/// Polls until `find` gives something, and gives `None` at the timeout.
pub fn try_wait_for<T>(mut find: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match find() {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(40)),
            found => return found,
        }
    }
}

/// Says whether `value` has every field of `pattern`, at any depth.
pub fn fits(value: &Value, pattern: &Value) -> bool {
    match pattern.as_object() {
        Some(fields) => fields.iter().all(|(key, pattern)| fits(&value[key], pattern)),
        None => value == pattern,
    }
}

/// A zombie is not alive.
pub fn alive(pid: u32) -> bool {
    procfs::process::Process::new(pid as i32).and_then(|process| process.stat()).is_ok_and(|stat| stat.state != 'Z')
}

/// Picks a port below the range that the kernel hands out, so that it stays free while a server restarts.
pub fn free_port() -> u16 {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let first = std::process::id() * 613;
    let next = || 10_000 + ((first + u32::from(TAKEN.fetch_add(1, Ordering::Relaxed))) % 20_000) as u16;
    std::iter::repeat_with(next).find(|&port| can_bind(port)).unwrap()
}

/// It does not listen: a child that another test is spawning holds a copy until its exec, and that would take the port.
fn can_bind(port: u16) -> bool {
    let probe = TcpSocket::new_v4().unwrap();
    probe.set_reuseaddr(true).unwrap();
    probe.bind(([127, 0, 0, 1], port).into()).is_ok()
}
