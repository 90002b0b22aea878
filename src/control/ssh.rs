//! Reaches another host's supervisor by running `mcpwarden bridge` there, through the system's `ssh`.

use std::fmt;
use std::io::{self, Write};
use std::process::{ExitStatus, Stdio};
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::client::Error;
use super::protocol::Lines;
use crate::model::Text;

const UNATTENDED_LOGIN_TIMEOUT: Duration = Duration::from_secs(20);
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_STDERR_LINE_BYTES: usize = 64 << 10;

/// A destination as `ssh` takes it, which cannot be read as an option.
#[derive(Clone, Debug)]
pub struct Host(String);

impl FromStr for Host {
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

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[derive(Clone, Debug)]
pub struct Ssh {
    pub host: Host,
    /// Shell words that run mcpwarden there, used as they are.
    pub program: String,
    /// Options for it, which we quote.
    pub arguments: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Prompts {
    Allowed,
    /// A console owns the terminal.
    Never,
}

/// A running `ssh`, killed on drop.
pub struct Tunnel {
    ssh: Ssh,
    prompts: Prompts,
    child: Child,
    echo_stderr: Arc<AtomicBool>,
    last_stderr: JoinHandle<Option<Text>>,
}

impl Ssh {
    pub(super) fn spawn(&self, prompts: Prompts) -> Result<(Tunnel, ChildStdout, ChildStdin), Error> {
        let spawn = || {
            let mut child = self.command(prompts)?.spawn()?;
            let pipes = child.stdout.take().zip(child.stdin.take()).zip(child.stderr.take());
            let ((stdout, stdin), stderr) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
            let echo_stderr = Arc::new(AtomicBool::new(prompts == Prompts::Allowed));
            let last_stderr = tokio::spawn(drain(stderr, echo_stderr.clone()));
            Ok((Tunnel { ssh: self.clone(), prompts, child, echo_stderr, last_stderr }, stdout, stdin))
        };
        spawn().map_err(|error: io::Error| Error::Other(format!("cannot run ssh, which --ssh needs: {error}").into()))
    }

    fn command(&self, prompts: Prompts) -> io::Result<Command> {
        let words = self.arguments.iter().map(String::as_str).chain(["bridge"]);
        let remote = format!("{} {}", self.program, shlex::try_join(words).map_err(io::Error::other)?);
        let mut command = Command::new("ssh");
        // As scp does, set aside only what the user's config means for an interactive login.
        command.args(["-T", "-x", "-oRemoteCommand=none", "-oClearAllForwardings=yes", "-oPermitLocalCommand=no"]);
        if prompts == Prompts::Never {
            // A jump host's ssh does not inherit the option, so it is also kept from the terminal and from askpass.
            command.arg("-oBatchMode=yes").env("SSH_ASKPASS_REQUIRE", "never");
            // SAFETY: setsid is one system call, and so may run between fork and exec.
            unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        }
        command.args(["--", &self.host.0, &remote]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        Ok(command)
    }

    pub(super) fn remedy_for_version(&self) -> String {
        let host = &self.host;
        format!(
            "install the same release on both hosts, name it with --remote-command, \
             or run `ssh -t {host} mcpwarden attach`"
        )
    }

    fn explain(&self, status: Option<ExitStatus>) -> String {
        let Self { host, program, .. } = self;
        match status.and_then(|status| status.code()) {
            Some(255) | None => format!("ssh could not connect to {host}"),
            Some(126 | 127) => format!(
                "`{program}` was not found on {host}, where a command run by ssh may have a short PATH; \
                 give its full path with --remote-command"
            ),
            Some(2) => format!("`{program}` on {host} is another version of mcpwarden; {}", self.remedy_for_version()),
            Some(_) => format!(
                "`{program}` reached no supervisor on {host}; start one there, or say how to reach it with \
                 --remote-command (such as 'sudo -u ACCOUNT mcpwarden') or --socket"
            ),
        }
    }
}

impl Tunnel {
    /// Awaits the far side's greeting, for as long as a person needs to log in, and says why if none come.
    pub async fn establish<T>(&mut self, greeting: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let outcome = match self.prompts {
            Prompts::Allowed => greeting.await,
            Prompts::Never => timeout(UNATTENDED_LOGIN_TIMEOUT, greeting).await.unwrap_or(Err(Error::Silent)),
        };
        if let Err(Error::Closed) = outcome {
            return Err(self.explain_exit().await);
        }
        self.echo_stderr.store(false, Ordering::Relaxed);
        outcome
    }

    async fn explain_exit(&mut self) -> Error {
        let status = timeout(EXIT_TIMEOUT, self.child.wait()).await.ok().and_then(Result::ok);
        let last_line = timeout(EXIT_TIMEOUT, &mut self.last_stderr).await.ok().and_then(Result::ok).flatten();
        match (self.prompts, last_line) {
            // With prompts, the user has already seen that line.
            (Prompts::Never, Some(line)) => Error::Other(line),
            _ => Error::Other(self.ssh.explain(status).into()),
        }
    }
}

/// Shows what a login has to say (a banner, a link to open, an error), cleaned, and keeps the last line.
async fn drain(stderr: ChildStderr, echo: Arc<AtomicBool>) -> Option<Text> {
    let (mut lines, mut last) = (Lines::new(stderr, MAX_STDERR_LINE_BYTES), None);
    while let Ok(line) = lines.next().await {
        let line = Text::from_bytes(line.trim_ascii_end());
        if echo.load(Ordering::Relaxed) {
            let _ = writeln!(io::stderr(), "{line}");
        }
        last = Some(line).filter(|line| !line.is_empty()).or(last);
    }
    last
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_never_an_option_or_shell_text() {
        for bad in ["", "-oProxyCommand=x", "me@-F", "ssh://-x", "a b", "a;b", "$(a)", "`a`", "a\nb"] {
            assert!(bad.parse::<Host>().is_err(), "{bad:?} was accepted");
        }
        for good in ["prod-1", "me@prod.example", "ssh://me@[::1]:2222", "fe80::1%eth0"] {
            assert!(good.parse::<Host>().is_ok(), "{good:?} was refused");
        }
    }
}
