//! A relay and a supervisor on paused time, with one server that the test plays over a loopback WebSocket.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::{JoinHandle, yield_now};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message as Frame;
use tokio_tungstenite::tungstenite::handshake::server::{Callback, ErrorResponse, Request, Response};

use crate::model::InstanceKey;
use crate::process::Processes;
use crate::relay::state::Hub;
use crate::relay::{Outgoing, Peer, PeerInfo, PeerKind, Relay};
use crate::store::Store;
use crate::supervisor::{Handle, Parts};
use crate::sys::clock;
use crate::sys::paths::StateDir;
use crate::wire::{Era, Message};

pub const ERAS: [Era; 2] = [Era::Legacy, Era::Modern];
/// Time passes in steps that are too short for the supervisor to take one for a stall.
const STEP: Duration = Duration::from_millis(10);
/// Only a test that waits for something that never comes runs this long in real time.
const REAL_TIME_LIMIT: Duration = Duration::from_secs(60);

pub struct Rig {
    relay: Relay,
    supervisor: Handle,
    to_relay: UnboundedSender<Value>,
    from_relay: UnboundedReceiver<Value>,
    /// These have reached the server, and the test has not looked at them yet.
    received: Vec<Value>,
    _clock_hold: std::sync::mpsc::Sender<()>,
    _folder: tempfile::TempDir,
}

pub struct Agent {
    peer: Peer,
    era: Era,
}

/// One request of an agent's. It is polled by a task of its own, as the gateway would poll it.
pub struct Pending {
    messages: UnboundedReceiver<Value>,
    task: JoinHandle<()>,
}

impl Rig {
    /// The test's runtime must have been started paused. `settings` are further lines of the server's config.
    pub async fn new(server_era: Era, settings: &str) -> Self {
        // Tokio does not move its clock by itself while a blocking task runs, so waiting for a socket takes no time.
        let (_clock_hold, held) = std::sync::mpsc::channel();
        #[expect(clippy::disallowed_methods, reason = "only a blocking task of tokio itself holds its clock")]
        tokio::task::spawn_blocking(move || held.recv_timeout(REAL_TIME_LIMIT));
        clock::follow_tokio();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let (to_relay, outgoing) = unbounded_channel();
        let (incoming, from_relay) = unbounded_channel();
        tokio::spawn(serve(listener, server_era, outgoing, incoming));

        let folder = tempfile::tempdir().unwrap();
        let protocol = if server_era == Era::Legacy { "legacy" } else { "modern" };
        let config = format!(
            "[servers.db]\nurl = 'ws://{address}'\nprotocol = '{protocol}'\nstart = 'lazy'\n\
             keepalive = {{ interval = '1h' }}\n{settings}"
        );
        let config = Arc::new(crate::config::parse(&config, &folder.path().join("config.toml")).unwrap());
        let state_dir = StateDir::at(folder.path().into());
        let (store, loaded) = Store::open(&state_dir.database());
        let processes = Processes::without_watchdog().unwrap();
        let observer = Box::new(|_: &_| {});
        let supervisor =
            Handle::new(Parts { config, identity: Default::default(), state_dir, processes, store, loaded, observer });
        let relay = Relay::new(supervisor.clone(), clock::now, None);
        supervisor.run();
        Self { relay, supervisor, to_relay, from_relay, received: Vec::new(), _clock_hold, _folder: folder }
    }

    pub fn hub(&self) -> &Hub {
        &self.relay.0.hub
    }

    pub fn peer_info() -> PeerInfo {
        PeerInfo {
            server: Some("db".into()),
            name: None,
            workspace: None,
            folder: None,
            names_workspace: false,
            environment: None,
            kind: PeerKind::Connect,
        }
    }

    pub async fn agent(&self, era: Era) -> Agent {
        let agent = Agent { peer: self.relay.peer(Self::peer_info()).unwrap(), era };
        let hello = json!({"protocolVersion": "2025-11-25", "capabilities": {"elicitation": {}}});
        let method = if era == Era::Legacy { "initialize" } else { "server/discover" };
        let greeting = agent.request(0, method, hello).next().await;
        assert!(greeting["result"]["capabilities"]["tools"].is_object(), "{greeting}");
        assert!(self.is_running() || self.supervisor.config().servers["db"].scope == crate::config::Scope::Client);
        agent
    }

    pub fn is_running(&self) -> bool {
        self.supervisor.link(&InstanceKey::shared("db")).is_some()
    }

    /// Gives the next message that the server received.
    pub async fn receive(&mut self) -> Value {
        if self.received.is_empty() { next(&mut self.from_relay).await } else { self.received.remove(0) }
    }

    pub async fn expect(&mut self, method: &str) -> Value {
        let message = self.receive().await;
        assert_eq!(message["method"], method, "{message}");
        message
    }

    pub async fn expect_nothing(&mut self) {
        self.settle().await;
        assert_eq!(self.received, [] as [Value; 0]);
    }

    /// Sends a message as the server, and returns when the relay has acted on it.
    pub async fn say(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        self.to_relay.send(message).unwrap();
        self.settle().await;
    }

    pub async fn reply(&mut self, request: &Value, result: Value) {
        self.say(json!({"id": request["id"], "result": result})).await;
    }

    /// Sends a legacy server's elicitation.
    pub async fn ask(&mut self, id: &str) {
        self.say(json!({"id": id, "method": "elicitation/create", "params": {"message": "Which?"}})).await;
    }

    /// The link keeps its messages in order, so the answer to a ping shows that all earlier ones have arrived.
    async fn settle(&mut self) {
        for _ in 0..2 {
            run_ready_tasks().await;
            self.to_relay.send(json!({"jsonrpc": "2.0", "id": "settle", "method": "ping"})).unwrap();
            loop {
                match next(&mut self.from_relay).await {
                    pong if pong["id"] == "settle" => break,
                    message => self.received.push(message),
                }
            }
        }
    }
}

pub async fn pass_millis(millis: u64) {
    run_ready_tasks().await;
    for _ in 0..millis / STEP.as_millis() as u64 {
        tokio::time::advance(STEP).await;
        yield_now().await;
    }
    run_ready_tasks().await;
}

async fn run_ready_tasks() {
    for _ in 0..20 {
        yield_now().await;
    }
}

async fn next(messages: &mut UnboundedReceiver<Value>) -> Value {
    let message = tokio::time::timeout(Duration::from_secs(600), messages.recv()).await;
    message.expect("no message came").expect("the stream has ended")
}

impl Agent {
    pub fn request(&self, id: u64, method: &str, mut params: Value) -> Pending {
        if self.era == Era::Modern {
            params["_meta"] = json!({
                "io.modelcontextprotocol/protocolVersion": "2026-07-28",
                "io.modelcontextprotocol/clientCapabilities":
                    {"elicitation": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}},
            });
        }
        let request = json!({"id": id, "method": method, "params": params});
        let mut exchange = self.peer.receive(parse(request), None).unwrap();
        let (sender, messages) = unbounded_channel();
        let task = tokio::spawn(async move {
            while let Some(Outgoing::Interim(payload) | Outgoing::Reply(payload, _)) =
                poll_fn(|context| exchange.poll_next(context)).await
            {
                let _ = sender.send(serde_json::from_slice(&payload.into_bytes()).unwrap());
            }
        });
        Pending { messages, task }
    }

    pub fn call(&self, id: u64) -> Pending {
        self.request(id, "tools/call", json!({"name": "work"}))
    }

    /// Calls again, with an answer to each question in an `input_required` reply.
    pub fn retry(&self, id: u64, reply: &Value) -> Pending {
        let keys = reply["result"]["inputRequests"].as_object().unwrap().keys();
        let responses: Value = keys.map(|key| (key, json!({"action": "accept"}))).collect();
        let state = &reply["result"]["requestState"];
        self.request(id, "tools/call", json!({"name": "work", "inputResponses": responses, "requestState": state}))
    }

    pub fn answer(&self, question: &Value) {
        self.peer.receive(parse(json!({"id": question["id"], "result": {"action": "accept"}})), None);
    }

    pub fn cancel(&self, id: u64) {
        self.peer.receive(parse(json!({"method": "notifications/cancelled", "params": {"requestId": id}})), None);
    }
}

impl Pending {
    pub async fn next(&mut self) -> Value {
        next(&mut self.messages).await
    }

    /// Gives all that has come so far, without waiting.
    pub fn so_far(&mut self) -> Vec<Value> {
        std::iter::from_fn(|| self.messages.try_recv().ok()).collect()
    }

    pub fn has_ended(&self) -> bool {
        self.task.is_finished()
    }
}

fn parse(mut message: Value) -> Message {
    message["jsonrpc"] = "2.0".into();
    Message::parse(message.to_string().into()).unwrap()
}

/// Serves one connection. It answers handshakes and lists itself, and hands every other message to the test.
async fn serve(listener: TcpListener, era: Era, mut outgoing: UnboundedReceiver<Value>, test: UnboundedSender<Value>) {
    let (stream, _) = listener.accept().await.unwrap();
    stream.set_nodelay(true).unwrap();
    let mut socket = tokio_tungstenite::accept_hdr_async(stream, AgreeOnSubprotocol).await.unwrap();
    loop {
        let message: Value = tokio::select! {
            Some(message) = outgoing.recv() => {
                write(&mut socket, message).await;
                continue;
            }
            frame = socket.next() => match frame {
                Some(Ok(Frame::Text(text))) => text.parse().unwrap(),
                _ => return,
            },
        };
        let capabilities = json!({"tools": {}});
        let result = match message["method"].as_str() {
            Some("initialize") if era == Era::Legacy => {
                json!({"protocolVersion": "2025-11-25", "capabilities": capabilities})
            }
            Some("server/discover") => json!({"supportedVersions": ["2026-07-28"], "capabilities": capabilities}),
            Some("tools/list") => json!({"tools": [{"name": "work", "inputSchema": {"type": "object"}}]}),
            Some("prompts/list" | "resources/list" | "resources/templates/list") => json!({}),
            Some("notifications/initialized") => continue,
            _ => {
                let _ = test.send(message);
                continue;
            }
        };
        write(&mut socket, json!({"jsonrpc": "2.0", "id": message["id"], "result": result})).await;
    }
}

async fn write(socket: &mut WebSocketStream<TcpStream>, message: Value) {
    let _ = socket.send(Frame::text(message.to_string())).await;
}

struct AgreeOnSubprotocol;

impl Callback for AgreeOnSubprotocol {
    fn on_request(self, _: &Request, mut response: Response) -> Result<Response, ErrorResponse> {
        response.headers_mut().insert("sec-websocket-protocol", "mcp".parse().unwrap());
        Ok(response)
    }
}

pub fn done() -> Value {
    json!({"content": [{"type": "text", "text": "done"}]})
}

pub fn assert_done(reply: &Value) {
    assert_eq!(reply["result"]["content"], done()["content"], "{reply}");
}
