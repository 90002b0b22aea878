//! Servers and networks that bend the rules, through the whole supervisor.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::harness::*;

/// A SOCKS5 proxy that takes every connection to one port of loopback, whatever is asked for.
struct Socks {
    port: u16,
    connections: Arc<AtomicUsize>,
}

impl Socks {
    fn to(server_url: &str) -> Self {
        let target = url::Url::parse(server_url).unwrap().port().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), connections: Arc::default() };
        let connections = proxy.connections.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                connections.fetch_add(1, Ordering::Relaxed);
                std::thread::spawn(move || Self::serve(client, target));
            }
        });
        proxy
    }

    /// Each of the client's two requests is one small write, which loopback delivers whole.
    fn serve(mut client: TcpStream, target: u16) -> io::Result<()> {
        for answer in [&[5, 0][..], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]] {
            assert!(client.read(&mut [0; 512])? > 0);
            client.write_all(answer)?;
        }
        let mut server = TcpStream::connect(("127.0.0.1", target))?;
        let (mut from_server, mut to_client) = (server.try_clone()?, client.try_clone()?);
        std::thread::spawn(move || io::copy(&mut from_server, &mut to_client));
        io::copy(&mut client, &mut server)?;
        server.shutdown(Shutdown::Both)
    }

    fn url(&self) -> String {
        format!("socks5h://127.0.0.1:{}", self.port)
    }
}

#[test]
fn socks_serves_from_the_environment_and_a_servers_own_proxy_overrides_that() {
    let lab = Lab::new();
    let api = lab.network_mock("api", Legacy);
    let _running = api.launch();
    let [usual, own] = [(); 2].map(|()| Socks::to(&api.url("")));
    lab.set_env("ALL_PROXY", &usual.url());
    let entry =
        |name, settings| format!("[servers.{name}]\nurl = \"http://api.invalid/mcp\"\nstart = \"lazy\"\n{settings}\n");
    let warden = lab.serve(&(entry("usual", String::new()) + &entry("own", format!("proxy = \"{}\"", own.url()))));
    let used = || [&usual, &own].map(|proxy| proxy.connections.load(Ordering::Relaxed) > 0);
    assert_eq!(warden.agent("/mcp/own", Modern).echo("hi"), "hi");
    assert_eq!(used(), [false, true]);
    assert_eq!(warden.agent("/mcp/usual", Modern).echo("hi"), "hi");
    assert_eq!(used(), [true, true]);
}

#[test]
fn a_bad_proxy_or_certificate_file_is_named() {
    let lab = Lab::new();
    lab.write("text.pem", "hello");
    lab.write("no-key.pem", include_str!("../../fixtures/self-signed.pem"));
    let closed = free_port();
    for (setting, cause) in [
        ("proxy = \"ftp://proxy\"".to_owned(), "socks5h://".to_owned()),
        (format!("proxy = \"http://me:hunter2@127.0.0.1:{closed}\""), format!("proxy http://127.0.0.1:{closed}")),
        ("ca_file = \"absent.pem\"".into(), "absent.pem cannot be read".into()),
        ("ca_file = \"text.pem\"".into(), "no PEM certificate".into()),
        ("client_cert = \"no-key.pem\"".into(), "no private key".into()),
    ] {
        lab.configure(&format!("[servers.api]\nurl = \"https://127.0.0.1:{closed}/mcp\"\n{setting}\n"));
        let run = lab.run(&["check"]);
        let said = run.stdout + &run.stderr;
        assert!(run.code != Some(0) && said.contains(&cause) && !said.contains("hunter2"), "{said}");
    }
}

#[test]
fn lists_that_a_server_gives_and_does_not_declare_are_declared_to_agents() {
    let lab = Lab::new();
    let odd = lab.mock("odd", Legacy);
    odd.set_faults(json!({"results": {"initialize": {"protocolVersion": "2025-06-18", "capabilities": {}}}}));
    let warden = lab.serve(&odd.entry(""));
    let discovered = warden.agent("/mcp/odd", Modern).request("server/discover", json!({}));
    for list in ["tools", "prompts", "resources"] {
        assert!(discovered.result()["capabilities"][list].is_object(), "{list}");
    }
}

#[test]
fn a_server_that_dies_of_a_request_for_an_undeclared_list_is_not_asked_again() {
    let lab = Lab::new();
    let odd = lab.mock("odd", Legacy);
    let handshake = json!({"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}});
    odd.set_faults(json!({"results": {"initialize": handshake}, "crash_on": ["prompts/list"]}));
    let warden = lab.serve(&odd.entry(""));
    warden.expect("odd", json!({"state": "ready"}));
    assert_eq!(warden.agent("/mcp/odd", Modern).echo("hi"), "hi");
    assert_eq!(odd.seen("prompts/list").len(), 1);
}

#[test]
fn a_reset_shakes_hands_again_only_with_a_server_that_is_blocked() {
    let lab = Lab::new();
    let api = lab.network_mock("api", Legacy);
    let _running = api.launch();
    let warden = lab.serve(&api.remote_entry("/mcp", "breaker = { failures = 1 }"));
    let mut agent = warden.agent("/mcp/api", Modern);
    assert_eq!(agent.echo("one"), "one");
    warden.command(&["reset", "api"]);
    assert_eq!((agent.echo("two").as_str(), api.seen("initialize").len()), ("two", 1));
    api.set_faults(json!({"http_status": 500}));
    assert!(!agent.call("echo", json!({})).ok());
    api.set_faults(json!({}));
    warden.command(&["reset", "api"]);
    assert_eq!((agent.echo("three").as_str(), api.seen("initialize").len()), ("three", 2));
}

#[test]
fn a_stop_ends_a_session_that_no_link_has_gone_on_with_since_an_upgrade() {
    let lab = Lab::new();
    let api = lab.network_mock("api", Legacy);
    let _running = api.launch();
    let warden = lab.serve(&api.remote_entry("/mcp", ""));
    let mut agent = warden.agent("/mcp/api", Modern);
    assert_eq!(agent.echo("one"), "one");
    // The rest keeps the new supervisor from linking.
    api.set_faults(json!({"http_status": 429, "http_headers": {"Retry-After": "3000"}}));
    assert!(!agent.call("echo", json!({})).ok());
    api.set_faults(json!({}));
    warden.command(&["upgrade"]);
    warden.command(&["upgrade"]);
    warden.expect("api", json!({"state": "reconnecting"}));
    warden.command(&["stop"]);
    eventually("the session is deleted", || api.journal(&json!({"verb": "DELETE"})).len() == 1);
}
