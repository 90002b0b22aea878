//! Black-box tests: the real binary, real child processes and loopback sockets.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::unreachable)]

pub mod harness;

mod check;
mod commands;
mod connect;
mod console;
mod detach;
mod gateway;
mod gateway_limits;
mod gateway_upgrade;
mod import;

mod alerts;

mod history;

mod hosted;
mod trees;

mod eras;
mod fleet;
mod limits;
mod lists;
mod login;
mod notifications;
mod questions;
mod released;
mod reload;
mod supervision;
mod tasks;
mod upgrade;
