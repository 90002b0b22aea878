//! Decides who may use the agents' socket, and reads their hello.

use std::sync::Arc;

use tokio::net::unix::UCred;

use crate::gateway::Shared;
use crate::gateway::hello::{Hello, VERSION, Welcome};
use crate::model::ServerName;
use crate::relay::{Peer, PeerInfo, PeerKind};
use crate::sys::{blocking, paths};
use crate::wire::{Frame, json};

/// Our own account and root may always connect, and others if they are in the group `users`.
pub async fn authorise(caller: UCred, users: Option<String>) -> Result<(), String> {
    if is_owner(caller) || caller.uid() == 0 {
        return Ok(());
    }
    let check_group = move || match users {
        Some(group) if paths::in_group(caller.uid(), caller.gid(), &group) => Ok(()),
        Some(group) => Err(format!("{} may not connect: join the group {group}", paths::account(caller.uid()))),
        None => Err("this supervisor serves only its own account; its owner can set [gateway] users".into()),
    };
    blocking::run(check_group).await
}

fn is_owner(caller: UCred) -> bool {
    caller.uid() == rustix::process::geteuid().as_raw()
}

pub fn greet(frame: Frame, caller: UCred, shared: &Shared) -> Result<Peer, Welcome> {
    let not_a_hello = || Welcome::refusing("this socket is for `mcpwarden connect`, which opens with a hello".into());
    let Frame::Whole(line) = frame else { return Err(not_a_hello()) };
    let version: u32 = json::member(&line, "mcpwarden").and_then(json::integer).ok_or_else(not_a_hello)?;
    if version != VERSION {
        return Err(Welcome::refusing(format!(
            "`connect` speaks version {version} and the supervisor version {VERSION}; \
             use the supervisor's own binary, or run `mcpwarden upgrade`"
        )));
    }
    let hello: Hello = serde_json::from_slice(&line).map_err(|_| not_a_hello())?;
    let hello = if is_owner(caller) { hello } else { without_owners_choices(hello) };
    let info = PeerInfo {
        server: hello.server.map(ServerName::new),
        name: hello.name,
        workspace: hello.workspace,
        folder: hello.folder,
        names_workspace: hello.names_workspace,
        environment: hello.environment.map(Arc::new),
        kind: PeerKind::Connect,
    };
    log::debug!("uid {} connects as agent {:?} to server {:?}", caller.uid(), info.name, info.server);
    shared.relay.peer(info).map_err(|rejection| Welcome { misuse: true, ..Welcome::refusing(rejection.message) })
}

/// Servers run under our account, so another account may not choose their folder or their environment, and its
/// workspace is checked like any other.
fn without_owners_choices(hello: Hello) -> Hello {
    Hello { folder: None, names_workspace: false, environment: None, ..hello }
}
