//! Our config file: finding it, reading it and checking it.

mod settings;

pub use settings::*;
