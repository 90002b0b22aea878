//! The internals of the `mcpwarden` binary. No Rust API is offered.
//!
//! A module is public only if a benchmark, test or fuzzer links it, so that the compiler can find dead code in the rest.
#![doc(hidden)]

mod catalog;
pub mod cli;
mod clock;
pub mod config;
pub mod console;
mod control;
mod daemon;
mod demo;
mod disk;
pub mod gateway;
mod handover;
mod http_client;
mod import;
mod observe;
mod pace;
pub mod paths;
pub mod policy;
pub mod process;
mod relay;
mod reserve;
mod runtime;
pub mod snapshot;
pub mod stats;
pub mod store;
mod supervisor;
mod throttle;
mod upstream;
pub mod wire;
