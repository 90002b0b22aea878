//! `mcpwarden check`, with and without a supervisor.

use std::os::unix::fs::PermissionsExt;

use crate::harness::*;

#[test]
fn a_wrong_or_unguarded_config_exits_2_and_starts_nothing() {
    let lab = Lab::new();
    let db = lab.mock("db", Legacy);
    let wrong = [
        (db.entry("call_timout = '5s'"), 0o600, "config.toml:5: servers.db.call_timout: unknown key; did you mean"),
        (
            db.entry("[fleet]\nmax_memory = '0.0001%'") + &lab.mock("b", Legacy).entry("[defaults]\npinned = true"),
            0o600,
            "pinned (b, db)",
        ),
        (db.entry(""), 0o666, "chmod go-w"),
    ];
    for (config, mode, message) in wrong {
        let path = lab.write("config.toml", config);
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode)).unwrap();
        for command in ["check", "serve"] {
            let run = lab.run(&[command]);
            assert!(run.code == Some(2) && run.stderr.contains(message), "{command}: {run:?}");
        }
    }
    assert!(db.pids().is_empty());
}

#[test]
fn each_server_is_tried_and_each_failure_has_its_cause_and_a_remedy() {
    let lab = Lab::new();
    let [good, crash, hung, off] = ["good", "crash", "hung", "off"].map(|name| lab.mock(name, Legacy));
    lab.set_env("DB_KEY", "correct-horse");
    crash.set_faults(json!({"exit_at_start": 3, "stderr": "bad key correct-horse\n"}));
    hung.set_faults(json!({"start_delay_ms": 600_000}));
    lab.configure(
        &[
            good.entry(""),
            crash.entry("env.KEY = '${DB_KEY}'"),
            hung.entry("start_timeout = '200ms'\nstop_grace = '0s'"),
            off.entry("enabled = false"),
            lab.mock("unset", Legacy).entry("env.KEY = '${NO_SUCH}'"),
            lab.network_mock("down", Legacy).remote_entry("/mcp", ""),
            "[servers.missing]\ncommand = 'no-such-program'".into(),
        ]
        .concat(),
    );
    let run = lab.run(&["check"]);
    assert!(run.code == Some(1) && run.stderr.contains("5 of 6 servers failed"), "{run:?}");
    let causes = [
        "ok      good",
        "status 3",
        "bad key [redacted]",
        "by hand",
        "start_timeout",
        "NO_SUCH",
        "`url`",
        "PATH",
        "no token",
    ];
    assert!(causes.iter().all(|cause| run.stdout.contains(cause)), "{}", run.stdout);
    assert!(off.pids().is_empty() && good.running().is_empty() && hung.running().is_empty());

    assert!(lab.run(&["check", "off"]).ok().contains("ok      off"));
    assert_eq!(lab.run(&["check", "nobody"]).code, Some(2));
    lab.run(&["check", "--config-only"]).ok();
    assert_eq!(good.pids().len(), 1);
}

#[test]
fn with_a_supervisor_it_is_the_supervisors_environment_that_counts() {
    let lab = Lab::new();
    let [theirs, ours] = ["theirs", "ours"].map(|name| lab.mock(name, Legacy));
    lab.configure("");
    let mut serve = lab.command(&["serve"]);
    serve.env("ONLY_THERE", "x");
    let _warden = Warden::start(&lab, serve);

    let servers = theirs.entry("env.K = '${ONLY_THERE}'") + &ours.entry("env.K = '${ONLY_HERE}'");
    lab.configure(&format!("token = '${{ONLY_THERE}}'\n{servers}"));
    lab.set_env("ONLY_HERE", "x");
    let run = lab.run(&["check"]);
    assert!(run.stdout.contains("ok      theirs") && run.stdout.contains("FAILED  ours"), "{run:?}");
}
