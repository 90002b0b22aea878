//! Describes finished calls as OTLP spans, under OpenTelemetry's conventions for an MCP server.

use std::time::{Duration, SystemTime};

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span, SpanFlags, Status};
use prost::Message as _;

use crate::model::{CallEnd, CallRecord, Moment, Outcome, Text};
use crate::wire::era::code;

const NAME: &str = env!("CARGO_PKG_NAME");
const VERSION: &str = env!("CARGO_PKG_VERSION");
const SAMPLED: u8 = 1;
/// The conventions count these as the caller's mistakes, and not as errors of a server's span.
const CALLER_MISTAKES: [i64; 5] =
    [code::PARSE_ERROR, code::INVALID_REQUEST, code::METHOD_NOT_FOUND, code::INVALID_PARAMS, code::RESOURCE_NOT_FOUND];

/// Gives the body of one export. `now` and `wall` are the same instant on two clocks.
pub fn encode(calls: &[CallRecord], host: &Text, now: Moment, wall: SystemTime) -> Vec<u8> {
    let since_1970 = wall.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    let spans = calls.iter().map(|call| span(call, since_1970.saturating_sub(now - call.ended))).collect();
    let scope = InstrumentationScope { name: NAME.into(), version: VERSION.into(), ..Default::default() };
    let attributes = vec![text("service.name", NAME), text("service.version", VERSION), text("host.name", host)];
    let resource_spans = ResourceSpans {
        resource: Some(Resource { attributes, ..Default::default() }),
        scope_spans: vec![ScopeSpans { scope: Some(scope), spans, ..Default::default() }],
        ..Default::default()
    };
    ExportTraceServiceRequest { resource_spans: vec![resource_spans] }.encode_to_vec()
}

/// A span begins when its call arrives, so it includes the wait, as the agent's own timing does.
fn span(call: &CallRecord, ended: Duration) -> Span {
    let nanoseconds = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
    let mut span = Span {
        trace_id: fastrand::u128(1..).to_be_bytes().into(),
        span_id: fastrand::u64(1..).to_be_bytes().into(),
        flags: u32::from(SAMPLED) | SpanFlags::ContextHasIsRemoteMask as u32,
        name: call.tool.as_ref().map_or_else(|| call.method.to_string(), |tool| format!("{} {tool}", call.method)),
        kind: SpanKind::Server.into(),
        start_time_unix_nano: nanoseconds(ended.saturating_sub(call.waited + call.took)),
        end_time_unix_nano: nanoseconds(ended),
        attributes: attributes(call),
        ..Default::default()
    };
    if let Some(parent) = call.traceparent {
        span.trace_id = parent.trace_id.into();
        span.parent_span_id = parent.span_id.into();
        span.flags |= u32::from(parent.flags) | SpanFlags::ContextIsRemoteMask as u32;
    }
    if let Some(error_type) = error_type(&call.end) {
        let kept = call.end.error.as_ref().and_then(|error| error.kept());
        let message = kept.map(|kept| kept.words().to_string()).unwrap_or_default();
        span.attributes.push(text("error.type", error_type));
        span.status = Some(Status { code: StatusCode::Error.into(), message });
    }
    span
}

fn error_type(end: &CallEnd) -> Option<String> {
    match (end.outcome, end.reason, end.code) {
        (Outcome::Ok, ..) => None,
        (_, Some(reason), _) => Some(reason.to_string()),
        (.., Some(code)) if CALLER_MISTAKES.contains(&code) => None,
        (.., Some(code)) => Some(code.to_string()),
        (.., None) => Some("tool_error".into()),
    }
}

fn attributes(call: &CallRecord) -> Vec<KeyValue> {
    let mut attributes = vec![
        text("mcp.method.name", &call.method),
        text("mcpwarden.agent", &call.agent),
        text("mcpwarden.call.id", call.id),
        text("mcpwarden.call.outcome", call.end.outcome),
        attribute("mcpwarden.call.delivered", Value::BoolValue(call.end.delivered)),
        attribute("mcpwarden.call.waited_ms", Value::DoubleValue(call.waited.as_secs_f64() * 1000.0)),
    ];
    if let Some(tool) = &call.tool {
        attributes.extend([text("gen_ai.operation.name", "execute_tool"), text("gen_ai.tool.name", tool)]);
    }
    if let Some(key) = &call.instance {
        attributes.push(text("mcpwarden.server", &key.server));
        attributes.extend(key.scope.iter().map(|instance| text("mcpwarden.instance", instance)));
    }
    if let Some(code) = call.end.code {
        // The conventions have renamed the second of these to the first, and backends know one or the other.
        attributes.extend([text("rpc.status_code", code), text("rpc.response.status_code", code)]);
    }
    attributes
}

fn text(key: &str, value: impl ToString) -> KeyValue {
    attribute(key, Value::StringValue(value.to_string()))
}

fn attribute(key: &str, value: Value) -> KeyValue {
    KeyValue { key: key.into(), value: Some(AnyValue { value: Some(value) }), ..Default::default() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{ErrorText, ErrorTextMode, InstanceKey, Reason, Refusal, Secrets, TraceParent};

    fn call(end: CallEnd) -> CallRecord {
        CallRecord { end, ..CallRecord::example(&InstanceKey::shared("db"), "lookup", "nightly", Moment::ZERO) }
    }

    fn find(span: &Span, key: &str) -> Option<Value> {
        span.attributes.iter().find(|pair| pair.key == key)?.value.clone()?.value
    }

    #[test]
    fn a_span_covers_the_wait_and_is_a_child_of_its_traceparent() {
        let parent = TraceParent { trace_id: [7; 16], span_id: [9; 8], flags: 1 };
        let [waited, took, ago] = [2, 3, 10].map(Duration::from_secs);
        let calls = [CallRecord { waited, took, traceparent: Some(parent), ..call(CallEnd::OK) }];
        let wall = SystemTime::UNIX_EPOCH + Duration::from_secs(100);
        let body = encode(&calls, &"prod-1".into(), Moment::ZERO + ago, wall);

        let request = ExportTraceServiceRequest::decode(&*body).unwrap();
        let span = &request.resource_spans[0].scope_spans[0].spans[0];
        assert_eq!((span.start_time_unix_nano, span.end_time_unix_nano), (85_000_000_000, 90_000_000_000));
        assert_eq!((&*span.trace_id, &*span.parent_span_id), (&[7; 16][..], &[9; 8][..]));
        assert_eq!((span.name.as_str(), &span.status), ("tools/call lookup", &None));
    }

    #[test]
    fn each_way_to_fail_has_its_error_type_and_a_callers_mistake_has_none() {
        let refused = CallEnd::incomplete(&Refusal::new(Reason::Held, "db".into(), "it is held"), false);
        let cases = [
            (CallEnd::server_error(None, None), Some("tool_error")),
            (CallEnd::server_error(Some(-32603), None), Some("-32603")),
            (CallEnd::server_error(Some(-32602), None), None),
            (CallEnd::cancelled(true), Some("cancelled")),
            (refused, Some("held")),
        ];
        for (end, expected) in cases {
            let span = span(&call(end), Duration::ZERO);
            assert_eq!(find(&span, "error.type"), expected.map(|name| Value::StringValue(name.into())));
            assert_eq!(span.status.is_some(), expected.is_some());
        }
    }

    #[test]
    fn an_errors_words_leave_only_if_they_are_kept_and_no_secret_leaves() {
        let _secrets = Secrets::new(["quince-0123456789"]);
        let exported = |mode| {
            let failed = call(CallEnd::server_error(None, ErrorText::read(mode, || Some("no order 17"))));
            let calls = [CallRecord { agent: "quince-0123456789".into(), ..failed }];
            String::from_utf8_lossy(&encode(&calls, &"prod-1".into(), Moment::ZERO, SystemTime::now())).into_owned()
        };
        assert!(!exported(ErrorTextMode::Shown).contains("no order 17"));
        let kept = exported(ErrorTextMode::Kept);
        assert!(kept.contains("no order 17") && !kept.contains("quince"), "{kept}");
    }
}
