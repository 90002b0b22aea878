//! Reaches another host's supervisor by running `mcpwarden bridge` there, through the system's `ssh`.

use std::io;

use tokio::process::Command;

use super::tunnel::Prompts;
use crate::config::SshDestination;
use crate::model::Text;

#[derive(Clone, Debug)]
pub struct Ssh {
    pub host: SshDestination,
    /// Shell words that run mcpwarden there, used as they are.
    pub program: String,
    /// Options for it, which we quote.
    pub arguments: Vec<String>,
    /// This is one of the config's hosts. Many are reached at once, so none may prompt or keep the others waiting.
    pub is_configured: bool,
}

impl Ssh {
    pub(super) fn command(&self, prompts: Prompts) -> io::Result<Command> {
        let words = self.arguments.iter().map(String::as_str).chain(["bridge"]);
        let remote = format!("{} {}", self.program, shlex::try_join(words).map_err(io::Error::other)?);
        let mut command = Command::new("ssh");
        // As scp does, set aside only what the user's config means for an interactive login.
        command.args(["-T", "-x", "-oRemoteCommand=none", "-oClearAllForwardings=yes", "-oPermitLocalCommand=no"]);
        if prompts == Prompts::Never {
            command.arg("-oBatchMode=yes");
        }
        command.args(["--", &self.host.to_string(), &remote]);
        Ok(command)
    }

    fn program_setting(&self) -> &'static str {
        if self.is_configured { "`remote_command`" } else { "--remote-command" }
    }

    pub(super) fn remedy_for_version(&self) -> String {
        let (host, setting) = (&self.host, self.program_setting());
        format!(
            "install the same release on both hosts, name it with {setting}, or run `ssh -t {host} mcpwarden attach`"
        )
    }

    /// Says why ssh ended before a greeting came. `last_words` is its last line, unless the user has seen that.
    pub(super) fn explain(&self, code: Option<i32>, last_words: Option<Text>) -> String {
        let Self { host, program, .. } = self;
        let setting = self.program_setting();
        match (code, last_words) {
            (Some(126 | 127), _) => format!(
                "`{program}` was not found on {host}, where a command run by ssh may have a short PATH; \
                 give its full path with {setting}"
            ),
            (Some(255), Some(words)) if words.contains("Permission denied") || words.contains("verification") => {
                format!("{words} No password or question can be answered here; make `ssh {host}` work without one")
            }
            (_, Some(words)) => words.to_string(),
            (Some(255) | None, None) => format!("ssh could not connect to {host}"),
            (Some(2), None) => {
                format!("`{program}` on {host} is another version of mcpwarden; {}", self.remedy_for_version())
            }
            (Some(_), None) => format!(
                "`{program}` reached no supervisor on {host}; start one there, or say how to reach it with \
                 {setting} (such as 'sudo -u ACCOUNT mcpwarden') or --socket"
            ),
        }
    }
}
