//! Tests with real processes, under a `Processes` that leaves the other tests' children alone.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;

use super::scan::{Identity, KnownMembers};
use super::*;

/// A test that waits this out has failed.
const FOR_EVER: Duration = Duration::from_secs(600);

fn shell(script: &str) -> Spec {
    let env = std::env::vars_os().filter(|(name, _)| name == "PATH").collect();
    Spec { program: "/bin/sh".into(), args: vec!["-c".into(), script.into()], env, cwd: None }
}

fn argv(script: &str) -> Vec<String> {
    ["sh", "-c", script].map(String::from).into()
}

/// Reads the first pids that a script prints, a line each.
fn pids(pipes: &Pipes, count: usize) -> Vec<i32> {
    let stdout = BufReader::new(File::from(pipes.stdout.try_clone().unwrap()));
    stdout.lines().take(count).map(|line| line.unwrap().parse().unwrap()).collect()
}

fn state(pid: i32) -> Option<char> {
    procfs::process::Process::new(pid).and_then(|process| process.stat()).ok().map(|stat| stat.state)
}

fn alive(pid: i32) -> bool {
    state(pid).is_some_and(|state| state != 'Z')
}

async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(30), work).await.expect("it waited when it need not have")
}

async fn until(holds: impl Fn() -> bool) {
    soon(async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}

#[tokio::test]
async fn a_server_that_exits_on_eof_gets_no_signal_and_no_wait() {
    let processes = Processes::without_watchdog().unwrap();
    let (tree, pipes) = processes.spawn(&shell("cat; exit 3")).await.unwrap();
    drop(pipes.stdin);
    soon(tree.end(FOR_EVER)).await;
    assert_eq!(tree.exited().await.to_string(), "exited with status 3");
    assert!(processes.tree(tree.id()).is_none());
}

#[tokio::test]
async fn a_stopped_server_is_woken_to_hear_sigterm() {
    let processes = Processes::without_watchdog().unwrap();
    let (tree, _pipes) = processes.spawn(&shell("trap 'exit 7' TERM; kill -STOP $$; sleep 60")).await.unwrap();
    until(|| state(tree.pid().cast_signed()) == Some('T')).await;
    soon(tree.terminate(FOR_EVER)).await;
    assert_eq!(tree.exit(), Some(Exit::Status(7)));
}

#[tokio::test]
async fn each_kind_of_member_is_ended_though_it_ignores_sigterm_and_a_neighbour_is_not() {
    let by_descent = r#"env -i "$(command -v setsid)" /bin/sh -c 'echo $$; exec sleep 60' &"#;
    let by_session = r#"(env -i /bin/sh -c 'echo $$; exec sleep 60' &)"#;
    let by_marker = r#"(setsid sh -c 'echo $$; exec sleep 60' &)"#;
    let script = format!("trap '' TERM\n{by_descent}\n{by_session}\n{by_marker}\necho $$; exec sleep 60");
    let processes = Processes::without_watchdog().unwrap();
    let start = async || {
        let (tree, pipes) = processes.spawn(&shell(&script)).await.unwrap();
        (tree, pids(&pipes, 4))
    };
    let (tree, members) = start().await;
    let (_, neighbours) = start().await;

    soon(tree.terminate(Duration::from_millis(20))).await;
    assert_eq!(members.into_iter().map(alive).collect::<Vec<_>>(), [false; 4]);
    assert_eq!(tree.exited().await.to_string(), "was killed by SIGKILL");
    assert!(neighbours.iter().copied().all(alive));

    soon(processes.shutdown()).await;
    assert!(!neighbours.into_iter().any(alive));
    assert!(processes.spawn(&shell("true")).await.unwrap_err().to_string().contains("stopping"));
}

#[tokio::test]
async fn a_member_once_seen_cannot_leave() {
    let script = r#"env -i "$(command -v setsid)" /bin/sh -c 'echo $$; exec sleep 60' & read _"#;
    let processes = Processes::without_watchdog().unwrap();
    let (tree, pipes) = processes.spawn(&shell(script)).await.unwrap();
    let runaway = pids(&pipes, 1)[0];
    assert!(
        matches!(processes.measure()[..], [(id, crate::model::TreeSample { memory_bytes: 1.., .. })] if id == tree.id())
    );
    drop(pipes);
    soon(tree.exited()).await;
    assert!(alive(runaway));
    soon(tree.terminate(FOR_EVER)).await;
    assert!(!alive(runaway));
}

#[test]
fn a_pid_that_has_changed_hands_is_neither_a_member_nor_signalled() {
    let mut child = launch::command(&shell("read _; exit 5")).spawn().unwrap();
    let holder = scan::identify(child.id().cast_signed()).unwrap();
    let earlier = Identity { started: holder.started - 1, ..holder };
    let members = |leader| {
        let known = KnownMembers {
            id: TreeId(1),
            session: Some(leader),
            members: vec![leader],
            cgroup: None,
            container_init: None,
        };
        Scanner::new(None).scan(&[known]).unwrap().remove(0).1.members.len()
    };
    assert_eq!((members(holder), members(earlier)), (1, 0));
    scan::signal(earlier, Signal::KILL);
    assert_eq!(child.wait().unwrap().code(), Some(5));
}

#[tokio::test]
async fn another_tests_child_is_left_for_it_to_reap() {
    let processes = Processes::without_watchdog().unwrap();
    let mut stranger = Command::new("true").spawn().unwrap();
    until(|| state(stranger.id().cast_signed()) == Some('Z')).await;
    soon(processes.run(&argv("true"), Vec::new(), FOR_EVER)).await.unwrap();
    assert!(stranger.wait().unwrap().success());
}

#[tokio::test]
async fn a_child_has_only_the_environment_it_was_given_and_its_marker() {
    let processes = Processes::without_watchdog().unwrap();
    let spec =
        Spec { program: locate("env", None, None).unwrap(), env: [("A".into(), "b".into())].into(), ..Spec::default() };
    let (tree, pipes) = processes.spawn(&spec).await.unwrap();
    let mut printed = String::new();
    File::from(pipes.stdout).read_to_string(&mut printed).unwrap();
    assert_eq!(printed, format!("A=b\nMCPWARDEN_TREE={}\n", tree.id().0));
    soon(tree.end(FOR_EVER)).await;
}

#[tokio::test]
async fn a_command_gets_its_input_and_gives_the_end_of_a_flood_on_stderr() {
    let processes = Processes::without_watchdog().unwrap();
    let input = [vec![b'x'; 1 << 20], b"the end".to_vec()].concat();
    let (exit, stderr) = soon(processes.run(&argv("cat >&2; exit 4"), input, FOR_EVER)).await.unwrap();
    assert_eq!((exit, stderr.len()), (Exit::Status(4), 4096));
    assert!(stderr.ends_with(b"the end"));
}

#[tokio::test]
async fn a_command_that_overruns_is_ended_without_being_asked() {
    let processes = Processes::without_watchdog().unwrap();
    let error = soon(processes.run(&argv("sleep 60"), vec![0; 1 << 20], Duration::from_millis(50))).await.unwrap_err();
    assert!(error.to_string().ends_with("did not finish in 50ms"), "{error}");
    until(|| processes.0.table.lock().records().count() == 0).await;
}

#[test]
fn a_program_that_cannot_be_found_is_explained() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("plain"), "").unwrap();
    std::os::unix::fs::symlink("/bin/sh", folder.path().join("link")).unwrap();
    std::fs::write(folder.path().join("script"), "#! /bin/sh\r\n").unwrap();
    std::fs::set_permissions(folder.path().join("script"), PermissionsExt::from_mode(0o700)).unwrap();
    let find = |command, cwd: &Path| locate(command, Some("/opt/nowhere".as_ref()), Some(cwd));
    assert_eq!(find("./link", folder.path()), Ok(folder.path().join("link")));
    for (command, cwd, expected) in [
        ("link", folder.path(), "`link` was not found in PATH (/opt/nowhere)"),
        ("npx -y @scope/server", folder.path(), "its arguments go in `args`"),
        ("./plain", folder.path(), "plain is not executable"),
        ("./script", folder.path(), r#"a script for "/bin/sh\r", which does not exist"#),
        ("/opt/nowhere/server", folder.path(), "there is no program at /opt/nowhere/server"),
        ("/bin/sh", Path::new("/opt/nowhere"), "its folder /opt/nowhere does not exist"),
    ] {
        let error = find(command, cwd).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}
