//! Posts to a webhook or a collector, and tries again if the failure may be temporary.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use url::Url;

use crate::sys::http_client;

const TIMEOUT: Duration = Duration::from_secs(10);
/// These are the waits before the second and third attempts.
const RETRIES: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(10)];

/// No error of a poster names its URL, which is often a webhook's only secret.
pub struct Poster {
    url: Url,
    headers: HeaderMap,
    client: reqwest::Client,
}

impl Poster {
    pub async fn new(url: Url, content_type: &'static str, more: &BTreeMap<String, String>) -> anyhow::Result<Self> {
        let mut headers = HeaderMap::new();
        for (name, value) in more {
            headers.insert(HeaderName::try_from(name)?, HeaderValue::try_from(value)?);
        }
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        http_client::prepare_for(&url).await;
        Ok(Self { client: http_client::for_url(&url)?, url, headers })
    }

    pub async fn for_json(url: &str) -> anyhow::Result<Self> {
        Self::new(Url::parse(url).context("its URL is not valid")?, "application/json", &BTreeMap::new()).await
    }

    pub async fn post(&self, body: Bytes) -> anyhow::Result<()> {
        let mut waits = RETRIES.into_iter();
        loop {
            let request = self.client.post(self.url.clone()).timeout(TIMEOUT).headers(self.headers.clone());
            let sent = request.body(body.clone()).send().await;
            let (error, is_temporary) = match sent.map(|response| response.status()) {
                Ok(status) if status.is_success() => return Ok(()),
                Ok(status) => (
                    anyhow::anyhow!("it answered {status}"),
                    status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS,
                ),
                Err(error) => (error.without_url().into(), true),
            };
            match waits.next() {
                Some(wait) if is_temporary => {
                    log::debug!("a post is tried again in {wait:?}, since {error:#}");
                    tokio::time::sleep(wait).await;
                }
                _ => return Err(error),
            }
        }
    }
}
