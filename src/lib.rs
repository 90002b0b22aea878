//! The internals of the `mcpwarden` binary. No Rust API is offered.
//!
//! A module is public only if a benchmark, test or fuzzer links it, so that the compiler can find dead code in the rest.
#![doc(hidden)]

mod catalog;
pub mod cli;
pub mod config;
pub mod console;
mod control;
mod daemon;
mod demo;
mod diagnosis;
pub mod gateway;
pub mod health;
pub mod history;
mod import;
pub mod model;
mod observe;
pub mod policy;
pub mod process;
mod relay;
pub mod snapshot;
pub mod stats;
pub mod store;
mod supervisor;
pub mod sys;
mod upstream;
pub mod wire;
