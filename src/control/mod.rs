//! The operators' socket, and its client.

mod access;
mod attach;
mod client;
mod connection;
mod features;
mod flood;
mod limit;
mod protocol;
mod server;
mod ssh;
#[cfg(test)]
mod tests;
mod tunnel;
mod update;

pub use attach::{attach, attach_when_reached};
pub use client::{Client, Error, Purpose, Target, connect, greeting_at};
pub use server::{Saved, Server, Supervisor};
pub use ssh::Ssh;
pub use tunnel::Remote;
