//! Takes each request to the code that answers it.

use std::sync::Arc;

use http::header::CONNECTION;
use http::{HeaderValue, Method, Request, StatusCode};
use hyper::body::{Body as _, Incoming};

use super::response::{self, Body, Response};
use super::{ConnectionContext, access, mcp, request};
use crate::gateway::connections::Phase;
use crate::gateway::error::GatewayError;
use crate::observe;

#[derive(Clone, Copy, PartialEq)]
enum Route<'a> {
    /// This names one server, or none for the whole fleet.
    Mcp(Option<&'a str>),
    Metrics,
    Health,
}

impl<'a> Route<'a> {
    fn of(path: &'a str) -> Option<Self> {
        match path.strip_suffix('/').unwrap_or(path) {
            "/mcp" => Some(Self::Mcp(None)),
            "/metrics" => Some(Self::Metrics),
            "/healthz" => Some(Self::Health),
            other => other.strip_prefix("/mcp/").map(|server| Self::Mcp(Some(server))),
        }
    }
}

/// The phase changes before the future is first polled, so that the connection cannot be parked in between.
pub fn respond(
    context: Arc<ConnectionContext>,
    request: Request<Incoming>,
) -> impl Future<Output = http::Response<Body>> {
    context.status.enter(if request.body().is_end_stream() { Phase::Answering } else { Phase::Receiving });
    async move {
        let mut response = route(&context, request).await.unwrap_or_else(|error| {
            log::debug!("refused an HTTP request with {}: {}", error.status, error.message);
            response::refusal(error)
        });
        if context.status.phase() == Phase::Receiving {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        response.map(|content| Body { content, status: context.status.clone() })
    }
}

async fn route(context: &ConnectionContext, request: Request<Incoming>) -> Result<Response, GatewayError> {
    let (head, body) = request.into_parts();
    let route = Route::of(head.uri.path());
    let headers = &head.headers;
    let shared = &context.shared;
    access::check_source(headers, context.exposed)?;
    let max_message = {
        let config = shared.supervisor.config();
        if route != Some(Route::Health) {
            access::check_token(headers, config.gateway.token.as_deref(), context.exposed)?;
        }
        config.gateway.max_message
    };
    let unknown = || GatewayError::new(StatusCode::NOT_FOUND, "the routes are /mcp, /mcp/NAME, /metrics and /healthz");
    match (route.ok_or_else(unknown)?, head.method.clone()) {
        (Route::Mcp(server), Method::POST) => {
            let submission = request::read(context, server, &head, body, max_message).await;
            let submission = submission.inspect_err(|error| mcp::end_question(context, server, &head, error))?;
            mcp::post(context, server, &head.uri, head.headers, submission).await
        }
        (Route::Mcp(server), Method::GET) if headers.contains_key(&mcp::SESSION) => {
            mcp::listen(context, server, headers)
        }
        (Route::Mcp(server), Method::DELETE) if headers.contains_key(&mcp::SESSION) => {
            mcp::end(context, server, headers)
        }
        (Route::Mcp(_), _) => Ok(response::wrong_method("POST", "POST a message; GET and DELETE need a session")),
        (Route::Metrics, Method::GET | Method::HEAD) => {
            shared.supervisor.publish_if_changed();
            let metrics = observe::metrics(&shared.supervisor.snapshot(), &shared.supervisor.totals());
            Ok(response::whole(StatusCode::OK, observe::METRICS_CONTENT_TYPE, metrics.into(), head.headers))
        }
        (Route::Health, Method::GET | Method::HEAD) => {
            Ok(response::whole(StatusCode::OK, "text/plain", "ok\n".to_owned().into(), head.headers))
        }
        (Route::Metrics | Route::Health, _) => Ok(response::wrong_method("GET, HEAD", "this route can only be read")),
    }
}
