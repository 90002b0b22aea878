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
use crate::wire::{Era, Field, Kind};

/// An HTTP server that has not answered `server/discover` in this time is tried as a legacy one.
const DISCOVER_TIMEOUT: Duration = Duration::from_secs(5);

pub fn identity() -> Implementation {
    Implementation::new(env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"))
}

pub async fn negotiate(channel: &Arc<Channel>) -> Result<(), LinkError> {
    match (channel.protocol, &channel.transport) {
        (Protocol::Legacy, _) => shake_hands(channel, Era::Legacy).await,
        (Protocol::Modern, _) => shake_hands(channel, Era::Modern).await,
        (Protocol::Auto, LinkTransport::Streamable(_)) => {
            match tokio::time::timeout(DISCOVER_TIMEOUT, shake_hands(channel, Era::Modern)).await {
                Ok(first) => fall_back(channel, first, Era::Legacy).await,
                Err(_) => {
                    log::debug!("link {}: no answer to server/discover in {DISCOVER_TIMEOUT:?}", channel.id);
                    legacy_first(channel).await
                }
            }
        }
        // `initialize` comes first, because deployed servers exit or go silent on any other first request.
        (Protocol::Auto, _) => legacy_first(channel).await,
    }
}

async fn legacy_first(channel: &Arc<Channel>) -> Result<(), LinkError> {
    fall_back(channel, shake_hands(channel, Era::Legacy).await, Era::Modern).await
}

/// Tries `era` if the first handshake failed in a way that the wrong era could explain.
async fn fall_back(channel: &Arc<Channel>, first: Result<(), LinkError>, era: Era) -> Result<(), LinkError> {
    let may_be_wrong_era =
        |fault| !matches!(fault, LinkErrorKind::Unreachable | LinkErrorKind::NeedsAuth | LinkErrorKind::RateLimited(_));
    let first = match first {
        Err(error) if may_be_wrong_era(error.fault) && !channel.ended.is_cancelled() => error,
        done => return done,
    };
    log::debug!("link {}: the handshake failed as {:?}, so the other era is tried", channel.id, first.fault);
    shake_hands(channel, era).await.map_err(|second| {
        if second.detail == first.detail || !may_be_wrong_era(second.fault) {
            return second;
        }
        LinkError { detail: format!("{}; then {}", first.detail, second.detail), ..second }
    })
}

pub async fn shake_hands(channel: &Arc<Channel>, era: Era) -> Result<(), LinkError> {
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
    let client =
        ClientConfig::new(capabilities, identity()).with_protocol_version(ProtocolVersion::LATEST_WITH_INITIALIZE);
    let (transport, last_result) = RmcpTransport::new(channel, Purpose::Handshake);
    let negotiated = Box::pin(serve_client_with_lifecycle(client, transport, lifecycle)).await;
    let refused = |reason: &str| LinkErrorKind::Rejected.before_delivery(format!("{method} failed: {reason}"));
    match (negotiated, last_result.lock().take()) {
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
    }
}
