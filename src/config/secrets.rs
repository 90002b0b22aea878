//! Decides which values are secrets. A secret is redacted wherever it appears, so a path or a name must not be taken
//! for one.

use base64::Engine;
use percent_encoding::percent_decode_str;
use serde_json::Value;
use url::Url;

pub use crate::model::secrets::MASK;

/// These variables only say where and who we are, so they are not secrets. A `*` stands for any ending.
const PLAIN_VARIABLES: &[&str] = &[
    "workspace",
    "HOME",
    "PATH",
    "PWD",
    "USER",
    "LOGNAME",
    "SHELL",
    "HOSTNAME",
    "TMPDIR",
    "TERM",
    "DISPLAY",
    "TZ",
    "LANG",
    "LANGUAGE",
    "LC_*",
    "XDG_*",
    "CREDENTIALS_DIRECTORY",
];
const PLAIN_HEADERS: &[&str] = &["accept", "accept-encoding", "accept-language", "content-type", "user-agent"];
/// A value is taken for a secret if a word of its name ends like one of these, or is one of `SECRET_WORDS`.
const SECRET_ENDINGS: &[&str] =
    &["token", "secret", "password", "passwd", "passphrase", "key", "credential", "credentials", "authorization"];
const SECRET_WORDS: &[&str] = &["auth", "pass", "pw", "pat", "jwt", "bearer", "cookie", "sig", "signature", "dsn"];
/// A name that ends in one of these words only locates or describes a secret, as `TOKEN_FILE` does.
const DESCRIBING_WORDS: &[&str] = &["file", "path", "dir", "sock", "url", "uri", "type", "mode", "method", "name"];
/// Hosted servers often take their key as a part of the URL's path. A shorter part is not taken for a key.
const MIN_PATH_KEY_LENGTH: usize = 20;

pub fn is_listed(name: &str, list: &[&str]) -> bool {
    list.iter().any(|listed| listed.strip_suffix('*').map_or(name == *listed, |prefix| name.starts_with(prefix)))
}

fn sounds_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let mut words = name.split(|c: char| !c.is_ascii_alphanumeric());
    let is_secret = |word: &str| SECRET_WORDS.contains(&word) || SECRET_ENDINGS.iter().any(|end| word.ends_with(end));
    words.clone().any(is_secret) && !words.next_back().is_some_and(|last| DESCRIBING_WORDS.contains(&last))
}

/// Returns a secret together with the parts of it that a server might print alone.
pub fn with_parts(secret: &str) -> Vec<String> {
    let mut parts = vec![secret.to_owned()];
    if let [scheme, credential] = secret.split_whitespace().collect::<Vec<_>>()[..]
        && scheme.chars().all(|c| c.is_ascii_alphabetic())
    {
        let pair =
            base64::prelude::BASE64_STANDARD.decode(credential).ok().and_then(|pair| String::from_utf8(pair).ok());
        parts.extend(pair.and_then(|pair| Some(pair.split_once(':')?.1.to_owned())));
        parts.push(credential.to_owned());
    }
    parts.extend(in_structure(secret));
    parts
}

/// Finds the secrets in a value from the environment or an env file. The user kept it out of the config, so it is
/// assumed to be secret.
pub fn in_outside_value(name: &str, value: &str) -> Vec<String> {
    if is_listed(name, PLAIN_VARIABLES) { Vec::new() } else { with_parts(value) }
}

/// Finds the secrets in a value that is assumed to be plain, unless its name or its structure says otherwise.
pub fn in_named_value(name: &str, value: &str) -> Vec<String> {
    if sounds_secret(name) { with_parts(value) } else { in_structure(value) }
}

/// Finds the secrets inside a URL, or inside the JSON in which many servers take their settings or headers.
fn in_structure(value: &str) -> Vec<String> {
    match serde_json::from_str(value) {
        Ok(object @ Value::Object(_)) => in_json("", &object),
        _ => in_url(value),
    }
}

fn in_json(name: &str, value: &Value) -> Vec<String> {
    match value {
        Value::String(text) => in_named_value(name, text),
        Value::Array(items) => items.iter().flat_map(|item| in_json(name, item)).collect(),
        Value::Object(members) => members.iter().flat_map(|(name, member)| in_json(name, member)).collect(),
        _ => Vec::new(),
    }
}

pub fn in_header(name: &str, value: &str) -> Vec<String> {
    if is_listed(&name.to_ascii_lowercase(), PLAIN_HEADERS) { Vec::new() } else { with_parts(value) }
}

/// Finds `--token VALUE`, `--token=VALUE`, `TOKEN=VALUE`, `Authorization: VALUE` and URLs with credentials.
pub fn in_arguments(words: &[String]) -> Vec<String> {
    let is_name = |name: &str| name.chars().all(super::is_name_character);
    let mut found = Vec::new();
    let mut flag = "";
    for word in words {
        found.extend(in_named_value(if word.starts_with('-') { "" } else { flag }, word));
        let mut rest = word.as_str();
        while let Some((name, value)) = rest.split_once(['=', ':']).filter(|(name, _)| is_name(name)) {
            found.extend(in_named_value(name, value.trim()));
            rest = value;
        }
        flag = if word.starts_with('-') && is_name(word) { word } else { "" };
    }
    found
}

/// Finds the secrets in a URL, and returns each both as it is written and percent-decoded.
pub fn in_url(text: &str) -> Vec<String> {
    let Some(url) = Url::parse(text).ok().filter(Url::has_host) else { return Vec::new() };
    let is_web = matches!(url.scheme(), "http" | "https" | "ws" | "wss");
    let login = url.password().or(is_web.then(|| url.username()));
    let pairs = url.query().into_iter().flat_map(|query| query.split('&')).filter_map(|pair| pair.split_once('='));
    let parameters = pairs.filter(|(name, _)| sounds_secret(name)).map(|(_, value)| value);
    let keys = url.path().split('/').filter(|part| is_web && looks_random(part));
    let spelled = login.into_iter().chain(parameters).chain(keys).filter(|secret| !secret.is_empty());
    spelled
        .flat_map(|secret| [secret.to_owned(), percent_decode_str(secret).decode_utf8_lossy().into_owned()])
        .collect()
}

fn looks_random(part: &str) -> bool {
    let kinds = [char::is_ascii_digit, char::is_ascii_uppercase];
    part.len() >= MIN_PATH_KEY_LENGTH && !part.contains('.') && kinds.iter().any(|kind| part.chars().any(|c| kind(&c)))
}

pub fn mask_arguments(words: &[String]) -> Vec<String> {
    let secrets = in_arguments(words);
    words.iter().map(|word| mask(word, &secrets)).collect()
}

/// Masks a URL's login, query and keys. It works on the text, since a URL with a variable in it may not parse.
pub fn mask_url(url: &str) -> String {
    let (url, query) = url.split_once('?').map_or((url, String::new()), |(url, _)| (url, format!("?{MASK}")));
    let url = match url.split_once("://").zip(url.rsplit_once('@')) {
        Some(((scheme, _), (_, host))) => format!("{scheme}://{MASK}@{host}"),
        None => url.to_owned(),
    };
    let parts = url.split('/').map(|part| if looks_random(part) && !part.contains("${") { MASK } else { part });
    parts.collect::<Vec<_>>().join("/") + &query
}

fn mask(text: &str, secrets: &[String]) -> String {
    secrets.iter().filter(|secret| !secret.is_empty()).fold(text.to_owned(), |text, secret| text.replace(secret, MASK))
}
