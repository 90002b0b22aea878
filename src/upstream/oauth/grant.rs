//! What a login yielded, in a file that only its owner can read. Everything here blocks.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, ensure};
use rmcp::transport::auth::AuthorizationMetadata;
use url::Url;

use super::Client;
use super::http::OAuthHttp;
use super::saved::{SavedGrant, VERSION};
use super::token::{Lifetime, TokenEndpoint, TokenError, Tokens};
use crate::sys::disk;
use crate::sys::http_client::Connector;

const MAX_WANTED_SCOPES: usize = 64;

#[derive(Clone)]
pub struct Grant {
    /// The token is sent only to this server, for which it was made.
    pub server: Url,
    /// The issuer knows the server by this name.
    pub resource: String,
    /// The issuer is kept so that a server which later names another one cannot have our refresh token sent there.
    pub issuer: AuthorizationMetadata,
    pub client: Client,
    pub flow: Flow,
    pub tokens: Tokens,
    pub scopes: Vec<String>,
    /// The server has asked for these scopes since the login, and the next login requests them.
    pub wanted_scopes: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    /// A user consented, and a refresh token carries that on.
    AuthorizationCode,
    /// The client's own secret gets each new token.
    ClientCredentials,
}

/// Gives a server's URL as OAuth sees it, with an HTTP scheme and without the parts that may hold other secrets.
pub fn canonical(url: &Url) -> Url {
    let mut url = url.clone();
    let scheme = if matches!(url.scheme(), "https" | "wss") { "https" } else { "http" };
    let _ = (url.set_scheme(scheme), url.set_username(""), url.set_password(None));
    url.set_query(None);
    url.set_fragment(None);
    url
}

impl Grant {
    pub fn secrets(&self) -> impl Iterator<Item = String> {
        let access = Some(self.tokens.access.clone());
        [access, self.tokens.refresh.clone(), self.client.secret.clone()].into_iter().flatten()
    }

    /// Gives the times of its access token, if we can get another before that ends.
    pub fn lifetime(&self) -> Option<Lifetime> {
        if self.is_renewable() { self.tokens.lifetime() } else { None }
    }

    fn is_renewable(&self) -> bool {
        self.flow == Flow::ClientCredentials || self.tokens.refresh.is_some()
    }

    async fn renewed_tokens(&self, connector: &Connector) -> Result<Tokens, TokenError> {
        let scope = self.scopes.join(" ");
        let refresh_token = self.tokens.refresh.as_deref().unwrap_or_default();
        let form = match self.flow {
            Flow::AuthorizationCode => [("grant_type", "refresh_token"), ("refresh_token", refresh_token)],
            Flow::ClientCredentials => [("grant_type", "client_credentials"), ("scope", scope.as_str())],
        };
        let http = OAuthHttp::for_refresh(connector.clone());
        let endpoint = TokenEndpoint { http: &http, issuer: &self.issuer, resource: &self.resource };
        let tokens = endpoint.ask(&self.client, &form).await?;
        // An issuer that sends no new refresh token means the old one to go on.
        Ok(Tokens { refresh: tokens.refresh.or_else(|| self.tokens.refresh.clone()), ..tokens })
    }
}

pub struct GrantFile(PathBuf);

impl GrantFile {
    pub fn at(path: PathBuf) -> Self {
        Self(path)
    }

    pub fn server(&self) -> impl std::fmt::Display {
        self.0.file_stem().unwrap_or_default().display()
    }

    /// Reads the grant, unless there is none or the server's URL has changed since the login.
    pub fn read_for(&self, url: &Url) -> anyhow::Result<Option<Grant>> {
        let unreadable = || format!("the login in {} cannot be read", self.0.display());
        let text = match fs::read(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text.with_context(unreadable)?,
        };
        // The parser's own message could quote a token.
        let saved: SavedGrant = serde_json::from_slice(&text).ok().with_context(unreadable)?;
        ensure!(saved.version <= VERSION, "the login in {} is from a newer mcpwarden", self.0.display());
        if saved.server != canonical(url) {
            log::debug!("the login of {} is not used, since it was made for another URL", self.server());
            return Ok(None);
        }
        saved.restore().with_context(unreadable).map(Some)
    }

    /// Tries to get a grant whose access token is neither the refused one nor near its end. An issuer may allow only
    /// one use of a refresh token, so the instances and processes that share this file lock it, and only the first of
    /// them asks.
    pub fn refresh(&self, url: &Url, connector: &Connector, refused: Option<&str>) -> anyhow::Result<Option<Grant>> {
        self.update(url, |grant| {
            let is_old = grant.lifetime().is_some_and(|lifetime| lifetime.renew_at <= SystemTime::now());
            let is_due = is_old || grant.is_renewable() && refused == Some(&grant.tokens.access);
            if is_due {
                log::debug!("refreshing the login of {}, whose token was refused or is near its end", self.server());
                let renewed = tokio::runtime::Handle::current().block_on(grant.renewed_tokens(connector));
                grant.tokens = renewed.context("its login could not be refreshed")?;
            }
            Ok(is_due)
        })
    }

    pub fn want_scopes(&self, url: &Url, scopes: &str) -> anyhow::Result<Option<Grant>> {
        self.update(url, |grant| {
            let known = grant.wanted_scopes.len();
            for scope in scopes.split_whitespace().map(str::to_owned) {
                if !grant.wanted_scopes.contains(&scope) && grant.wanted_scopes.len() < MAX_WANTED_SCOPES {
                    grant.wanted_scopes.push(scope);
                }
            }
            Ok(grant.wanted_scopes.len() > known)
        })
    }

    pub fn replace(&self, grant: &Grant) -> anyhow::Result<()> {
        disk::create_private_folder(self.0.parent().unwrap_or(Path::new("."))).with_context(|| self.unwritable())?;
        let _lock = self.lock()?;
        self.write(grant)
    }

    fn update(
        &self,
        url: &Url,
        change: impl FnOnce(&mut Grant) -> anyhow::Result<bool>,
    ) -> anyhow::Result<Option<Grant>> {
        if !self.0.exists() {
            return Ok(None);
        }
        let _lock = self.lock()?;
        let Some(mut grant) = self.read_for(url)? else { return Ok(None) };
        if change(&mut grant)? {
            // On a full disk the new token still serves until it expires. Only then is a login needed.
            if let Err(error) = self.write(&grant) {
                log::debug!("{error:#}");
            }
        }
        Ok(Some(grant))
    }

    fn lock(&self) -> anyhow::Result<File> {
        let file = File::options().create(true).append(true).mode(disk::PRIVATE).open(self.0.with_extension("lock"));
        file.and_then(|file| file.lock().map(|()| file)).with_context(|| self.unwritable())
    }

    fn write(&self, grant: &Grant) -> anyhow::Result<()> {
        let text = serde_json::to_string_pretty(&SavedGrant::of(grant))?;
        disk::replace(&self.0, &text, disk::PRIVATE).with_context(|| self.unwritable())
    }

    fn unwritable(&self) -> String {
        format!("the login cannot be saved in {}", self.0.display())
    }
}
