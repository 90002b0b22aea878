//! A faulty MCP server for the tests. It journals what it sees, and rereads its faults at every message.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::unreachable)]

mod faults;
mod http;
mod protocol;
mod tools;

use std::fs::OpenOptions;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use faults::Faults;
use protocol::Server;

#[derive(Parser)]
pub struct Options {
    /// This folder holds NAME.faults and NAME.journal.
    #[arg(long)]
    dir: PathBuf,
    #[arg(long)]
    name: String,
    #[arg(long)]
    modern: bool,
    /// Serves /mcp, /sse and /ws on loopback, and not stdio.
    #[arg(long)]
    port: Option<u16>,
}

impl Options {
    fn faults(&self) -> Faults {
        let text = std::fs::read(self.dir.join(format!("{}.faults", self.name)));
        text.map(|text| serde_json::from_slice(&text).expect("valid faults")).unwrap_or_default()
    }

    fn journal(&self, event: &str, mut entry: Value) {
        entry["event"] = event.into();
        entry["pid"] = std::process::id().into();
        let path = self.dir.join(format!("{}.journal", self.name));
        // The line is written at once, so that the lines of several instances never mix.
        let file = OpenOptions::new().create(true).append(true).open(path);
        file.and_then(|mut file| file.write_all(format!("{entry}\n").as_bytes())).ok();
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let options = Options::parse();
    let faults = options.faults();
    let _ignored = faults.stubborn.then(|| signal(SignalKind::terminate()).unwrap());
    options.journal("start", json!({}));
    eprint!("{}", faults.stderr);
    tokio::time::sleep(Duration::from_millis(faults.start_delay_ms)).await;
    if let Some(status) = faults.exit_at_start {
        std::process::exit(status);
    }
    let server = Arc::new(Server::new(options));
    match server.options.port {
        Some(port) => http::serve(server, port).await,
        None => serve_stdio(server).await,
    }
    if faults.stubborn {
        tokio::time::sleep(tools::MAX_LIFETIME).await;
    }
    std::process::exit(0);
}

async fn serve_stdio(server: Arc<Server>) {
    let (to_client, mut outgoing) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        while let Some(line) = outgoing.blocking_recv() {
            writeln!(std::io::stdout(), "{line}").ok();
        }
    });
    server.add_listener(&to_client);
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        server.receive(&line, Value::Null, &to_client);
        while server.options.faults().stop_reading {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
    server.options.journal("eof", json!({}));
}
