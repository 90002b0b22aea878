//! rmcp's OAuth client, set up for one server.

use std::sync::Arc;
use std::time::Duration;

use rmcp::transport::auth::{AuthorizationManager, OAuthHttpClient, OAuthHttpClientFuture, OAuthHttpRequest};
use url::Url;

use crate::sys::http_client;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE_BYTES: usize = 1 << 20;

pub async fn for_server(url: &Url) -> anyhow::Result<AuthorizationManager> {
    if http_client::is_loopback(url) {
        return Ok(AuthorizationManager::new_with_oauth_http_client(url.clone(), Arc::new(LoopbackAware)).await?);
    }
    // rmcp's own client keeps a public server from steering discovery to private addresses.
    http_client::install_provider();
    Ok(AuthorizationManager::new(url.clone()).await?)
}

/// Unlike rmcp's client, it sends nothing for this host to a proxy.
struct LoopbackAware;

impl OAuthHttpClient for LoopbackAware {
    fn execute(&self, request: OAuthHttpRequest) -> OAuthHttpClientFuture<'_> {
        Box::pin(async move {
            let mut request = reqwest::Request::try_from(request.request)?;
            *request.timeout_mut() = Some(REQUEST_TIMEOUT);
            let mut response = http_client::for_url(request.url())?.execute(request).await?;
            let mut whole = http::Response::new(Vec::new());
            *whole.status_mut() = response.status();
            *whole.headers_mut() = response.headers().clone();
            while let Some(chunk) = response.chunk().await? {
                whole.body_mut().extend_from_slice(&chunk);
                if whole.body().len() > MAX_RESPONSE_BYTES {
                    return Err("the response is too large".into());
                }
            }
            Ok(whole)
        })
    }
}
