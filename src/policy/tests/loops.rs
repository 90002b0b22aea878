//! What counts as a loop, and how one is stopped.

use super::*;
use crate::model::{CallEnd, CallRecord};
use crate::policy::loops::{LOOP_LENGTH, MAX_STREAKS, STOP_TIME};

impl Harness {
    fn err(&mut self, agent: &str, arguments: u64, times: u64) {
        for _ in 0..times {
            self.pass(secs(1));
            let end = CallEnd::server_error(None, None);
            let call = CallRecord { end, ..CallRecord::example(&key("db"), "query", agent, self.now) };
            self.policy.watch_for_loops(&call, Some(Fingerprint(arguments)));
        }
    }

    fn serve(&mut self, agent: &str, tool: &str) {
        self.policy.watch_for_loops(&CallRecord::example(&key("db"), tool, agent, self.now), None);
    }

    fn looping(&self) -> Vec<String> {
        self.policy.loop_symptoms(self.now).into_iter().map(|(agent, _)| agent.to_string()).collect()
    }

    fn stopped(&self, agent: &str) -> Vec<u64> {
        let stopped = self.policy.stopped_calls(self.now, &agent.into(), &"db".into(), Some(&"query".into()));
        stopped.into_iter().map(|(fingerprint, _)| fingerprint.0).collect()
    }
}

#[test]
fn the_twentieth_error_of_one_call_is_a_loop_until_the_tool_serves_that_agent() {
    let mut harness = Harness::one("");
    harness.err("coder", 1, LOOP_LENGTH - 1);
    harness.serve("coder", "another");
    assert!(harness.looping().is_empty());
    harness.err("coder", 1, 1);
    assert_eq!((harness.looping(), harness.stopped("coder")), (vec!["coder".into()], vec![]));
    harness.serve("coder", "query");
    assert_eq!((harness.looping().len(), harness.policy.loops.remembered()), (0, 0));
}

#[test]
fn other_arguments_begin_the_count_again() {
    let mut harness = Harness::one("");
    (1..4).for_each(|arguments| harness.err("coder", arguments, LOOP_LENGTH - 1));
    assert!(harness.looping().is_empty());
}

#[test]
fn a_tool_that_fails_for_every_other_agent_makes_no_loop() {
    let mut harness = Harness::one("[agents.'*']\nstop_loops = true");
    harness.err("coder", 1, 1);
    harness.serve("reviewer", "query");
    harness.err("reviewer", 2, 1);
    harness.err("coder", 1, 2 * LOOP_LENGTH);
    assert!(harness.looping().is_empty() && harness.stopped("coder").is_empty());
    harness.serve("writer", "query");
    assert_eq!(harness.looping(), ["coder"]);
}

#[test]
fn only_the_looping_call_is_stopped_for_a_minute_and_again_if_it_fails_again() {
    let mut harness = Harness::one("[agents.'*']\nstop_loops = true");
    harness.err("coder", 7, LOOP_LENGTH);
    assert_eq!((harness.stopped("coder"), harness.stopped("reviewer")), (vec![7], vec![]));
    harness.happens_after(STOP_TIME, |harness| harness.stopped("coder").is_empty());
    harness.err("coder", 7, 1);
    harness.serve("coder", "query");
    assert_eq!((harness.stopped("coder"), harness.looping().len()), (vec![7], 1));
    harness.policy.reset_agent(&"coder".into(), None, &"ann".into());
    assert!(harness.stopped("coder").is_empty() && harness.looping().is_empty());
}

#[test]
fn ten_thousand_failing_agents_cost_bounded_memory() {
    let mut harness = Harness::new("");
    (0..10_000).for_each(|number| harness.err(&number.to_string(), 1, 1));
    assert!((1..=MAX_STREAKS).contains(&harness.policy.loops.remembered()));
}
