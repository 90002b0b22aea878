//! Runs the health monitor beside the policy, and checks that whatever it begins it also ends, once.

use std::collections::BTreeSet;
use std::time::Duration;

use mcpwarden::config::{Config, Scope};
use mcpwarden::health::{FinishedCall, Monitor, Observation};
use mcpwarden::model::{CallEnd, CallRecord, InstanceKey, Moment, ToolName};
use mcpwarden::policy::Policy;
use mcpwarden::snapshot::{Condition, Event, EventKind, Health, SymptomKind};

const TROUBLES: [EventKind; 6] = [
    EventKind::Exited,
    EventKind::StartFailed,
    EventKind::NeedsAuth,
    EventKind::BreakerOpened,
    EventKind::LinkLost,
    EventKind::RateLimited,
];

#[derive(Default)]
pub struct SymptomAuditor {
    pub monitor: Monitor,
    /// These have had an `at_risk` event, and no `recovered` event since.
    open: BTreeSet<(InstanceKey, SymptomKind, Option<ToolName>)>,
    troubled: BTreeSet<InstanceKey>,
    calls: u64,
}

impl SymptomAuditor {
    pub fn called(&mut self, now: Moment, policy: &Policy, key: &InstanceKey, end: CallEnd) {
        self.calls += 1;
        let record = CallRecord {
            id: self.calls,
            ended: now,
            instance: Some(key.clone()),
            agent: if self.calls.is_multiple_of(7) { "rare" } else { "busy" }.into(),
            method: "tools/call".into(),
            tool: Some(if self.calls.is_multiple_of(3) { "a" } else { "b" }.into()),
            traceparent: None,
            waited: Duration::ZERO,
            took: Duration::ZERO,
            has_paused: false,
            end,
        };
        if let Some(call) = FinishedCall::of(&record, |key| policy.id(key).is_some_and(|id| policy.is_ready(id))) {
            self.monitor.called(call);
        }
    }

    pub fn logged(&mut self, now: Moment, event: &Event, config: &Config) {
        self.monitor.note(now, event);
        // A process that dies while it is stopped for a change of config is no trouble of what follows it.
        let settings = event.server.as_ref().and_then(|name| config.servers.get(name.as_str()));
        let is_wanted =
            settings.is_some_and(|it| it.enabled && (it.scope == Scope::Shared) == event.instance.is_none());
        if is_wanted && TROUBLES.contains(&event.kind) {
            self.troubled.extend(event.subject());
        }
    }

    pub fn judge(&mut self, now: Moment, policy: &Policy) {
        let rows = policy.rows();
        let observations = rows.iter().map(|(id, row)| Observation { row, wait: policy.queue_wait(*id) });
        for event in self.monitor.judge(now, &policy.fleet(), observations) {
            self.check_event(&event);
        }
        let mut shown = BTreeSet::new();
        for (_, mut row) in rows {
            self.monitor.complete(&mut row);
            assert!(row.symptoms.is_empty() || row.health() != Health::Healthy, "{row:?}");
            assert!(!self.troubled.contains(&row.key) || row.condition() != Condition::Serving, "no end: {row:?}");
            shown.extend(row.symptoms.iter().map(|symptom| (row.key.clone(), symptom.kind, symptom.tool.clone())));
        }
        assert_eq!(shown, self.open, "the rows and the events disagree");
    }

    fn check_event(&mut self, event: &Event) {
        let key = event.subject().unwrap();
        let Some(kind) = SymptomKind::from_word(event.reason.as_deref().unwrap()) else {
            assert_eq!(event.kind, EventKind::Recovered);
            self.troubled.remove(&key);
            return;
        };
        let symptom = (key, kind, event.tool.clone());
        match event.kind {
            EventKind::AtRisk => assert!(self.open.insert(symptom), "it began twice: {event:?}"),
            _ => assert!(self.open.remove(&symptom), "it ended without a beginning: {event:?}"),
        }
    }

    pub fn hand_over(&mut self, now: Moment, policy: &Policy, config: &Config) {
        self.judge(now, policy);
        let saved = serde_json::from_str(&serde_json::to_string(&self.monitor.save()).unwrap()).unwrap();
        self.monitor = Monitor::restore(saved, now, config);
    }

    /// Once the faults have stopped, no symptom may outlast an hour without calls.
    pub fn check_all_end(&mut self, now: Moment, policy: &Policy) {
        for seconds in [0, 100, 3700] {
            self.judge(now + Duration::from_secs(seconds), policy);
        }
        // Only a reload ends this one.
        self.open.retain(|(_, kind, _)| *kind != SymptomKind::Stale);
        assert!(self.open.is_empty(), "{:?} never ended", self.open);
    }
}
