//! The format of a login's file. Like every saved form, it may gain optional fields and never change.
//!
//! It names none of rmcp's types, so that a new release of rmcp cannot change what we write.

use std::collections::BTreeMap;

use rmcp::transport::auth::AuthorizationMetadata;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

use super::client::Authentication;
use super::grant::Flow;
use super::token::Tokens;
use super::{Client, Grant};

pub const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct SavedGrant {
    pub version: u32,
    pub server: Url,
    resource: String,
    issuer: SavedIssuer,
    client: SavedClient,
    tokens: SavedTokens,
    wanted_scopes: Vec<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    client_credentials: bool,
}

/// Holds an authorization server's metadata under the names of RFC 8414.
#[derive(Serialize, Deserialize)]
struct SavedIssuer {
    authorization_endpoint: String,
    token_endpoint: String,
    registration_endpoint: Option<String>,
    issuer: Option<String>,
    jwks_uri: Option<String>,
    scopes_supported: Option<Vec<String>>,
    response_types_supported: Option<Vec<String>>,
    code_challenge_methods_supported: Option<Vec<String>>,
    #[serde(flatten)]
    other_fields: BTreeMap<String, Value>,
}

#[derive(Serialize, Deserialize)]
struct SavedClient {
    id: String,
    secret: Option<String>,
    fixed_redirect: Option<Url>,
    /// This is a `token_endpoint_auth_method` of RFC 7591.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    authentication: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct SavedTokens {
    client_id: String,
    /// This is the issuer's token response in the form of RFC 6749.
    token_response: Option<Value>,
    #[serde(default)]
    granted_scopes: Vec<String>,
    /// This is in seconds since the Unix epoch.
    token_received_at: Option<u64>,
    issuer: Option<String>,
}

impl SavedGrant {
    pub fn of(grant: &Grant) -> Self {
        let tokens = SavedTokens::of(grant);
        let Grant { server, resource, issuer, client, flow, wanted_scopes, .. } = grant.clone();
        Self {
            version: VERSION,
            server,
            resource,
            issuer: issuer.into(),
            client: client.into(),
            tokens,
            wanted_scopes,
            client_credentials: flow == Flow::ClientCredentials,
        }
    }

    /// Gives `None` if it holds no access token.
    pub fn restore(self) -> Option<Grant> {
        let tokens = Tokens::from_fields(&self.tokens.token_response?)?;
        Some(Grant {
            server: self.server,
            resource: self.resource,
            issuer: self.issuer.into(),
            client: self.client.into(),
            flow: if self.client_credentials { Flow::ClientCredentials } else { Flow::AuthorizationCode },
            tokens: Tokens { received_at: self.tokens.token_received_at, ..tokens },
            scopes: self.tokens.granted_scopes,
            wanted_scopes: self.wanted_scopes,
        })
    }
}

impl From<Client> for SavedClient {
    fn from(client: Client) -> Self {
        let authentication = client.authentication.map(|method| method.name().to_owned());
        Self { id: client.id, secret: client.secret, fixed_redirect: client.fixed_redirect, authentication }
    }
}

impl From<SavedClient> for Client {
    fn from(saved: SavedClient) -> Self {
        let authentication = saved.authentication.as_deref().and_then(Authentication::named);
        Self { id: saved.id, secret: saved.secret, fixed_redirect: saved.fixed_redirect, authentication }
    }
}

impl From<AuthorizationMetadata> for SavedIssuer {
    fn from(metadata: AuthorizationMetadata) -> Self {
        Self {
            authorization_endpoint: metadata.authorization_endpoint,
            token_endpoint: metadata.token_endpoint,
            registration_endpoint: metadata.registration_endpoint,
            issuer: metadata.issuer,
            jwks_uri: metadata.jwks_uri,
            scopes_supported: metadata.scopes_supported,
            response_types_supported: metadata.response_types_supported,
            code_challenge_methods_supported: metadata.code_challenge_methods_supported,
            other_fields: metadata.additional_fields.into_iter().collect(),
        }
    }
}

impl From<SavedIssuer> for AuthorizationMetadata {
    fn from(saved: SavedIssuer) -> Self {
        // rmcp's type is not exhaustive, so it cannot be written as a literal.
        let mut metadata = Self::default();
        metadata.authorization_endpoint = saved.authorization_endpoint;
        metadata.token_endpoint = saved.token_endpoint;
        metadata.registration_endpoint = saved.registration_endpoint;
        metadata.issuer = saved.issuer;
        metadata.jwks_uri = saved.jwks_uri;
        metadata.scopes_supported = saved.scopes_supported;
        metadata.response_types_supported = saved.response_types_supported;
        metadata.code_challenge_methods_supported = saved.code_challenge_methods_supported;
        metadata.additional_fields = saved.other_fields.into_iter().collect();
        metadata
    }
}

impl SavedTokens {
    fn of(grant: &Grant) -> Self {
        let Tokens { access, refresh, scopes, expires_in, received_at } = &grant.tokens;
        let response = json!({
            "access_token": access,
            "token_type": "bearer",
            "expires_in": expires_in,
            "refresh_token": refresh,
            "scope": (!scopes.is_empty()).then(|| scopes.join(" ")),
        });
        Self {
            client_id: grant.client.id.clone(),
            token_response: Some(response),
            granted_scopes: grant.scopes.clone(),
            token_received_at: *received_at,
            issuer: grant.issuer.issuer.clone().or_else(|| Some(grant.issuer.token_endpoint.clone())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_of_the_first_release_is_written_back_as_it_was_read() {
        let mut file: Value = serde_json::from_str(include_str!("../../../tests/fixtures/v1/login/api.json")).unwrap();
        file["issuer"]["token_endpoint_auth_methods_supported"] = serde_json::json!(["client_secret_post"]);
        let grant = SavedGrant::deserialize(&file).unwrap().restore().unwrap();
        assert_eq!(grant.tokens.access, file["tokens"]["token_response"]["access_token"]);
        assert_eq!(serde_json::to_value(SavedGrant::of(&grant)).unwrap(), file);
    }
}
