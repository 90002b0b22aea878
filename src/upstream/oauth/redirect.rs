//! Catches the browser when the issuer sends it back to this host.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Context;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http::{Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use url::Url;

use super::Login;
use crate::sys::http_client;

/// Browsers open connections that they never use, so several are served at once, each only briefly.
const MAX_CONNECTIONS: usize = 16;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);

pub struct RedirectListener {
    pub uri: Url,
    /// There is no listener for a redirect to another host, whose URL the user must paste.
    listener: Option<TcpListener>,
}

impl RedirectListener {
    /// Listens at the registered redirect, or else on any free loopback port.
    pub async fn bind(registered: Option<Url>) -> anyhow::Result<Self> {
        let Some(uri) = registered else {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen on loopback")?;
            let uri = format!("http://{}/callback", listener.local_addr()?).parse()?;
            return Ok(Self { uri, listener: Some(listener) });
        };
        if uri.scheme() != "http" || !http_client::is_loopback(&uri) {
            return Ok(Self { uri, listener: None });
        }
        let listener = TcpListener::bind(&*uri.socket_addrs(|| None)?).await;
        let listener = listener.with_context(|| format!("cannot listen at {uri}; free it, or pass --redirect-uri"))?;
        Ok(Self { uri, listener: Some(listener) })
    }

    /// Waits for the first request that answers this login. One from any other page or program changes nothing.
    pub async fn catch(&self, login: &Login) -> std::io::Result<Url> {
        let Some(listener) = &self.listener else { return std::future::pending().await };
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => connections.push(self.serve(accepted?.0, login)),
                Some(served) = connections.next() => if let Some(answer) = served {
                    return Ok(answer);
                },
            }
        }
    }

    async fn serve(&self, stream: TcpStream, login: &Login) -> Option<Url> {
        let answer = Mutex::new(None);
        let respond = service_fn(|request: http::Request<_>| {
            let mut visited = self.uri.clone();
            visited.set_query(request.uri().query());
            let mut response = Response::new("You can close this page and return to the terminal.\n".to_owned());
            if login.is_answered_by(&visited) {
                *answer.lock() = Some(visited);
            } else {
                *response.body_mut() = "This is not the login that mcpwarden is waiting for.\n".to_owned();
                *response.status_mut() = StatusCode::BAD_REQUEST;
            }
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), respond);
        let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
        answer.into_inner()
    }
}
