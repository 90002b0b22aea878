//! The real console, and the demo, on a pseudo-terminal.

use std::io::{Read, Write};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};
use rustix::process::{Pid, kill_process};

use crate::harness::*;

struct Terminal {
    master: Box<dyn MasterPty + Send>,
    keyboard: Box<dyn Write + Send>,
    child: Box<dyn Child + Send + Sync>,
    parser: Arc<Mutex<vt100::Parser>>,
    bytes_drawn: Arc<AtomicUsize>,
    settings_at_start: String,
}

fn command(lab: &Lab, arguments: &[&str]) -> CommandBuilder {
    let mut command = CommandBuilder::new(&lab.binary);
    command.args(arguments);
    command.cwd(lab.dir());
    command.env_clear();
    lab.command(&[]).get_envs().for_each(|(name, value)| command.env(name, value.unwrap()));
    command
}

impl Terminal {
    fn open(lab: &Lab, arguments: &[&str]) -> Self {
        Self::running(command(lab, arguments))
    }

    fn running(command: CommandBuilder) -> Self {
        let pty = native_pty_system().openpty(PtySize::default()).unwrap();
        let settings_at_start = format!("{:?}", pty.master.get_termios());
        let child = pty.slave.spawn_command(command).unwrap();

        let parser = Arc::new(Mutex::new(vt100::Parser::new(24.try_into().unwrap(), 80.try_into().unwrap(), 0)));
        let bytes_drawn = Arc::new(AtomicUsize::new(0));
        let (mut output, screen, drawn) = (pty.master.try_clone_reader().unwrap(), parser.clone(), bytes_drawn.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = output.read(&mut bytes) {
                drawn.fetch_add(count, Ordering::Relaxed);
                screen.lock().process(&bytes[..count]);
            }
        });
        Self {
            keyboard: pty.master.take_writer().unwrap(),
            master: pty.master,
            child,
            parser,
            bytes_drawn,
            settings_at_start,
        }
    }

    fn send(&mut self, bytes: &str) -> &mut Self {
        self.keyboard.write_all(bytes.as_bytes()).unwrap();
        self
    }

    /// Waits for one line that holds all the words.
    #[track_caller]
    fn expect(&mut self, words: &[&str]) -> &mut Self {
        let screen = || self.parser.lock().screen().rows(0, u16::MAX).collect::<Vec<_>>();
        let shown = try_wait_for(|| screen().into_iter().find(|line| words.iter().all(|word| line.contains(word))));
        assert!(shown.is_some(), "no line has {words:?} in\n{}", screen().join("\n"));
        self
    }

    fn resize(&mut self, cols: u16, rows: u16) -> &mut Self {
        self.parser.lock().set_size(rows.try_into().unwrap(), cols.try_into().unwrap());
        self.master.resize(PtySize { rows, cols, ..PtySize::default() }).unwrap();
        self
    }

    fn signal(&mut self, signal: Signal) -> &mut Self {
        assert!(self.child.try_wait().unwrap().is_none());
        kill_process(Pid::from_raw(self.child.process_id().unwrap() as i32).unwrap(), signal).unwrap();
        self
    }

    #[track_caller]
    fn expect_clean_exit(&mut self) {
        assert!(wait_for("the console exits", || self.child.try_wait().unwrap()).success());
        assert_eq!(format!("{:?}", self.master.get_termios()), self.settings_at_start);
        eventually("the screen is given back", || {
            let parser = self.parser.lock();
            let screen = parser.screen();
            !(screen.alternate_screen() || screen.hide_cursor() || screen.bracketed_paste())
        });
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            self.child.kill().ok();
            self.child.wait().ok();
        }
    }
}

fn two_servers(lab: &Lab) -> Warden {
    let warden = lab.serve(&(lab.mock("alpha", Legacy).entry("") + &lab.mock("beta", Modern).entry("")));
    warden.expect("alpha", json!({"state": "ready"}));
    warden.expect("beta", json!({"state": "ready"}));
    warden
}

#[test]
fn keys_act_on_the_selected_server_and_every_console_sees_it() {
    let lab = Lab::new();
    let warden = two_servers(&lab);
    let mut viewer = Terminal::open(&lab, &["attach", "--read-only"]);
    let mut console = Terminal::open(&lab, &["attach"]);
    console.expect(&["beta", "closed"]).send("jT").expect(&["Trip beta?"]).send("\t").expect(&["Reason"]);
    console.send("\x1b[200~new schema\x1b[201~").expect(&["new schema"]).send("\r").expect(&["beta", "HELD"]);
    viewer.expect(&["read-only"]).expect(&["beta", "HELD"]).send("n").expect(&["WHY", "new schema"]);
    assert!(warden.expect_event(json!({"kind": "breaker_held", "server": "beta"}))["by"].is_string());

    console.send("R").expect(&["Reset beta?"]).send("y").expect(&["beta", "ready", "closed"]);
    console.send("D").expect(&["Drain beta?"]).send("y").expect(&["beta", "stopped", "HELD"]);
    console.send("v").expect(&["beta", "operator"]).send("q").expect_clean_exit();
    warden.expect("alpha", json!({"state": "ready", "breaker": {"state": "closed"}}));
}

#[test]
fn a_hold_is_found_again_live_with_no_supervisor_and_in_a_replay_file() {
    let lab = Lab::new();
    let mut warden = two_servers(&lab);
    lab.run(&["trip", "beta", "--reason", "new schema"]).ok();
    // Any question about the past has the present recorded first.
    lab.run(&["incidents"]).ok();
    let during = chrono::Utc::now().to_rfc3339();
    lab.run(&["reset", "beta"]).ok();
    lab.run(&["report", "--since", "1h", "--replay", "night.replay"]).ok();

    let mut console = Terminal::open(&lab, &["attach"]);
    console.expect(&["beta", "closed"]).send("{").expect(&["replay"]).expect(&["WHY", "new schema"]);
    console.send("R").expect(&["Nothing can be done"]).send("h").expect(&["live"]).expect(&["beta", "closed"]);
    console.send("6").expect(&["beta", "planned"]).send("\r").expect(&["Incident 1: beta"]);
    console.send("7").expect(&["Memory"]).send("q").expect_clean_exit();

    warden.stop(Signal::TERM);
    Terminal::open(&lab, &["attach", "--at", &during]).expect(&["replay"]).expect(&["beta", "HELD"]);
    std::fs::remove_dir_all(lab.path("state")).unwrap();
    let mut replay = Terminal::open(&lab, &["replay", "night.replay"]);
    replay.expect(&["beta", "closed"]).send("{").expect(&["beta", "HELD"]).send("q").expect_clean_exit();
}

#[test]
fn pastes_and_the_pieces_of_a_slow_key_do_nothing() {
    let lab = Lab::new();
    let warden = two_servers(&lab);
    let mut console = Terminal::open(&lab, &["attach"]);
    console.expect(&["alpha: healthy"]);
    // A paste, and then Left, whose last byte is the key that drains.
    for piece in ["\x1b", "[200~", "T", "y", "q", "\x1b[201~", "\x1b", "[", "D", "y"] {
        console.send(piece);
        std::thread::sleep(Duration::from_millis(250));
    }
    console.send("\x1b[B").expect(&["beta: healthy"]);
    warden.expect("alpha", json!({"state": "ready", "breaker": {"state": "closed"}}));
}

#[test]
fn it_follows_the_window_and_gives_the_terminal_back_on_a_signal() {
    let lab = Lab::new();
    let _warden = two_servers(&lab);
    let mut console = Terminal::open(&lab, &["attach"]);
    console.expect(&["alpha"]).resize(30, 8).expect(&["too small"]).resize(160, 50).expect(&["RESTART", "RECONN"]);
    console.signal(Signal::TERM).expect_clean_exit();
}

#[test]
fn it_keeps_its_last_frame_while_the_supervisor_is_away() {
    let lab = Lab::new();
    let mut warden = two_servers(&lab);
    let mut console = Terminal::open(&lab, &["attach"]);
    console.expect(&["alpha", "ready"]);
    warden.stop(Signal::KILL);
    console.expect(&["disconnected"]).expect(&["alpha", "ready"]).send("T").expect(&["until the link is back"]);
    let successor = two_servers(&lab);
    successor.command(&["trip", "beta"]);
    console.expect(&["beta", "HELD"]);
}

#[test]
fn an_idle_console_sends_only_what_changes() {
    let lab = Lab::new();
    let _warden = two_servers(&lab);
    let mut console = Terminal::open(&lab, &["attach"]);
    console.expect(&["q quit"]);
    let (began, before) = (Instant::now(), console.bytes_drawn.load(Ordering::Relaxed));
    std::thread::sleep(Duration::from_secs(4));
    let rate = (console.bytes_drawn.load(Ordering::Relaxed) - before) as f64 / began.elapsed().as_secs_f64();
    assert!(rate < 500.0, "{rate} bytes a second");
}

#[test]
fn it_exits_when_its_terminal_dies_with_no_signal_and_the_supervisor_carries_on() {
    let lab = Lab::new();
    let warden = two_servers(&lab);
    let pty = native_pty_system().openpty(PtySize::default()).unwrap();
    let mut attach = command(&lab, &["attach"]);
    attach.set_controlling_tty(false);
    let mut console = pty.slave.spawn_command(attach).unwrap();
    pty.master.try_clone_reader().unwrap().read_exact(&mut [0; 500]).unwrap();
    drop(pty);
    let exited = try_wait_for(|| console.try_wait().unwrap());
    assert!(exited.is_some(), "it was still running, and had to be killed: {:?}", console.kill());
    warden.expect("alpha", json!({"state": "ready"}));
}

#[test]
fn it_needs_a_terminal() {
    let lab = Lab::new();
    let _warden = two_servers(&lab);
    let run = lab.run(&["attach"]);
    assert!(run.code == Some(1) && run.stderr.contains("ssh -t") && run.stdout.is_empty(), "{run:?}");
}

/// The demo's lab. Whatever the demo starts has the lab's folder as its `HOME`.
fn stage() -> Lab {
    let lab = Lab::new();
    lab.set_env("TMPDIR", lab.dir().to_str().unwrap());
    lab
}

fn processes_of(lab: &Lab) -> usize {
    let environments = procfs::process::all_processes().unwrap().filter_map(|process| process.ok()?.environ().ok());
    environments
        .filter(|variables| variables.get(std::ffi::OsStr::new("HOME")).is_some_and(|home| home == lab.dir()))
        .count()
}

#[track_caller]
fn expect_nothing_left(lab: &Lab) {
    eventually("the demo's processes are gone", || processes_of(lab) == 0);
    assert_eq!(std::fs::read_dir(lab.dir()).unwrap().count(), 0);
}

#[test]
fn with_no_terminal_the_demo_tells_its_stories_and_ends() {
    let lab = stage();
    let events = lab.run(&["demo"]).ok();
    let stories: [&[[&str; 2]]; 6] = [
        &[["postgres", "breaker_opened"], ["postgres", "breaker_half_open"], ["postgres", "breaker_closed"]],
        &[["search", "keepalive_missed"], ["search", "ready"]],
        &[["search", "index.lock"]],
        &[["at_risk", "went bad at about the same time"]],
        &[["evicted", "on-call"]],
        &[["evicted", "over_cap"]],
    ];
    for story in stories {
        let mut lines = events.lines();
        let in_order = story.iter().all(|words| lines.any(|line| words.iter().all(|word| line.contains(word))));
        assert!(in_order, "no {story:?} in\n{events}");
    }
    expect_nothing_left(&lab);
}

#[test]
fn the_demo_takes_keys_and_leaves_nothing_after_a_hangup() {
    let lab = stage();
    let mut demo = Terminal::open(&lab, &["demo"]);
    demo.expect(&["browser", "ready"]).send("T").expect(&["Trip browser?"]).send("y").expect(&["browser", "HELD"]);
    demo.send("t").expect(&["Go to"]).send("45m").expect(&["45m"]).send("\r").expect(&["slack", "failed"]);
    demo.send("{").expect(&["slack: cannot stay up"]).send("{").expect(&["WHY", "rotating its API key"]);
    demo.signal(Signal::HUP).expect_clean_exit();
    expect_nothing_left(&lab);
}

#[test]
fn the_demo_leaves_nothing_even_after_sigkill() {
    let lab = stage();
    let mut demo = Process::spawn(lab.command(&["demo"]).stdout(Stdio::null()));
    eventually("its servers run", || processes_of(&lab) > 8);
    demo.signal(Signal::KILL);
    expect_nothing_left(&lab);
}

#[test]
fn ctrl_z_gives_the_terminal_back_and_fg_repaints() {
    let lab = Lab::new();
    let _warden = two_servers(&lab);
    let mut shell = command(&lab, &[]);
    let script = r#"set -m; "$0" attach; echo "stopped with $?"; read line; fg >/dev/null"#;
    shell.get_argv_mut().splice(0..0, ["/bin/sh", "-c", script].map(Into::into));
    let mut terminal = Terminal::running(shell);
    terminal.expect(&["alpha"]).send("\x1a").expect(&["stopped with 148"]);
    assert!(!terminal.parser.lock().screen().alternate_screen());
    assert_eq!(format!("{:?}", terminal.master.get_termios()), terminal.settings_at_start);
    terminal.send("\n").expect(&["alpha"]).send("q").expect_clean_exit();
}

#[test]
fn ctrl_z_does_no_harm_where_no_shell_could_bring_the_console_back() {
    let lab = Lab::new();
    let _warden = two_servers(&lab);
    let mut terminal = Terminal::open(&lab, &["attach"]);
    terminal.expect(&["alpha"]).send("\x1a").send("?").expect(&["repaint"]).send("q").expect_clean_exit();
}
