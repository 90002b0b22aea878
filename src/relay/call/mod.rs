//! The path of a call. Start with `forward`, which names each step in order.

mod admission;
mod admitted;
mod arrival;
mod bridge;
mod bridge_state;
mod forward;
mod loops;
mod outbound;
mod reply;
mod suspend;
mod tasks;

pub use self::arrival::record_rejected;
pub use self::forward::forward;
pub use self::suspend::{SuspendedCalls, continues_a_call};
pub use self::tasks::list_tasks;
