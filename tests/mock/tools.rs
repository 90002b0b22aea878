//! Each tool behaves or misbehaves as its arguments say.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};

use crate::faults::Faults;
use crate::protocol::{Answer, Server, ToClient};

/// A stubborn mock ends after this long, so that a test that was killed leaves none behind.
pub const MAX_LIFETIME: Duration = Duration::from_secs(300);

const TOOLS: [(&str, &str); 14] = [
    ("echo", "Returns `text`."),
    ("sleep", "Reports progress `steps` times over `ms`, then returns `text`."),
    ("wait", "Returns `text` once the file `gate` exists in its folder. Reports progress first."),
    ("hang", "Never answers."),
    ("fail", "Returns a result with isError."),
    ("error", "Returns the JSON-RPC error `code`, with `data`."),
    ("crash", "Exits with status 3."),
    ("big", "Returns `bytes` of text."),
    ("literal", "Returns the text `json` as its result."),
    ("whoami", "Returns its pid, cwd and env as JSON."),
    ("ask", "Asks the agent `method` with `params` (a form by default), and returns the answer as JSON."),
    ("announce", "Sends the notification `method` with `params`, `count` times, outside the call."),
    ("emit", "Sends `line` on the call's own stream `count` times, and `stderr` to stderr."),
    ("grow", "Takes `bytes` more memory for good."),
];

pub fn list(faults: Faults, params: &Value) -> Value {
    if faults.endless_tools {
        return json!({"tools": [{"name": "echo"}], "nextCursor": fastrand::u64(..).to_string()});
    }
    let own = TOOLS.map(|(name, does)| json!({"name": name, "description": does, "inputSchema": {"type": "object"}}));
    let tools: Vec<_> = own.into_iter().chain(faults.extra_tools).collect();
    let from = params["cursor"].as_str().and_then(|cursor| cursor.parse().ok()).unwrap_or(0);
    let to = faults.page_size.map_or(tools.len(), |size| tools.len().min(from + size));
    let mut page = json!({"tools": tools[from..to]});
    if to < tools.len() {
        page["nextCursor"] = to.to_string().into();
    }
    page
}

pub fn crash() -> ! {
    eprintln!("the mock crashed on purpose");
    std::process::exit(3)
}

pub async fn call(server: &Server, params: &Value, to_client: &ToClient) -> Answer {
    let arguments = &params["arguments"];
    let word = |key: &str| arguments[key].as_str().unwrap_or_default();
    let number = |key: &str, default| arguments[key].as_u64().unwrap_or(default);
    match params["name"].as_str().unwrap_or_default() {
        "echo" => {}
        "sleep" => {
            for step in 0..number("steps", 1) {
                progress(params, step, to_client);
                tokio::time::sleep(Duration::from_millis(number("ms", 0) / number("steps", 1))).await;
            }
        }
        "wait" => {
            progress(params, 0, to_client);
            while !server.options.dir.join(word("gate")).exists() {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
        "hang" => return Answer::Never,
        "fail" => return Answer::Result(json!({"isError": true, "content": [{"type": "text", "text": "it failed"}]})),
        "error" if arguments["data"].is_object() => {
            return Answer::CommandError(
                json!({"code": arguments["code"], "message": "no", "data": arguments["data"]}),
            );
        }
        "error" => return Answer::Error(arguments["code"].as_i64().unwrap_or(-32603), "it went wrong".into()),
        "crash" => crash(),
        "big" => return big(server, number("bytes", 0) as usize),
        "literal" => return Answer::Literal(word("json").into()),
        "whoami" => {
            let (cwd, env) = (std::env::current_dir().ok(), std::env::vars().collect::<BTreeMap<_, _>>());
            return text(json!({"pid": std::process::id(), "cwd": cwd, "env": env}));
        }
        "ask" => return ask(server, params, to_client).await,
        "announce" => (0..number("count", 1)).for_each(|_| server.announce(&arguments["method"], &arguments["params"])),
        "emit" => {
            eprint!("{}", word("stderr"));
            if !word("line").is_empty() {
                for _ in 0..number("count", 1) {
                    to_client.send(word("line").into()).ok();
                }
            }
        }
        "grow" => std::mem::forget(std::hint::black_box(vec![1_u8; number("bytes", 0) as usize])),
        name if server.options.faults().extra_tools.iter().any(|tool| tool["name"] == name) => return text(name),
        name => return Answer::Error(-32602, format!("no tool {name}")),
    }
    text(word("text"))
}

fn text(text: impl ToString) -> Answer {
    Answer::Result(json!({"content": [{"type": "text", "text": text.to_string()}]}))
}

/// This builds its JSON by hand, since a debug build serialises megabytes slowly.
fn big(server: &Server, bytes: usize) -> Answer {
    let kind = if server.options.modern { r#","resultType":"complete""# } else { "" };
    Answer::Literal(format!(r#"{{"content":[{{"type":"text","text":"{}"}}]{kind}}}"#, "x".repeat(bytes)))
}

fn progress(call: &Value, step: u64, to_client: &ToClient) {
    if let Some(token) = call["_meta"].get("progressToken") {
        let message = call["arguments"]["text"].as_str().unwrap_or_default();
        let params = json!({"progressToken": token, "progress": step, "message": message});
        to_client
            .send(json!({"jsonrpc": "2.0", "method": "notifications/progress", "params": params}).to_string())
            .ok();
    }
}

async fn ask(server: &Server, call: &Value, to_client: &ToClient) -> Answer {
    let form = json!({"message": "Which?", "requestedSchema": {"type": "object", "properties": {}}});
    let question = match &call["arguments"] {
        given if given["method"].is_string() => json!({"method": given["method"], "params": given["params"]}),
        _ => json!({"method": "elicitation/create", "params": form}),
    };
    if !server.options.modern {
        let response = server.ask(question, to_client).await;
        return text(response.get("result").unwrap_or(&response));
    }
    match call["inputResponses"].get("question") {
        Some(answer) if call["requestState"] == "asked" => text(answer),
        _ => Answer::Result(
            json!({"resultType": "input_required", "inputRequests": {"question": question}, "requestState": "asked"}),
        ),
    }
}
