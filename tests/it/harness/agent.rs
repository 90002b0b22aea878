//! A small blocking MCP client of either era.

use std::fmt;

use serde_json::{Value, json};

use super::{Era, Transport};

pub struct Agent<T> {
    pub transport: T,
    pub era: Era,
    pub version: &'static str,
    pub capabilities: Value,
    /// It gives this answer to any question from a server.
    pub answer: Value,
    /// This is the id of its latest request.
    pub id: u64,
}

#[derive(Default)]
pub struct Reply {
    /// This is the HTTP status. It is 0 if no reply came, and then `raw` says why.
    pub status: u16,
    pub raw: String,
    pub message: Value,
    /// These notifications and questions came before the reply.
    pub before: Vec<Value>,
}

impl<T: Transport> Agent<T> {
    pub fn new(transport: T, era: Era) -> Self {
        let version = if era == Era::Modern { "2026-07-28" } else { "2025-11-25" };
        let capabilities = json!({"elicitation": {}});
        let answer = json!({"action": "accept", "content": {}});
        Self { transport, era, version, capabilities, answer, id: 0 }
    }

    /// Shakes hands if it is a legacy agent. A modern one has no handshake.
    #[track_caller]
    pub fn opened(mut self) -> Self {
        if self.era == Era::Legacy {
            let reply = self.initialize();
            assert!(reply.ok(), "initialize failed: {reply:?}");
            self.notify("notifications/initialized", json!({}));
        }
        self
    }

    pub fn initialize(&mut self) -> Reply {
        let params =
            json!({"protocolVersion": self.version, "capabilities": self.capabilities, "clientInfo": identity()});
        self.request("initialize", params)
    }

    /// Builds the next request as this agent would send it.
    pub fn compose(&mut self, method: &str, mut params: Value) -> Value {
        if self.era == Era::Modern {
            params["_meta"]["io.modelcontextprotocol/protocolVersion"] = self.version.into();
            params["_meta"]["io.modelcontextprotocol/clientInfo"] = identity();
            params["_meta"]["io.modelcontextprotocol/clientCapabilities"] = self.capabilities.clone();
        }
        self.id += 1;
        json!({"jsonrpc": "2.0", "id": self.id, "method": method, "params": params})
    }

    /// Sends a request and does not wait. Gives its id.
    #[track_caller]
    pub fn begin(&mut self, method: &str, params: Value) -> u64 {
        let request = self.compose(method, params);
        self.transport.begin(&request.to_string()).unwrap();
        self.id
    }

    #[track_caller]
    pub fn begin_call(&mut self, tool: &str, arguments: Value) -> u64 {
        self.begin("tools/call", json!({"name": tool, "arguments": arguments}))
    }

    /// Waits for the next message of any kind.
    #[track_caller]
    pub fn hear(&mut self) -> Value {
        serde_json::from_str(&self.transport.receive().unwrap().0).unwrap()
    }

    /// Waits for the next reply, and answers questions meanwhile.
    pub fn finish(&mut self) -> Reply {
        let mut before = Vec::new();
        loop {
            let (raw, status) = self.transport.receive().unwrap_or_else(|error| (format!("no reply: {error}"), 0));
            let message: Value = serde_json::from_str(&raw).unwrap_or_default();
            if message.get("method").is_none() {
                return Reply { status, raw, message, before };
            }
            if let Some(id) = message.get("id") {
                self.transport.tell(&json!({"jsonrpc": "2.0", "id": id, "result": self.answer}).to_string()).ok();
            }
            before.push(message);
        }
    }

    /// Sends any text as a request.
    pub fn send(&mut self, raw: &str) -> Reply {
        match self.transport.begin(raw) {
            Ok(()) => self.finish(),
            Err(error) => Reply { raw: format!("not sent: {error}"), ..Reply::default() },
        }
    }

    pub fn request(&mut self, method: &str, params: Value) -> Reply {
        let request = self.compose(method, params);
        self.send(&request.to_string())
    }

    #[track_caller]
    pub fn notify(&mut self, method: &str, params: Value) {
        self.transport.tell(&json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string()).unwrap();
    }

    /// Calls a tool, and calls again with its answers for as long as the result is `input_required`.
    pub fn call(&mut self, tool: &str, arguments: Value) -> Reply {
        let mut params = json!({"name": tool, "arguments": arguments});
        loop {
            let reply = self.request("tools/call", params.clone());
            if reply.result()["resultType"] != "input_required" {
                return reply;
            }
            let questions = reply.result()["inputRequests"].as_object().into_iter().flatten();
            params["inputResponses"] = questions.map(|(key, _)| (key.clone(), self.answer.clone())).collect();
            if let Some(state) = reply.result().get("requestState") {
                params["requestState"] = state.clone();
            }
        }
    }

    #[track_caller]
    pub fn echo(&mut self, text: &str) -> String {
        self.call("echo", json!({"text": text})).text().to_owned()
    }

    /// Asks the mock for its `pid`, `cwd` and `env`.
    #[track_caller]
    pub fn whoami(&mut self) -> Value {
        serde_json::from_str(self.call("whoami", json!({})).text()).unwrap()
    }

    #[track_caller]
    pub fn tools(&mut self) -> Vec<String> {
        let reply = self.request("tools/list", json!({}));
        assert!(reply.ok(), "tools/list failed: {reply:?}");
        reply.result()["tools"].as_array().unwrap().iter().map(|tool| tool["name"].as_str().unwrap().into()).collect()
    }
}

fn identity() -> Value {
    json!({"name": "test-agent", "version": "1"})
}

impl Reply {
    pub fn result(&self) -> &Value {
        &self.message["result"]
    }

    pub fn ok(&self) -> bool {
        self.result().is_object() && self.result()["isError"] != true
    }

    /// Gives the text of a call that must have succeeded.
    #[track_caller]
    pub fn text(&self) -> &str {
        assert!(self.ok(), "the call failed: {self:?}");
        self.result()["content"][0]["text"].as_str().unwrap()
    }

    /// Gives the code, if this is a JSON-RPC error.
    pub fn code(&self) -> Option<i64> {
        self.message["error"]["code"].as_i64()
    }

    /// Gives what the gateway said of a request that it could not complete, or null.
    pub fn refusal(&self) -> &Value {
        self.result()["_meta"].get("mcpwarden/error").unwrap_or(&self.message["error"]["data"])
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "<{}: {:.600}>", self.status, self.raw)
    }
}
