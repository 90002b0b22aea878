//! Who we are to an issuer, and how we prove it.

use anyhow::{Context, ensure};
use rmcp::transport::auth::AuthorizationMetadata;
use serde_json::{Value, json};
use url::Url;

use super::http::OAuthHttp;

#[derive(Clone)]
pub struct Client {
    pub id: String,
    pub secret: Option<String>,
    /// A client that was registered by hand must always use this redirect.
    pub fixed_redirect: Option<Url>,
    /// This is the method that the registration named or the login found to work.
    pub authentication: Option<Authentication>,
}

/// Says how a token request carries the client's secret.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Authentication {
    None,
    Basic,
    Post,
}

impl Authentication {
    pub const ALL: [Self; 3] = [Self::None, Self::Basic, Self::Post];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Basic => "client_secret_basic",
            Self::Post => "client_secret_post",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|method| method.name() == name)
    }

    fn is_listed_by(self, issuer: &AuthorizationMetadata) -> bool {
        let listed = issuer.additional_fields.get("token_endpoint_auth_methods_supported").and_then(Value::as_array);
        listed.is_some_and(|listed| listed.iter().any(|name| name == self.name()))
    }
}

impl Client {
    pub fn by_hand(id: String, secret: Option<String>) -> Self {
        Self { id, secret, fixed_redirect: None, authentication: None }
    }

    /// Gives the method that was settled, or else the one that the issuer's metadata suggests.
    pub(super) fn authentication_at(&self, issuer: &AuthorizationMetadata) -> Authentication {
        if self.secret.is_none() {
            return Authentication::None;
        }
        let wants_post = Authentication::Post.is_listed_by(issuer) && !Authentication::Basic.is_listed_by(issuer);
        self.authentication.unwrap_or(if wants_post { Authentication::Post } else { Authentication::Basic })
    }

    pub(super) async fn register(
        http: &OAuthHttp,
        issuer: &AuthorizationMetadata,
        redirect_uri: &Url,
        scopes: &[String],
    ) -> anyhow::Result<Self> {
        log::debug!("registering with the issuer, since no client was registered by hand");
        let endpoint = issuer.registration_endpoint.as_deref().context("it has no endpoint for that")?;
        let asked = Authentication::ALL.into_iter().find(|method| method.is_listed_by(issuer));
        let mut request = json!({
            "client_name": env!("CARGO_PKG_NAME"),
            "application_type": "native",
            "redirect_uris": [redirect_uri],
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": asked.unwrap_or(Authentication::None).name(),
        });
        if !scopes.is_empty() {
            request["scope"] = scopes.join(" ").into();
        }
        let response = http.post(endpoint, "application/json", None, request.to_string()).await?;
        let status = response.status();
        ensure!(status.is_success(), "HTTP {status}: {}", String::from_utf8_lossy(response.body()));
        let answer: Value = serde_json::from_slice(response.body()).ok().context("its answer is not JSON")?;
        Ok(Self {
            id: text(&answer["client_id"]).context("its answer has no client_id")?,
            secret: text(&answer["client_secret"]),
            fixed_redirect: None,
            authentication: answer["token_endpoint_auth_method"].as_str().and_then(Authentication::named),
        })
    }
}

/// Reads a field that an issuer may write as a number. An empty one counts as absent.
pub(super) fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) if !text.is_empty() => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}
