//! The operators' socket, and its client.

mod access;
mod attach;
mod client;
mod connection;
mod features;
mod limit;
mod protocol;
mod server;
mod ssh;
#[cfg(test)]
mod tests;
mod update;

pub use attach::attach;
pub use client::{Client, Error, Purpose, Target, connect, greeting_at};
pub use server::{Saved, Server, Supervisor};
pub use ssh::{Host, Ssh};
