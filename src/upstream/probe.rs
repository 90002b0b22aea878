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
use super::doubts::Handshaking;
use super::handshake::identity;
use super::rmcp_transport::RmcpTransport;
use super::{LinkError, LinkErrorKind};
use crate::config::ProbeMethod;
use crate::model::units;
use crate::wire::era::code;
use crate::wire::{Era, Field, Kind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PingSupport {
    Unknown,
    Answered,
    Ignored,
}

/// Holds the code of the JSON-RPC error with which a probe was answered, if any.
pub type ErrorCode = Option<i64>;

pub async fn probe(channel: &Arc<Channel>, method: ProbeMethod, timeout: Duration) -> Result<(), LinkError> {
    let answer = async {
        let error = ask_for_life(channel, method, timeout).await?;
        if channel.doubts_session_after(error) {
            log::debug!("link {}: a probe got error {error:?}, so we shake hands again", channel.id);
            if channel.shake_hands_again().await? == Handshaking::Done {
                channel.believe_probe_error(ask_for_life(channel, method, timeout).await?);
            }
        }
        Ok(())
    };
    let silence = |_| LinkErrorKind::Lost.after_delivery(format!("no answer in {}", units::duration(timeout)));
    tokio::time::timeout(timeout, answer).await.map_err(silence)?
}

async fn ask_for_life(channel: &Arc<Channel>, method: ProbeMethod, timeout: Duration) -> Result<ErrorCode, LinkError> {
    let ping_support = channel.state.lock().ping;
    match (method, channel.era(), ping_support) {
        (ProbeMethod::ToolsList, ..) | (_, Era::Legacy, PingSupport::Ignored) => list_tools(channel).await,
        (_, Era::Legacy, PingSupport::Answered) => ping(channel).await,
        (_, Era::Legacy, PingSupport::Unknown) => learn_ping_support(channel, timeout / 2).await,
        (_, Era::Modern, _) => {
            ask(channel, ClientRequest::DiscoverRequest(DiscoverRequest::new(DiscoverRequestParams::default()))).await
        }
    }
}

/// Follows an unanswered ping with `tools/list`, so that a server that only ignores pings never misses a probe.
async fn learn_ping_support(channel: &Arc<Channel>, delay: Duration) -> Result<ErrorCode, LinkError> {
    let mut listed = pin!(async {
        tokio::time::sleep(delay).await;
        list_tools(channel).await
    });
    let learnt = tokio::select! {
        biased;
        pinged = ping(channel) => match pinged {
            // Over HTTP a server can also ignore a ping by accepting it and saying nothing.
            Err(error) if error.delivered && error.fault == LinkErrorKind::Lost => {
                list_tools(channel).await.map(|error| (PingSupport::Unknown, error))
            }
            // A ping that the server does not know cannot show whether it still knows our session.
            Ok(Some(code::METHOD_NOT_FOUND)) if channel.is_http() => {
                list_tools(channel).await.map(|error| (PingSupport::Ignored, error))
            }
            other => other.map(|error| (PingSupport::Answered, error)),
        },
        listed = &mut listed => listed.map(|error| (PingSupport::Ignored, error)),
    };
    let (learnt, error) = learnt?;
    log::debug!("link {}: support for ping is now {learnt:?}", channel.id);
    channel.state.lock().ping = learnt;
    Ok(error)
}

async fn ping(channel: &Arc<Channel>) -> Result<ErrorCode, LinkError> {
    ask(channel, ClientRequest::PingRequest(PingRequest::default())).await
}

async fn list_tools(channel: &Arc<Channel>) -> Result<ErrorCode, LinkError> {
    let error = ask(channel, ClientRequest::ListToolsRequest(ListToolsRequest::default())).await?;
    // A server need have no tools.
    Ok(error.filter(|&error| error != code::METHOD_NOT_FOUND))
}

/// Any reply will do, even an error or one too large to read. `send_request` bypasses rmcp's cache.
async fn ask(channel: &Arc<Channel>, mut request: ClientRequest) -> Result<ErrorCode, LinkError> {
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
        Some(Ok(reply)) if reply.kind() == Kind::Error => Ok(Some(reply.integer(Field::Code).unwrap_or_default())),
        Some(_) => Ok(None),
        None => typed.map(|_| None).map_err(|error| LinkErrorKind::Lost.before_delivery(error.to_string())),
    }
}
