//! The transports that reach a server by its URL.

mod cookies;
mod endpoint;
mod errors;
mod event_reader;
mod event_source;
mod redirects;
mod request;
mod session;
mod slices;
mod streamable;
mod websocket;
mod websocket_frames;

pub use endpoint::Endpoint;
pub use event_source::EventSource;
pub use streamable::Streamable;
pub use websocket::WebSocket;
