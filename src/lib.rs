//! The internals of the `mcpwarden` binary, linked by its benchmarks and fuzzers. No Rust API is offered.
#![doc(hidden)]

pub mod catalog;

pub mod cli;

pub mod clock;

pub mod config;

pub mod console;

pub mod daemon;

pub mod demo;

pub mod gateway;

pub mod control;

pub mod handover;

pub mod paths;

pub mod policy;

pub mod snapshot;

pub mod supervisor;

pub mod upstream;

pub mod wire;

pub mod observe;

pub mod process;

pub mod stats;

pub mod store;

pub mod import;

pub mod relay;
