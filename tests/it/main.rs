//! Black-box tests: the real binary, real child processes and loopback sockets.

pub mod harness;

mod check;
mod commands;
mod detach;
mod import;
mod connect;
mod console;
mod gateway;
mod gateway_limits;
mod gateway_upgrade;

mod alerts;

mod history;

mod trees;
mod hosted;

mod login;
mod fleet;
mod reload;
mod supervision;
mod upgrade;
mod eras;
mod lists;
mod notifications;
mod questions;
mod tasks;
