//! Keeps the cookies by which a balancer holds a session to one replica.
//!
//! A cookie goes back only to the origin that set it, whatever its `Domain` says.

use chrono::Utc;
use http::header::{COOKIE, SET_COOKIE};
use http::{HeaderMap, HeaderValue};
use url::{Origin, Url};

use crate::upstream::saved::SavedCookie;

/// Past this many, the cookie that was set longest ago is dropped.
const MAX_COOKIES: usize = 32;
const MAX_COOKIE_BYTES: usize = 4096;

#[derive(Default)]
pub struct CookieJar(Vec<Cookie>);

struct Cookie {
    origin: Origin,
    path: String,
    name: String,
    value: String,
    /// This is in seconds since the Unix epoch.
    expires_at: Option<i64>,
}

impl CookieJar {
    pub fn take_from(&mut self, url: &Url, response_headers: &HeaderMap) {
        for cookie in response_headers.get_all(SET_COOKIE).iter().filter_map(|header| Cookie::parse(url, header)) {
            self.0.retain(|old| !cookie.replaces(old));
            self.0.push(cookie);
            self.0.retain(Cookie::is_live);
            self.0.drain(..self.0.len().saturating_sub(MAX_COOKIES));
        }
    }

    /// Adds the cookies for the request's URL to any that the config gave it.
    pub fn add_to(&self, request: &mut reqwest::Request) {
        let due = self.0.iter().filter(|cookie| cookie.is_live() && cookie.is_for(request.url()));
        let mut pairs: Vec<String> = due.map(|cookie| format!("{}={}", cookie.name, cookie.value)).collect();
        if pairs.is_empty() {
            return;
        }
        if let Some(configured) = request.headers().get(COOKIE).and_then(|value| value.to_str().ok()) {
            let names: Vec<&str> = configured.split(';').map(name_of).collect();
            pairs.retain(|pair| !names.contains(&name_of(pair)));
            pairs.insert(0, configured.to_owned());
        }
        if let Ok(mut header) = HeaderValue::from_str(&pairs.join("; ")) {
            header.set_sensitive(true);
            request.headers_mut().insert(COOKIE, header);
        }
    }

    pub fn save(&self) -> Vec<SavedCookie> {
        let save = |cookie: &Cookie| {
            Some(SavedCookie {
                origin: cookie.origin.ascii_serialization().parse().ok()?,
                path: cookie.path.clone(),
                name: cookie.name.clone(),
                value: cookie.value.clone(),
                expires_at: cookie.expires_at,
            })
        };
        self.0.iter().filter_map(save).collect()
    }

    pub fn restore(saved: Vec<SavedCookie>) -> Self {
        let restore = |SavedCookie { origin, path, name, value, expires_at }| Cookie {
            origin: origin.origin(),
            path,
            name,
            value,
            expires_at,
        };
        Self(saved.into_iter().map(restore).collect())
    }
}

fn name_of(pair: &str) -> &str {
    pair.split('=').next().unwrap_or_default().trim()
}

impl Cookie {
    fn parse(url: &Url, header: &HeaderValue) -> Option<Self> {
        let text = header.to_str().ok().filter(|text| text.len() <= MAX_COOKIE_BYTES)?;
        let parsed = cookie::Cookie::parse(text).ok()?;
        let folder = url.path().rsplit_once('/').map_or("", |(folder, _)| folder);
        let by_age = parsed.max_age().map(|age| Utc::now().timestamp().saturating_add(age.whole_seconds()));
        Some(Self {
            origin: url.origin(),
            path: parsed.path().filter(|path| path.starts_with('/')).unwrap_or(folder).trim_end_matches('/').to_owned(),
            name: parsed.name().to_owned(),
            value: parsed.value().to_owned(),
            expires_at: by_age.or_else(|| Some(parsed.expires_datetime()?.unix_timestamp())),
        })
    }

    fn replaces(&self, other: &Self) -> bool {
        self.name == other.name && self.path == other.path && self.origin == other.origin
    }

    fn is_live(&self) -> bool {
        self.expires_at.is_none_or(|expires_at| Utc::now().timestamp() < expires_at)
    }

    fn is_for(&self, url: &Url) -> bool {
        let rest = url.path().strip_prefix(&self.path);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/')) && url.origin() == self.origin
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVER: &str = "https://a.example/api/mcp";

    fn jar_of(headers: &[&str]) -> CookieJar {
        let mut jar = CookieJar::default();
        let headers = headers.iter().map(|header| (SET_COOKIE, header.parse().unwrap())).collect();
        jar.take_from(&SERVER.parse().unwrap(), &headers);
        jar
    }

    fn sent(jar: &CookieJar, url: &str, configured: Option<&str>) -> String {
        let mut request = reqwest::Request::new(http::Method::POST, url.parse().unwrap());
        request.headers_mut().extend(configured.map(|text| (COOKIE, text.parse().unwrap())));
        jar.add_to(&mut request);
        request.headers().get(COOKIE).map_or("", |header| header.to_str().unwrap()).to_owned()
    }

    #[test]
    fn a_cookie_goes_only_to_its_own_origin_and_path_also_after_an_upgrade() {
        let jar = CookieJar::restore(jar_of(&["a=1; Path=/; Domain=example", "b=2", "c=3; Path=/ap"]).save());
        assert_eq!(sent(&jar, SERVER, None), "a=1; b=2");
        assert_eq!(sent(&jar, "https://a.example/other", None), "a=1");
        for other in ["https://b.example/api/mcp", "http://a.example/api/mcp", "https://a.example:8443/api/mcp"] {
            assert_eq!(sent(&jar, other, None), "", "{other}");
        }
    }

    #[test]
    fn a_cookie_is_replaced_or_ended_and_yields_to_the_configs() {
        let ended = "c=; Expires=Thu, 01-Jan-1970 00:00:01 GMT";
        let jar = jar_of(&["a=1", "a=2", "b=1", "b=; Max-Age=0", "c=1", ended, "d=1"]);
        assert_eq!(sent(&jar, SERVER, Some("d=mine")), "d=mine; a=2");
    }

    #[test]
    fn the_jar_is_bounded() {
        let mut headers: Vec<_> = (0..=MAX_COOKIES).map(|number| format!("c{number}=1")).collect();
        headers.push(format!("large={}", "x".repeat(MAX_COOKIE_BYTES)));
        let jar = jar_of(&headers.iter().map(String::as_str).collect::<Vec<_>>());
        assert_eq!((jar.0.len(), jar.0[0].name.as_str()), (MAX_COOKIES, "c1"));
    }
}
