//! Plumbing over the operating system that several modules share. It knows nothing of MCP.

pub mod blocking;
pub mod clock;
pub mod descriptors;
pub mod disk;
pub mod http_client;
pub mod pace;
pub mod paths;
pub mod reserve;
pub mod resolver;
pub mod runtime;
pub mod shortage;
pub mod stderr;
pub mod task;
pub mod throttle;
