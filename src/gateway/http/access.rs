//! Keeps out web pages and clients that lack the token.

use std::net::IpAddr;

use http::header::{AUTHORIZATION, HOST, ORIGIN};
use http::{HeaderMap, HeaderValue, StatusCode};
use subtle::ConstantTimeEq;

use crate::gateway::error::GatewayError;

/// Checks `Host` and `Origin` against DNS rebinding. On an exposed address we cannot know all our names, so there the
/// token, which a web page lacks, takes the place of the `Host` check.
pub fn check_source(headers: &HeaderMap, exposed: bool) -> Result<(), GatewayError> {
    let forbidden = |why| Err(GatewayError::new(StatusCode::FORBIDDEN, why));
    // A missing `Host` is allowed, since a health check may send none and a browser always sends one.
    if !exposed && !headers.get_all(HOST).iter().map(text).all(is_loopback) {
        return forbidden("the Host header is foreign; reach this gateway as localhost or by its loopback address");
    }
    let host = || headers.get(HOST).map(text);
    let is_ours = |origin| {
        let authority = ["http://", "https://"].iter().find_map(|scheme| text(origin).strip_prefix(scheme));
        authority.is_some_and(|authority| if exposed { Some(authority) == host() } else { is_loopback(authority) })
    };
    if !headers.get_all(ORIGIN).iter().all(is_ours) {
        return forbidden("the Origin header is foreign; pages of other sites may not call this gateway");
    }
    Ok(())
}

pub fn check_token(headers: &HeaderMap, token: Option<&str>, exposed: bool) -> Result<(), GatewayError> {
    let offered = || headers.get(AUTHORIZATION).map(HeaderValue::as_bytes).and_then(|value| value.split_at_checked(7));
    let accepted = match token {
        Some(token) => offered().is_some_and(|(scheme, offered)| {
            scheme.eq_ignore_ascii_case(b"bearer ") && bool::from(offered.trim_ascii().ct_eq(token.as_bytes()))
        }),
        // An exposed connection can outlive the reload that took its listener and the token away.
        None => !exposed,
    };
    let why = "the token is missing or wrong; send `Authorization: Bearer TOKEN` with the [gateway] token";
    if accepted { Ok(()) } else { Err(GatewayError::new(StatusCode::UNAUTHORIZED, why)) }
}

fn text(value: &HeaderValue) -> &str {
    value.to_str().unwrap_or_default()
}

/// Any port is accepted, since a tunnel changes it.
fn is_loopback(authority: &str) -> bool {
    let without_port = authority.trim_end_matches(|c: char| c.is_ascii_digit()).strip_suffix(':');
    let host = without_port.unwrap_or(authority);
    let address = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    host.eq_ignore_ascii_case("localhost")
        || address.parse().is_ok_and(|address: IpAddr| address.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn headers(pairs: &[(&'static str, &'static str)]) -> HeaderMap {
        pairs.iter().map(|&(name, value)| (name.parse().unwrap(), HeaderValue::from_static(value))).collect()
    }

    #[test]
    fn only_true_loopback_names_pass_as_host() {
        for host in ["localhost", "LocalHost:9", "127.0.0.1", "127.0.0.1:7433", "[::1]", "[::1]:7433"] {
            assert!(check_source(&headers(&[("host", host)]), false).is_ok(), "{host}");
        }
        for host in ["", "a.example", "localhost.a.example", "127.0.0.1.a.example:80", "localhost:1@a.example"] {
            assert!(check_source(&headers(&[("host", host)]), false).is_err(), "{host}");
        }
        assert!(check_source(&headers(&[("host", "localhost"), ("host", "a.example")]), false).is_err());
    }

    #[test]
    fn off_loopback_any_host_passes_but_only_with_its_own_origin() {
        let from = |origin| check_source(&headers(&[("host", "box.example:7433"), ("origin", origin)]), true).is_ok();
        assert!(from("http://box.example:7433"));
        assert!(!from("http://a.example") && !from("null") && !from("http://localhost"));
    }

    #[test]
    fn the_token_must_be_whole_and_an_exposed_connection_always_needs_one() {
        let offering = |value| check_token(&headers(&[("authorization", value)]), Some("sesame"), false).is_ok();
        assert!(offering("Bearer sesame") && offering("bearer  sesame"));
        assert!(!offering("Bearer sesam") && !offering("Bearer sesame2") && !offering("Basic  sesame"));
        assert!(check_token(&headers(&[]), None, false).is_ok() && check_token(&headers(&[]), None, true).is_err());
    }
}
