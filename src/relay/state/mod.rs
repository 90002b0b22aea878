//! What the relay remembers. Nothing here knows of the features or calls that use it.
//!
//! Only the [`Hub`] has a clock. The other types are told the time when they need it.

mod agent;
mod error;
mod hub;
mod ids;
mod in_flight;
mod instance;
mod job;
mod mailbox;
mod profile;
mod questions;
mod request;
mod targets;
mod tasks;
mod watchers;
mod workspace;

pub use self::agent::Agent;
pub use self::error::{RelayError, Result, refusal_reply};
pub use self::hub::{Clock, Hub, LIST_CHANGE_WEIGHT};
pub use self::ids::fingerprint;
pub use self::in_flight::{InFlight, Pause, Question};
pub use self::instance::{ABANDONED_CALL_TIME, Callers, Complaint, Granted, Instance, Wanted};
pub use self::job::Job;
pub use self::mailbox::Mailbox;
pub use self::profile::{Hello, PeerInfo, PeerKind};
pub use self::questions::{Asker, MAX_QUESTIONS};
pub use self::request::{Answer, Caller, Recipient, Request};
pub use self::targets::{Route, Target, no_such_server};
pub use self::tasks::Task;
pub use self::watchers::{ForwardedFilter, MAX_RESOURCES, ResourceWatch, Watcher};
