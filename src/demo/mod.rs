//! A supervisor and a console in one process, over a built-in fleet with real traffic and scripted faults.

pub fn run(_options: crate::console::Options) -> anyhow::Result<()> {
    todo!()
}

/// The hidden subcommand `demo-server`.
pub fn server_main(_arguments: Vec<String>) -> anyhow::Result<()> {
    todo!()
}
