//! The digest of a server's launch settings. It is stored with the server's catalog, so its encoding is frozen.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use super::{Environment, Launch, Protocol, Transport};

impl Launch {
    /// Tells whether a stored catalog was made with these settings. The digest is short, so that it gives away little
    /// of any secret that is written in them.
    pub fn digest(&self) -> u32 {
        Sha256::digest(self.encode()).first_chunk().copied().map_or(0, u32::from_le_bytes)
    }

    /// Every word and space of this text is a part of the stored format. A setting that is added later is appended
    /// only when it differs from its default, so that the digests which users have stored keep matching.
    fn encode(&self) -> String {
        // No `..` here, so that a new setting does not compile until it has been given its place.
        let Self {
            command,
            args,
            env,
            env_file,
            cwd,
            inherit_env,
            environment,
            default_env,
            url,
            headers,
            proxy,
            ca_file,
            client_cert,
            transport,
            protocol,
            base,
        } = self;
        let transport = match transport {
            Transport::Auto => "Auto",
            Transport::Http => "Http",
            Transport::Sse => "Sse",
        };
        let protocol = match protocol {
            Protocol::Auto => "Auto",
            Protocol::Legacy => "Legacy",
            Protocol::Modern => "Modern",
        };
        let mut fields = vec![
            format!("command: {}", optional(command.as_deref())),
            format!("args: {}", list(args)),
            format!("env: {}", map(env)),
            format!("env_file: {}", optional(env_file.as_deref())),
            format!("cwd: {}", optional(cwd.as_deref())),
            format!("inherit_env: {inherit_env}"),
            format!("url: {}", optional(url.as_deref())),
            format!("headers: {}", map(headers)),
            format!("transport: {transport}"),
            format!("protocol: {protocol}"),
            format!("base: {base:?}"),
        ];
        if *environment == Environment::Agent {
            let defaults: Vec<_> = default_env.iter().cloned().collect();
            fields.push(format!("environment: Agent({})", list(&defaults)));
        }
        for (key, value) in [("proxy", proxy), ("ca_file", ca_file), ("client_cert", client_cert)] {
            fields.extend(value.as_deref().map(|value| format!("{key}: {}", quoted(value))));
        }
        format!("Launch {{ {} }}", fields.join(", "))
    }
}

/// Strings and paths are quoted by the standard library. The tests hold it to the escapes that the first release used.
fn quoted(text: &str) -> String {
    format!("{text:?}")
}

fn optional(text: Option<&str>) -> String {
    text.map_or_else(|| "None".to_owned(), |text| format!("Some({})", quoted(text)))
}

fn list(items: &[String]) -> String {
    let items: Vec<_> = items.iter().map(|item| quoted(item)).collect();
    format!("[{}]", items.join(", "))
}

fn map(members: &BTreeMap<String, String>) -> String {
    let members: Vec<_> = members.iter().map(|(name, value)| format!("{}: {}", quoted(name), quoted(value))).collect();
    format!("{{{}}}", members.join(", "))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crate::config::inspect_text;

    fn assert_digests(text: &str, path: &str, expected: &[(&str, u32)]) {
        let config = inspect_text(text, Path::new(path)).unwrap();
        for (server, digest) in expected {
            let launch = &config.servers[*server].launch;
            assert_eq!(launch.digest(), *digest, "{}", launch.encode());
        }
    }

    /// The first release stored these digests in the `history.db` beside this config, which it read by this path.
    #[test]
    fn the_catalogs_of_the_first_release_still_match_their_servers() {
        let config = include_str!("../../tests/fixtures/v1/database/config.toml");
        let stored = [("db", 2137129547), ("modern", 3287529396), ("private", 42251332), ("remote", 3159489233)];
        assert_digests(config, "/proc/self/cwd/config.toml", &stored);
    }

    /// The first release stored these digests after it had started each of the servers.
    #[test]
    fn every_setting_and_escape_is_digested_as_in_the_first_release() {
        let config = r#"
            [servers.plain]
            command = "./mcpwarden"
            args = ["demo-server", "files"]

            [servers.full]
            command = "./mcpwarden"
            args = ["demo-server", "memory"]
            env = { QUOTES = "it's \"a\" \\ b", CONTROLS = "a\tb\nc\u001b\u007f", WIDE = "é e\u0301 日本 😀 \u00a0\u200b" }
            env_file = "vars.env"
            cwd = "."
            inherit_env = true
            transport = "sse"
            protocol = "legacy"

            [servers.hosted]
            url = "http://127.0.0.1:${PORT}/mcp/plain"
            headers = { X-One = "1", X-Two = "2" }
            transport = "http"
            protocol = "modern"
            start = "lazy"
        "#;
        let stored = [("plain", 1173205888), ("full", 3901136359), ("hosted", 3896018644)];
        assert_digests(config, "/tmp/mcpwarden-digests/config.toml", &stored);
    }
}
