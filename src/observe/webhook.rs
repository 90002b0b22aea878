//! Posts an alert to a webhook, and tries again if the failure may be temporary.

use std::time::Duration;

use anyhow::Context;
use reqwest::StatusCode;
use reqwest::header::CONTENT_TYPE;
use url::Url;

use crate::sys::http_client;

const TIMEOUT: Duration = Duration::from_secs(10);
/// These are the waits before the second and third attempts.
const RETRIES: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(10)];

/// No error names the URL, which is often the webhook's only secret.
pub async fn post(url: &str, body: Vec<u8>) -> anyhow::Result<()> {
    let url = Url::parse(url).context("its URL is not valid")?;
    http_client::prepare_for(&url).await;
    let client = http_client::for_url(&url)?;
    let mut waits = RETRIES.into_iter();
    loop {
        let request = client.post(url.clone()).timeout(TIMEOUT).header(CONTENT_TYPE, "application/json");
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
                log::debug!("the webhook is tried again in {wait:?}, since {error:#}");
                tokio::time::sleep(wait).await;
            }
            _ => return Err(error),
        }
    }
}
