//! Decides which redirects are followed.

use http::header::LOCATION;
use http::{Method, StatusCode};
use reqwest::Response;
use url::Url;

use crate::sys::http_client;
use crate::upstream::{LinkError, LinkErrorKind};

pub fn redirection(method: &Method, response: &Response) -> Result<Option<Url>, LinkError> {
    let status = response.status();
    if !status.is_redirection() {
        return Ok(None);
    }
    let from = response.url();
    let location = response.headers().get(LOCATION);
    let Some(target) = location.and_then(|location| from.join(location.to_str().ok()?).ok()) else { return Ok(None) };
    let keeps_body = matches!(status, StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT);
    if (keeps_body || method == Method::GET) && may_redirect(from, &target) {
        return Ok(Some(target));
    }
    let place = format!("{}{}", target.origin().ascii_serialization(), target.path());
    let detail = format!("the server redirected to {place} (HTTP {status}); make that its url if you trust it");
    // Any other redirect of a POST may be the answer to a request that was carried out.
    let delivered = !keeps_body && status != StatusCode::MOVED_PERMANENTLY;
    Err(LinkError { fault: LinkErrorKind::Rejected, delivered, detail, words: None })
}

/// A server may not send us from TLS to plain text, nor from another host to this one.
fn may_redirect(from: &Url, to: &Url) -> bool {
    let keeps_tls = to.scheme() == "https" || (to.scheme(), from.scheme()) == ("http", "http");
    keeps_tls && (http_client::is_loopback(from) || !http_client::is_loopback(to))
}

#[cfg(test)]
mod tests {
    use super::may_redirect;

    #[test]
    fn a_redirect_may_not_drop_tls_nor_turn_to_this_host() {
        let leads = |from: &str, to: &str| may_redirect(&from.parse().unwrap(), &to.parse().unwrap());
        assert!(leads("http://a.example", "https://b.example") && leads("http://localhost", "http://[::1]:8"));
        assert!(!leads("https://a.example", "http://a.example") && !leads("http://a.example", "file:///etc"));
        for here in ["localhost", "a.localhost.", "127.0.0.2", "0.0.0.0", "[::ffff:127.0.0.1]"] {
            assert!(!leads("http://a.example", &format!("http://{here}")), "{here}");
        }
    }
}
