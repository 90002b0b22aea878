//! Alerts reach a webhook and a command, and neither can hold anything up.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use crate::harness::*;

const HOSTILE: &str = "<!channel> $(touch pwned)";

/// A supervisor whose server `db` has failed for good, with `HOSTILE` as its last words, and whose `ok` works.
fn failing(lab: &Lab, alerts: &str) -> Warden {
    let mock = lab.mock("db", Legacy);
    mock.set_faults(json!({"exit_at_start": 1, "stderr": format!("{HOSTILE}\n")}));
    let servers = mock.entry("restart = { attempts = 1 }") + &lab.mock("ok", Legacy).entry("");
    lab.serve(&format!("[alerts]\n{alerts}\n{servers}"))
}

fn webhook() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let setting = format!("webhook = 'http://{}/hooks/secret-path'", listener.local_addr().unwrap());
    (listener, setting)
}

fn answer(listener: &TcpListener, status: u16) -> Value {
    let (stream, _) = wait_for("an alert is posted", || listener.accept().ok());
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut reader = BufReader::new(&stream);
    let head: Vec<_> = reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let mut body = vec![0; head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap()];
    reader.read_exact(&mut body).unwrap();
    write!(&stream, "HTTP/1.1 {status} Whatever\r\nconnection: close\r\ncontent-length: 0\r\n\r\n").unwrap();
    serde_json::from_slice(&body).unwrap()
}

#[test]
fn a_loopback_webhook_is_reached_past_any_proxy_and_again_after_an_error() {
    let (lab, (listener, setting), (proxy, _)) = (Lab::new(), webhook(), webhook());
    lab.set_env("http_proxy", &format!("http://{}", proxy.local_addr().unwrap()));
    let _warden = failing(&lab, &setting);
    let alert = answer(&listener, 503);
    assert_eq!(answer(&listener, 200), alert);
    let text = alert["text"].as_str().unwrap();
    assert!(text.contains("`db` failed") && text.contains("&lt;!channel&gt;") && !text.contains('<'), "{text}");
    assert!(alert["events"].as_array().unwrap().iter().any(|event| event["kind"] == "breaker_opened"), "{alert}");
    assert!(proxy.accept().is_err());
}

#[test]
fn a_refused_alert_leaves_a_warning_without_the_url() {
    let (lab, (listener, setting)) = (Lab::new(), webhook());
    let warden = failing(&lab, &setting);
    answer(&listener, 404);
    let warning = warden.expect_event(json!({"kind": "warning"}))["message"].to_string();
    assert!(warning.contains("404") && !warning.contains("secret-path"), "{warning}");
}

#[test]
fn a_silent_webhook_holds_up_neither_the_command_nor_calls_nor_a_stop() {
    let (lab, (_never_accepts, setting)) = (Lab::new(), webhook());
    let mut warden = failing(&lab, &format!("{setting}\ncommand = ['sh', '-c', 'cat >>alerts']"));
    let alert: Value = wait_for("the command ran", || serde_json::from_str(lab.read("alerts").lines().next()?).ok());
    assert!(alert["text"].as_str().unwrap().contains(HOSTILE) && !lab.path("pwned").exists(), "{alert}");
    assert_eq!(warden.agent("/mcp/ok", Legacy).echo("hi"), "hi");
    assert!(warden.stop(Signal::TERM).success());
    assert!(!warden.log().contains("did not reach") && warden.log().contains("may be lost"), "{}", warden.log());
}

#[test]
fn a_command_that_fails_leaves_a_warning_with_its_words() {
    let warden = failing(&Lab::new(), "command = ['sh', '-c', 'echo no pager >&2; exit 9']");
    let warning = warden.expect_event(json!({"kind": "warning"}))["message"].to_string();
    assert!(warning.contains("exited with status 9") && warning.contains("no pager"), "{warning}");
}

fn last_kind_sent(lab: &Lab) -> Option<String> {
    let alert: Value = serde_json::from_str(lab.read("alerts").lines().last()?).ok()?;
    Some(alert["events"].as_array()?.last()?["kind"].as_str()?.into())
}

#[test]
fn a_troubles_end_is_told_even_by_the_next_supervisor() {
    let lab = Lab::new();
    let config = format!("[alerts]\ncommand = ['sh', '-c', 'cat >>alerts']\n{}", lab.mock("db", Legacy).entry(""));
    let mut warden = lab.serve(&config);
    let mut agent = warden.agent("/mcp/db", Legacy);
    (0..5).for_each(|_| assert!(!agent.call("fail", json!({})).ok()));
    eventually("the symptom is told", || last_kind_sent(&lab).as_deref() == Some("at_risk"));
    warden.stop(Signal::TERM);

    let warden = lab.serve(&config);
    warden.expect_event(json!({"server": "db", "kind": "recovered", "reason": "errors", "tool": "fail"}));
    eventually("its end is told", || last_kind_sent(&lab).as_deref() == Some("recovered"));
    assert!(!lab.read("alerts").contains("it failed"));
}

#[test]
fn a_test_alert_says_what_each_destination_answered_and_fails_if_one_did() {
    let (lab, (listener, setting)) = (Lab::new(), webhook());
    let _warden = lab.serve(&format!("[alerts]\n{setting}\nformat = 'discord'\ncommand = ['tee', 'alerts']"));
    for (status, code) in [(204, 0), (404, 1)] {
        let run = std::thread::scope(|scope| {
            let receiver = scope.spawn(|| answer(&listener, status));
            let run = lab.run(&["alerts", "test"]);
            assert!(receiver.join().unwrap()["content"].as_str().unwrap().contains("this is a test"));
            run
        });
        let said = format!("{}{}", run.stdout, run.stderr);
        assert!(run.code == Some(code) && said.contains(&format!("webhook: it answered {status}")), "{run:?}");
        assert!(said.contains("reached the alert command") && !said.contains("secret-path"), "{said}");
    }
    assert_eq!(last_kind_sent(&lab).as_deref(), Some("alert_test"));
}

#[test]
fn a_test_alert_with_nowhere_to_go_says_what_to_set() {
    let lab = Lab::new();
    let _warden = lab.serve("");
    let run = lab.run(&["alerts", "test"]);
    assert!(run.code == Some(1) && run.stderr.contains("[alerts]"), "{run:?}");
}
