//! Asks an issuer for tokens. Every grant goes through here, so all name the same resource and prove the same client.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::StatusCode;
use rmcp::transport::auth::AuthorizationMetadata;
use serde_json::Value;
use url::form_urlencoded;

use super::client::{Authentication, Client, text};
use super::http::OAuthHttp;

/// A token is renewed when a fifth of its life is left, or this much if that is less.
const MAX_RENEWAL_MARGIN: Duration = Duration::from_secs(300);
/// By these codes an issuer says that the fault is its own.
const OUTAGE_CODES: &[&str] = &["server_error", "temporarily_unavailable", "slow_down"];

#[derive(Clone, Default, PartialEq)]
pub struct Tokens {
    pub access: String,
    pub refresh: Option<String>,
    /// The issuer names the scopes only if it wants to.
    pub scopes: Vec<String>,
    /// Both are in seconds, the second since the Unix epoch.
    pub expires_in: Option<u64>,
    pub received_at: Option<u64>,
}

/// These times are on the wall clock, which runs on while the host is suspended.
#[derive(Clone, Copy, Debug)]
pub struct Lifetime {
    pub renew_at: SystemTime,
    pub expires_at: Option<SystemTime>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TokenError {
    /// Asking again later may work.
    #[error("the issuer is not available: {0}")]
    Outage(String),
    #[error("the issuer does not accept our client: {0}")]
    UnknownClient(String),
    #[error("the issuer refused: {0}")]
    Refused(String),
}

pub struct TokenEndpoint<'a> {
    pub http: &'a OAuthHttp,
    pub issuer: &'a AuthorizationMetadata,
    pub resource: &'a str,
}

impl TokenEndpoint<'_> {
    /// Asks for a login's first tokens, and notes in the client which authentication worked. Issuers often take another
    /// method than the one that they list.
    pub async fn settle(&self, client: &mut Client, grant: &[(&str, &str)]) -> Result<Tokens, TokenError> {
        let likeliest = client.authentication_at(self.issuer);
        client.authentication = Some(likeliest);
        let mut result = self.ask(client, grant).await;
        for method in [Authentication::Basic, Authentication::Post] {
            if method != likeliest && client.secret.is_some() && matches!(result, Err(TokenError::UnknownClient(_))) {
                log::debug!("the issuer did not accept our client, so {} is tried", method.name());
                client.authentication = Some(method);
                result = self.ask(client, grant).await;
            }
        }
        result
    }

    pub async fn ask(&self, client: &Client, grant: &[(&str, &str)]) -> Result<Tokens, TokenError> {
        let (form, authorization) = self.request(client, grant);
        let asked_at = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let form_type = "application/x-www-form-urlencoded";
        let response = self.http.post(&self.issuer.token_endpoint, form_type, authorization.as_deref(), form).await;
        let response = response.map_err(|error| TokenError::Outage(error.root_cause().to_string()))?;
        Ok(Tokens { received_at: Some(asked_at), ..read_answer(response.status(), response.body())? })
    }

    /// Gives the form and the `Authorization` header.
    fn request(&self, client: &Client, grant: &[(&str, &str)]) -> (String, Option<String>) {
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.extend_pairs(grant.iter().filter(|(_, value)| !value.is_empty())).append_pair("resource", self.resource);
        let secret = client.secret.as_deref().unwrap_or_default();
        match client.authentication_at(self.issuer) {
            Authentication::None => form.append_pair("client_id", &client.id),
            Authentication::Post => form.append_pair("client_id", &client.id).append_pair("client_secret", secret),
            Authentication::Basic => {
                let encode = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
                let pair = BASE64_STANDARD.encode(format!("{}:{}", encode(&client.id), encode(secret)));
                return (form.finish(), Some(format!("Basic {pair}")));
            }
        };
        (form.finish(), None)
    }
}

/// Issuers send tokens under any status of success, errors under 200, and either as a form.
fn read_answer(status: StatusCode, body: &[u8]) -> Result<Tokens, TokenError> {
    let as_form = |_| form_urlencoded::parse(body.trim_ascii()).collect();
    let answer: Value = serde_json::from_slice(body).unwrap_or_else(as_form);
    if let Some(tokens) = Tokens::from_fields(&answer)
        && status.is_success()
    {
        return Ok(tokens);
    }
    let code = text(&answer["error"]).unwrap_or_default();
    let description = text(&answer["error_description"]).unwrap_or_default();
    let words = if code.is_empty() { "no token".to_owned() } else { format!("{code} {description}") };
    let cause = format!("{} (HTTP {status})", words.trim_end());
    Err(match (status.as_u16(), code.as_str()) {
        (_, "invalid_grant") => TokenError::Refused(cause),
        (408 | 429 | 500.., _) => TokenError::Outage(cause),
        (_, code) if OUTAGE_CODES.contains(&code) => TokenError::Outage(cause),
        (401, _) | (_, "invalid_client") => TokenError::UnknownClient(cause),
        // This is the page of something that stands in front of the issuer.
        (status, "") if status != 400 => TokenError::Outage(cause),
        _ => TokenError::Refused(cause),
    })
}

impl Tokens {
    /// Reads the fields of RFC 6749, in whatever type they come.
    pub fn from_fields(fields: &Value) -> Option<Self> {
        let seconds = text(&fields["expires_in"]).and_then(|seconds| seconds.trim().parse::<f64>().ok());
        let scopes = match &fields["scope"] {
            Value::Array(scopes) => scopes.iter().filter_map(text).collect(),
            scopes => scopes.as_str().unwrap_or_default().split_whitespace().map(str::to_owned).collect(),
        };
        Some(Self {
            access: text(&fields["access_token"])?,
            refresh: text(&fields["refresh_token"]),
            scopes,
            // Issuers write 0 or -1 for a token that does not expire.
            expires_in: seconds.map(|seconds| seconds as u64).filter(|&seconds| seconds > 0),
            received_at: None,
        })
    }

    pub fn lifetime(&self) -> Option<Lifetime> {
        let life = Duration::from_secs(self.expires_in?);
        let expires_at = UNIX_EPOCH.checked_add(Duration::from_secs(self.received_at?))?.checked_add(life)?;
        Some(Lifetime { renew_at: expires_at - MAX_RENEWAL_MARGIN.min(life / 5), expires_at: Some(expires_at) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(status: u16, body: &str) -> Result<Tokens, TokenError> {
        read_answer(StatusCode::from_u16(status).unwrap(), body.as_bytes())
    }

    #[test]
    fn tokens_are_read_in_every_form_that_issuers_send() {
        let scopes = vec!["r".to_owned(), "w".to_owned()];
        let expected = Tokens { access: "a".into(), scopes, expires_in: Some(60), ..Tokens::default() };
        for (status, body) in [
            (200, r#"{"access_token":"a","token_type":"Bearer","expires_in":60,"scope":"r w"}"#),
            (201, r#"{"access_token":"a","expires_in":"60","scope":["r","w"],"refresh_token":null}"#),
            (200, r#"{"access_token":"a","expires_in":60.5,"scope":"r w","refresh_token":"","error":null}"#),
            (200, "access_token=a&expires_in=60&scope=r+w\n"),
        ] {
            assert!(read(status, body).is_ok_and(|tokens| tokens == expected), "{body}");
        }
        for never in ["0", "-1", "null", "1e30"] {
            let tokens = read(200, &format!(r#"{{"access_token":"a","expires_in":{never}}}"#)).ok().unwrap();
            assert!(Tokens { received_at: Some(1), ..tokens }.lifetime().is_none(), "{never}");
        }
    }

    #[test]
    fn only_the_issuers_own_refusal_is_no_outage() {
        let is_outage = |status, body| matches!(read(status, body).err().unwrap(), TokenError::Outage(_));
        for (status, body) in [(503, ""), (429, r#"{"error":"busy"}"#), (200, "<html>"), (404, "[]")] {
            assert!(is_outage(status, body), "{status} {body}");
        }
        assert!(is_outage(400, r#"{"error":"temporarily_unavailable"}"#));
        for (status, body) in [(400, ""), (401, ""), (200, r#"{"error":"bad_token"}"#), (500, "error=invalid_grant")] {
            assert!(!is_outage(status, body), "{status} {body}");
        }
    }
}
