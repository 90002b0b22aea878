//! Finds a server's issuer, and the name by which the issuer knows the server.

use std::sync::Arc;

use anyhow::{Context, ensure};
use http::header::{ACCEPT, CONTENT_TYPE, WWW_AUTHENTICATE};
use rmcp::transport::auth::{
    AuthorizationManager, AuthorizationMetadata, OAuthClientConfig, OAuthHttpClient, OAuthHttpClientFuture,
    OAuthHttpRequest,
};
use serde_json::{Value, json};
use url::Url;

use super::http::OAuthHttp;
use crate::sys::http_client::Connector;

/// Some issuers write these lists as one string.
const LISTS: &[&str] = &[
    "scopes_supported",
    "response_types_supported",
    "code_challenge_methods_supported",
    "token_endpoint_auth_methods_supported",
    "authorization_servers",
];

pub struct Discovery {
    pub http: OAuthHttp,
    pub manager: AuthorizationManager,
    pub issuer: AuthorizationMetadata,
    /// Revision 2025-03-26 allows fixed paths on the server itself in place of metadata.
    pub has_metadata: bool,
    pub resource: String,
}

pub async fn discover(server: &Url, connector: Connector) -> anyhow::Result<Discovery> {
    let http = OAuthHttp::for_login(connector, server).await;
    let challenge = challenge(&http, server).await.context("cannot reach the server")?;
    let lenient = Arc::new(Lenient(http.clone()));
    let mut manager = AuthorizationManager::new_with_oauth_http_client(server.clone(), lenient).await?;
    let found = manager.resolve_metadata_from_challenge(challenge.as_deref()).await;
    let found = found.context("cannot find the server's authorization server")?;
    let has_metadata = found.source.is_discovered();
    ensure!(
        has_metadata || challenge.is_some(),
        "the server asks for no login and names no authorization server; a key goes in its headers"
    );
    let issuer = found.metadata;
    let endpoints = [&issuer.authorization_endpoint, &issuer.token_endpoint];
    for endpoint in endpoints.into_iter().chain(&issuer.registration_endpoint) {
        let is_safe = endpoint.parse().is_ok_and(|url| http.is_safe(&url));
        ensure!(is_safe, "the authorization server's endpoint {endpoint} is not HTTPS");
    }
    let resource = resource(&mut manager, server).await?;
    manager.set_metadata(issuer.clone());
    Ok(Discovery { http, manager, issuer, has_metadata, resource })
}

pub fn parameter(url: &Url, name: &str) -> Option<String> {
    url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

/// Makes a request with no credential. The server's challenge may say where its metadata is and which scopes it wants.
async fn challenge(http: &OAuthHttp, server: &Url) -> anyhow::Result<Option<String>> {
    let request = http::Request::post(server.as_str())
        .header(ACCEPT, "application/json, text/event-stream")
        .header(CONTENT_TYPE, "application/json")
        .body(json!({"jsonrpc": "2.0", "id": 0, "method": "tools/list"}).to_string().into_bytes())?;
    let response = http.open(request).await?;
    let header = response.headers().get(WWW_AUTHENTICATE).and_then(|value| value.to_str().ok());
    Ok((response.status() == http::StatusCode::UNAUTHORIZED).then(|| header.unwrap_or_default().to_owned()))
}

/// rmcp tells the resource that it has found only in an address to visit, so it is made to write one that nobody uses.
async fn resource(manager: &mut AuthorizationManager, server: &Url) -> anyhow::Result<String> {
    let mut stand_in = AuthorizationMetadata::default();
    stand_in.authorization_endpoint = server.to_string();
    stand_in.token_endpoint = server.to_string();
    manager.set_metadata(stand_in);
    manager.configure_client(OAuthClientConfig::new("", server.as_str()))?;
    let address = manager.get_authorization_url(&[]).await?.parse()?;
    Ok(parameter(&address, "resource").unwrap_or_else(|| server.to_string()))
}

/// Carries rmcp's requests for metadata, and mends what its types would refuse.
struct Lenient(OAuthHttp);

impl OAuthHttpClient for Lenient {
    fn execute(&self, request: OAuthHttpRequest) -> OAuthHttpClientFuture<'_> {
        Box::pin(async move {
            let response = self.0.send(request.request).await.map_err(|error| format!("{error:#}"))?;
            Ok(response.map(|body| mended(&body).unwrap_or(body)))
        })
    }
}

fn mended(body: &[u8]) -> Option<Vec<u8>> {
    let mut document: serde_json::Map<String, Value> = serde_json::from_slice(body).ok()?;
    for (_, list) in document.iter_mut().filter(|(key, _)| LISTS.contains(&key.as_str())) {
        if let Some(words) = list.as_str() {
            *list = words.split_whitespace().collect();
        }
    }
    // An issuer that serves only client credentials needs no authorization endpoint.
    if let Some(token_endpoint) = document.get("token_endpoint").cloned() {
        document.entry("authorization_endpoint").or_insert(token_endpoint);
    }
    serde_json::to_vec(&document).ok()
}
