//! `login`, and what the supervisor does with its tokens.

mod issuer;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use issuer::Issuer;
use url::{Position, Url};

use crate::harness::*;

const TOKENS: &str = "state/credentials/api.json";

/// A `login` that has printed its address, which a browser has opened.
struct Pending {
    process: Process,
    redirect: Url,
}

fn visit(url: &Url) -> Response {
    Connection::once(url.port().unwrap(), "GET", &url[Position::BeforePath..], &[], "")
}

fn begin(lab: &Lab, flags: &[&str]) -> Pending {
    let mut command = lab.command(&["login", "api"]);
    command.args(flags).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut process = Process::spawn(command.stderr(File::create(lab.path("login.log")).unwrap()));
    let address = BufReader::new(process.0.stdout.take().unwrap()).lines().next();
    let address = address.unwrap_or_else(|| panic!("{}", lab.read("login.log"))).unwrap();
    Pending { process, redirect: visit(&address.parse().unwrap()).body.parse().unwrap() }
}

fn log_in(lab: &Lab, flags: &[&str]) {
    let mut pending = begin(lab, flags);
    assert_eq!(visit(&pending.redirect).status, 200);
    assert!(pending.process.wait().success(), "{}", lab.read("login.log"));
}

fn refusal(warden: &Warden) -> Value {
    warden.agent("/mcp/api", Modern).call("echo", json!({"text": "hi"})).refusal().clone()
}

#[test]
fn a_login_cures_needs_auth_and_its_tokens_stay_private() {
    let (lab, issuer) = (Lab::new(), Issuer::start());
    let warden = lab.serve(&issuer.entry(""));
    let row = warden.expect("api", json!({"state": "needs_auth", "breaker": {"state": "closed"}}));
    assert!(row["last_error"].as_str().unwrap().contains("mcpwarden login api"), "{row}");
    log_in(&lab, &[]);
    assert_eq!(warden.agent("/mcp/api", Legacy).echo("hi"), "hi");
    assert_eq!(fs::metadata(lab.path(TOKENS)).unwrap().permissions().mode() & 0o777, 0o600);
    let shown = [lab.read("login.log"), warden.log(), warden.command(&["report"])].concat();
    assert!(!shown.contains("-secret-"), "{shown}");
}

#[test]
fn a_pasted_address_serves_as_well_and_a_strangers_does_not() {
    let (lab, issuer) = (Lab::new(), Issuer::start());
    lab.configure(&issuer.entry(""));
    let mut pending = begin(&lab, &[]);
    let forged = pending.redirect.join("?code=theirs&state=theirs").unwrap();
    assert_eq!(visit(&forged).status, 400);
    writeln!(pending.process.0.stdin.as_ref().unwrap(), "{forged}\n{}", pending.redirect).unwrap();
    assert!(pending.process.wait().success());
    assert!(lab.read("login.log").contains("not this login's answer") && lab.read(TOKENS).contains("access-secret-1"));
}

#[test]
fn one_refresh_serves_all_calls_and_instances_and_the_rotated_token_is_kept() {
    let (lab, issuer) = (Lab::new(), Issuer::start());
    let warden = lab.serve(&issuer.entry("scope = \"client\""));
    log_in(&lab, &[]);
    let mut agents: Vec<_> = (0..8).map(|n| warden.agent(&format!("/mcp/api?agent=a{}", n % 2), Modern)).collect();
    for round in 0..3 {
        issuer.books().access_expired = round > 0;
        agents.iter_mut().for_each(|agent| _ = agent.begin_call("echo", json!({"text": "hi"})));
        agents.iter_mut().for_each(|agent| assert_eq!(agent.finish().text(), "hi"));
        assert_eq!(issuer.books().refreshes, round);
    }
}

#[test]
fn a_revoked_login_shows_needs_auth_and_opens_no_breaker() {
    let (lab, issuer) = (Lab::new(), Issuer::start());
    let warden = lab.serve(&issuer.entry("breaker = { failures = 1 }"));
    log_in(&lab, &[]);
    (issuer.books().revoked, issuer.books().access_expired) = (true, true);
    assert!(fits(&refusal(&warden), &json!({"reason": "needs_auth", "delivered": false})));
    warden.expect("api", json!({"state": "needs_auth", "breaker": {"state": "closed"}}));
    log_in(&lab, &[]);
    assert_eq!(warden.agent("/mcp/api", Modern).echo("hi"), "hi");
}

#[test]
fn the_next_login_adds_the_scope_that_was_missing_and_keeps_a_registered_client() {
    let (lab, issuer) = (Lab::new(), Issuer::start());
    let warden = lab.serve(&issuer.entry(""));
    issuer.books().calls_need_scope = Some("write");
    let redirect = format!("http://127.0.0.1:{}/back", free_port());
    log_in(&lab, &["--client-id", "by-hand", "--redirect-uri", &redirect]);
    assert_eq!(refusal(&warden)["reason"], "needs_auth");
    log_in(&lab, &[]);
    assert_eq!(warden.agent("/mcp/api", Modern).echo("hi"), "hi");
    let books = issuer.books();
    let asked = ["scope", "client_id", "redirect_uri"].map(|name| books.authorization[name].as_str());
    assert_eq!((asked, books.registrations), (["read write", "by-hand", &redirect], 0));
}

#[test]
fn a_token_is_not_sent_to_the_url_that_replaces_its_own() {
    let (lab, issuer) = (Lab::new(), Issuer::start());
    lab.configure(&issuer.entry(""));
    log_in(&lab, &[]);
    let other = lab.network_mock("api", Modern);
    let _running = other.launch();
    assert_eq!(lab.serve(&other.remote_entry("/mcp", "")).agent("/mcp/api", Modern).echo("hi"), "hi");
    assert!(!lab.read("api.journal").contains("access-secret"));
}

#[test]
fn an_issuer_without_pkce_and_an_answer_from_another_issuer_are_refused() {
    let (lab, issuer) = (Lab::new(), Issuer::start());
    lab.configure(&issuer.entry(""));
    issuer.books().poses_as = Some("https://other.example".into());
    let mut pending = begin(&lab, &[]);
    visit(&pending.redirect);
    assert_eq!((pending.process.wait().code(), issuer.books().serial), (Some(1), 0));

    issuer.books().hides_pkce = true;
    let run = lab.run(&["login", "api"]);
    assert!(run.code == Some(1) && run.stderr.contains("PKCE") && !lab.path(TOKENS).exists(), "{run:?}");

    issuer.books().poses_as = None;
    log_in(&lab, &["--assume-pkce"]);
    assert_eq!(issuer.books().authorization["code_challenge_method"], "S256");
}

#[test]
fn a_token_is_refreshed_by_the_clock_with_no_401() {
    let (lab, issuer) = (Lab::new(), Issuer::start());
    issuer.books().expires_in = Some("2");
    let warden = lab.serve(&issuer.entry(""));
    log_in(&lab, &[]);
    let mut agent = warden.agent("/mcp/api", Modern);
    eventually("the token is refreshed", || agent.echo("hi") == "hi" && issuer.books().refreshes > 0);
}

#[test]
fn an_issuers_outage_is_not_needs_auth_and_opens_no_breaker() {
    let (lab, issuer) = (Lab::new(), Issuer::start());
    let warden = lab.serve(&issuer.entry("breaker = { failures = 1 }"));
    log_in(&lab, &[]);
    issuer.books().is_down = true;
    issuer.books().access_expired = true;
    assert!(fits(&refusal(&warden), &json!({"reason": "unavailable", "delivered": false})));
    warden.expect("api", json!({"state": "ready", "breaker": {"state": "closed"}}));
    issuer.books().is_down = false;
    let mut agent = warden.agent("/mcp/api", Modern);
    eventually("calls work again", || agent.call("echo", json!({"text": "hi"})).ok());
}

#[test]
fn client_credentials_need_no_browser_and_keep_the_authentication_that_worked() {
    let (lab, issuer) = (Lab::new(), Issuer::start());
    issuer.books().hides_pkce = true;
    issuer.books().client_secret = Some("s3cret+/=");
    lab.write("secret", "s3cret+/=\n");
    let warden = lab.serve(&issuer.entry(""));
    let secret = lab.path("secret").display().to_string();
    warden.command(&["login", "api", "--client-credentials", "--client-id", "robot", "--client-secret-file", &secret]);
    for serial in 1..=2 {
        assert_eq!(warden.agent("/mcp/api", Modern).echo("hi"), "hi");
        let mut books = issuer.books();
        assert_eq!((books.serial, books.refreshes), (serial, 0));
        books.access_expired = true;
    }
}

#[test]
fn a_server_that_cannot_take_a_login_is_a_usage_error() {
    let lab = Lab::new();
    lab.configure(&lab.mock("local", Legacy).entry(""));
    for (name, cause) in [("local", "no url"), ("absent", "no such server")] {
        let run = lab.run(&["login", name]);
        assert!(run.code == Some(2) && run.stderr.contains(cause), "{run:?}");
    }
}
