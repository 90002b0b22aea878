//! The authorization code flow, from discovery to a stored grant.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use http::header::{ACCEPT, WWW_AUTHENTICATE};
use rmcp::transport::auth::{
    AuthorizationCallback, AuthorizationManager, AuthorizationMetadata, AuthorizationMetadataResolution,
    CredentialStore, InMemoryCredentialStore,
};
use serde_json::json;
use url::Url;

use super::grant::canonical;
use super::{Grant, GrantFile, manager};
use crate::sys::http_client;

const CHALLENGE_TIMEOUT: Duration = Duration::from_secs(15);

/// Identifies us to an issuer.
#[derive(Clone)]
pub struct Client {
    pub id: String,
    pub secret: Option<String>,
    /// A client that was registered by hand must always use this redirect.
    pub fixed_redirect: Option<Url>,
}

pub struct LoginOptions {
    pub url: Url,
    pub file: PathBuf,
    pub redirect_uri: Url,
    /// This is a client that was registered by hand. Without one, we reuse the last such client or register ourselves.
    pub client: Option<Client>,
    /// These are requested beside the scopes of the last login and those that the server names.
    pub scopes: Vec<String>,
}

/// Holds a login that waits for its user to visit `authorization_url`.
pub struct Login {
    pub authorization_url: Url,
    manager: AuthorizationManager,
    store: InMemoryCredentialStore,
    server: Url,
    issuer: AuthorizationMetadata,
    client: Client,
    file: GrantFile,
}

impl Login {
    /// Gives the redirect of the last login, if its client was registered by hand.
    pub fn remembered_redirect(url: &Url, file: PathBuf) -> Option<Url> {
        GrantFile::at(file).read_for(url).ok()??.client.fixed_redirect
    }

    pub async fn begin(options: LoginOptions) -> anyhow::Result<Self> {
        let server = canonical(&options.url);
        let file = GrantFile::at(options.file);
        let store = InMemoryCredentialStore::new();
        let mut manager = manager::for_server(&server).await?;
        let challenge = challenge(&server).await?;
        let discovered = manager.resolve_metadata_from_challenge(challenge.as_deref()).await;
        let issuer =
            check_issuer(discovered.context("cannot find the server's authorization server")?, challenge.is_some())?;
        manager.set_metadata(issuer.clone());
        manager.set_credential_store(store.clone());

        // What one issuer gave us means nothing to another, and must not be shown to it.
        let same_issuer = |last: &Grant| {
            (&last.issuer.issuer, &last.issuer.token_endpoint) == (&issuer.issuer, &issuer.token_endpoint)
        };
        let last = file.read_for(&server).unwrap_or_default().filter(same_issuer);
        let mut scopes = manager.select_initial_scopes(&[]).await;
        let earlier = last.iter().flat_map(|last| last.tokens.granted_scopes.iter().chain(&last.wanted_scopes));
        scopes.extend(earlier.cloned().chain(options.scopes));
        scopes.sort();
        scopes.dedup();
        let scopes: Vec<&str> = scopes.iter().map(String::as_str).collect();

        let redirect_uri = options.redirect_uri.as_str();
        let client =
            match options.client.or(last.map(|last| last.client).filter(|client| client.fixed_redirect.is_some())) {
                Some(client) => client,
                None => register(&mut manager, redirect_uri, &scopes).await?,
            };
        manager.configure_client(client.config(redirect_uri))?;
        let authorization_url = manager.get_authorization_url(&scopes).await?.parse()?;
        Ok(Self { authorization_url, manager, store, server, issuer, client, file })
    }

    /// Tells whether a URL is the issuer's answer to this login, which may be a consent or a refusal.
    pub fn is_answered_by(&self, redirect: &Url) -> bool {
        parameter(redirect, "state").is_some_and(|state| Some(state) == parameter(&self.authorization_url, "state"))
    }

    pub async fn finish(self, redirect: &Url) -> anyhow::Result<()> {
        if let Some(error) = parameter(redirect, "error") {
            let is_issuers = parameter(redirect, "iss").is_none_or(|named| Some(named) == self.issuer.issuer);
            ensure!(is_issuers, "the answer came from another issuer than the server's");
            bail!("the issuer refused: {error} {}", parameter(redirect, "error_description").unwrap_or_default());
        }
        let answer = AuthorizationCallback::from_redirect_url(redirect.as_str())?;
        self.manager
            .exchange_code_for_token_with_issuer(&answer.code, &answer.csrf_token, answer.issuer.as_deref())
            .await?;
        self.file.replace(&Grant {
            resource: parameter(&self.authorization_url, "resource").unwrap_or_else(|| self.server.to_string()),
            server: self.server,
            issuer: self.issuer,
            client: self.client,
            tokens: self.store.load().await?.context("the issuer gave no token")?,
            wanted_scopes: Vec::new(),
        })
    }
}

fn parameter(url: &Url, name: &str) -> Option<String> {
    url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

/// Makes a request with no credential. The server's challenge may say where its metadata is and which scopes it wants.
async fn challenge(server: &Url) -> anyhow::Result<Option<String>> {
    let request = http_client::for_url(server)?.post(server.clone()).timeout(CHALLENGE_TIMEOUT);
    let request = request.header(ACCEPT, "application/json, text/event-stream");
    let response = request.json(&json!({"jsonrpc": "2.0", "id": 0, "method": "tools/list"})).send().await;
    let response = response.context("cannot reach the server")?;
    let header = response.headers().get(WWW_AUTHENTICATE).and_then(|value| value.to_str().ok());
    Ok((response.status() == http::StatusCode::UNAUTHORIZED).then(|| header.unwrap_or_default().to_owned()))
}

fn check_issuer(found: AuthorizationMetadataResolution, challenged: bool) -> anyhow::Result<AuthorizationMetadata> {
    let issuer = found.metadata;
    if found.source.is_discovered() {
        let has_pkce = issuer.code_challenge_methods_supported.iter().flatten().any(|method| method == "S256");
        ensure!(has_pkce, "the authorization server does not list PKCE (S256), without which a login can be stolen");
    } else {
        // Revision 2025-03-26 allows fixed paths on the server itself in place of metadata.
        ensure!(
            challenged,
            "the server asks for no login and names no authorization server; a key goes in its headers"
        );
    }
    for endpoint in
        [&issuer.authorization_endpoint, &issuer.token_endpoint].into_iter().chain(&issuer.registration_endpoint)
    {
        let is_safe = |url: Url| url.scheme() == "https" || url.scheme() == "http" && http_client::is_loopback(&url);
        ensure!(endpoint.parse().is_ok_and(is_safe), "the authorization server's endpoint {endpoint} is not HTTPS");
    }
    Ok(issuer)
}

async fn register(manager: &mut AuthorizationManager, redirect_uri: &str, scopes: &[&str]) -> anyhow::Result<Client> {
    log::debug!("registering with the issuer, since no client was registered by hand");
    let registered = manager.register_client(env!("CARGO_PKG_NAME"), redirect_uri, scopes).await;
    let config = registered.context("cannot register with the issuer; register by hand, then pass --client-id")?;
    Ok(Client { id: config.client_id, secret: config.client_secret, fixed_redirect: None })
}
