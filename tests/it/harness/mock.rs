//! Configures a mock server, sets its faults, and reads what it has seen. The server itself is in tests/mock.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::{Era, Lab, Process, alive, eventually, fits, wait_for};

/// `cargo test` builds the example, but `cargo test --test it` does not.
static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let profile = Path::new(env!("CARGO_BIN_EXE_mcpwarden")).parent().unwrap();
    let program = profile.join("examples/mock-server");
    let changed = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
    let mut sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/mock").read_dir().unwrap();
    if sources.any(|source| changed(&source.unwrap().path()) > changed(&program)) {
        let mut build = Command::new(env!("CARGO"));
        build.args(["build", "--quiet", "--example", "mock-server"]).args(profile.ends_with("release").then_some("-r"));
        // Build scripts watch these, so inheriting them from `cargo test` would rebuild our dependencies.
        for (name, _) in std::env::vars_os() {
            if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                build.env_remove(name);
            }
        }
        assert!(build.status().unwrap().success(), "the mock server does not build");
    }
    program
});

#[derive(Clone)]
pub struct Mock {
    lab: Lab,
    pub name: String,
    pub port: Option<u16>,
    /// The program comes first, and then its arguments.
    pub argv: Vec<String>,
}

impl Mock {
    pub(super) fn new(lab: &Lab, name: &str, era: Era, port: Option<u16>) -> Self {
        let mut argv = vec![PROGRAM.display().to_string(), format!("--dir={}", lab.dir().display())];
        argv.push(format!("--name={name}"));
        argv.extend((era == Era::Modern).then(|| "--modern".into()));
        argv.extend(port.map(|port| format!("--port={port}")));
        Self { lab: lab.clone(), name: name.into(), port, argv }
    }

    /// Gives the table that makes the supervisor start this server. `settings` holds more of its keys.
    pub fn entry(&self, settings: &str) -> String {
        let (command, args) = (json!(self.argv[0]), json!(self.argv[1..]));
        format!("\n[servers.{}]\ncommand = {command}\nargs = {args}\n{settings}\n", self.name)
    }

    /// Gives the table for a server that the supervisor does not own. `path` is /mcp, /sse or /ws.
    pub fn remote_entry(&self, path: &str, settings: &str) -> String {
        format!("\n[servers.{}]\nurl = \"{}\"\n{settings}\n", self.name, self.url(path))
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}://127.0.0.1:{}{path}", if path == "/ws" { "ws" } else { "http" }, self.port.unwrap())
    }

    /// Runs a network mock until the result is dropped.
    #[must_use]
    pub fn launch(&self) -> Process {
        let process = Process::spawn(self.lab.program(&self.argv[0]).args(&self.argv[1..]).stderr(Stdio::null()));
        let listening = json!({"event": "listening", "pid": process.pid()});
        eventually("the mock listens", || !self.journal(&listening).is_empty());
        process
    }

    /// Replaces its faults (tests/mock/faults.rs), at once if it runs. `json!({})` mends it.
    pub fn set_faults(&self, faults: Value) {
        self.lab.write(&format!("{}.faults", self.name), faults.to_string());
    }

    /// Gives the entries that fit. Each has a `pid` and an `event`: `start`, `listening`, `connection`, `eof`,
    /// `http` (`verb`, `target`, `headers`), `message` (`raw`, `message`, `headers`) or `abandoned` (`id`).
    pub fn journal(&self, pattern: &Value) -> Vec<Value> {
        let journal = self.lab.read(&format!("{}.journal", self.name));
        journal
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .filter(|entry| fits(entry, pattern))
            .collect()
    }

    /// Gives the journal's entries for messages with this method.
    pub fn seen(&self, method: &str) -> Vec<Value> {
        self.journal(&json!({"message": {"method": method}}))
    }

    /// Waits until it has seen the method `count` times, and gives the last of those entries.
    #[track_caller]
    pub fn expect(&self, method: &str, count: usize) -> Value {
        wait_for(&format!("{} sees {count} of {method}", self.name), || self.seen(method).into_iter().nth(count - 1))
    }

    pub fn calls(&self) -> Vec<Value> {
        self.seen("tools/call")
    }

    /// Gives the id of every process that it has run as, oldest first.
    pub fn pids(&self) -> Vec<u32> {
        self.journal(&json!({"event": "start"})).iter().map(|entry| entry["pid"].as_u64().unwrap() as u32).collect()
    }

    pub fn running(&self) -> Vec<u32> {
        self.pids().into_iter().filter(|&pid| alive(pid)).collect()
    }
}
