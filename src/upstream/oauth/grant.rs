//! What a login yielded, in a file that only its owner can read. Everything here blocks.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, ensure};
use rmcp::transport::auth::{
    AuthorizationMetadata, CredentialStore, InMemoryCredentialStore, OAuthClientConfig, StoredCredentials,
};
use url::Url;

use super::saved::{SavedGrant, VERSION};
use super::{Client, manager};
use crate::sys::disk;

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
    pub tokens: StoredCredentials,
    /// The server has asked for these scopes since the login, and the next login requests them.
    pub wanted_scopes: Vec<String>,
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
    pub fn access_token(&self) -> Option<String> {
        self.token("access_token")
    }

    pub fn secrets(&self) -> impl Iterator<Item = String> {
        [self.access_token(), self.token("refresh_token"), self.client.secret.clone()].into_iter().flatten()
    }

    fn has_expired(&self) -> bool {
        let life = self.field("expires_in").and_then(|seconds| seconds.as_u64());
        let expiry = self.tokens.token_received_at.zip(life).map(|(received, life)| received.saturating_add(life));
        expiry.is_some_and(|expiry| UNIX_EPOCH.elapsed().is_ok_and(|now| now.as_secs() >= expiry))
    }

    fn token(&self, name: &str) -> Option<String> {
        self.field(name)?.as_str().map(str::to_owned)
    }

    /// Reads a field by its name in RFC 6749, since rmcp does not export the trait that reads its token type.
    fn field(&self, name: &str) -> Option<serde_json::Value> {
        serde_json::to_value(&self.tokens.token_response).ok()?.get(name).cloned()
    }

    async fn refreshed(&self) -> anyhow::Result<StoredCredentials> {
        let store = InMemoryCredentialStore::new();
        store.save(self.tokens.clone()).await?;
        let mut manager = manager::for_server(&self.server).await?;
        if self.resource != self.server.as_str() {
            // rmcp can learn the resource's own name only by discovering it again.
            manager.resolve_metadata().await?;
        }
        manager.set_metadata(self.issuer.clone());
        manager.set_credential_store(store.clone());
        manager.configure_client(self.client.config(self.server.as_str()))?;
        manager.refresh_token().await?;
        store.load().await?.context("the issuer gave no token")
    }
}

impl Client {
    pub(super) fn config(&self, redirect_uri: &str) -> OAuthClientConfig {
        let mut config = OAuthClientConfig::new(&self.id, redirect_uri);
        config.client_secret = self.secret.clone();
        config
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
        saved.restore().ok().with_context(unreadable).map(Some)
    }

    /// Tries to get a grant whose access token is not the refused one. An issuer may allow only one use of a refresh
    /// token, so the instances and processes that share this file lock it, and only the first of them asks.
    pub fn refresh(&self, url: &Url, refused: Option<&str>) -> anyhow::Result<Option<Grant>> {
        self.update(url, |grant| {
            let is_spent = grant.access_token().as_deref() == refused || grant.has_expired();
            let is_due = is_spent && grant.token("refresh_token").is_some();
            if is_due {
                log::debug!("refreshing the login of {}, whose token was refused or has expired", self.server());
                let refreshed = tokio::runtime::Handle::current().block_on(grant.refreshed());
                grant.tokens = refreshed.context("its login could not be refreshed")?;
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
        let text = serde_json::to_string_pretty(&SavedGrant::of(grant)?)?;
        disk::replace(&self.0, &text, disk::PRIVATE).with_context(|| self.unwritable())
    }

    fn unwritable(&self) -> String {
        format!("the login cannot be saved in {}", self.0.display())
    }
}
