//! Drives a running supervisor, using only its commands and routes.

use std::fs::OpenOptions;
use std::process::{Command, ExitStatus};

use serde_json::Value;

use super::{Agent, Bridge, Era, Http, Lab, Process, Signal, eventually, fits, try_wait_for, wait_for};

pub struct Warden {
    pub process: Process,
    pub lab: Lab,
}

impl Warden {
    /// Runs a command that serves in the foreground, and waits until it answers.
    pub fn start(lab: &Lab, mut serve: Command) -> Self {
        let log = || OpenOptions::new().create(true).append(true).open(lab.path("serve.log")).unwrap();
        let mut warden = Self { process: Process::spawn(serve.stdout(log()).stderr(log())), lab: lab.clone() };
        eventually("the supervisor answers", || {
            assert_eq!(warden.process.exited(), None, "serve ended: {}", warden.log());
            lab.run(&["status", "--json"]).code == Some(0)
        });
        warden
    }

    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.process.signal(signal);
        self.process.wait()
    }

    pub fn log(&self) -> String {
        self.lab.read("serve.log")
    }

    /// Opens an agent over HTTP, and shakes hands. `target` is a path and perhaps a query.
    #[track_caller]
    pub fn agent(&self, target: &str, era: Era) -> Agent<Http> {
        Agent::new(Http::new(self.lab.port, target), era).opened()
    }

    /// Opens an agent through `connect`, and shakes hands.
    #[track_caller]
    pub fn connect(&self, arguments: &[&str], era: Era) -> Agent<Bridge> {
        Agent::new(Bridge::spawn(self.lab.command(&["connect"]).args(arguments)), era).opened()
    }

    /// Runs a command that must succeed, and gives its output.
    #[track_caller]
    pub fn command(&self, arguments: &[&str]) -> String {
        self.lab.run(arguments).ok()
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.lab.run(&["status", "--json"]).json()
    }

    /// Gives the server's first row in `status`, or null.
    #[track_caller]
    pub fn server(&self, name: &str) -> Value {
        self.status()["servers"].as_array().unwrap().iter().find(|row| row["name"] == name).cloned().unwrap_or_default()
    }

    /// Waits until the server's row fits the pattern, and gives the row.
    #[track_caller]
    pub fn expect(&self, name: &str, pattern: Value) -> Value {
        let found = try_wait_for(|| Some(self.server(name)).filter(|row| fits(row, &pattern)));
        let Some(row) = found else { panic!("wanted {pattern}, found {}", self.server(name)) };
        row
    }

    #[track_caller]
    pub fn events(&self, pattern: Value) -> Vec<Value> {
        let lines = self.command(&["events", "--json"]);
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).filter(|event| fits(event, &pattern)).collect()
    }

    #[track_caller]
    pub fn expect_event(&self, pattern: Value) -> Value {
        wait_for(&format!("an event fits {pattern}"), || self.events(pattern.clone()).pop())
    }
}

impl Drop for Warden {
    fn drop(&mut self) {
        self.process.signal(Signal::TERM);
        self.process.signal(Signal::CONT);
        try_wait_for(|| self.process.exited());
    }
}
