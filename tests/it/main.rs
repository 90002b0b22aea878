//! Black-box tests: the real binary, real child processes and loopback sockets.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::unreachable)]

pub mod harness;

mod agents;
mod alerts;
mod budget;
mod canaries;
mod changes;
mod check;
mod commands;
mod connect;
mod console;
mod counts;
mod debug_log;
mod detach;
mod diagnosis;
mod eras;
mod fleet;
mod gateway;
mod gateway_limits;
mod gateway_upgrade;
mod health;
mod history;
mod hosted;
mod hosts;
mod import;
mod limits;
mod lists;
mod login;
mod lost_answers;
mod mending;
mod names;
mod notifications;
mod past;
mod private;
mod questions;
mod released;
mod reload;
mod rollback;
mod supervision;
mod tasks;
mod tools;
mod trees;
mod upgrade;
mod upgrade_waits;
