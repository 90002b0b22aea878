//! Asks a server for a sign of life.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{
    ClientRequest, DiscoverRequest, DiscoverRequestParams, GetExtensions, ListToolsRequest, PingRequest,
    ProtocolVersion, RequestMetaObject,
};

use super::calls::Purpose;
use super::channel::Channel;
use super::handshake::identity;
use super::rmcp_transport::RmcpTransport;
use super::{LinkError, LinkErrorKind};
use crate::config::ProbeMethod;
use crate::model::units;
use crate::wire::Era;

#[derive(Clone, Copy, Debug, PartialEq)]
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
    let silence = |_| LinkErrorKind::Lost.after_delivery(format!("no answer in {}", units::duration(timeout)));
    tokio::time::timeout(timeout, answer).await.map_err(silence)?
}

/// Follows an unanswered ping with `tools/list`, so that a server that only ignores pings never misses a probe.
async fn learn_ping_support(channel: &Arc<Channel>, delay: Duration) -> Result<(), LinkError> {
    let mut listed = pin!(async {
        tokio::time::sleep(delay).await;
        list_tools(channel).await
    });
    let learnt = tokio::select! {
        biased;
        pinged = ping(channel) => match pinged {
            // Over HTTP a server can also ignore a ping by accepting it and saying nothing.
            Err(error) if error.delivered && error.fault == LinkErrorKind::Lost => {
                list_tools(channel).await.map(|()| PingSupport::Unknown)
            }
            other => other.map(|()| PingSupport::Answered),
        },
        listed = &mut listed => listed.map(|()| PingSupport::Ignored),
    };
    let learnt = learnt?;
    log::debug!("link {}: support for ping is now {learnt:?}", channel.id);
    channel.state.lock().ping = learnt;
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
    let (transport, last_result) = RmcpTransport::new(channel, Purpose::Probe);
    let client = rmcp::service::serve_directly((), transport, None);
    let typed = Box::pin(client.send_request(request)).await;
    match last_result.lock().take() {
        Some(Err(error)) if error.fault != LinkErrorKind::TooLarge => Err(error),
        Some(_) => Ok(()),
        None => typed.map(drop).map_err(|error| LinkErrorKind::Lost.before_delivery(error.to_string())),
    }
}
