//! An agent's own limits and holds.

use super::*;
use crate::snapshot::AgentHold;

const TWO: &str = "[servers.db]\ncommand = 'db'\n[servers.wiki]\ncommand = 'wiki'\nstart = 'lazy'\n";

impl Harness {
    pub(super) fn trip_agent(&mut self, agent: &str, server: Option<&str>, length: Option<Duration>) {
        let (agent, server) = (agent.into(), server.map(Into::into));
        let hold =
            AgentHold { agent, server, by: "ann".into(), reason: Some("duplicates".into()), ..Default::default() };
        self.act(|policy, now| policy.trip_agent(now, hold, length.map(|length| now + length)));
    }

    fn refuses(&mut self, agent: &str, name: &str) -> Option<Reason> {
        self.call_as(agent, name).err().map(|refusal| refusal.reason)
    }
}

#[test]
fn a_call_over_its_agents_limit_waits_without_starting_or_blaming_its_server() {
    let mut harness = Harness::new(&format!("{TWO}[agents.batch]\nmax_in_flight = 1"));
    let [first, second, third] = ["db", "wiki", "db"].map(|name| harness.call_as("batch", name).unwrap());
    assert!(harness.admitted(first) && !harness.admitted(second) && !harness.admitted(third));
    assert_eq!((harness.starts("wiki"), harness.policy.open_calls(), harness.policy.calls().len()), (0, 3, 3));
    assert!(harness.policy.queue_wait(third.instance).is_none());
    harness.succeed("db");
    harness.settle(first, Completion::Answered);
    assert!(harness.admitted(second) && !harness.admitted(third));
    harness.happens_after(secs(30), |harness| harness.reason(third) == Some(Reason::Busy));
    assert!(harness.refusal(third).unwrap().is_agents_own);
}

#[test]
fn an_upgrade_is_told_how_long_calls_have_waited_for_their_agents_limit() {
    let mut harness = Harness::new(&format!("{TWO}[agents.batch]\nmax_in_flight = 1"));
    let [first, ..] = [(); 3].map(|()| harness.call_as("batch", "db").unwrap());
    let arrived = harness.now;
    harness.pass(secs(1));
    harness.settle(first, Completion::Answered);
    assert_eq!(harness.policy.oldest_calls(), [("db".into(), arrived)]);
}

#[test]
fn a_limit_that_is_set_during_a_flood_counts_the_calls_under_way_and_one_that_is_lifted_frees_them() {
    let mut harness = Harness::new(TWO);
    let early = [(); 3].map(|()| harness.call_as("batch", "db").unwrap());
    harness.configure(&format!("{TWO}[agents.'*']\nmax_in_flight = 2"));
    let late = [(); 3].map(|()| harness.call_as("batch", "db").unwrap());
    harness.settle(early[0], Completion::Answered);
    assert!(!harness.admitted(late[0]));
    harness.settle(early[1], Completion::Answered);
    assert!(harness.admitted(late[0]) && !harness.admitted(late[1]));
    harness.configure(TWO);
    assert!(harness.admitted(late[1]) && harness.admitted(late[2]));
}

#[test]
fn a_rate_may_be_used_at_once_comes_back_evenly_and_outlasts_an_upgrade() {
    let toml = format!("{TWO}[agents.'*']\nrate = '3/min'");
    let mut harness = Harness::new(&toml);
    assert_eq!(["db", "wiki", "db"].map(|name| harness.refuses("coder", name)), [None; 3]);
    harness.upgrade(&toml);
    let refusal = harness.call_as("coder", "db").unwrap_err();
    assert_eq!((refusal.reason, refusal.retry_after_ms), (Reason::RateLimited, Some(20_000)));
    assert_eq!(harness.refuses("reviewer", "db"), None);
    harness.pass(secs(20) - INSTANT);
    assert_eq!(harness.refuses("coder", "db"), Some(Reason::RateLimited));
    harness.pass(INSTANT);
    assert_eq!([(); 2].map(|()| harness.refuses("coder", "db")), [None, Some(Reason::RateLimited)]);
}

#[test]
fn a_flood_of_names_costs_bounded_memory_and_refills_no_named_agents_rate() {
    let mut harness = Harness::new(&format!("{TWO}[agents.'*']\nrate = '1/h'\n[agents.batch]\nrate = '1/min'"));
    assert_eq!(harness.refuses("batch", "db"), None);
    for number in 0..agent_table::MAX_IDLE_AGENTS + 100 {
        let call_id = harness.call_as(&number.to_string(), "db").unwrap();
        harness.settle(call_id, Completion::Answered);
    }
    assert!(harness.policy.cx.agents.remembered() <= agent_table::MAX_IDLE_AGENTS);
    assert_eq!(harness.refuses("batch", "db"), Some(Reason::RateLimited));
}

#[test]
fn a_hold_refuses_the_agents_waiting_calls_lets_those_in_flight_finish_and_leaves_the_server_alone() {
    let mut harness = Harness::one("max_in_flight = 1\n[agents.runaway]\nmax_in_flight = 2");
    let [running, queued, limited] = [(); 3].map(|()| harness.call_as("runaway", "db").unwrap());
    let other = harness.call_as("coder", "db").unwrap();
    harness.trip_agent("runaway", None, None);
    let held = Some(Reason::Held);
    assert_eq!([running, queued, limited, other].map(|call_id| harness.reason(call_id)), [None, held, held, None]);
    assert!(harness.refusal(queued).unwrap().sentence.contains("ann: duplicates"));
    assert_eq!((harness.breaker("db"), harness.policy.holds()), (BreakerState::Closed, vec![]));
    harness.act(|policy, now| policy.reset(now, &"db".into(), None, &"ann".into()));
    assert_eq!(harness.refuses("runaway", "db"), held);
}

#[test]
fn a_hold_on_one_server_binds_there_alone_and_ends_on_time_across_an_upgrade() {
    let mut harness = Harness::new(TWO);
    harness.trip_agent("runaway", Some("wiki"), Some(secs(90)));
    harness.upgrade(TWO);
    assert_eq!(["db", "wiki"].map(|name| harness.refuses("runaway", name)), [None, Some(Reason::Held)]);
    assert_eq!(harness.starts("wiki"), 0);
    harness.happens_after(secs(90), |harness| harness.policy.agent_holds().is_empty());
    assert_eq!(harness.refuses("runaway", "wiki"), None);
    assert!(harness.events.iter().any(|event| event.kind == EventKind::AgentReleased));
}

#[test]
fn a_reset_that_names_a_server_lifts_only_the_hold_on_that_one() {
    let mut harness = Harness::new(TWO);
    [Some("db"), None, Some("wiki")].into_iter().for_each(|server| harness.trip_agent("runaway", server, None));
    let (agent, by) = ("runaway".into(), "ann".into());
    assert_eq!(harness.policy.reset_agent(&agent, Some(&"db".into()), &by), 1);
    assert_eq!(harness.refuses("runaway", "db"), Some(Reason::Held));
    assert_eq!(harness.policy.reset_agent(&agent, None, &by), 2);
    assert_eq!(harness.refuses("runaway", "wiki"), None);
}
