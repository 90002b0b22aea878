//! Asks a server for a sign of life.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{
    ClientRequest, DiscoverRequest, DiscoverRequestParams, GetExtensions, ListToolsRequest, PingRequest,
    ProtocolVersion, RequestMetaObject,
};
use serde::{Deserialize, Serialize};

use super::bridge::Bridge;
use super::calls::Purpose;
use super::channel::Channel;
use super::handshake::identity;
use super::{Fault, LinkError};
use crate::config::ProbeMethod;
use crate::model::units;
use crate::wire::Era;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PingSupport {
    Unknown,
    Answered,
    Ignored,
}

pub async fn probe(channel: &Arc<Channel>, method: ProbeMethod, timeout: Duration) -> Result<(), LinkError> {
    let ping_support = channel.state.lock().ping;
    let answer = async {
        match (method, channel.era(), ping_support) {
            (ProbeMethod::ToolsList, ..) | (_, Era::Legacy, PingSupport::Ignored) => list_tools(channel).await,
            (_, Era::Legacy, PingSupport::Answered) => ping(channel).await,
            (_, Era::Legacy, PingSupport::Unknown) => learn_ping_support(channel, timeout / 2).await,
            (_, Era::Modern, _) => {
                ask(channel, ClientRequest::DiscoverRequest(DiscoverRequest::new(DiscoverRequestParams::default())))
                    .await
            }
        }
    };
    let silence = |_| Fault::Lost.after_delivery(format!("no answer in {}", units::duration(timeout)));
    tokio::time::timeout(timeout, answer).await.map_err(silence)?
}

/// Follows an unanswered ping with `tools/list`, so that a server that only ignores pings never misses a probe.
async fn learn_ping_support(channel: &Arc<Channel>, patience: Duration) -> Result<(), LinkError> {
    let mut listed = pin!(async {
        tokio::time::sleep(patience).await;
        list_tools(channel).await
    });
    let learnt = tokio::select! {
        biased;
        pinged = ping(channel) => match pinged {
            // Over HTTP a server can also ignore a ping by accepting it and saying nothing.
            Err(error) if error.delivered && error.fault == Fault::Lost => {
                list_tools(channel).await.map(|()| PingSupport::Unknown)
            }
            other => other.map(|()| PingSupport::Answered),
        },
        listed = &mut listed => listed.map(|()| PingSupport::Ignored),
    };
    channel.state.lock().ping = learnt?;
    Ok(())
}

async fn ping(channel: &Arc<Channel>) -> Result<(), LinkError> {
    ask(channel, ClientRequest::PingRequest(PingRequest::default())).await
}

async fn list_tools(channel: &Arc<Channel>) -> Result<(), LinkError> {
    ask(channel, ClientRequest::ListToolsRequest(ListToolsRequest::default())).await
}

/// Any reply will do, even an error or one too large to read. `send_request` bypasses rmcp's cache.
async fn ask(channel: &Arc<Channel>, mut request: ClientRequest) -> Result<(), LinkError> {
    if channel.era() == Era::Modern {
        let meta =
            RequestMetaObject::with_client_context(ProtocolVersion::V_2026_07_28, identity(), Default::default());
        request.extensions_mut().insert(meta);
    }
    let (bridge, outcome) = Bridge::new(channel, Purpose::Probe);
    let client = rmcp::service::serve_directly((), bridge, None);
    let typed = Box::pin(client.send_request(request)).await;
    match outcome.lock().take() {
        Some(Err(error)) if error.fault != Fault::TooLarge => Err(error),
        Some(_) => Ok(()),
        None => typed.map(drop).map_err(|error| Fault::Lost.before_delivery(error.to_string())),
    }
}
