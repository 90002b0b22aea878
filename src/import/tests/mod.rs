mod handoff;
mod revisions;
mod switches;

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::source::SourceError;
use super::syntax::{Document, Syntax};
use super::*;

/// Each client has a sample file, and a path at which it is kept in a home folder.
const SAMPLES: &[(&str, &str)] = &[
    ("claude-code.json", ".claude.json"),
    ("claude-desktop.json", ".config/Claude/claude_desktop_config.json"),
    ("cursor.json", ".cursor/mcp.json"),
    ("vscode.jsonc", ".config/Code/User/settings.json"),
    ("copilot.json", ".copilot/mcp-config.json"),
    ("windsurf.json", ".codeium/windsurf/mcp_config.json"),
    ("devin.json", ".config/devin/mcp_config.json"),
    ("gemini.json", ".gemini/settings.json"),
    ("codex.toml", ".codex/config.toml"),
    ("hermes.yaml", ".hermes/config.yaml"),
    ("zed.jsonc", ".config/zed/settings.json"),
    ("opencode.jsonc", ".config/opencode/opencode.jsonc"),
    ("cline.json", ".cline/data/settings/cline_mcp_settings.json"),
];

fn sample(name: &str) -> String {
    fs::read_to_string(format!("{}/tests/clients/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Holds a home folder, and the variables of the shell in which import runs.
struct Home(TempDir, Vec<(&'static str, &'static str)>);

impl Home {
    fn with(files: &[(&str, &str)]) -> Self {
        let home = Self(tempfile::tempdir_in(std::env::temp_dir().canonicalize().unwrap()).unwrap(), Vec::new());
        files.iter().for_each(|(name, text)| home.write(name, text));
        home
    }

    fn with_variables(self, variables: &[(&'static str, &'static str)]) -> Self {
        Self(self.0, variables.to_vec())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn value(&self, name: &str) -> Value {
        Document::parse(Syntax::of(name.as_ref()), self.read(name)).unwrap().value
    }

    fn source(&self, name: &str) -> Result<Source, SourceError> {
        let variables = self.1.iter().map(|(name, value)| ((*name).into(), (*value).into())).collect();
        let shell = Shell { home: self.path(""), settings: self.path(".config"), current: self.path(""), variables };
        Source::named(name.as_ref(), None, &shell)
    }

    /// Imports the files into `ours.toml`, and returns why any entries were skipped.
    fn import(&self, names: &[&str], redirect: bool) -> Vec<String> {
        let sources: Vec<_> = names.iter().map(|name| self.source(name).unwrap()).collect();
        let mut ours = OurConfig::open(&self.path("ours.toml")).unwrap();
        let changes = self.undo_log().changes;
        let plan = Plan::new(&sources, Existing { ours: &ours, changes: &changes, is_applying: redirect });
        for (server, revision) in &plan.revisions {
            revision.make(server, &mut ours, &mut self.undo_log()).unwrap();
        }
        ours.add(&plan.additions).and_then(|()| ours.save()).unwrap();
        let connect_command = ConnectCommand { program: "/opt/bin/mcpwarden".into(), options: Vec::new() };
        for found_entries in plan.by_file().filter(|_| redirect) {
            let redirects = found_entries.iter().filter_map(|found| plan.redirect(found, &ours)).collect();
            let applied = apply(found_entries[0].source, redirects, &connect_command, &mut self.undo_log()).unwrap();
            assert_eq!(applied.refused, []);
        }
        let skipped = plan.found_entries.iter().filter_map(|found| match &found.decision {
            Decision::Skipped(reason) => Some(format!("{}: {reason}", found.name())),
            _ => None,
        });
        skipped.collect()
    }

    fn undo(&self, name: &str) {
        let mut undo_log = self.undo_log();
        let restored = undo(&self.path(name), &mut undo_log).unwrap().restored;
        remove_added_servers(&restored, &undo_log, &mut OurConfig::open(&self.path("ours.toml")).unwrap()).unwrap();
    }

    fn undo_log(&self) -> UndoLog {
        UndoLog::open(&self.path("state")).unwrap()
    }

    fn servers(&self) -> Value {
        self.value("ours.toml")["servers"].take()
    }
}

#[test]
fn every_clients_sample_becomes_the_expected_servers() {
    let home = Home::with(&[]);
    SAMPLES.iter().for_each(|(name, place)| home.write(place, &sample(name)));
    let places: Vec<_> = SAMPLES.iter().map(|(_, place)| *place).collect();
    let clients: Vec<_> = places.iter().map(|place| home.source(place).unwrap().client.id).collect();
    assert_eq!(clients, CLIENTS.iter().map(|client| client.id).collect::<Vec<_>>());

    let skipped = home.import(&places, false);
    assert!(
        matches!(&skipped[..], [input, extension] if input.contains("${input:key}") && extension.contains("extension"))
    );
    // An entry's digest may depend on where the home is.
    let ours = home.read("ours.toml").replace(home.0.path().to_str().unwrap(), "~");
    let lines = ours.lines().map(|line| line.split_once(", written ").map_or(line, |(origin, _)| origin));
    assert_eq!(Vec::from_iter(lines), Vec::from_iter(sample("imported.toml").lines()));
}

#[test]
fn a_file_in_an_unusual_place_is_recognised_by_what_it_holds() {
    for (name, id) in
        [("windsurf.json", "windsurf"), ("codex.toml", "codex"), ("zed.jsonc", "zed"), ("cline.json", "cline")]
    {
        assert_eq!(
            Home::with(&[(&name.to_uppercase(), &sample(name))]).source(&name.to_uppercase()).unwrap().client.id,
            id
        );
    }
    let plain = r#"{"mcpServers": {"x": {"command": "x"}}}"#;
    let home = Home::with(&[("settings.json", plain), ("mcp.json", plain)]);
    assert_eq!(
        ["settings.json", "mcp.json"].map(|name| home.source(name).unwrap().client.id),
        ["gemini", "claude-code"]
    );
}

#[test]
fn apply_and_undo_give_back_every_byte_however_the_file_was_saved() {
    for (name, place) in SAMPLES {
        let clean = sample(name);
        let mut imported = Vec::new();
        for text in [clean.clone(), format!("\u{feff}{}", clean.replace('\n', "\r\n")), clean.trim_end().to_owned()] {
            let home = Home::with(&[(place, &text)]);
            home.import(&[place], true);
            let (applied, config) = (home.read(place), home.read("ours.toml"));
            assert_eq!(applied.matches("/opt/bin/mcpwarden").count(), home.servers().as_object().unwrap().len());
            assert_eq!(applied.replace("\r\n", "").contains('\n'), !text.contains('\r'), "{name}: line ends");
            assert_eq!(fs::read_to_string(&home.undo_log().changes[0].backup).unwrap(), text);
            imported.push(home.servers());

            home.import(&[place], true);
            assert_eq!((home.read(place), home.read("ours.toml")), (applied, config), "{name}: a second import");
            home.undo(place);
            assert_eq!((home.read(place), home.read("ours.toml")), (text, "version = 1\n".into()), "{name}");
        }
        assert!(imported.iter().all(|servers| *servers == imported[0]), "{name}");
    }
}

#[test]
fn half_an_emoji_elsewhere_in_the_file_stays_as_it_is() {
    let history = r#""history": ["cut \ud83d", "\ude00\ud83d\ud83d\ude00", "\\ud83d é\u00e9"]"#;
    let file =
        format!(r#"{{{history}, "mcpServers": {{"a": {{"command": "a", "args": ["\ud83d\ude00", "\\ud83d"]}}}}}}"#);
    let home = Home::with(&[(".claude.json", &file)]);
    home.import(&[".claude.json"], true);
    assert_eq!(home.servers()["a"]["args"], json!(["😀", r"\ud83d"]));
    assert!(home.read(".claude.json").contains(history) && home.read(".claude.json").contains("connect"));
    home.undo(".claude.json");
    assert_eq!(home.read(".claude.json"), file);
}

#[test]
fn half_an_emoji_in_an_argument_becomes_what_the_client_would_pass() {
    let file = "{ // \u{378}\n".to_owned() + r#""mcpServers": {"a": {"command": "a", "args": ["cut \ud83d"]}}}"#;
    let home = Home::with(&[(".cursor/mcp.json", &file)]);
    home.import(&[".cursor/mcp.json"], true);
    assert_eq!(home.servers()["a"]["args"], json!(["cut \u{fffd}"]));
    home.undo(".cursor/mcp.json");
    assert_eq!(home.read(".cursor/mcp.json"), file);
}

#[test]
fn apply_replaces_only_the_launch_keys() {
    let applied = |name: &str| {
        let (_, place) = SAMPLES.iter().find(|(sample, _)| *sample == name).unwrap();
        let home = Home::with(&[(place, &sample(name))]);
        home.import(&[place], true);
        (home.read(place), home.value(place))
    };
    let us = "/opt/bin/mcpwarden";
    assert_eq!(
        applied("cline.json").1["mcpServers"]["weather"],
        json!({"command": us, "args": ["connect", "weather", "--pass", "KEY"], "transportType": "stdio",
               "env": {"KEY": "${env:WEATHER_KEY}"},
               "autoApprove": ["forecast"], "disabled": false, "timeout": 300})
    );
    assert_eq!(
        applied("opencode.jsonc").1["mcp"]["status"],
        json!({"type": "local", "command": [us, "connect", "status"]})
    );
    assert_eq!(applied("zed.jsonc").1["context_servers"]["older"]["command"]["path"], us);
    assert_eq!(applied("claude-desktop.json").1["mcpServers"]["@acme/notes"]["args"][1], "acme-notes");
    let comments = [
        ("vscode.jsonc", ["/* Asks each time. */", "// local", "// \"retired\""]),
        ("codex.toml", ["# the default", "# Builds things.", "7.5  # keep it short"]),
        ("hermes.yaml", ["# Shared by", "180  # seconds", "memory:\n  enabled"]),
    ];
    for (name, kept) in comments {
        let (text, _) = applied(name);
        assert!(kept.iter().all(|kept| text.contains(kept)), "{text}");
    }
}

#[test]
fn undo_keeps_edits_inside_and_around_each_entry() {
    for (name, place) in SAMPLES {
        let home = Home::with(&[(place, &sample(name))]);
        let mut expected = home.value(place);
        home.import(&[place], true);
        let keys = home.undo_log().changes.pop().unwrap().keys;
        let document = home.source(place).unwrap().document;
        let mut entry = document.table(&keys).unwrap().clone();
        entry.insert("approved".into(), json!(["later"]));
        let comment = if document.syntax == Syntax::Json { "// later\n" } else { "# later\n" };
        home.write(place, &(comment.to_owned() + &document.with_table(&keys, &entry).unwrap().text));

        home.undo(place);
        keys.iter().fold(&mut expected, |parent, key| &mut parent[key])["approved"] = json!(["later"]);
        assert_eq!(home.value(place), expected, "{name}");
        assert!(home.read(place).starts_with(comment));
    }
}

#[test]
fn undo_keeps_a_variable_that_was_added_since() {
    let place = ".cursor/mcp.json";
    let home = Home::with(&[(place, r#"{"mcpServers": {"db": {"command": "db", "env": {"OLD": "1"}}}}"#)]);
    home.import(&[place], true);
    let mut edited = home.value(place);
    edited["mcpServers"]["db"]["env"]["NEW"] = json!("2");
    home.write(place, &edited.to_string());
    home.undo(place);
    assert_eq!(home.value(place)["mcpServers"]["db"], json!({"command": "db", "env": {"OLD": "1", "NEW": "2"}}));
}

#[test]
fn undo_follows_a_rename_and_leaves_what_the_user_replaced_or_tuned() {
    let home = Home::with(&[(".mcp.json", r#"{"a": {"command": "a"}, "b": {"command": "b"}, "c": {"command": "c"}}"#)]);
    home.import(&[".mcp.json"], true);
    let applied = home.value(".mcp.json");
    home.write(".mcp.json", &json!({"renamed": applied["a"], "b": {"command": "new"}, "c": applied["c"]}).to_string());
    home.write("ours.toml", &(home.read("ours.toml") + "pinned = true\n"));
    home.undo(".mcp.json");
    assert_eq!(
        home.value(".mcp.json"),
        json!({"renamed": {"command": "a"}, "b": {"command": "new"}, "c": {"command": "c"}})
    );
    assert_eq!(home.servers().as_object().unwrap().keys().collect::<Vec<_>>(), ["b", "c"]);
}

#[test]
fn equal_entries_merge_and_namesakes_stay_apart() {
    let own = "\u{feff}# Mine.\r\n[servers.mine]\r\ncommand = 'x'\r\nenv.N = 1\r\n# pinned = true";
    let cursor = json!({"mcpServers": {"db": {"command": "db", "disabled": true}, "git": {"command": "git"}}});
    let gemini = json!({"mcpServers": {
        "base": {"command": "db", "args": []}, "git": {"command": "git", "args": ["-v"]}, "x": {"command": "x", "env": {"N": "1"}},
    }});
    let files = [".cursor/mcp.json", ".gemini/settings.json"];
    let home = Home::with(&[("ours.toml", own), (files[0], &cursor.to_string()), (files[1], &gemini.to_string())]);
    home.import(&files, true);
    let servers = home.servers();
    assert_eq!(servers.as_object().unwrap().keys().collect::<Vec<_>>(), ["db", "git", "git-gemini", "mine"]);
    assert_eq!(
        servers["db"],
        json!({"command": "db", "scope": "client", "environment": "agent", "call_timeout": "9m"})
    );
    assert_eq!(home.value(files[1])["mcpServers"]["x"]["args"], json!(["connect", "mine", "--pass", "N"]));
    assert!(home.read("ours.toml").starts_with(own));

    home.undo(files[0]);
    assert!(home.servers().get("db").is_some() && home.servers().get("git").is_none(), "Gemini still uses db");
}

#[test]
fn a_server_that_was_mended_in_our_config_is_still_that_entrys() {
    let home = Home::with(&[(".mcp.json", r#"{"db": {"command": "db"}}"#)]);
    home.import(&[".mcp.json"], false);
    let mended = home.read("ours.toml").replace("[servers.db]\ncommand = \"db", "[servers.main]\ncommand = \"/opt/db");
    home.write("ours.toml", &mended);
    home.import(&[".mcp.json"], true);
    assert_eq!((home.read("ours.toml"), &home.value(".mcp.json")["db"]["args"]), (mended, &json!(["connect", "main"])));
}

#[test]
fn a_server_that_the_first_release_imported_is_found_by_its_comment_after_it_was_edited() {
    let fixture = |name: &str| sample(&format!("../fixtures/v1/import/{name}"));
    let files = [".cursor/mcp.json", ".codex/config.toml", ".hermes/config.yaml"];
    let edited = fixture("after/config.toml").replace("mock-server", "another-program");
    let home = Home::with(&[("ours.toml", &edited)]);
    files.iter().for_each(|name| home.write(name, &fixture(&format!("before/{name}"))));
    assert!(home.import(&files, false).is_empty());
    assert_eq!(home.read("ours.toml"), edited);
}

/// The first release wrote these digests for the same file.
#[test]
fn every_identifying_key_is_digested_as_in_the_first_release() {
    let file = r#"{"mcpServers": {
        "local": {"command": "run", "args": ["é \"q\"\t😀"], "cwd": "/work dir", "envFile": "/vars.env",
            "env": {"Z": "1", "A": 2}, "includeTools": ["a"], "excludeTools": ["b"]},
        "hosted": {"httpUrl": "https://example.com/mcp", "headers": {"Z": "1", "A": "$TOKEN"}}}}"#;
    let home = Home::with(&[(".gemini/settings.json", file)]);
    home.import(&[".gemini/settings.json"], false);
    let ours = home.read("ours.toml");
    assert!(ours.contains(", entry 659e18ff\n[servers.hosted]"), "{ours}");
    assert!(ours.contains(", entry 7178ae0c\n[servers.local]"), "{ours}");
}

#[test]
fn a_hosted_server_has_a_session_for_each_agent_and_none_without_one() {
    let files = ["shop/.mcp.json", ".cursor/mcp.json"];
    let home = Home::with(&[
        (files[0], r#"{"mcpServers": {"theirs": {"url": "http://127.0.0.1:1/"}}}"#),
        (files[1], r#"{"mcpServers": {"mine": {"url": "http://127.0.0.1:2/"}}}"#),
    ]);
    home.import(&files, false);
    assert_eq!(["theirs", "mine"].map(|name| home.servers()[name]["scope"].clone()), ["client"; 2]);
}

#[test]
fn mcpwarden_itself_is_never_imported() {
    let entries = json!({"mcpServers": {
        "plain": {"command": "/usr/bin/mcpwarden", "args": ["connect"]},
        "line": {"command": "mcpwarden connect db"},
        "remote": {"command": "ssh", "args": ["host", "bin/mcpwarden connect db"]},
        "http": {"url": "http://localhost:7433/mcp/db"},
        "other": {"command": "files", "args": ["/src/mcpwarden"]},
    }});
    let home = Home::with(&[("ours.toml", "gateway.listen = 7433"), ("a.json", &entries.to_string())]);
    assert_eq!(home.import(&["a.json"], false), [""; 0]);
    assert_eq!(home.servers().as_object().unwrap().keys().collect::<Vec<_>>(), ["other"]);
}

#[test]
fn an_entry_that_cannot_be_carried_over_is_named_with_the_cause() {
    let cases = [
        (json!({"command": "/opt/My Tools/gone"}), "neither a file"),
        (json!({"command": "KEY=1 server"}), "needs a shell"),
        (json!({"command": "x", "timeout": 60}), "--client"),
        (json!({"command": "x", "args": "-a -b"}), "`args` is not a list"),
        (json!({"command": "x", "sandboxEnabled": true}), "sandboxEnabled"),
        (json!({"url": "ftp://host"}), "must begin with"),
        (json!("text"), "not a table"),
    ];
    for (entry, cause) in cases {
        let home =
            Home::with(&[("a.json", &json!({"mcpServers": {"bad": entry, "good": {"command": "y"}}}).to_string())]);
        let skipped = home.import(&["a.json"], false);
        assert!(matches!(&skipped[..], [one] if one.starts_with("bad: ") && one.contains(cause)), "{skipped:?}");
        assert_eq!(home.servers().as_object().unwrap().len(), 1);
    }
}

#[test]
fn a_broken_or_ambiguous_file_is_named_with_its_line() {
    let cases = [
        ("a.json", "{\"mcpServers\": {\"x\": {\"command\": \"a\"},\n\"x\": {\"command\": \"b\"}}}", "written twice"),
        ("a.json", "{\"mcpServers\": {\"x\":\n{\"args\": [\"a\" \"b\"]}}}", "not JSON"),
        ("a.toml", "[mcp_servers.x]\ncommand = hunter22", "not TOML"),
        ("a.yaml", "mcp_servers: {}\nmcp_servers: {key: hunter22}", "not YAML"),
    ];
    for (name, text, cause) in cases {
        let message = Home::with(&[(name, text)]).source(name).unwrap_err().to_string();
        assert!(message.contains(&format!("{name}:2: ")) && message.contains(cause), "{message}");
        assert!(!message.contains("hunter22"), "{message}");
    }
}

#[test]
fn an_edit_that_would_reach_beyond_its_entry_is_refused() {
    let text = "mcp_servers:\n  a:\n    command: a\n    env: &shared\n      K: v\nterminal:\n  env: *shared\n";
    let lender = "mcp_servers:\n  a: &shared\n    command: a\nspare: *shared\n";
    for text in [text, lender] {
        let document = Document::parse(Syntax::Yaml, text.into()).unwrap();
        let wanted = json!({"command": "b"}).as_object().unwrap().clone();
        assert!(document.with_table(&["mcp_servers".into(), "a".into()], &wanted).is_none());
    }
}

#[test]
fn saved_variables_read_back_exactly() {
    let entries = json!({"mcpServers": {"x": {"command": "x", "args": ["${ODD_VALUE}"]}}});
    let home = Home::with(&[("a.json", &entries.to_string())]).with_variables(&[("ODD_VALUE", "")]);
    home.import(&["a.json"], false);
    let odd = "a 'b' \"c\" $d ${e} \\ #f\ng é\\";
    let mut ours = OurConfig::open(&home.path("ours.toml")).unwrap();
    saved_variables::save(&mut ours, "x", &[("ODD_VALUE".into(), odd.into())].into())
        .and_then(|_| ours.save())
        .unwrap();
    let launch = &ours.settings.servers["x"].launch;
    assert_eq!(launch.resolve(&Default::default()).unwrap().program.unwrap().args, [odd]);
    assert!(saved_variables::needs("x", launch).is_empty());

    let config = home.read("ours.toml");
    home.import(&["a.json"], false);
    assert_eq!(home.read("ours.toml"), config);
}
