//! Agents take turns wherever calls wait, and a long queue costs nothing to the calls that pass it.

use super::*;

impl Harness {
    pub(super) fn call_as(&mut self, agent: &str, name: &str) -> Result<CallId, Refusal> {
        let (agent, method, tool) = (agent.into(), "tools/call".into(), Some("query".into()));
        let request =
            AdmissionRequest { purpose: Purpose::Call(CallKind::Fresh), agent, method, tool, connected: true };
        match self.act(|policy, now| policy.admit(now, &key(name), request)) {
            Admission::Admitted(call_id) => {
                self.decisions.insert(call_id, Decision::Admit);
                Ok(call_id)
            }
            Admission::Waiting(call_id) => Ok(call_id),
            Admission::Refused(refusal) => Err(refusal),
        }
    }

    /// Answers the one call among these that is in flight, and gives its label.
    #[track_caller]
    fn answer_next<T>(&mut self, calls: &mut Vec<(T, CallId)>) -> T {
        let (label, call_id) = calls.remove(calls.iter().position(|(_, call_id)| self.admitted(*call_id)).unwrap());
        self.settle(call_id, Completion::Answered);
        label
    }
}

fn lazy_servers(count: usize) -> String {
    (0..count).map(|number| format!("[servers.s{number}]\ncommand = 's{number}'\nstart = 'lazy'\n")).collect()
}

#[test]
fn places_go_round_the_agents_and_each_agents_calls_keep_their_order() {
    let mut harness = Harness::one("max_in_flight = 1");
    let labels = ["a1", "a2", "a3", "a4", "a5", "b1", "b2", "c1"];
    let mut calls: Vec<_> = labels.iter().map(|label| (*label, harness.call_as(&label[..1], "db").unwrap())).collect();
    assert_eq!(labels.map(|_| harness.answer_next(&mut calls)), ["a1", "a2", "b1", "c1", "a3", "b2", "a4", "a5"]);
}

#[test]
fn beside_a_flood_a_quiet_agent_gets_the_next_free_place_and_new_names_do_not_starve_the_flood() {
    let mut harness = Harness::one("max_in_flight = 1");
    let mut calls: Vec<_> = (0..50).map(|_| ("flood", harness.call_as("flood", "db").unwrap())).collect();
    harness.answer_next(&mut calls);
    for number in 0..20 {
        calls.push(("quiet", harness.call_as(&format!("quiet-{number}"), "db").unwrap()));
        assert_eq!([(); 2].map(|()| harness.answer_next(&mut calls)), ["flood", "quiet"]);
    }
}

#[test]
fn a_full_queue_takes_a_newcomer_at_the_cost_of_the_agent_that_has_the_most_in_it() {
    let mut harness = Harness::one("max_in_flight = 1");
    let flood: Vec<_> = (0..=waiting::MAX_WAITING).map(|_| harness.call_as("flood", "db").unwrap()).collect();
    let quiet = harness.call_as("quiet", "db").unwrap();
    assert_eq!(harness.reason(flood[waiting::MAX_WAITING]), Some(Reason::Busy));
    assert_eq!(harness.call_as("flood", "db").unwrap_err().reason, Reason::Busy);
    assert_eq!((harness.row("db").waiting, harness.reason(quiet)), (waiting::MAX_WAITING, None));
    flood[..2].iter().for_each(|call_id| harness.settle(*call_id, Completion::Answered));
    assert!(harness.admitted(quiet));
}

#[test]
fn room_in_the_fleet_goes_round_the_agents() {
    let mut harness = Harness::new(&format!("[fleet]\nmax_servers = 1\n{}", lazy_servers(8)));
    let agents = ["a", "a", "a", "a", "a", "a", "b", "b"];
    let call = |(number, agent): (usize, &str)| (number, harness.call_as(agent, &format!("s{number}")).unwrap());
    let mut calls: Vec<_> = agents.into_iter().enumerate().map(call).collect();
    assert_eq!(agents.map(|_| harness.answer_next(&mut calls)), [0, 1, 6, 2, 7, 3, 4, 5]);
}

#[test]
fn a_server_that_two_agents_wait_for_has_the_better_turn() {
    let mut harness = Harness::new(&format!("[fleet]\nmax_servers = 1\n{}", lazy_servers(6)));
    (0..6).for_each(|number| drop(harness.call_as("flood", &format!("s{number}"))));
    harness.call_as("quiet", "s5").unwrap();
    assert_eq!(harness.policy.fleet().queue, ["s1", "s5", "s2", "s3", "s4"].map(key));
}

#[test]
fn a_call_that_changes_no_room_makes_no_plan() {
    let running = "[servers.quick]\ncommand = 'quick'\npinned = true\n[servers.busy]\ncommand = 'busy'";
    let mut harness = Harness::new(&format!("[fleet]\nmax_servers = 2\n{running}\n{}", lazy_servers(40)));
    let long = harness.call("busy");
    let queued: Vec<_> = (0..40).map(|number| harness.call(&format!("s{number}"))).collect();
    // Any plan would replace this.
    let mark = Some(harness.now + secs(12345));
    harness.policy.plan_at = mark;
    harness.succeed("quick");
    harness.succeed("busy");
    assert_eq!(harness.policy.plan_at, mark);
    harness.settle(long, Completion::Answered);
    assert!(harness.admitted(queued[0]) && !harness.admitted(queued[1]));
}
