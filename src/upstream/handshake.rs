//! Finds out which era a server speaks, by shaking hands with it.

use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{ClientConfig, Implementation, ProtocolVersion};
use rmcp::service::{ClientInitializeError, ClientLifecycleMode, serve_client_with_lifecycle};

use super::calls::Purpose;
use super::channel::{Channel, LinkTransport};
use super::rmcp_transport::RmcpTransport;
use super::{LinkError, LinkErrorKind};
use crate::config::Protocol;
use crate::wire::era::{LATEST_LEGACY_VERSION, LEGACY_VERSIONS, code, legacy_version};
use crate::wire::{Era, Field, Kind, Message, json};

/// An HTTP server that has not answered `server/discover` in this time is tried as a legacy one.
const DISCOVER_TIMEOUT: Duration = Duration::from_secs(5);

pub fn identity() -> Implementation {
    Implementation::new(env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"))
}

/// Says why a handshake failed.
#[derive(Debug)]
pub struct HandshakeError {
    pub error: LinkError,
    /// This is the server's JSON-RPC error, if it sent one.
    pub answer: Option<Message>,
}

type Shaken = Result<(), HandshakeError>;

impl From<LinkError> for HandshakeError {
    fn from(error: LinkError) -> Self {
        Self { error, answer: None }
    }
}

impl From<HandshakeError> for LinkError {
    fn from(failure: HandshakeError) -> Self {
        failure.error
    }
}

impl HandshakeError {
    /// Tells whether this answer to `initialize` is that of a server which is only modern.
    fn shows_modern_server(&self) -> bool {
        let Some(answer) = &self.answer else { return false };
        let offered = answer.get(Field::Data).and_then(|data| json::member(data, "supported")).unwrap_or_default();
        let offers_legacy =
            json::elements(offered).filter_map(json::string).any(|name| legacy_version(&name).is_some());
        match answer.integer(Field::Code) {
            Some(code::METHOD_NOT_FOUND | code::HEADER_MISMATCH) => true,
            Some(code::UNSUPPORTED_VERSION) => !offers_legacy,
            _ => false,
        }
    }

    /// Tells whether the failure would be the same in either era.
    fn is_final(&self) -> bool {
        use LinkErrorKind::{Away, IssuerDown, RateLimited, Unreachable};
        matches!(self.error.fault, Unreachable | RateLimited(_) | Away(_) | IssuerDown)
    }

    fn needs_auth(&self) -> bool {
        self.error.fault == LinkErrorKind::NeedsAuth
    }
}

pub async fn negotiate(channel: &Arc<Channel>) -> Shaken {
    match (channel.protocol, &channel.transport) {
        (Protocol::Legacy, _) => initialize(channel).await,
        (Protocol::Modern, _) => discover(channel).await,
        (Protocol::Auto, LinkTransport::Streamable(_)) => modern_first(channel).await,
        // `initialize` comes first, because deployed servers exit or go silent on any other first request.
        (Protocol::Auto, _) => legacy_first(channel).await,
    }
}

/// Opens a new session with a server that is known to be legacy.
pub async fn renew(channel: &Arc<Channel>) -> Result<(), LinkError> {
    Ok(initialize(channel).await?)
}

async fn modern_first(channel: &Arc<Channel>) -> Shaken {
    let modern = match tokio::time::timeout(DISCOVER_TIMEOUT, discover(channel)).await {
        Ok(Err(failure)) if !failure.is_final() && !channel.ended.is_cancelled() => failure,
        Ok(done) => return done,
        Err(_) => {
            log::debug!("link {}: no answer to server/discover in {DISCOVER_TIMEOUT:?}", channel.id);
            return legacy_first(channel).await;
        }
    };
    log::debug!("link {}: server/discover failed as {:?}, so the other era is tried", channel.id, modern.error.fault);
    initialize(channel).await.map_err(|legacy| failure_of_both(legacy, modern, Era::Modern))
}

async fn legacy_first(channel: &Arc<Channel>) -> Shaken {
    let legacy = match initialize(channel).await {
        Err(failure) if !failure.is_final() && !failure.needs_auth() && !channel.ended.is_cancelled() => failure,
        done => return done,
    };
    log::debug!("link {}: initialize failed as {:?}, so the other era is tried", channel.id, legacy.error.fault);
    discover(channel).await.map_err(|modern| failure_of_both(legacy, modern, Era::Legacy))
}

/// Gateways answer 401 to a method that they do not know. So a refusal of `server/discover` says that we need a
/// credential only if `initialize` has shown the server to be modern.
fn failure_of_both(legacy: HandshakeError, modern: HandshakeError, tried_first: Era) -> HandshakeError {
    if legacy.is_final() || legacy.needs_auth() || legacy.error.detail == modern.error.detail {
        return legacy;
    }
    if modern.is_final() || modern.needs_auth() && legacy.shows_modern_server() {
        return modern;
    }
    if modern.needs_auth() {
        return legacy;
    }
    let (first, second) = if tried_first == Era::Legacy { (&legacy, &modern) } else { (&modern, &legacy) };
    let detail = format!("{}; then {}", first.error.detail, second.error.detail);
    HandshakeError { error: LinkError { detail, ..second.error.clone() }, answer: legacy.answer }
}

async fn discover(channel: &Arc<Channel>) -> Shaken {
    shake_hands(channel, Era::Modern, LATEST_LEGACY_VERSION).await
}

/// A server should answer a revision that it does not know with its own. Some answer with an error, and are offered
/// each older revision in turn.
async fn initialize(channel: &Arc<Channel>) -> Shaken {
    let [latest, older @ ..] = LEGACY_VERSIONS;
    let first = match shake_hands(channel, Era::Legacy, latest).await {
        Err(failure) if failure.answer.is_some() && !failure.shows_modern_server() => failure,
        done => return done,
    };
    for version in older {
        match shake_hands(channel, Era::Legacy, version).await {
            Err(failure) if failure.answer.is_some() => {}
            // A server that ends after its refusal has told us most with that.
            Err(failure) if !failure.is_final() && !failure.needs_auth() => break,
            done => return done,
        }
    }
    Err(first)
}

async fn shake_hands(channel: &Arc<Channel>, era: Era, legacy_version: &str) -> Shaken {
    let (method, capabilities, lifecycle) = match era {
        Era::Legacy => {
            let declared = serde_json::from_value(channel.capabilities.clone()).unwrap_or_default();
            ("initialize", declared, ClientLifecycleMode::Initialize)
        }
        Era::Modern => {
            let preferred_versions = vec![ProtocolVersion::V_2026_07_28];
            ("server/discover", Default::default(), ClientLifecycleMode::Discover { preferred_versions })
        }
    };
    log::debug!("link {}: sending {method}, with the protocol set to {:?}", channel.id, channel.protocol);
    let version = serde_json::from_value(legacy_version.into()).unwrap_or(ProtocolVersion::LATEST_WITH_INITIALIZE);
    let client = ClientConfig::new(capabilities, identity()).with_protocol_version(version);
    let (transport, last_result) = RmcpTransport::new(channel, Purpose::Handshake);
    let negotiated = Box::pin(serve_client_with_lifecycle(client, transport, lifecycle)).await;
    let refused = |reason: &str| LinkErrorKind::Rejected.before_delivery(format!("{method} failed: {reason}"));
    let last_result = last_result.lock().take();
    let answer = last_result.clone().and_then(Result::ok).filter(|reply| reply.kind() == Kind::Error);
    let result = match (negotiated, last_result) {
        (Ok(_), _)
            if era == Era::Legacy
                && channel.handshake().version.as_str() >= ProtocolVersion::NO_INITIALIZE.as_str() =>
        {
            Err(refused("the server chose a revision that has no such request"))
        }
        (Ok(_), _) => Ok(()),
        (Err(_), Some(Err(error))) => Err(LinkError { delivered: false, ..error }),
        (Err(ClientInitializeError::NoCompatibleProtocolVersion { server_supported, .. }), _) => {
            let versions: Vec<_> = server_supported.iter().map(ProtocolVersion::as_str).collect();
            Err(refused(&format!("we share no protocol revision with the server, which offers {versions:?}")))
        }
        (Err(_), Some(Ok(reply))) if reply.kind() == Kind::Error => {
            let code = reply.integer::<i64>(Field::Code).unwrap_or_default();
            Err(refused(&format!("{} (error {code})", reply.text(Field::Message).unwrap_or_default())))
        }
        (Err(error), _) => Err(refused(&error.to_string())),
    };
    result.map_err(|error| HandshakeError { error, answer })
}
