//! Ends the connections whose access a reload has taken away.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::net::unix::UCred;
use tokio::sync::watch;
use tokio::task::AbortHandle;

use super::Shared;
use super::connections::Phase;
use super::socket::authorise;
use crate::config::{self, Config};
use crate::model::units::count;
use crate::snapshot::{Event, EventKind};
use crate::sys::task;

/// Says by what right a connection was let in.
#[derive(Clone, Copy)]
pub enum Caller {
    Account(UCred),
    /// `exposed` is set if it came in on an address that other hosts can reach.
    Http {
        exposed: bool,
    },
}

/// A reload that comes before the task has first run is noticed too.
pub fn start(shared: &Arc<Shared>) -> AbortHandle {
    let (shared, config, configs) = (shared.clone(), shared.supervisor.config(), shared.supervisor.reconfigured());
    task::keep_running(move || follow_reloads(shared.clone(), config.clone(), configs.clone()))
}

/// Groups are looked up again at every reload, since their members may have changed while the config has not.
async fn follow_reloads(shared: Arc<Shared>, mut old: Arc<Config>, mut configs: watch::Receiver<Arc<Config>>) {
    while configs.changed().await.is_ok() {
        let new = configs.borrow_and_update().clone();
        let ended = end_http(&shared, &old.gateway, &new.gateway) + end_accounts(&shared, &new.gateway).await;
        if ended > 0 {
            let message = format!("closed {} of agents whose access the reload took away", count(ended, "connection"));
            shared.supervisor.record(Event::new(EventKind::Warning, message));
        }
        old = new;
    }
}

fn end_http(shared: &Shared, old: &config::Gateway, new: &config::Gateway) -> usize {
    let has_new_token = new.token.is_some() && new.token != old.token;
    let is_exposed = new.listen.is_some_and(|address| !address.ip().to_canonical().is_loopback());
    shared.connections.close_if(|caller, phase| match caller {
        Caller::Account(_) => false,
        Caller::Http { exposed } if new.listen.is_none() || exposed && !is_exposed => true,
        // Between requests a connection holds no right, and its next request is told that the token is wrong.
        Caller::Http { .. } => has_new_token && matches!(phase, Phase::Receiving | Phase::Answering | Phase::Listening),
    })
}

async fn end_accounts(shared: &Shared, new: &config::Gateway) -> usize {
    // Other accounts can reach no socket but the one that the config names.
    let users = if new.socket.is_some() { new.users.clone() } else { None };
    let ids = |account: UCred| (account.uid(), account.gid());
    let mut is_allowed = HashMap::new();
    for caller in shared.connections.callers() {
        if let Caller::Account(account) = caller
            && !is_allowed.contains_key(&ids(account))
        {
            is_allowed.insert(ids(account), authorise(account, users.clone()).await.is_ok());
        }
    }
    shared.connections.close_if(
        |caller, _| matches!(caller, Caller::Account(account) if is_allowed.get(&ids(account)) == Some(&false)),
    )
}
