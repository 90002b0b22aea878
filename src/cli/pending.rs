//! The entry points that `daemon` and `process` will provide.

pub mod daemon {
    #[allow(dead_code)]
    pub struct Options {
        pub config_path: std::path::PathBuf,
        pub config: crate::config::Config,
        pub state: crate::paths::StateDir,
    }
    pub fn serve(_: Options) -> anyhow::Result<()> {
        todo!()
    }
    pub fn resume() -> anyhow::Result<()> {
        todo!()
    }
    pub fn verify_handover() -> anyhow::Result<()> {
        todo!()
    }
}
