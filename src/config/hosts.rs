//! Reads `[hosts.NAME]`, which tells an operator's machine how to reach each supervisor.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use globset::Glob;

use super::entry::Entry;
use super::nearest::nearest;
use super::shape::{self, Scalar};
use super::template::Expander;
use super::{MAX_NAME_LENGTH, is_name_character};

/// `--hosts all` means every host, so no host can have this name.
const ALL: &str = "all";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Host {
    pub ssh: Option<SshDestination>,
    pub remote_command: Option<String>,
    pub command: Option<Vec<String>>,
    pub state_dir: Option<String>,
    pub socket: Option<String>,
    /// Relative paths on this machine start from the config's folder.
    pub base: PathBuf,
}

/// A destination as `ssh` takes it, which cannot be read as an option.
#[derive(Clone, Debug, PartialEq)]
pub struct SshDestination(String);

impl FromStr for SshDestination {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // Older releases of ssh put both parts into a ProxyCommand's shell line as they are.
        let plain = |c: char| c.is_alphanumeric() || "@._-+:/[]%".contains(c);
        let is_option = text.trim_start_matches("ssh://").split('@').any(|part| part.starts_with('-'));
        match !text.is_empty() && text.chars().all(plain) && !is_option {
            true => Ok(Self(text.to_owned())),
            false => Err("expected HOST, USER@HOST or ssh://USER@HOST:PORT; put ssh's options in ~/.ssh/config"),
        }
    }
}

impl fmt::Display for SshDestination {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Scalar for SshDestination {
    type Value = Self;

    fn parse(entry: &Entry) -> Result<Self, String> {
        Ok(entry.text("a destination for ssh")?.parse::<Self>()?)
    }

    fn show(destination: &Self) -> String {
        destination.to_string()
    }
}

/// This text is for another machine, so no variable of ours is expanded in it.
pub struct Verbatim;

impl Scalar for Verbatim {
    type Value = String;

    fn parse(entry: &Entry) -> Result<String, String> {
        match entry.text("a string")? {
            text if text.trim().is_empty() => Err("cannot be empty; give it a value or remove it".into()),
            text => Ok(text.to_owned()),
        }
    }

    fn show(text: &String) -> String {
        text.clone()
    }
}

impl Host {
    fn is_remote(&self) -> bool {
        self.ssh.is_some() || self.command.is_some()
    }

    /// Gives the command with its variables expanded.
    pub fn expanded_command(&self) -> Result<Option<Vec<String>>, String> {
        let Some(words) = &self.command else { return Ok(None) };
        let mut expander = Expander::new(&self.base);
        let mut words = words.iter().map(|word| expander.expand(word)).collect::<Result<Vec<_>, _>>()?;
        if let Some(program) = words.first_mut().filter(|program| program.contains('/')) {
            *program = self.base.join(&*program).to_string_lossy().into_owned();
        }
        Ok(Some(words))
    }

    /// Gives `state_dir` or `socket` as a path on the machine where the supervisor runs.
    pub fn path(&self, written: &str) -> Result<PathBuf, String> {
        if !self.is_remote() {
            return Expander::new(&self.base).path(written);
        }
        // A command that ssh runs starts in the account's home.
        Ok(Path::new(written).strip_prefix("~").map_or_else(|_| written.into(), |below| Path::new(".").join(below)))
    }
}

/// A rule is the key to report, a test that is true when the rule is broken, and the message.
type Rule = (&'static str, fn(&Host) -> bool, &'static str);

const HOME_IS_UNKNOWN: &str = "`~` has no known meaning behind a `command`; write the full path on that host";

const RULES: &[Rule] = &[
    (
        "ssh",
        |host| !host.is_remote() && host.state_dir.is_none() && host.socket.is_none(),
        "a host needs `ssh` or a `command`, or for a supervisor on this machine its `state_dir` or `socket`",
    ),
    ("command", |host| host.ssh.is_some() && host.command.is_some(), "a host has `ssh` or a `command`, not both"),
    (
        "command",
        |host| host.command.as_ref().is_some_and(|words| words.first().is_none_or(String::is_empty)),
        r#"this needs a program, such as ["docker", "exec", "-i", "agents", "mcpwarden"]"#,
    ),
    (
        "remote_command",
        |host| host.remote_command.is_some() && host.ssh.is_none(),
        "this needs `ssh`; a `command` names mcpwarden itself",
    ),
    ("state_dir", |host| host.command.is_some() && starts_at_home(&host.state_dir), HOME_IS_UNKNOWN),
    ("socket", |host| host.command.is_some() && starts_at_home(&host.socket), HOME_IS_UNKNOWN),
];

fn starts_at_home(path: &Option<String>) -> bool {
    path.as_ref().is_some_and(|path| path.starts_with('~'))
}

pub(super) fn read(root: &Entry) -> BTreeMap<String, Host> {
    let read_one = |entry: Entry| {
        let mut host = Host { base: root.folder().to_owned(), ..Host::default() };
        entry.accept(check_name(entry.name()));
        shape::read_section(&mut host, &entry);
        (entry.name().to_owned(), host)
    };
    root.get("hosts").iter().flat_map(Entry::children).map(read_one).collect()
}

pub(super) fn check(hosts: &BTreeMap<String, Host>, root: &Entry) {
    for (name, host) in hosts {
        let Some(entry) = root.find(&["hosts", name]) else { continue };
        for (key, _, problem) in RULES.iter().filter(|(_, is_broken, _)| is_broken(host)) {
            entry.get(key).unwrap_or_else(|| entry.clone()).reject(*problem);
        }
    }
}

fn check_name(name: &str) -> Result<(), String> {
    let is_plain = name.chars().all(|c| is_name_character(c) || c == '.') && !name.starts_with('-');
    if name == ALL {
        Err("`--hosts all` means every host; give this one another name".into())
    } else if is_plain && (1..=MAX_NAME_LENGTH).contains(&name.len()) {
        Ok(())
    } else {
        Err(format!("a host's name is 1 to {MAX_NAME_LENGTH} letters, digits, dots, - and _, with no - first"))
    }
}

/// Chooses hosts by names and globs with commas between them. Each comes once, in the order of their names.
pub fn select_hosts<'a>(
    hosts: &'a BTreeMap<String, Host>,
    patterns: &str,
) -> Result<BTreeMap<&'a str, &'a Host>, String> {
    let mut selected = BTreeMap::new();
    for pattern in split_patterns(patterns) {
        let glob = Glob::new(if pattern == ALL { "*" } else { pattern }).map_err(|error| error.to_string())?;
        let matcher = glob.compile_matcher();
        let mut found = hosts.iter().filter(|(name, _)| matcher.is_match(name)).peekable();
        if found.peek().is_none() {
            return Err(no_match(pattern, hosts));
        }
        selected.extend(found.map(|(name, host)| (name.as_str(), host)));
    }
    if selected.is_empty() { Err("--hosts needs `all`, or names and globs".into()) } else { Ok(selected) }
}

/// A comma within braces belongs to its glob, as in `prod-{1,2}`.
fn split_patterns(patterns: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    let is_separator = move |c| {
        depth += i32::from(c == '{') - i32::from(c == '}');
        c == ',' && depth == 0
    };
    patterns.split(is_separator).map(str::trim).filter(|pattern| !pattern.is_empty())
}

fn no_match(pattern: &str, hosts: &BTreeMap<String, Host>) -> String {
    const NAMES_SHOWN: usize = 10;
    let names = || hosts.keys().map(String::as_str);
    let advice = match nearest(pattern, names()) {
        _ if hosts.is_empty() => {
            r#"the config has none; add a table such as [hosts.prod-1] with ssh = "prod-1""#.into()
        }
        Some(meant) if !pattern.contains(['*', '?', '[', '{']) => format!("did you mean {meant}?"),
        _ => {
            let more = if hosts.len() > NAMES_SHOWN { " and more" } else { "" };
            format!("the config has {}{more}", names().take(NAMES_SHOWN).collect::<Vec<_>>().join(", "))
        }
    };
    format!("no host matches {pattern:?}; {advice}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(text: &str) -> Result<BTreeMap<String, Host>, String> {
        let config = crate::config::parse(text, Path::new("/etc/warden/config.toml"));
        config.map(|config| config.hosts).map_err(|error| error.to_string())
    }

    #[test]
    fn a_destination_is_never_an_option_or_shell_text() {
        for bad in ["", "-oProxyCommand=x", "me@-F", "ssh://-x", "a b", "a;b", "$(a)", "`a`", "a\nb"] {
            assert!(bad.parse::<SshDestination>().is_err(), "{bad:?} was accepted");
        }
        for good in ["prod-1", "me@prod.example", "ssh://me@[::1]:2222", "fe80::1%eth0"] {
            assert!(good.parse::<SshDestination>().is_ok(), "{good:?} was refused");
        }
    }

    #[test]
    fn each_mistake_names_its_key_and_remedy() {
        for (text, expected) in [
            ("[hosts.a]", "hosts.a: a host needs `ssh`"),
            ("[hosts.a]\nssh = '-oProxyCommand=x'", ":2: hosts.a.ssh: expected HOST"),
            ("[hosts.a]\nssh = 'a'\ncommand = ['x']", "not both"),
            ("[hosts.a]\ncommand = []", "needs a program"),
            ("[hosts.a]\ncommand = 'docker exec'", "a list of strings"),
            ("[hosts.a]\ncommand = ['x']\nremote_command = 'y'", "needs `ssh`"),
            ("[hosts.a]\ncommand = ['x']\nstate_dir = '~/state'", "full path"),
            ("[hosts.a]\nshh = 'a'", "unknown key"),
            ("[hosts.all]\nssh = 'a'", "another name"),
            ("[hosts.'-oX']\nssh = 'a'", "no - first"),
            ("[hosts.'a,b']\nssh = 'a'", "letters, digits"),
        ] {
            let refusal = hosts(text).unwrap_err();
            assert!(refusal.contains(expected), "{text}: {refusal}");
        }
    }

    #[test]
    fn names_and_globs_choose_each_host_once_and_in_order() {
        let hosts = hosts("[hosts]\nstaging.ssh = 's'\nprod-2.ssh = 'b'\nprod-1.ssh = 'a'").unwrap();
        let select = |patterns| select_hosts(&hosts, patterns).map(|found| Vec::from_iter(found.into_keys()).join(" "));
        assert_eq!(select("all").unwrap(), "prod-1 prod-2 staging");
        assert_eq!(select("staging, *-2,prod-2,").unwrap(), "prod-2 staging");
        assert_eq!(select("prod-{2,1},staging").unwrap(), "prod-1 prod-2 staging");
        assert!(select("prod-1,dev-*").unwrap_err().contains(r#"no host matches "dev-*""#));
        assert!(select("stagign").unwrap_err().contains("did you mean staging?"));
        assert!(select("").is_err() && select("prod-[").is_err());
    }

    #[test]
    fn a_path_is_ours_only_if_the_supervisor_is_on_this_machine() {
        let hosts = hosts("[hosts]\nhere.state_dir = 's'\nfar.ssh = 'far'\nboxed.command = ['bin/in', 'a/b']").unwrap();
        assert_eq!(hosts["here"].path("state").unwrap(), Path::new("/etc/warden/state"));
        assert_eq!(hosts["far"].path("~/state").unwrap(), Path::new("./state"));
        assert_eq!(hosts["far"].path("/${HOME}").unwrap(), Path::new("/${HOME}"));
        assert_eq!(hosts["boxed"].expanded_command().unwrap().unwrap(), ["/etc/warden/bin/in", "a/b"]);
    }
}
