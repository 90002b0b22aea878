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
        for wait in RETRIES {
            match self.post_once(body.clone()).await {
                Err(error) if is_temporary(&error) => {
                    log::debug!("a post is tried again in {wait:?}, since {error:#}");
                    tokio::time::sleep(wait).await;
                }
                done => return done.map(drop),
            }
        }
        self.post_once(body).await.map(drop)
    }

    pub async fn post_once(&self, body: Bytes) -> anyhow::Result<StatusCode> {
        let request = self.client.post(self.url.clone()).timeout(TIMEOUT).headers(self.headers.clone());
        let status = request.body(body).send().await.map_err(reqwest::Error::without_url)?.status();
        if status.is_success() { Ok(status) } else { Err(Refusal(status).into()) }
    }
}

#[derive(Debug)]
struct Refusal(StatusCode);

impl std::fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "it answered {}", self.0)
    }
}

impl std::error::Error for Refusal {}

/// Says whether the same post may succeed later.
pub fn is_temporary(error: &anyhow::Error) -> bool {
    match error.downcast_ref() {
        Some(Refusal(status)) => status.is_server_error() || *status == StatusCode::TOO_MANY_REQUESTS,
        None => error.is::<reqwest::Error>(),
    }
}
