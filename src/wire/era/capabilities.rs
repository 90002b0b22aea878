//! What each side is told that the other can do.

use crate::wire::object::{Object, at, text_at};
use crate::wire::{Era, Handshake};

use super::ListKind;

pub const TASKS_EXTENSION: &str = "io.modelcontextprotocol/tasks";

/// Gives the raw value of a capability that a server declared in its handshake.
pub fn declared<'a>(handshake: &'a Handshake, path: &[&str]) -> Option<&'a [u8]> {
    at(at(&handshake.result, &["capabilities"])?, path).filter(|&raw| raw != b"false")
}

/// Gives one server's capabilities as an agent of this era should see them. `given` are the lists that it has, which
/// it may have left undeclared.
pub fn of_server(handshake: &Handshake, given: &[ListKind], agent: Era) -> Vec<u8> {
    let own = Object::of(at(&handshake.result, &["capabilities"]).unwrap_or_default());
    let own = given.iter().fold(own, |capabilities, kind| capabilities.ensuring(kind.capability()));
    // We announce what a restart or a reload does to a list, even for a server that announces nothing.
    let announcing = ListKind::ANNOUNCED.iter().fold(own, |capabilities, kind| {
        capabilities.within(kind.capability(), |list| list.with("listChanged", "true"))
    });
    if handshake.era == agent { announcing } else { without_tasks(announcing) }.finish()
}

/// Servers can join the fleet after an agent's handshake, so the fleet declares all that any server might offer.
pub fn of_fleet(agent: Era) -> Vec<u8> {
    let common = Object::of(
        br#"{"tools":{"listChanged":true},"prompts":{"listChanged":true},
            "resources":{"listChanged":true,"subscribe":true},"completions":{},"logging":{}}"#,
    );
    match agent {
        Era::Legacy => common.with("tasks", r#"{"list":{},"cancel":{},"requests":{"tools":{"call":{}}}}"#).finish(),
        Era::Modern => with_tasks_extension(&common.finish()),
    }
}

/// We declare this for a server that has never been reached.
pub const OF_UNSEEN_SERVER: &str = r#"{"tools":{"listChanged":true}}"#;

/// Gives what we declare to a legacy server, whose future callers may differ in what they can do.
pub fn of_unknown_agent(is_private: bool) -> serde_json::Value {
    let mut capabilities = serde_json::json!({
        "elicitation": {"form": {}, "url": {}},
        "sampling": {"tools": {}},
        // MCP Apps needs nothing of us but its tools and resources, and a server offers those only if it is declared.
        "extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}},
    });
    // On a shared server, one agent's roots would move what the others see.
    if is_private {
        capabilities["roots"] = serde_json::json!({});
    }
    capabilities
}

/// Tasks cannot be translated between the eras, and we never relay a task that an agent would host.
pub fn without_tasks(capabilities: Object) -> Object {
    capabilities.without(&["tasks"]).within("extensions", |extensions| extensions.without(&[TASKS_EXTENSION]))
}

pub fn with_tasks_extension(capabilities: &[u8]) -> Vec<u8> {
    let capabilities = Object::of(capabilities).ensuring("extensions");
    capabilities.within("extensions", |extensions| extensions.with(TASKS_EXTENSION, "{}")).finish()
}

pub fn has_tasks_extension(capabilities: &[u8]) -> bool {
    at(capabilities, &["extensions", TASKS_EXTENSION]).is_some()
}

/// Gives the capabilities that an agent lacks for this request, or `None` if it may be asked.
pub fn lacking(capabilities: &[u8], method: &str, params: &[u8]) -> Option<&'static str> {
    let has = |path: &[&str]| at(capabilities, path).is_some();
    let (met, needed) = match method {
        "elicitation/create" if text_at(params, &["mode"]).as_deref() == Some("url") => {
            (has(&["elicitation", "url"]), r#"{"elicitation":{"url":{}}}"#)
        }
        // An agent that names no mode takes forms.
        "elicitation/create" => (
            has(&["elicitation", "form"]) || has(&["elicitation"]) && !has(&["elicitation", "url"]),
            r#"{"elicitation":{"form":{}}}"#,
        ),
        "sampling/createMessage" if at(params, &["tools"]).is_some() => {
            (has(&["sampling", "tools"]), r#"{"sampling":{"tools":{}}}"#)
        }
        "sampling/createMessage" => (has(&["sampling"]), r#"{"sampling":{}}"#),
        "roots/list" => (has(&["roots"]), r#"{"roots":{}}"#),
        _ => return None,
    };
    (!met).then_some(needed)
}

/// Tells whether a server's request can be carried inside a modern `input_required` result.
pub fn is_input_request(method: &str) -> bool {
    matches!(method, "elicitation/create" | "sampling/createMessage" | "roots/list")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_is_asked_only_in_the_modes_that_it_declared() {
        let may = |capabilities: &str, params: &str| {
            lacking(capabilities.as_bytes(), "elicitation/create", params.as_bytes()).is_none()
        };
        let (form, url) = ("{}", r#"{"mode":"url"}"#);
        assert!(may(r#"{"elicitation":{}}"#, form) && !may(r#"{"elicitation":{}}"#, url));
        assert!(may(r#"{"elicitation":{"url":{}}}"#, url) && !may(r#"{"elicitation":{"url":{}}}"#, form));
        assert!(!may(r#"{"elicitation":null,"sampling":{}}"#, form));
    }
}
