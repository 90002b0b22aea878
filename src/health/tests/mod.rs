//! Drives a monitor by hand on a virtual clock, with a window of a minute.

mod calls;
mod resources;
mod saved;
mod troubles;

use std::path::Path;
use std::time::Duration;

use super::*;
use crate::model::{ErrorText, ErrorTextMode};
use crate::policy::QueueWait;
use crate::snapshot::{EventKind, State, SymptomKind};

struct Rig {
    monitor: Monitor,
    config: Config,
    now: Moment,
    fleet: Fleet,
    /// The first row is that of `db`, which most tests are about.
    rows: Vec<Row>,
    wait: Option<QueueWait>,
    events: Vec<Event>,
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn db() -> InstanceKey {
    InstanceKey::shared("db")
}

fn words(text: &str) -> Option<ErrorText> {
    ErrorText::read(ErrorTextMode::Shown, || Some(text))
}

fn took(millis: u64) -> CallResult {
    CallResult::Ok { took: Some(Duration::from_millis(millis)) }
}

fn error(text: &str) -> CallResult {
    CallResult::Error(CallError::Answered(words(text)))
}

impl Rig {
    /// `defaults` are lines for the table of that name. The servers are `db`, `mail` and `wiki`.
    fn new(defaults: &str) -> Self {
        let names = ["db", "mail", "wiki"];
        let servers = names.map(|name| format!("[servers.{name}]\ncommand = 'x'\n")).concat();
        let config = config::parse(&format!("[defaults]\n{defaults}\n{servers}"), Path::new("/config.toml")).unwrap();
        let now = Moment::ZERO + seconds(1000);
        let ready = Row { state: State::Ready, pid: Some(7), started: Some(now), ..Row::default() };
        let rows = names.map(|name| Row { key: InstanceKey::shared(name), ..ready.clone() }).into();
        let mut monitor = Monitor::default();
        monitor.configure(now, &config);
        Self { monitor, config, now, fleet: Fleet::default(), rows, wait: None, events: Vec::new() }
    }

    fn call_to(&mut self, server: &str, agent: &str, tool: &str, result: CallResult, times: usize) {
        let instance = InstanceKey::shared(server);
        let call = FinishedCall { at: self.now, instance, tool: Some(tool.into()), agent: agent.into(), result };
        (0..times).for_each(|_| self.monitor.called(call.clone()));
        self.judge();
    }

    fn call(&mut self, tool: &str, result: CallResult, times: usize) {
        self.call_to("db", "coder", tool, result, times);
    }

    fn canary(&mut self, tool: &str, passes: bool) {
        let error = CanaryError { summary: "it timed out".into(), text: None };
        let outcome = if passes { Ok(Duration::from_millis(30)) } else { Err(error) };
        self.monitor.canary_finished(self.now, &db(), CanaryResult { tool: tool.into(), outcome });
        self.judge();
    }

    fn judge(&mut self) {
        let wait = |row: &Row| if row.key == db() { self.wait } else { None };
        let observations = self.rows.iter().map(|row| Observation { row, wait: wait(row) });
        self.events.extend(self.monitor.judge(self.now, &self.fleet, observations));
    }

    fn pass(&mut self, count: u64) {
        for _ in 0..count {
            self.now = self.now + seconds(1);
            self.judge();
        }
    }

    fn row(&self, index: usize) -> Row {
        let mut row = self.rows[index].clone();
        self.monitor.complete(&mut row);
        row
    }

    /// Names the symptoms of `db`, as "errors of export".
    fn symptoms(&self) -> Vec<String> {
        self.row(0).symptoms.iter().map(|symptom| name(symptom.kind.as_str(), symptom.tool.as_ref())).collect()
    }

    fn message(&self) -> String {
        self.row(0).symptoms[0].for_operator()
    }

    /// Names the events so far, as "at_risk: errors of export".
    fn told(&self) -> Vec<String> {
        let reason = |event: &Event| name(event.reason.as_deref().unwrap(), event.tool.as_ref());
        self.events.iter().map(|event| format!("{}: {}", event.kind, reason(event))).collect()
    }

    fn last_message(&self) -> &str {
        &self.events.last().unwrap().message.summary
    }

    fn blamed_agents(&self) -> Vec<String> {
        self.monitor.agent_symptoms().iter().map(|(agent, _)| agent.to_string()).collect()
    }

    fn assert_well(&self) {
        assert_eq!(self.symptoms(), [""; 0]);
    }
}

fn name(kind: &str, tool: Option<&ToolName>) -> String {
    tool.map_or_else(|| kind.into(), |tool| format!("{kind} of {tool}"))
}
