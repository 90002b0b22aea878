//! Runs `login`, which logs in to a hosted server with OAuth. The browser may be on any machine.

use std::io::BufRead;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use tokio::sync::mpsc;
use url::Url;

use super::{Context, output};
use crate::config::{self, Place};
use crate::model::{InstanceKey, Secrets, Text, units};
use crate::snapshot::{CommandError, ServerCommand};
use crate::sys::http_client::Connector;
use crate::sys::runtime::block_on;
use crate::upstream::oauth::{Client, Login, LoginOptions, RedirectListener, log_in_as_client, oauth_file};

const CONSENT_TIMEOUT: Duration = Duration::from_secs(15 * 60);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A server that has a url
    name: String,

    /// A client that you registered with the issuer, or the URL of its metadata document
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,

    /// A file that holds that client's secret, if it has one
    #[arg(long, value_name = "FILE", requires = "client_id")]
    client_secret_file: Option<PathBuf>,

    /// Where the issuer sends the browser afterwards [default: a free port of 127.0.0.1]
    #[arg(long, value_name = "URL")]
    redirect_uri: Option<Url>,

    /// A scope to ask for, beside those that the server names; may be repeated
    #[arg(long = "scope", value_name = "SCOPE")]
    scopes: Vec<String>,

    /// Log in as that client itself, with no user and no browser
    #[arg(long, requires = "client_secret_file", conflicts_with_all = ["redirect_uri", "assume_pkce"])]
    client_credentials: bool,

    /// Go on with an issuer that checks PKCE but does not list it
    #[arg(long)]
    assume_pkce: bool,
}

pub fn run(args: Args, context: &Context) -> anyhow::Result<()> {
    let (url, connector) = find_server(&args.name, context)?;
    let state = context.state()?;
    state.create()?;
    let name = args.name.clone();
    let file = oauth_file(&state.credentials(), &name);
    block_on(async {
        // These errors may quote the issuer, so they are cleaned before they are shown.
        log_in(args, url, connector, file).await.map_err(|error| anyhow!(Text::new(format!("{error:#}"))))?;
        output::note(format_args!("Logged in to {name}."));
        probe_server(&name, context).await;
        Ok(())
    })
}

fn find_server(name: &str, context: &Context) -> anyhow::Result<(Url, Connector)> {
    let config = config::inspect(&context.config_path()?)?;
    let misuse = |problem: &str| CommandError::misuse(format_args!("cannot log in to {name}: {problem}"));
    let server = config.servers.get(name).ok_or_else(|| misuse("the config has no such server"))?;
    if server.launch.headers.keys().any(|header| header.eq_ignore_ascii_case("authorization")) {
        Err(misuse("its config sets an Authorization header, which would be sent instead; remove that first"))?;
    }
    // The headers are left out, since a login sends none and their variables may be set only for the supervisor.
    let launch = config::Launch { headers: Default::default(), ..server.launch.clone() };
    let resolved = launch.resolve(&Place::default()).map_err(|problem| misuse(&problem))?;
    // These secrets must stay redacted until this command exits.
    std::mem::forget(Secrets::new(&resolved.secrets));
    let remote =
        resolved.remote.ok_or_else(|| misuse("it has no url; a stdio server takes its credentials from env"))?;
    let connector = Connector::new(&remote.url, remote.connect).map_err(|problem| misuse(&problem))?;
    Ok((remote.url, connector))
}

async fn log_in(args: Args, url: Url, connector: Connector, file: PathBuf) -> anyhow::Result<()> {
    let secret = args.client_secret_file.map(read_secret).transpose()?;
    let client = args.client_id.map(|id| Client::by_hand(id, secret));
    let options = LoginOptions { url, connector, file, client, scopes: args.scopes, assume_pkce: args.assume_pkce };
    if args.client_credentials { log_in_as_client(options).await } else { ask_user(options, args.redirect_uri).await }
}

async fn ask_user(mut options: LoginOptions, redirect_uri: Option<Url>) -> anyhow::Result<()> {
    let remembered = || match options.client {
        Some(_) => None,
        None => Login::remembered_redirect(&options.url, options.file.clone()),
    };
    let listener = RedirectListener::bind(redirect_uri.or_else(remembered)).await?;
    if let Some(client) = &mut options.client {
        client.fixed_redirect = Some(listener.uri.clone());
    }
    let login = Login::begin(options, listener.uri.clone()).await?;

    output::note("Open this address in a browser, on any machine:\n");
    output::line(&login.authorization_url)?;
    output::note("\nIf the browser ends on a page that does not load, paste that page's address here.");
    let answer = tokio::select! {
        caught = listener.catch(&login) => caught?,
        Some(pasted) = pasted_answer(&login) => pasted,
        () = tokio::time::sleep(CONSENT_TIMEOUT) => {
            anyhow::bail!("no answer came in {}; run login again", units::duration(CONSENT_TIMEOUT))
        }
    };
    login.finish(&answer).await
}

fn read_secret(path: PathBuf) -> anyhow::Result<String> {
    let text = std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    std::mem::forget(Secrets::new([&text]));
    Ok(text.trim().to_owned())
}

/// Waits for the user to paste the redirect's address. It returns `None` at the end of stdin, after which only the
/// redirect itself can answer.
async fn pasted_answer(login: &Login) -> Option<Url> {
    let (sender, mut lines) = mpsc::channel(1);
    std::thread::spawn(move || {
        std::io::stdin().lock().lines().map_while(Result::ok).try_for_each(|line| sender.blocking_send(line))
    });
    loop {
        let line = lines.recv().await?;
        match Url::parse(line.trim()) {
            Ok(url) if url != login.authorization_url && login.is_answered_by(&url) => return Some(url),
            _ if line.trim().is_empty() => {}
            _ => output::note("That is not this login's answer. Paste the whole address on which the browser ended."),
        }
    }
}

/// Asks a running supervisor to probe the server, so that it uses the new token now rather than at its next attempt.
async fn probe_server(name: &str, context: &Context) {
    let Ok(Some(mut supervisor)) = context.running().await else { return };
    let target = InstanceKey { server: name.into(), scope: None };
    if let Err(failure) = supervisor.ask(ServerCommand::Probe { target }).await {
        output::note(format_args!("The supervisor could not probe it: {failure}"));
    }
}
