//! The transports that reach a server by its URL.

mod endpoint;
mod event_source;
mod events;
mod refusal;
mod session;
mod streamable;
mod websocket;

pub use endpoint::Endpoint;
pub use event_source::EventSource;
pub use session::SavedSession;
pub use streamable::Streamable;
pub use websocket::WebSocket;
