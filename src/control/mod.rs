//! The operators' socket, and its client.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::config::Config;
use crate::handover::Descriptors;
use crate::paths::StateDir;
use crate::snapshot::{Answer, Command, Commander, Snapshot};

#[derive(Debug, Serialize, Deserialize)]
pub struct Saved {}

pub struct Server {}

impl Server {
    pub fn start(
        _snapshots: watch::Receiver<Snapshot>,
        _commander: Commander,
        _config: watch::Receiver<Arc<Config>>,
        _state: &StateDir,
        _inherited: Option<(Saved, &mut Descriptors)>,
    ) -> io::Result<Self> {
        todo!()
    }

    pub fn save(&self, _descriptors: &mut Descriptors) -> io::Result<Saved> {
        todo!()
    }

    pub async fn shutdown(self) {}
}

pub struct Client {}

impl Client {
    pub async fn ask(&mut self, _command: Command) -> Answer {
        todo!()
    }
}
