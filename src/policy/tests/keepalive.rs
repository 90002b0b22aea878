use super::*;

fn ignoring_probes(toml: &str) -> Harness {
    Harness::with_behaviours(&format!("[servers.db]\n{toml}"), &[("db", Behaviour::IgnoresProbes)])
}

#[test]
fn only_a_silent_server_is_probed() {
    let mut harness = Harness::one("");
    harness.pass(secs(20));
    harness.succeed("db");
    harness.happens_after(secs(30), |harness| harness.probes("db") == 1);
}

#[test]
fn a_row_tells_of_the_last_reply_to_a_call_though_no_probe_was_sent() {
    let mut harness = Harness::one("");
    harness.pass(secs(20));
    harness.succeed("db");
    let now = harness.act(|_, now| now);
    let keepalive = harness.row("db").keepalive;
    assert_eq!((keepalive.last_ok, keepalive.last_reply), (None, Some(now)));
}

#[test]
fn misses_in_a_row_restart_a_process() {
    let mut harness = ignoring_probes("command = 'db'");
    harness.happens_after(secs(40), |harness| harness.state("db") == State::Unresponsive);
    harness.happens_after(secs(60), |harness| harness.starts("db") == 2);
}

#[test]
fn the_restart_follows_calls_in_flight_and_new_calls_wait_for_it() {
    let mut harness = ignoring_probes("command = 'db'\nkeepalive = { misses = 1 }\n[fleet]\nqueue_timeout = '1s'");
    let old = harness.call("db");
    harness.pass(secs(40));
    let new = harness.call("db");
    harness.happens_after(secs(10), |harness| harness.starts("db") == 2);
    assert!(harness.reason(old) == Some(Reason::Timeout) && harness.admitted(new));
}

#[test]
fn any_reply_calls_the_restart_off() {
    let mut harness = ignoring_probes("command = 'db'\nkeepalive = { misses = 1 }");
    let old = harness.call("db");
    harness.pass(secs(45));
    let new = harness.call("db");
    harness.settle(old, Completion::AnsweredWithError);
    assert!(harness.admitted(new) && harness.starts("db") == 1 && harness.state("db") == State::Ready);
}

#[test]
fn a_reply_that_nobody_waited_for_excuses_a_probe() {
    let mut harness = ignoring_probes("command = 'db'");
    harness.pass(secs(39));
    let replied = harness.now;
    harness.now = harness.now + secs(1);
    harness.act(|policy, now| policy.tick(now, |_| Some(replied)));
    assert_eq!(harness.row("db").keepalive.misses, 0);
}

#[test]
fn time_in_which_we_did_not_run_is_no_miss() {
    let mut harness = ignoring_probes("command = 'db'");
    harness.pass(secs(31));
    harness.now = harness.now + secs(3600);
    harness.happens_after(secs(10), |harness| harness.row("db").keepalive.misses == 1);
}

#[test]
fn after_a_stall_replies_are_read_before_calls_time_out() {
    let mut harness = Harness::one("");
    let call = harness.call("db");
    harness.now = harness.now + secs(3600);
    harness.happens_after(STALL_THRESHOLD, |harness| harness.reason(call) == Some(Reason::Timeout));
}

#[test]
fn a_miss_on_a_network_link_replaces_idle_connections_and_spares_calls() {
    let mut harness = ignoring_probes("url = 'ws://127.0.0.1:1/'\ncall_timeout = '10m'");
    let call = harness.call("db");
    harness.pass(secs(200));
    assert!(harness.count("db", |order| order == Order::ReplaceIdleConnections) > 0);
    assert!(
        harness.admitted(call) && harness.count("db", |order| matches!(order, Order::Reconnect | Order::Stop)) == 0
    );
}

#[test]
fn dropped_links_are_free_but_paced() {
    let mut harness = Harness::one("url = 'ws://127.0.0.1:1/'");
    for _ in 0..50 {
        harness.report("db", Report::LinkLost("reset".into()));
        harness.happens_after(Duration::from_millis(250), |harness| harness.state("db") == State::Ready);
    }
    let row = harness.row("db");
    assert_eq!((row.reconnects, row.restarts, row.failed_starts.0, harness.starts("db")), (50, 0, 0, 1));
}

#[test]
fn a_live_process_that_stays_unreachable_is_restarted() {
    let mut harness = Harness::one("url = 'ws://127.0.0.1:1/'");
    harness.behaviours.insert("db".into(), Behaviour::SlowToStart);
    harness.report("db", Report::LinkLost("reset".into()));
    harness.happens_after(secs(120), |harness| harness.row("db").restarts == 1);
}
