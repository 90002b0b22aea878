//! The authorization code flow and the client credentials flow, from discovery to a stored grant.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use rmcp::transport::auth::{InMemoryStateStore, OAuthClientConfig, StateStore};
use url::Url;

use super::discovery::{Discovery, discover, parameter};
use super::grant::{Flow, canonical};
use super::http::OAuthHttp;
use super::token::{TokenEndpoint, Tokens};
use super::{Client, Grant, GrantFile};
use crate::sys::http_client::Connector;

const PKCE_METHOD: &str = "S256";

pub struct LoginOptions {
    pub url: Url,
    pub connector: Connector,
    pub file: PathBuf,
    /// This is a client that was registered by hand. Without one, we reuse the last such client or register ourselves.
    pub client: Option<Client>,
    /// These are requested beside the scopes of the last login and those that the server names.
    pub scopes: Vec<String>,
    /// The user vouches that the issuer checks PKCE, though it does not say so.
    pub assume_pkce: bool,
}

/// Holds a login that waits for its user to visit `authorization_url`.
pub struct Login {
    pub authorization_url: Url,
    redirect_uri: Url,
    pkce_verifier: String,
    pending: PendingGrant,
}

/// Holds a grant that lacks only its tokens.
struct PendingGrant {
    grant: Grant,
    http: OAuthHttp,
    file: GrantFile,
}

/// Logs in as the client itself, with no user and no browser.
pub async fn log_in_as_client(options: LoginOptions) -> anyhow::Result<()> {
    let client = options.client.clone().context("client credentials need --client-id")?;
    let discovery = discover(&canonical(&options.url), options.connector.clone()).await?;
    let mut scopes = scopes(&options, &discovery).await;
    // This scope asks for a refresh token, which issuers refuse to a client that needs none.
    scopes.retain(|scope| scope != "offline_access" || options.scopes.contains(scope));
    let scope = scopes.join(" ");
    let pending = PendingGrant::new(options, discovery, Flow::ClientCredentials, client, scopes);
    pending.redeem(&[("grant_type", "client_credentials"), ("scope", &scope)]).await
}

impl Login {
    /// Gives the redirect of the last login, if its client was registered by hand.
    pub fn remembered_redirect(url: &Url, file: PathBuf) -> Option<Url> {
        GrantFile::at(file).read_for(url).ok()??.client.fixed_redirect
    }

    pub async fn begin(options: LoginOptions, redirect_uri: Url) -> anyhow::Result<Self> {
        let mut discovery = discover(&canonical(&options.url), options.connector.clone()).await?;
        require_pkce(&mut discovery, options.assume_pkce)?;
        let scopes = scopes(&options, &discovery).await;
        let last_client = last_grant(&options, &discovery).map(|last| last.client);
        let client = match options.client.clone().or(last_client.filter(|client| client.fixed_redirect.is_some())) {
            Some(client) => client,
            None => Client::register(&discovery.http, &discovery.issuer, &redirect_uri, &scopes)
                .await
                .context("cannot register with the issuer; register by hand, then pass --client-id")?,
        };

        let states = InMemoryStateStore::new();
        let manager = &mut discovery.manager;
        manager.set_state_store(states.clone());
        manager.configure_client(OAuthClientConfig::new(&client.id, redirect_uri.as_str()))?;
        let scope_names: Vec<&str> = scopes.iter().map(String::as_str).collect();
        let authorization_url = manager.get_authorization_url(&scope_names).await?.parse()?;
        let state = states.load(&parameter(&authorization_url, "state").unwrap_or_default()).await?;
        let pkce_verifier = state.context("the login has no PKCE verifier")?.pkce_verifier;
        let pending = PendingGrant::new(options, discovery, Flow::AuthorizationCode, client, scopes);
        Ok(Self { authorization_url, redirect_uri, pkce_verifier, pending })
    }

    /// Tells whether a URL is the issuer's answer to this login, which may be a consent or a refusal.
    pub fn is_answered_by(&self, redirect: &Url) -> bool {
        parameter(redirect, "state").is_some_and(|state| Some(state) == parameter(&self.authorization_url, "state"))
    }

    pub async fn finish(self, redirect: &Url) -> anyhow::Result<()> {
        ensure!(self.is_answered_by(redirect), "the answer belongs to another login");
        let issuer = &self.pending.grant.issuer;
        let named = parameter(redirect, "iss");
        ensure!(named.is_none() || named == issuer.issuer, "the answer came from another issuer than the server's");
        if let Some(error) = parameter(redirect, "error") {
            bail!("the issuer refused: {error} {}", parameter(redirect, "error_description").unwrap_or_default());
        }
        let promise = issuer.additional_fields.get("authorization_response_iss_parameter_supported");
        let must_be_named = promise.is_some_and(|promise| promise == true);
        ensure!(named.is_some() || !must_be_named, "the answer does not name its issuer, as the issuer's answers do");
        let code = parameter(redirect, "code").context("the answer has no code")?;
        let grant = [
            ("grant_type", "authorization_code"),
            ("code", &code),
            ("code_verifier", &self.pkce_verifier),
            ("redirect_uri", self.redirect_uri.as_str()),
        ];
        self.pending.redeem(&grant).await
    }
}

impl PendingGrant {
    fn new(options: LoginOptions, discovery: Discovery, flow: Flow, client: Client, scopes: Vec<String>) -> Self {
        let grant = Grant {
            server: canonical(&options.url),
            resource: discovery.resource,
            issuer: discovery.issuer,
            client,
            flow,
            tokens: Tokens::default(),
            scopes,
            wanted_scopes: Vec::new(),
        };
        Self { grant, http: discovery.http, file: GrantFile::at(options.file) }
    }

    async fn redeem(self, form: &[(&str, &str)]) -> anyhow::Result<()> {
        let Self { mut grant, http, file } = self;
        let endpoint = TokenEndpoint { http: &http, issuer: &grant.issuer, resource: &grant.resource };
        grant.tokens = endpoint.settle(&mut grant.client, form).await?;
        // Client credentials ask for their scopes again with each token, so they keep the words that worked.
        if grant.flow == Flow::AuthorizationCode && !grant.tokens.scopes.is_empty() {
            grant.scopes = grant.tokens.scopes.clone();
        }
        file.replace(&grant)
    }
}

fn require_pkce(discovery: &mut Discovery, is_assumed: bool) -> anyhow::Result<()> {
    if is_assumed {
        let mut vouched_for = discovery.issuer.clone();
        vouched_for.code_challenge_methods_supported = Some(vec![PKCE_METHOD.to_owned()]);
        discovery.manager.set_metadata(vouched_for);
        return Ok(());
    }
    let is_listed = discovery.issuer.code_challenge_methods_supported.iter().flatten().any(|name| name == PKCE_METHOD);
    ensure!(
        is_listed || !discovery.has_metadata,
        "the authorization server does not list PKCE (S256), without which a login can be stolen; \
         if you know that it checks PKCE, pass --assume-pkce"
    );
    Ok(())
}

/// What one issuer gave us means nothing to another, and must not be shown to it.
fn last_grant(options: &LoginOptions, discovery: &Discovery) -> Option<Grant> {
    let last = GrantFile::at(options.file.clone()).read_for(&options.url).ok()??;
    let issuer = &discovery.issuer;
    (last.issuer.issuer == issuer.issuer && last.issuer.token_endpoint == issuer.token_endpoint).then_some(last)
}

async fn scopes(options: &LoginOptions, discovery: &Discovery) -> Vec<String> {
    let mut scopes = discovery.manager.select_initial_scopes(&[]).await;
    scopes
        .extend(last_grant(options, discovery).into_iter().flat_map(|last| [last.scopes, last.wanted_scopes].concat()));
    scopes.extend(options.scopes.iter().cloned());
    scopes.sort();
    scopes.dedup();
    scopes
}
