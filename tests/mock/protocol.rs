//! Speaks MCP of either era, over any transport.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use crate::faults::{Faults, includes_method};
use crate::{Options, tools};

const MODERN: &str = "2026-07-28";
const SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";

/// Each string that is sent here reaches the client as one message.
pub type ToClient = mpsc::UnboundedSender<String>;

pub enum Answer {
    Result(Value),
    /// This exact text is sent as the result.
    Literal(String),
    Error(i64, String),
    /// This whole object is sent as the error.
    CommandError(Value),
    Never,
}

pub struct Server {
    pub options: Options,
    /// Each of these clients gets announcements, under the id of its subscription if it has one.
    listeners: Mutex<Vec<(ToClient, Value)>>,
    questions: Mutex<HashMap<String, oneshot::Sender<Value>>>,
}

impl Server {
    pub fn new(options: Options) -> Self {
        Self { options, listeners: Mutex::default(), questions: Mutex::default() }
    }

    pub fn add_listener(&self, to_client: &ToClient) {
        if !self.options.modern {
            self.listeners.lock().push((to_client.clone(), Value::Null));
        }
    }

    pub fn announce(&self, method: &Value, params: &Value) {
        self.listeners.lock().retain(|(to_client, subscription)| {
            let mut params = if params.is_null() { json!({}) } else { params.clone() };
            if !subscription.is_null() {
                params["_meta"][SUBSCRIPTION] = subscription.clone();
            }
            to_client.send(json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string()).is_ok()
        });
    }

    /// Puts a request to the client, and gives its whole response.
    pub async fn ask(&self, mut request: Value, to_client: &ToClient) -> Value {
        let id = format!("q{}", fastrand::u32(..));
        let (sender, response) = oneshot::channel();
        self.questions.lock().insert(id.clone(), sender);
        request["jsonrpc"] = "2.0".into();
        request["id"] = id.into();
        to_client.send(request.to_string()).ok();
        response.await.unwrap_or_default()
    }

    /// A request's handler holds a clone of `to_client` until it has answered.
    pub fn receive(self: &Arc<Self>, raw: &str, headers: Value, to_client: &ToClient) {
        let message: Value = serde_json::from_str(raw).unwrap_or_default();
        self.options.journal("message", json!({"raw": raw, "message": message, "headers": headers}));
        let Some(method) = message["method"].as_str().map(str::to_owned) else {
            let asker = message["id"].as_str().and_then(|id| self.questions.lock().remove(id));
            return drop(asker.map(|asker| asker.send(message)));
        };
        let faults = self.options.faults();
        if includes_method(&faults.crash_on, &method) {
            tools::crash();
        }
        if faults.asks_for_roots && method == "notifications/initialized" {
            to_client.send(json!({"jsonrpc": "2.0", "id": "roots", "method": "roots/list"}).to_string()).ok();
        }
        let (server, to_client) = (self.clone(), to_client.clone());
        if message.get("id").is_some() {
            tokio::spawn(async move {
                let answer = server.answer(&method, &message, faults, &to_client).await;
                server.reply(&message["id"], answer, &to_client).await;
            });
        }
    }

    async fn reply(&self, id: &Value, answer: Answer, to_client: &ToClient) {
        let outcome = match answer {
            Answer::Result(mut result) => {
                if self.options.modern && result.get("resultType").is_none() {
                    result["resultType"] = "complete".into();
                }
                format!(r#""result":{result}"#)
            }
            Answer::Literal(result) => format!(r#""result":{result}"#),
            Answer::Error(code, message) => format!(r#""error":{}"#, json!({"code": code, "message": message})),
            Answer::CommandError(error) => format!(r#""error":{error}"#),
            Answer::Never => {
                to_client.closed().await;
                return self.options.journal("abandoned", json!({"id": id}));
            }
        };
        to_client.send(format!(r#"{{"jsonrpc":"2.0","id":{id},{outcome}}}"#)).ok();
    }

    async fn answer(&self, method: &str, request: &Value, faults: Faults, to_client: &ToClient) -> Answer {
        let params = &request["params"];
        if includes_method(&faults.ignore, method) {
            return Answer::Never;
        }
        if let Some(result) = faults.results.get(method) {
            return Answer::Result(result.clone());
        }
        let identity = json!({"name": self.options.name, "version": "1"});
        let changing = json!({"listChanged": true});
        let capabilities = json!({
            "tools": changing, "prompts": changing, "resources": {"listChanged": true, "subscribe": true},
            "logging": {}, "completions": {},
        });
        Answer::Result(match (method, self.options.modern) {
            ("initialize", false) => {
                let version = faults.version.map_or_else(|| params["protocolVersion"].clone(), Value::from);
                json!({"protocolVersion": version, "capabilities": capabilities, "serverInfo": identity})
            }
            ("server/discover", true) => self.cacheable(json!({
                "supportedVersions": [MODERN], "capabilities": capabilities,
                "_meta": {"io.modelcontextprotocol/serverInfo": identity},
            })),
            ("ping" | "logging/setLevel" | "resources/subscribe" | "resources/unsubscribe", false) => json!({}),
            ("subscriptions/listen", true) => return self.listen(request, to_client),
            ("tools/call", _) => return tools::call(self, params, to_client).await,
            ("tools/list", _) => self.cacheable(tools::list(faults, params)),
            ("prompts/list", _) => self.cacheable(json!({"prompts": [{"name": "greet"}]})),
            ("prompts/get", _) => json!({"messages": [{"role": "user", "content": {"type": "text", "text": "hello"}}]}),
            ("resources/list", _) => self.cacheable(
                json!({"resources": [{"name": "note", "uri": format!("mock://{}/note", self.options.name)}]}),
            ),
            ("resources/templates/list", _) => self.cacheable(json!({"resourceTemplates": []})),
            ("resources/read", _) => {
                self.cacheable(json!({"contents": [{"uri": params["uri"], "text": self.options.name}]}))
            }
            ("completion/complete", _) => json!({"completion": {"values": [self.options.name]}}),
            _ => return Answer::Error(-32601, format!("no method {method}")),
        })
    }

    fn listen(&self, request: &Value, to_client: &ToClient) -> Answer {
        let params =
            json!({"notifications": request["params"]["notifications"], "_meta": {SUBSCRIPTION: request["id"]}});
        let method = "notifications/subscriptions/acknowledged";
        to_client.send(json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string()).ok();
        self.listeners.lock().push((to_client.clone(), request["id"].clone()));
        Answer::Never
    }

    fn cacheable(&self, mut result: Value) -> Value {
        if self.options.modern {
            result["ttlMs"] = 60_000.into();
            result["cacheScope"] = "public".into();
        }
        result
    }
}
