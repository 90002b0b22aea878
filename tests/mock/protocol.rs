//! MCP in either era, whatever the transport.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use crate::faults::{Faults, names};
use crate::{Options, tools};

const MODERN: &str = "2026-07-28";
const SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";

/// The way back to the client: a message an item.
pub type Out = mpsc::UnboundedSender<String>;

pub enum Answer {
    Result(Value),
    /// A result's exact text.
    Literal(String),
    Error(i64, String),
    /// A whole error object.
    CommandError(Value),
    Never,
}

pub struct Server {
    pub options: Options,
    /// Who hears announcements, and under which subscription.
    audience: Mutex<Vec<(Out, Value)>>,
    questions: Mutex<HashMap<String, oneshot::Sender<Value>>>,
}

impl Server {
    pub fn new(options: Options) -> Self {
        Self { options, audience: Mutex::default(), questions: Mutex::default() }
    }

    pub fn announce_to(&self, out: &Out) {
        if !self.options.modern {
            self.audience.lock().push((out.clone(), Value::Null));
        }
    }

    pub fn announce(&self, method: &Value, params: &Value) {
        self.audience.lock().retain(|(out, subscription)| {
            let mut params = if params.is_null() { json!({}) } else { params.clone() };
            if !subscription.is_null() {
                params["_meta"][SUBSCRIPTION] = subscription.clone();
            }
            out.send(json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string()).is_ok()
        });
    }

    /// Puts a request to the client, and gives its whole response.
    pub async fn ask(&self, mut request: Value, out: &Out) -> Value {
        let (id, (sender, response)) = (format!("q{}", fastrand::u32(..)), oneshot::channel());
        self.questions.lock().insert(id.clone(), sender);
        request["jsonrpc"] = "2.0".into();
        request["id"] = id.into();
        out.send(request.to_string()).ok();
        response.await.unwrap_or_default()
    }

    /// A request's handler holds a clone of `out` until it has answered.
    pub fn receive(self: &Arc<Self>, raw: &str, headers: Value, out: &Out) {
        let message: Value = serde_json::from_str(raw).unwrap_or_default();
        self.options.journal("message", json!({"raw": raw, "message": message, "headers": headers}));
        let Some(method) = message["method"].as_str().map(str::to_owned) else {
            let asker = message["id"].as_str().and_then(|id| self.questions.lock().remove(id));
            return drop(asker.map(|asker| asker.send(message)));
        };
        let faults = self.options.faults();
        if names(&faults.crash_on, &method) {
            tools::crash();
        }
        let (server, out) = (self.clone(), out.clone());
        if message.get("id").is_some() {
            tokio::spawn(async move {
                let answer = server.answer(&method, &message, faults, &out).await;
                server.reply(&message["id"], answer, &out).await;
            });
        }
    }

    async fn reply(&self, id: &Value, answer: Answer, out: &Out) {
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
                out.closed().await;
                return self.options.journal("abandoned", json!({"id": id}));
            }
        };
        out.send(format!(r#"{{"jsonrpc":"2.0","id":{id},{outcome}}}"#)).ok();
    }

    async fn answer(&self, method: &str, request: &Value, faults: Faults, out: &Out) -> Answer {
        let params = &request["params"];
        if names(&faults.ignore, method) {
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
            ("subscriptions/listen", true) => return self.listen(request, out),
            ("tools/call", _) => return tools::call(self, params, out).await,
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

    fn listen(&self, request: &Value, out: &Out) -> Answer {
        let params =
            json!({"notifications": request["params"]["notifications"], "_meta": {SUBSCRIPTION: request["id"]}});
        let method = "notifications/subscriptions/acknowledged";
        out.send(json!({"jsonrpc": "2.0", "method": method, "params": params}).to_string()).ok();
        self.audience.lock().push((out.clone(), request["id"].clone()));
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
