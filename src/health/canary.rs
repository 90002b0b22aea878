//! Judges the symptom `canary`, and passes on what a canary shows of its tool.

use super::CanaryResult;
use super::instance::Instance;
use super::symptoms::{Evidence, Finding, LAPSE, Subject};
use crate::model::Moment;
use crate::snapshot::SymptomKind::Canary;
use crate::snapshot::{Row, State};

const FAILURES_IN_A_ROW: u32 = 2;

impl Instance {
    pub fn canary_finished(&mut self, now: Moment, result: CanaryResult) {
        let rules = self.settings.health;
        let tool = self.tools.get_or_add(Some(&result.tool), &self.symptoms);
        tool.last_called = now;
        tool.callers.add_canary(now, result.outcome.is_ok(), rules.window);
        let subject = Subject::tool(Canary, &result.tool);
        match result.outcome {
            Ok(took) => {
                tool.latency.note_good_canary(took, &rules);
                self.note_good_canary(&result.tool);
                if std::mem::take(&mut self.canary_failures) > 0 {
                    self.symptoms.renew(now, subject);
                }
            }
            Err(error) => {
                self.canary_failures = self.canary_failures.saturating_add(1);
                let failures = self.canary_failures;
                if failures >= FAILURES_IN_A_ROW {
                    let message =
                        format!("the canary {} failed {failures} times in a row: {}", result.tool, error.summary);
                    let evidence = Evidence { seen_at: now, message, error: error.text };
                    self.symptoms.update(now, subject, Finding::Present(evidence), rules.window);
                }
            }
        }
    }

    pub fn judge_canary(&mut self, now: Moment, row: &Row) {
        let active = self.symptoms.active.iter().find(|active| active.symptom.kind == Canary);
        let Some(tool) = active.and_then(|active| active.symptom.tool.clone()) else { return };
        let is_passing = self.canary_failures == 0;
        let finding = if is_passing { Finding::Absent("the canary passes again") } else { Finding::Unknown };
        self.symptoms.update(now, Subject::tool(Canary, &tool), finding, self.settings.health.window);
        if !is_passing && row.state == State::Stopped && now - row.since >= LAPSE {
            self.forget_canary(now, "it lapsed, as the server has been stopped for an hour");
        }
    }

    pub fn forget_canary(&mut self, now: Moment, why: &str) {
        self.canary_failures = 0;
        self.symptoms.end_where(now, why, None, |subject| subject.kind == Canary);
    }
}
