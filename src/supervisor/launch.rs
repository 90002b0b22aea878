//! Turns a server's settings into a running process and a place to connect to.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use url::Url;

use super::log::Log;
use super::output::Output;
use crate::config::{self, Files, Place, Program, Remote, Resolved};
use crate::model::{Cause, Secrets};
use crate::process::{self, Exit, Processes, Spec, Tree};
use crate::snapshot::LogLine;
use crate::sys::blocking;
use crate::sys::http_client::Connector;
use crate::sys::paths::StateDir;
use crate::upstream::{self, Credentials, Link, LinkError, LinkErrorKind, Options, SavedSession, Sink, Target};

/// A process that has closed its stdout is usually about to exit, and its status is worth this wait.
const EXIT_WAIT: Duration = Duration::from_millis(250);
const FIRST_CONNECT_GAP: Duration = Duration::from_millis(20);
const LONGEST_CONNECT_GAP: Duration = Duration::from_millis(500);

/// A server whose variables are expanded and whose program has been found.
pub struct Prepared {
    spec: Option<Spec>,
    remote: Option<(Url, Credentials)>,
    /// Whoever starts the server keeps these for as long as it runs.
    pub secrets: Arc<Secrets>,
    pub files: Files,
}

pub enum Endpoint {
    Once(Target),
    /// A process of ours, which may not be listening yet. Each attempt to reach it gets `attempt_timeout`.
    Awaited {
        url: Url,
        credentials: Credentials,
        attempt_timeout: Duration,
    },
}

/// A process tree of ours, and its pipes that no link has.
pub struct Child {
    pub tree: Tree,
    /// We keep the stdin of a network server open, since many take its closing as the sign to exit.
    pub stdin: Mutex<Option<OwnedFd>>,
    pub outputs: Vec<Arc<Output>>,
    log: Arc<Log>,
    /// Lines up to this one are from earlier lives.
    log_start: u64,
    _readers: JoinSet<()>,
}

fn locate(Program { command, args, env, cwd }: Program, is_agents_path: bool) -> Result<Spec, String> {
    let path = env.get(std::ffi::OsStr::new("PATH")).map(|path| path.as_os_str());
    let program = process::locate(&command, path, cwd.as_deref()).map_err(|problem| match path {
        // The error is stored, and nothing of an agent's environment may be.
        Some(path) if is_agents_path => problem.replace(&format!("PATH ({})", path.display()), "its agent's PATH"),
        _ => problem,
    })?;
    Ok(Spec { program, args, env, cwd })
}

/// Any file that is among `files` is not read again.
pub async fn prepare(
    name: &str,
    settings: Arc<config::Server>,
    place: Place,
    files: Files,
    state_dir: &StateDir,
) -> Result<Prepared, String> {
    let oauth_file = upstream::oauth_file(&state_dir.credentials(), name);
    let work = move || {
        let Resolved { program, remote, secrets, files } = settings.launch.resolve_from(&place, files)?;
        let secrets = Arc::new(Secrets::new(secrets));
        let is_agents_path = settings.launch.agent_environment(&place).is_some();
        let reread_secrets = Mutex::<Secrets>::default();
        let reread = move || {
            let resolved = settings.launch.resolve(&place).ok()?;
            *reread_secrets.lock() = Secrets::new(resolved.secrets);
            Some(resolved.remote?.headers)
        };
        let with_credentials = |Remote { url, headers, connect }| {
            Connector::new(&url, connect)
                .map(|connector| (url, Credentials::new(headers, reread, oauth_file, connector)))
        };
        let remote = remote.map(with_credentials).transpose()?;
        Ok(Prepared {
            spec: program.map(|program| locate(program, is_agents_path)).transpose()?,
            remote,
            secrets,
            files,
        })
    };
    blocking::run(work).await
}

impl Prepared {
    pub async fn launch(self, processes: &Processes, log: Arc<Log>) -> Result<(Option<Child>, Endpoint), String> {
        let Some(spec) = &self.spec else { return Ok((None, self.into_endpoint(Duration::MAX)?)) };
        let (tree, pipes) = processes.spawn(spec).await.map_err(|error| error.to_string())?;
        let (child, endpoint) = if self.remote.is_some() {
            let child = Child::new(tree, Some(pipes.stdin), vec![pipes.stdout, pipes.stderr], log);
            (child, self.into_endpoint(Duration::MAX)?)
        } else {
            let target = Target::Stdio { stdin: pipes.stdin, stdout: pipes.stdout };
            (Child::new(tree, None, vec![pipes.stderr], log), Endpoint::Once(target))
        };
        Ok((Some(child), endpoint))
    }

    pub async fn end_saved_session(self, session: SavedSession) {
        if let Some((url, credentials)) = self.remote {
            Link::end_saved_session(url, credentials, session).await;
        }
    }

    pub fn into_endpoint(self, attempt_timeout: Duration) -> Result<Endpoint, String> {
        let (url, credentials) = self.remote.ok_or("it has no url to connect to")?;
        Ok(match self.spec {
            Some(_) => Endpoint::Awaited { url, credentials, attempt_timeout },
            None => Endpoint::Once(Target::Remote { url, credentials }),
        })
    }
}

impl Endpoint {
    pub fn is_stdio(&self) -> bool {
        matches!(self, Self::Once(Target::Stdio { .. }))
    }

    /// This may try for ever, so the caller must bound it.
    pub async fn open(self, options: Options, sink: Sink) -> Result<Link, LinkError> {
        use LinkErrorKind::{Away, Lost, ServerError, Unreachable};
        let (url, credentials, attempt_timeout) = match self {
            Self::Once(target) => return Link::open(target, options, sink).await,
            Self::Awaited { url, credentials, attempt_timeout } => (url, credentials, attempt_timeout),
        };
        let mut gap = FIRST_CONNECT_GAP;
        loop {
            let target = Target::Remote { url: url.clone(), credentials: credentials.clone() };
            match timeout(attempt_timeout, Link::open(target, options.clone(), sink.clone())).await {
                Ok(Err(LinkError { fault: Unreachable | Lost | ServerError | Away(_), .. })) | Err(_) => {}
                Ok(result) => return result,
            }
            sleep(gap).await;
            gap = (gap * 2).min(LONGEST_CONNECT_GAP);
        }
    }
}

impl Child {
    pub fn new(tree: Tree, stdin: Option<OwnedFd>, pipes: Vec<OwnedFd>, log: Arc<Log>) -> Self {
        let mut outputs = Vec::new();
        for pipe in pipes {
            match Output::new(pipe, log.clone()) {
                Ok(output) => outputs.push(Arc::new(output)),
                Err(error) => log.add_line(error.to_string().as_bytes()),
            }
        }
        let _readers = outputs.iter().map(|output| output.clone().drain()).collect();
        Self { tree, stdin: Mutex::new(stdin), outputs, log_start: log.newest(), log, _readers }
    }

    pub async fn exit_or(&self, otherwise: &str) -> String {
        self.exit_within_a_moment().await.map_or_else(|| otherwise.to_owned(), |exit| self.tree.describe(exit))
    }

    pub async fn exit_within_a_moment(&self) -> Option<Exit> {
        timeout(EXIT_WAIT, self.tree.exited()).await.ok()
    }

    /// Gives a cause together with the end of what this process wrote to its log.
    pub fn cause_with_stderr(&self, cause: &str) -> Cause {
        self.outputs.iter().for_each(|output| output.catch_up());
        Cause { summary: cause.into(), stderr: self.log.last_lines(self.log_start).map(Into::into) }
    }

    /// Gives the end of what this process wrote to its log.
    pub fn own_lines(&self, limit: usize) -> Vec<LogLine> {
        self.log.tail(self.log_start, limit)
    }

    /// The caller has closed its link, and so the stdin of a stdio server.
    pub async fn end(&self, grace: Duration) {
        let was_network_server = self.stdin.lock().take().is_some();
        if was_network_server {
            // It is not bound to watch its stdin, so waiting on that alone would be time lost.
            self.tree.terminate(grace).await;
        } else {
            self.tree.end(grace).await;
        }
        self.outputs.iter().for_each(|output| output.catch_up());
    }
}
