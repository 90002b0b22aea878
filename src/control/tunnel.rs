//! Runs the program, ssh or any other, whose stdio leads to `mcpwarden bridge` on another host.

use std::io::{self, Write};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, ChildStderr, Command};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::client::{Error, Reader, SILENCE_TIMEOUT, Writer, await_greeting};
use super::protocol::{Greeting, Lines, MAX_FRAME_BYTES};
use super::ssh::Ssh;
use crate::model::{Text, units};

const UNATTENDED_LOGIN_TIMEOUT: Duration = Duration::from_secs(20);
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// What a program has already written is read in this time, even if a child of it keeps the pipe open.
const LAST_WORDS_TIMEOUT: Duration = Duration::from_millis(300);
const MAX_STDERR_LINE_BYTES: usize = 64 << 10;
/// Reading stderr pauses after this many bytes, so that a flood there takes little of our time.
const STDERR_BURST: (usize, Duration) = (4096, Duration::from_millis(20));

#[derive(Clone, Debug)]
pub enum Remote {
    Ssh(Ssh),
    /// A program and its arguments, which run mcpwarden somewhere else. No shell reads them.
    Command(Vec<String>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Prompts {
    Allowed,
    /// A console owns the terminal, or many hosts are reached at once.
    Never,
}

impl Remote {
    fn is_configured(&self) -> bool {
        !matches!(self, Self::Ssh(Ssh { is_configured: false, .. }))
    }

    fn program(&self) -> &str {
        match self {
            Self::Ssh(_) => "ssh",
            Self::Command(words) => words.first().map_or("", String::as_str),
        }
    }

    fn command(&self, prompts: Prompts) -> io::Result<Command> {
        let mut command = match self {
            Self::Ssh(ssh) => ssh.command(prompts)?,
            Self::Command(words) => {
                let mut command = Command::new(self.program());
                command.args(words.iter().skip(1)).arg("bridge");
                command
            }
        };
        if prompts == Prompts::Never {
            // A jump host's ssh inherits no option, so the program is kept from the terminal and from askpass.
            command.env("SSH_ASKPASS_REQUIRE", "never");
            // SAFETY: setsid is one system call, and so may run between fork and exec.
            unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        Ok(command)
    }

    pub(super) fn remedy_for_version(&self) -> String {
        match self {
            Self::Ssh(ssh) => ssh.remedy_for_version(),
            Self::Command(_) => "install the same release on both hosts".into(),
        }
    }

    fn explain(&self, code: Option<i32>, on_stderr: Option<Text>, on_stdout: Option<Text>) -> String {
        if let Self::Ssh(ssh) = self {
            return ssh.explain(code, on_stderr);
        }
        // `docker exec` tells of a missing program on stdout.
        let last_words = on_stderr.or(on_stdout);
        let status = code.map(|code| format!(" with status {code}")).unwrap_or_default();
        let words = last_words.map_or("; it must run mcpwarden and pass stdio on".into(), |words| format!(": {words}"));
        format!("`{}` ended{status} before a supervisor answered{words}", self.program())
    }
}

/// A running program, killed on drop.
pub struct Tunnel {
    remote: Remote,
    prompts: Prompts,
    child: Child,
    echo_stderr: Arc<AtomicBool>,
    last_stderr: JoinHandle<Option<Text>>,
}

impl Tunnel {
    /// Starts the program and awaits the far side's greeting, or says why none came.
    pub(super) async fn open(remote: &Remote, prompts: Prompts) -> Result<(Self, Reader, Writer, Greeting), Error> {
        let prompts = if remote.is_configured() { Prompts::Never } else { prompts };
        let cannot_run = |error| Error::Other(format!("cannot run {}: {error}", remote.program()).into());
        let (mut tunnel, mut lines, writer) = Self::spawn(remote, prompts).map_err(cannot_run)?;
        let limit = if remote.is_configured() { SILENCE_TIMEOUT } else { UNATTENDED_LOGIN_TIMEOUT };
        let mut last_skipped = Vec::new();
        let greeting = await_greeting(&mut lines, &mut last_skipped);
        let outcome = match prompts {
            // A person may take any time to log in.
            Prompts::Allowed => greeting.await,
            Prompts::Never => timeout(limit, greeting).await.unwrap_or(Err(Error::Silent)),
        };
        let on_stdout = words(lines.unfinished()).or_else(|| words(&last_skipped));
        match outcome {
            Ok(greeting) => {
                tunnel.echo_stderr.store(false, Ordering::Relaxed);
                Ok((tunnel, lines, writer, greeting))
            }
            Err(Error::Closed) => Err(tunnel.explain_exit(on_stdout).await),
            Err(Error::Silent) => Err(tunnel.explain_silence(limit, on_stdout).await),
            Err(error) => Err(error),
        }
    }

    fn spawn(remote: &Remote, prompts: Prompts) -> io::Result<(Self, Reader, Writer)> {
        let mut child = remote.command(prompts)?.spawn()?;
        let pipes = child.stdout.take().zip(child.stdin.take()).zip(child.stderr.take());
        let ((stdout, stdin), stderr) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        let echo_stderr = Arc::new(AtomicBool::new(prompts == Prompts::Allowed));
        let last_stderr = tokio::spawn(drain(stderr, echo_stderr.clone()));
        let tunnel = Self { remote: remote.clone(), prompts, child, echo_stderr, last_stderr };
        Ok((tunnel, Reader::new(Box::new(stdout), MAX_FRAME_BYTES), Box::new(stdin)))
    }

    async fn explain_exit(&mut self, on_stdout: Option<Text>) -> Error {
        let status = timeout(EXIT_TIMEOUT, self.child.wait()).await.ok().and_then(Result::ok);
        let last_words = self.last_words(EXIT_TIMEOUT).await;
        // With prompts, the user has already seen that line.
        let unseen = if self.prompts == Prompts::Never { last_words } else { None };
        Error::Other(self.remote.explain(status.and_then(|status| status.code()), unseen, on_stdout).into())
    }

    /// A program that waits for a password has printed its prompt, on either stream, with no line break after it.
    async fn explain_silence(&mut self, waited: Duration, on_stdout: Option<Text>) -> Error {
        self.kill();
        let last_words = self.last_words(LAST_WORDS_TIMEOUT).await.or(on_stdout);
        let quote = last_words.map(|words| format!("; it last printed: {words}")).unwrap_or_default();
        let (program, waited) = (self.remote.program(), units::duration(waited));
        Error::Other(format!("no supervisor has answered through `{program}` for {waited}{quote}").into())
    }

    async fn last_words(&mut self, wait: Duration) -> Option<Text> {
        timeout(wait, &mut self.last_stderr).await.ok()?.ok()?
    }

    /// A command may be a script, so its whole process group ends. The group of ssh is spared, since the proxy of a
    /// connection that ssh shares with the user's other sessions lives there.
    fn kill(&mut self) {
        // The child has an id only until it is reaped, so the group cannot be somebody else's.
        let leader = self.child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        if let (Remote::Command(_), Some(leader)) = (&self.remote, leader) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
        let _ = self.child.start_kill();
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.kill();
        self.last_stderr.abort();
    }
}

/// Shows what a login has to say (a banner, a link to open, an error), cleaned, and keeps the last line.
async fn drain(stderr: ChildStderr, echo: Arc<AtomicBool>) -> Option<Text> {
    let mut lines = Lines::new(stderr, MAX_STDERR_LINE_BYTES);
    let mut last = None;
    let (burst, pause) = STDERR_BURST;
    let mut read_since_pause = 0;
    while let Ok(line) = lines.next().await {
        let text = words(&line);
        if echo.load(Ordering::Relaxed) {
            let _ = writeln!(io::stderr(), "{}", text.as_deref().unwrap_or_default());
        }
        last = text.or(last);
        read_since_pause += line.len();
        if read_since_pause >= burst {
            read_since_pause = 0;
            sleep(pause).await;
        }
    }
    words(lines.unfinished()).or(last)
}

fn words(line: &[u8]) -> Option<Text> {
    Some(Text::from_bytes(line.trim_ascii_end())).filter(|text| !text.is_empty())
}
