use super::*;

fn deaf(toml: &str) -> Bench {
    Bench::with_habits(&format!("[servers.db]\n{toml}"), &[("db", Habit::Deaf)])
}

#[test]
fn only_a_silent_server_is_probed() {
    let mut bench = Bench::one("");
    bench.pass(secs(20));
    bench.succeed("db");
    bench.happens_after(secs(30), |bench| bench.probes("db") == 1);
}

#[test]
fn misses_in_a_row_restart_a_process() {
    let mut bench = deaf("command = 'db'");
    bench.happens_after(secs(40), |bench| bench.state("db") == State::Unresponsive);
    bench.happens_after(secs(60), |bench| bench.starts("db") == 2);
}

#[test]
fn the_restart_follows_calls_in_flight_and_new_calls_wait_for_it() {
    let mut bench = deaf("command = 'db'\nkeepalive = { misses = 1 }\n[fleet]\nqueue_timeout = '1s'");
    let old = bench.call("db");
    bench.pass(secs(40));
    let new = bench.call("db");
    bench.happens_after(secs(10), |bench| bench.starts("db") == 2);
    assert!(bench.reason(old) == Some(Reason::Timeout) && bench.admitted(new));
}

#[test]
fn any_reply_calls_the_restart_off() {
    let mut bench = deaf("command = 'db'\nkeepalive = { misses = 1 }");
    let old = bench.call("db");
    bench.pass(secs(45));
    let new = bench.call("db");
    bench.settle(old, Completion::AnsweredWithError);
    assert!(bench.admitted(new) && bench.starts("db") == 1 && bench.state("db") == State::Ready);
}

#[test]
fn a_reply_that_nobody_waited_for_excuses_a_probe() {
    let mut bench = deaf("command = 'db'");
    bench.pass(secs(39));
    let replied = bench.now;
    bench.now = bench.now + secs(1);
    bench.act(|policy, now| policy.tick(now, |_| Some(replied)));
    assert_eq!(bench.row("db").keepalive.misses, 0);
}

#[test]
fn time_in_which_we_did_not_run_is_no_miss() {
    let mut bench = deaf("command = 'db'");
    bench.pass(secs(31));
    bench.now = bench.now + secs(3600);
    bench.happens_after(secs(10), |bench| bench.row("db").keepalive.misses == 1);
}

#[test]
fn after_a_stall_replies_are_read_before_calls_time_out() {
    let mut bench = Bench::one("");
    let call = bench.call("db");
    bench.now = bench.now + secs(3600);
    bench.happens_after(STALL, |bench| bench.reason(call) == Some(Reason::Timeout));
}

#[test]
fn a_miss_on_a_network_link_replaces_idle_connections_and_spares_calls() {
    let mut bench = deaf("url = 'ws://127.0.0.1:1/'\ncall_timeout = '10m'");
    let call = bench.call("db");
    bench.pass(secs(200));
    assert!(bench.count("db", |order| order == Order::ReplaceIdleConnections) > 0);
    assert!(bench.admitted(call) && bench.count("db", |order| matches!(order, Order::Reconnect | Order::Stop)) == 0);
}

#[test]
fn dropped_links_are_free_but_paced() {
    let mut bench = Bench::one("url = 'ws://127.0.0.1:1/'");
    for _ in 0..50 {
        bench.report("db", Report::LinkLost("reset".into()));
        bench.happens_after(Duration::from_millis(250), |bench| bench.state("db") == State::Ready);
    }
    let row = bench.row("db");
    assert_eq!((row.reconnects, row.restarts, row.failed_starts.0, bench.starts("db")), (50, 0, 0, 1));
}

#[test]
fn a_live_process_that_stays_unreachable_is_restarted() {
    let mut bench = Bench::one("url = 'ws://127.0.0.1:1/'");
    bench.habits.insert("db".into(), Habit::SlowToStart);
    bench.report("db", Report::LinkLost("reset".into()));
    bench.happens_after(secs(120), |bench| bench.row("db").restarts == 1);
}
