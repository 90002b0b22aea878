//! Finds out which era a server speaks, by shaking hands with it.

use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{ClientConfig, Implementation, ProtocolVersion};
use rmcp::service::{ClientInitializeError, ClientLifecycleMode, serve_client_with_lifecycle};

use super::bridge::Bridge;
use super::calls::Purpose;
use super::channel::{Carrier, Channel};
use super::{Fault, LinkError};
use crate::config::Protocol;
use crate::wire::{Era, Field, Kind};

/// After this, an HTTP server that has not answered `server/discover` is tried as a legacy one.
const DISCOVER_PATIENCE: Duration = Duration::from_secs(5);

pub fn identity() -> Implementation {
    Implementation::new(env!("CARGO_PKG_NAME"), env!("CARGO_PKG_VERSION"))
}

pub async fn negotiate(channel: &Arc<Channel>) -> Result<(), LinkError> {
    match (channel.protocol, &channel.carrier) {
        (Protocol::Legacy, _) => shake(channel, Era::Legacy).await,
        (Protocol::Modern, _) => shake(channel, Era::Modern).await,
        (Protocol::Auto, Carrier::Streamable(_)) => {
            match tokio::time::timeout(DISCOVER_PATIENCE, shake(channel, Era::Modern)).await {
                Ok(first) => fall_back(channel, first, Era::Legacy).await,
                Err(_) => legacy_first(channel).await,
            }
        }
        // Deployed servers exit or go silent on anything but `initialize`.
        (Protocol::Auto, _) => legacy_first(channel).await,
    }
}

async fn legacy_first(channel: &Arc<Channel>) -> Result<(), LinkError> {
    fall_back(channel, shake(channel, Era::Legacy).await, Era::Modern).await
}

async fn fall_back(channel: &Arc<Channel>, first: Result<(), LinkError>, era: Era) -> Result<(), LinkError> {
    let tells_the_era = |fault| !matches!(fault, Fault::Unreachable | Fault::NeedsAuth | Fault::RateLimited(_));
    let first = match first {
        Err(error) if tells_the_era(error.fault) && !channel.ended.is_cancelled() => error,
        settled => return settled,
    };
    shake(channel, era).await.map_err(|second| {
        if second.detail == first.detail || !tells_the_era(second.fault) {
            return second;
        }
        LinkError { detail: format!("{}; then {}", first.detail, second.detail), ..second }
    })
}

pub async fn shake(channel: &Arc<Channel>, era: Era) -> Result<(), LinkError> {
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
    let client =
        ClientConfig::new(capabilities, identity()).with_protocol_version(ProtocolVersion::LATEST_WITH_INITIALIZE);
    let (bridge, outcome) = Bridge::new(channel, Purpose::Handshake);
    let verdict = Box::pin(serve_client_with_lifecycle(client, bridge, lifecycle)).await;
    let refused = |reason: &str| Fault::Rejected.before_delivery(format!("{method} failed: {reason}"));
    match (verdict, outcome.lock().take()) {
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
