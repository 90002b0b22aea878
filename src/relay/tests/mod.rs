//! Tests of the relay over a real supervisor. The tests play the agents and the server, and move the clock themselves.

mod layers;
mod private;
mod questions;
mod races;
mod rig;
mod tasks;
