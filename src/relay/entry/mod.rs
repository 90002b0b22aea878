//! Where work enters the relay: an agent's messages through its [`Peer`], and a server's through the supervisor.

mod dispatch;
mod exchange;
mod intake;
mod listener;
mod peer;

pub use self::dispatch::Shared;
pub use self::exchange::{Exchange, Outgoing};
pub use self::intake::opens_session;
pub use self::listener::listen_to_supervisor;
pub use self::peer::{Notifications, Peer, PeerSaver};
