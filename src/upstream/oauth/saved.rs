//! The format of a login's file. Like every saved form, it may gain optional fields and never change.
//!
//! It names none of rmcp's types, so that a new release of rmcp cannot change what we write.

use std::collections::BTreeMap;

use rmcp::transport::auth::{AuthorizationMetadata, StoredCredentials};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use url::Url;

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
    pub fn of(grant: &Grant) -> serde_json::Result<Self> {
        let Grant { server, resource, issuer, client, tokens, wanted_scopes } = grant.clone();
        let client = SavedClient { id: client.id, secret: client.secret, fixed_redirect: client.fixed_redirect };
        let tokens = SavedTokens::of(tokens)?;
        Ok(Self { version: VERSION, server, resource, issuer: issuer.into(), client, tokens, wanted_scopes })
    }

    pub fn restore(self) -> serde_json::Result<Grant> {
        let Self { server, resource, issuer, client, tokens, wanted_scopes, .. } = self;
        let client = Client { id: client.id, secret: client.secret, fixed_redirect: client.fixed_redirect };
        Ok(Grant { server, resource, issuer: issuer.into(), client, tokens: tokens.restore()?, wanted_scopes })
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
    fn of(tokens: StoredCredentials) -> serde_json::Result<Self> {
        Ok(Self {
            client_id: tokens.client_id,
            token_response: tokens.token_response.map(serde_json::to_value).transpose()?,
            granted_scopes: tokens.granted_scopes,
            token_received_at: tokens.token_received_at,
            issuer: tokens.issuer,
        })
    }

    fn restore(self) -> serde_json::Result<StoredCredentials> {
        let response = self.token_response.map(serde_json::from_value).transpose()?;
        let mut tokens = StoredCredentials::new(self.client_id, response, self.granted_scopes, self.token_received_at);
        tokens.issuer = self.issuer;
        Ok(tokens)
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
        assert_eq!(grant.access_token().as_deref(), file["tokens"]["token_response"]["access_token"].as_str());
        assert_eq!(serde_json::to_value(SavedGrant::of(&grant).unwrap()).unwrap(), file);
    }
}
