//! The plain values that every layer shares: names, text, causes, times and outcomes. It imports no other module.

mod call;
mod cause;
mod environment;
mod error_text;
mod moment;
mod name;
mod named;
mod refusal;
pub mod saved;
pub mod secrets;
mod text;
pub mod time;
mod traceparent;
mod tree_sample;
pub mod units;

pub use call::{CallEnd, CallRecord};
pub use cause::{Cause, StopCause};
pub use environment::{AgentEnvironment, MAX_ENVIRONMENT_BYTES, Variables};
pub use error_text::{ErrorText, ErrorTextMode, KeptErrorText};
pub use moment::Moment;
pub use name::{AgentName, InstanceKey, InstanceName, ServerName, ToolName, Workspace};
pub(crate) use named::named_enum;
pub use refusal::{Outcome, Reason, Refusal};
pub use secrets::Secrets;
pub use text::{Text, clean_lines};
pub use traceparent::TraceParent;
pub use tree_sample::TreeSample;
