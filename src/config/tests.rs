use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::Duration;

use super::units::parse_size;
use super::*;
use crate::model::units::parse_duration;

const EXAMPLE: &str = include_str!("../../config.example.toml");

fn read(text: &str) -> Config {
    parse(text, Path::new("/etc/warden/config.toml")).unwrap_or_else(|error| panic!("{error}"))
}

fn refusal(text: &str) -> String {
    parse(text, Path::new("config.toml")).expect_err(text).to_string()
}

fn server(keys: &str) -> Arc<Server> {
    read(&format!("[servers.it]\n{keys}")).servers["it"].clone()
}

/// Resolves a server whose config stands in a fresh folder, beside `files`.
fn resolve(keys: &str, files: &[(&str, &str)]) -> Result<Resolved, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let config = parse(&format!("[servers.it]\n{keys}"), &folder.path().join("config.toml")).unwrap();
    config.servers["it"].launch.resolve(&Place::default())
}

#[test]
fn the_example_sets_only_defaults() {
    let example = read(EXAMPLE);
    assert_eq!(example.servers["time"], server("command = 'uvx'\nargs = ['mcp-server-time']"));
    assert_eq!(Config { servers: Default::default(), source: String::new(), ..example }, Config::default());
}

#[test]
fn the_example_and_the_manual_name_every_key_and_its_commented_lines_work() {
    let is_toml = |line: &&str| line.starts_with('[') || line.split(' ').nth(1) == Some("=");
    let lines = EXAMPLE.lines().map(|line| line.strip_prefix("# ").filter(is_toml).unwrap_or(line));
    let full = inspect_text(&lines.collect::<Vec<_>>().join("\n"), Path::new("/config.toml")).unwrap();
    assert_eq!(full.servers.len(), 3);

    let manual = include_str!("../../docs/configuration.md");
    let host =
        [shape::names::<Gateway>(), shape::names::<Control>(), shape::names::<Fleet>(), shape::names::<Alerts>()];
    let tables = [shape::names::<Breaker>(), shape::names::<Keepalive>(), shape::names::<Restart>()];
    let health = [shape::names::<HealthRules>(), shape::names::<Canary>()];
    for key in host.into_iter().chain(tables).chain(health).flatten().chain(shape::names::<Server>()) {
        assert!([" = ", "]", "."].iter().any(|end| EXAMPLE.contains(&format!("{key}{end}"))), "example: {key}");
        assert!([format!("`{key}"), format!(".{key}`")].iter().any(|code| manual.contains(code)), "manual: {key}");
    }
}

#[test]
fn a_file_saved_on_windows_reads_like_a_clean_one() {
    let saved = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"));
    assert_eq!(Config { source: EXAMPLE.into(), ..read(&saved) }, read(EXAMPLE));
    assert!(refusal("\u{feff}[fleet]\r\n\r\nx = 1\r\n").starts_with("config.toml:3: fleet.x: "));
    assert_eq!(server("command = 'x'\nargs = [1.10, true]").launch.args, ["1.10", "true"]);
}

#[test]
fn a_canary_has_its_arguments_as_json_and_only_a_server_that_names_a_tool_has_one() {
    let config = read(
        r#"
        defaults.canary.interval = "1m"
        servers.without.command = "x"
        servers.table = { command = "x", canary = { tool = "a", arguments = { at = [1.5, { ok = true }], id = 1 } } }
        servers.json = { command = "x", canary = { tool = "a", arguments = "{\"id\":\nnull}" } }
        "#,
    );
    let canary = |name: &str| config.servers[name].canary.clone();
    assert_eq!(canary("without"), None);
    assert_eq!(canary("table").unwrap().arguments, r#"{"at":[1.5,{"ok":true}],"id":1}"#);
    assert_eq!(canary("json").unwrap().arguments, r#"{"id": null}"#);
    assert_eq!(canary("json").unwrap().interval.as_secs(), 60);
}

#[test]
fn defaults_merge_key_by_key_at_every_depth() {
    let config = read(
        r#"
        [servers.own]
        command = "x"
        env.B = "own"
        breaker.failures = 9
        tools.slow.max_call_time = "2h"
        deny_tools = ["c"]
        [servers.plain]
        command = "x"
        [defaults]
        env = { A = 1, B = "default" }
        breaker = { failures = 2, cooldown = "5s" }
        tools.slow.call_timeout = "10m"
        deny_tools = ["a", "b"]
        "#,
    );
    let (own, plain) = (&config.servers["own"], &config.servers["plain"]);
    assert_eq!(own.launch.env.values().collect::<Vec<_>>(), ["1", "own"]);
    assert_eq!(own.breaker, Breaker { failures: 9, cooldown: Duration::from_secs(5), ..Breaker::default() });
    let (call_timeout, max_call_time) = (Some(Duration::from_secs(600)), Some(Duration::from_secs(7200)));
    assert_eq!(own.tools["slow"], Tool { call_timeout, max_call_time });
    assert!(own.allows_tool("a") && !own.allows_tool("c"), "a list is replaced whole");
    assert_eq!((plain.breaker.failures, plain.launch.env["B"].as_str()), (2, "default"));
}

#[test]
fn only_a_ceiling_that_nobody_set_rises_to_fit() {
    let hour = Duration::from_secs(3600);
    let lifted = server("command = 'x'\ncall_timeout = '1h'\nrestart.backoff = '1h'\ntools.t.call_timeout = '2h'");
    assert_eq!((lifted.max_call_time, lifted.restart.max_backoff), (hour, hour));
    assert_eq!(lifted.tools["t"].max_call_time, Some(2 * hour));
    assert_eq!(server("command = 'x'\ncall_timeout = '2h'\nmax_call_time = '1h'").max_call_time, hour);
}

#[test]
fn durations_and_sizes_read_as_people_type_them() {
    for text in ["90s", "1m30s", "1m 30s", "1.5m", " 90 seconds ", "90000ms", "90S"] {
        assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
    }
    for (text, bytes) in [("512MB", 512_000_000), ("1.5GiB", 3 << 29), ("64 mib", 64 << 20), ("2Gi", 2 << 30)] {
        assert_eq!(parse_size(text), Ok(bytes), "{text}");
    }
}

#[test]
fn deny_wins_over_allow_and_an_empty_allow_list_allows_nothing() {
    let filtered = server("command = 'x'\nallow_tools = ['read_*', 'a.b']\ndeny_tools = ['*_secret']");
    let allowed = ["read_file", "a.b", "read_secret", "write", "Read_file"].map(|tool| filtered.allows_tool(tool));
    assert_eq!(allowed, [true, true, false, false, false]);
    assert!(!server("command = 'x'\nallow_tools = []").allows_tool("read"));
}

/// Each case gives a file that is wrong on its last line, the key that the error names, and a part of the remedy.
#[rustfmt::skip]
const MISTAKES: &[(&str, &str, &str)] = &[
    ("future = 1\nversion = 2", "version", "upgrade mcpwarden"),
    ("version = '1'", "version", "the number 1"),
    ("[server.db]", "server", "did you mean `servers`?"),
    ("[mcpServers.db]", "mcpServers", "did you mean `servers`?"),
    ("listen = '127.0.0.1:1'", "listen", "belongs under [gateway]"),
    ("[[servers]]", "servers", "single brackets"),
    ("[fleet]\n[fleet]", "[fleet]", "duplicate"),
    ("[gateway]\nlisten = '0.0.0.0:7433'", "gateway.listen", "needs a `token`"),
    ("[gateway]\nlisten = ':7433'", "gateway.listen", "127.0.0.1:7433"),
    ("[gateway]\ntoken = ''", "gateway.token", "cannot be empty"),
    ("[gateway]\ntoken = '${NO_SUCH_VARIABLE:-}'", "gateway.token", "not empty"),
    ("[gateway]\ntoken = '${NO_SUCH_VARIABLE}'", "gateway.token", "NO_SUCH_VARIABLE is not set"),
    ("[gateway]\nmax_message = '8GiB'", "gateway.max_message", "at most 2.0 GiB"),
    ("[gateway]\nworkspace_roots = '~/src'", "gateway.workspace_roots", "a list"),
    ("gateway.socket = '/run/x'\ncontrol.socket = '/run/x'", "control.socket", "its own path"),
    ("[fleet]\nmax_servers = 0", "fleet.max_servers", "from 1"),
    ("[fleet]\nmax_memory = '0%'", "fleet.max_memory", "above 0%"),
    ("[fleet]\nmax_memory = 4096", "fleet.max_memory", "512MiB"),
    ("[fleet]\nserver_memory = '1,5GiB'", "fleet.server_memory", "1.2GiB"),
    ("defaults.pinned = true\nservers = { a.command = 'x', b.command = 'x' }\nfleet.max_servers = 1", "fleet.max_servers", "(a, b)"),
    ("defaults.pinned = true\nservers = { a.command = 'x', b.command = 'x' }\nfleet.max_memory = '300MiB'", "fleet.max_memory", "cap is 1"),
    ("[alerts]\nwebhook = 'hooks.example.com'", "alerts.webhook", "https://"),
    ("[alerts]\ncommand = []", "alerts.command", "needs a program"),
    ("[defaults]\ncommand = 'x'", "defaults.command", "move it"),
    ("servers = { a.command = 'x', b.command = 'x' }\ndefaults.scope = 'workspace'", "defaults.scope", "workspace_roots"),
    ("[servers.'a b']", "servers.\"a b\"", "letters, digits"),
    ("[servers.\"\\u001b[2J\"]", "servers.\"\\u{1b}[2J\"", "letters, digits"),
    ("[servers.db]", "servers.db", "`command` to run"),
    ("[servers.db]\nurl = 'http://h'\nargs = ['x']", "servers.db.args", "no `command`"),
    ("[servers.db]\nurl = 'ws://h'\ntransport = 'sse'", "servers.db.transport", "WebSocket"),
    ("[servers.db]\ncommand = ['npx', '-y']", "servers.db.command", "`args`"),
    ("[servers.db]\ncommand = \u{201c}npx\u{201d}", "command", "curly quotes"),
    ("servers.db.command = '${workspace}/x'", "servers.db", "scope = \"workspace\""),
    ("{\"mcpServers\": {}}", "not valid TOML", "mcpwarden import"),
];

/// These cases give only the wrong line, which is put into a server that is otherwise sound.
#[rustfmt::skip]
const SERVER_MISTAKES: &[(&str, &str, &str)] = &[
    ("call_timout = '5s'", "call_timout", "did you mean `call_timeout`?"),
    ("disabled = true", "disabled", "did you mean `enabled = false`?"),
    ("cooldown = '5s'", "cooldown", "`breaker` table"),
    ("zzz = 1", "zzz", "the keys here are command, args"),
    ("breaker = { failurs = 1 }", "breaker.failurs", "`failures`"),
    ("tools.slow.timeout = '1s'", "tools.slow.timeout", "`call_timeout`"),
    ("min_errors = 3", "min_errors", "`health` table"),
    ("health.slow_factor = 0.5", "health.slow_factor", "above 1"),
    ("error_text = 'on'", "error_text", "\"kept\""),
    ("canary = { expect = 'x' }", "canary", "needs the tool"),
    ("canary = { tool = 'x', arguments = [1] }", "canary.arguments", "a table"),
    ("canary = { tool = 'x', arguments = '{id: 1}' }", "canary.arguments", "column 2"),
    ("breaker = 3", "breaker", "a table"),
    ("call_timeout = 30", "call_timeout", "\"30s\""),
    ("call_timeout = '0s'", "call_timeout", "at least"),
    ("call_timeout = '5M'", "call_timeout", "minutes or months"),
    ("call_timeout = '999years'", "call_timeout", "ten years"),
    ("keepalive.interval = 'often'", "keepalive.interval", "1m30s"),
    ("idle_timeout = 'never'", "idle_timeout", "\"off\""),
    ("breaker.failures = -1", "breaker.failures", "from 1"),
    ("breaker.failure_rate = 50", "breaker.failure_rate", "0.5"),
    ("breaker.failure_rate = nan", "breaker.failure_rate", "0.5"),
    ("pinned = 'yes'", "pinned", "true or false"),
    ("start = 'lasy'", "start", "did you mean \"lazy\"?"),
    ("args = '-y server'", "args", "a list"),
    ("args = [['x']]", "args", "must be a string"),
    ("args = ['${OPEN']", "args", "never closed"),
    ("args = [\"\\u0000\"]", "args", "NUL"),
    ("args = ['${A:-${A:-${A:-${A:-${A:-${A:-${A:-${A:-${A:-x}}}}}}}}}']", "args", "nested"),
    ("env.KEY = '${env:KEY}'", "env.KEY", "write ${KEY}"),
    ("env.KEY = '${input:key}'", "env.KEY", "${file:PATH}"),
    ("env.'A=B' = ''", "env.\"A=B\"", "NAME = "),
    ("url = 'localhost:3000'", "url", "http://"),
    ("headers.Accept = 'x'", "headers", "need a `url`"),
    ("headers.'Accept:' = 'x'", "headers.\"Accept:\"", "colons"),
    ("headers.Accept = \"a\\nb\"", "headers.Accept", "line break"),
    ("deny_tools = ['[a']", "deny_tools", "unclosed"),
    ("memory = '2GiB'\nmemory_limit = '1GiB'", "memory_limit", "below `memory`"),
];

#[test]
fn each_mistake_is_named_once_with_its_line_key_and_remedy() {
    let whole = MISTAKES.iter().map(|(text, key, remedy)| (text.to_string(), key.to_string(), remedy));
    let in_server = SERVER_MISTAKES.iter().map(|(line, key, remedy)| {
        (format!("[servers.db]\ncommand = 'x'\n{line}"), format!("servers.db.{key}"), remedy)
    });
    for (text, key, remedy) in whole.chain(in_server) {
        let (message, place) = (refusal(&text), format!("config.toml:{}: {key}: ", text.lines().count()));
        assert!(message.starts_with(&place) && message.contains(remedy), "{text}\n-> {message}");
        assert_eq!(message.lines().count(), 1, "{message}");
    }
}

#[test]
fn several_mistakes_are_reported_together_and_none_quotes_a_secret() {
    let message = refusal("[servers.a]\nurl = 'ftp://u:hunter22@h'\nenv.K = 'hunter22${'\n[fleet]\nmax_servers = 0");
    assert_eq!(message.lines().map(|line| &line[..13]).collect::<String>(), "config.toml:2config.toml:3config.toml:5");
    assert!(!(message + &refusal("[gateway]\ntoken = hunter22")).contains("hunter22"));
}

#[test]
fn no_damage_to_a_file_makes_reading_it_panic() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut refused = 0;
    for _ in 0..400 {
        let mut text: Vec<char> = EXAMPLE.chars().collect();
        for _ in 0..3 {
            let at = random.usize(..text.len());
            text[at] = random.choice("\"'[]{}$~=.\n0-é\u{feff}".chars().collect::<Vec<_>>()).unwrap();
        }
        refused += usize::from(parse(&String::from_iter(text), Path::new("c")).is_err());
    }
    assert!((1..400).contains(&refused));
}

#[test]
fn a_file_or_folder_that_others_can_write_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (inner, link) = (folder.path().join("inner"), folder.path().join("link.toml"));
    let file = inner.join("config.toml");
    fs::create_dir(&inner).unwrap();
    assert!(load(&file).unwrap_err().is_missing());
    fs::write(&file, "").unwrap();
    symlink(&file, &link).unwrap();
    let loads = |file_mode, folder_mode| {
        fs::set_permissions(&file, fs::Permissions::from_mode(file_mode)).unwrap();
        fs::set_permissions(&inner, fs::Permissions::from_mode(folder_mode)).unwrap();
        load(&link).map(drop).map_err(|error| error.to_string())
    };
    assert_eq!(loads(0o644, 0o755), Ok(()));
    assert_eq!(loads(0o644, 0o1777), Ok(()));
    assert!(loads(0o646, 0o755).unwrap_err().ends_with("config.toml`"));
    assert!(loads(0o644, 0o757).unwrap_err().ends_with("inner`"));
}

#[test]
fn variables_come_from_the_env_file_then_the_environment_then_their_default() {
    let keys = r#"
        command = "./run"
        env_file = "vars"
        args = ["${A}", "${NO_SUCH:-${A}!}", "${EMPTY:-d}", "$${A} $A", "${file:key}", "~/x", "a~", "${CARGO_PKG_NAME}"]
        env.B = "own"
    "#;
    let files = [("vars", "\u{feff}A='a $1'\r\nexport B=b${A}\\$ # $5 each\r\nEMPTY="), ("key", "k\r\n")];
    let program = resolve(keys, &files).unwrap().program.unwrap();
    let in_home = std::env::home_dir().unwrap().join("x");
    assert_eq!(program.args, ["a $1", "a $1!", "d", "${A} $A", "k", in_home.to_str().unwrap(), "a~", "mcpwarden"]);
    assert_eq!([&program.env[OsStr::new("A")], &program.env[OsStr::new("B")]], ["a $1", "own"]);
    assert_eq!(Path::new(&program.command), program.cwd.unwrap().join("run"));
}

#[test]
fn an_optional_variable_or_header_is_left_out_while_it_is_unset() {
    let table = "{ A = '${optional:NO_SUCH}', B = '${optional:SET}', C = 'x${optional:NO_SUCH}' }";
    let keys = format!("command = 'x'\nurl = 'http://h'\nenv_file = 'vars'\nenv = {table}\nheaders = {table}");
    let resolved = resolve(&keys, &[("vars", "SET=1")]).unwrap();
    assert_eq!(resolved.remote.unwrap().headers, [("B".into(), "1".into()), ("C".into(), "x".into())]);
    let env = resolved.program.unwrap().env;
    assert_eq!(["A", "B"].map(|name| env.contains_key(OsStr::new(name))), [false, true]);
}

#[test]
fn a_server_gets_our_whole_environment_only_if_it_asks() {
    let has = |keys, name| resolve(keys, &[]).unwrap().program.unwrap().env.contains_key(OsStr::new(name));
    assert!(has("command = 'x'", "PATH") && !has("command = 'x'", "CARGO_PKG_NAME"));
    assert!(has("command = 'x'\ninherit_env = true", "CARGO_PKG_NAME"));
}

#[test]
fn an_agents_folder_is_the_cwd_but_never_supplies_the_program() {
    let place = Place { workspace: Some(crate::model::Workspace::new("/src/app")), ..Place::default() };
    let launch = &server("command = 'bin/x'\nscope = 'client'\nargs = ['${workspace}']").launch;
    let Resolved { program: Some(program), secrets, .. } = launch.resolve(&place).unwrap() else { panic!() };
    assert_eq!((program.command.as_str(), program.args[0].as_str()), ("/etc/warden/bin/x", "/src/app"));
    assert_eq!(program.cwd.unwrap(), Path::new("/src/app"));
    assert!(!secrets.contains(&"/src/app".into()));
}

#[test]
fn a_launch_that_cannot_be_resolved_names_the_cause_and_no_value() {
    let unset = resolve("command = 'x'\nenv.KEY = '${NO_SUCH}'", &[]).unwrap_err();
    assert!(unset.starts_with("env.KEY: the variable NO_SUCH is not set"), "{unset}");
    let malformed = resolve("command = 'x'\nenv_file = 'vars'", &[("vars", "A=1\nB='hunter22' x\n")]).unwrap_err();
    assert!(malformed.contains("vars:2: ") && !malformed.contains("hunter22"), "{malformed}");
    for (line, cause) in [("B=pa$hunter22", "the $ in B"), ("B=$MY_hunter22", "the $ in B"), ("B=\"$A\"", "${NAME}")] {
        let doubtful = resolve("command = 'x'\nenv_file = 'vars'", &[("vars", line)]).unwrap_err();
        assert!(doubtful.contains(cause) && !doubtful.contains("hunter22"), "{doubtful}");
    }
    let injected = resolve("url = 'http://h'\nheaders.K = '${file:key}'", &[("key", "a\r\nHost: b")]).unwrap_err();
    assert!(injected.starts_with("headers.K: "), "{injected}");
}

const WITH_SECRETS: &str = r#"
    command = "x"
    args = ["--api-key", "flag-secret", "--token=joined-secret", "-e", "DB_PASS=docker-secret", "--port", "plain-port",
            "--header", "Authorization: Bearer remote-secret", "postgres://plain-user:dsn-secret@db/x",
            '--config={"db": {"apiKey": "json-secret", "host": "plain-host"}}']
    env = { GITHUB_TOKEN = "named-secret", MODE = "plain-mode", KEY_FILE = "/plain-path" }
    url = "https://me:p%40ss-secret@h/s/0123456789-path-secret/mcp?apiKey=query-secret&page=plain-page"
    headers = { Authorization = "Basic bWU6YmFzaWMtc2VjcmV0", X-Team = "header-secret", Accept = "plain/accept" }
"#;

#[test]
fn secrets_are_told_from_plain_values() {
    let keys = format!("{WITH_SECRETS}\nenv_file = 'vars'\ncwd = '${{HOME}}/${{file:key}}'");
    let secrets = resolve(&keys, &[("vars", "ANY=envfile-secret\nPATH=/plain-bin"), ("key", "file-secret")]);
    let secrets = secrets.unwrap().secrets;
    let kinds = "flag joined docker remote dsn json named p%40ss p@ss 0123456789-path query basic header envfile file";
    for kind in kinds.split(' ') {
        assert!(secrets.contains(&format!("{kind}-secret")), "{kind}: {secrets:?}");
    }
    let home = std::env::home_dir().unwrap();
    assert!(!secrets.iter().any(|secret| secret.contains("plain") || home == Path::new(secret)), "{secrets:?}");
}

#[test]
fn settings_and_differences_show_no_secret() {
    let described = server(WITH_SECRETS).describe();
    assert!(described.contains(&("breaker.cooldown".into(), "1m".into())));
    assert!(!format!("{described:?}").contains("secret"), "{described:?}");

    let old = read(
        "gateway.token = 'old-secret'\n[servers]\na = { command = 'x', env.K = 'one', cwd = '/' }\nb.url = 'ws://h'",
    );
    let new = read("gateway.token = 'new-secret'\n[servers]\na = { command = 'y', env.K = 'two' }\nc.url = 'ws://h'");
    let expected = [
        "gateway.token: changed",
        "servers.a.command: x -> y",
        "servers.a.env.K: changed",
        "servers.a.cwd: removed",
        "servers.b: removed",
        "servers.c: added",
    ];
    assert_eq!(old.differences(&new), expected);
    assert!(old.differences(&old).is_empty() && old.secrets == ["old-secret"]);
}
