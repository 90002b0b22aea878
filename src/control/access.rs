//! Who a peer is, what it may ask and what it may see.

use std::sync::Arc;

use super::update::Update;
use crate::config;
use crate::model::Text;
use crate::snapshot::{Command, CommandError, Event, Query, Reply, Row};
use crate::sys::paths;

/// The account and group that the kernel reports for the other end of a socket.
#[derive(Clone, Copy, Debug)]
pub struct PeerIds {
    pub uid: u32,
    pub gid: u32,
}

impl PeerIds {
    /// The supervisor's own account is its owner, and so is root.
    pub fn is_owner(self) -> bool {
        self.uid == 0 || self.uid == rustix::process::geteuid().as_raw()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Role {
    Viewer,
    Operator,
    Owner,
}

#[derive(Clone, Debug)]
pub struct Peer {
    pub name: Text,
    pub role: Role,
    pub read_only: bool,
}

impl Peer {
    /// Reads the host's account database, which may block.
    pub fn identify(ids: PeerIds, groups: &config::Control) -> Result<Self, Text> {
        let name = paths::account(ids.uid);
        let within =
            |group: &Option<String>| group.as_ref().is_some_and(|group| paths::in_group(ids.uid, ids.gid, group));
        let role = if ids.is_owner() {
            Role::Owner
        } else if within(&groups.operators) {
            Role::Operator
        } else if within(&groups.viewers) {
            Role::Viewer
        } else {
            let remedy = "ask its owner to add you to the group that [control] names as operators or viewers";
            return Err(format!("{name} may not use this supervisor; {remedy}").into());
        };
        Ok(Self { name, role, read_only: role == Role::Viewer })
    }

    pub fn permit(&self, command: &Command) -> Result<(), CommandError> {
        let (least, what) = requirement(command);
        if self.role < least {
            Err(CommandError::failed(format!("{} may not do that: only {what}", self.name)))
        } else if self.read_only && !command.is_query() {
            Err(CommandError::failed("this attachment is read-only"))
        } else {
            Ok(())
        }
    }

    pub fn censor_update(&self, update: &mut Update) {
        if self.role == Role::Viewer {
            update.rows.iter_mut().map(Arc::make_mut).for_each(censor_row);
            update.events.iter_mut().map(Arc::make_mut).for_each(censor_event);
        }
    }

    pub fn censor_reply(&self, reply: &mut Reply) {
        if self.role != Role::Viewer {
            return;
        }
        reply.withhold_error_text();
        if let Reply::Events(events) = reply {
            events.iter_mut().for_each(censor_event);
        }
    }
}

fn requirement(command: &Command) -> (Role, &'static str) {
    match command {
        Command::Query(Query::Logs { .. }) => (Role::Operator, "operators may read servers' logs"),
        Command::Query(
            Query::Events(_) | Query::Detail { .. } | Query::Tools { .. } | Query::Calls | Query::Agents,
        ) => (Role::Viewer, "viewers may look"),
        Command::Server(_) => (Role::Operator, "operators may act on servers"),
        Command::Daemon(_) | Command::Check(_) => {
            (Role::Owner, "the supervisor's owner and root may stop, reload, upgrade or check it")
        }
    }
}

fn censor_row(row: &mut Row) {
    row.withhold_error_text();
    row.log_tail.clear();
    let tools = row.tool_breakers.iter_mut().map(|(_, breaker)| &mut breaker.cause);
    for cause in [&mut row.last_error, &mut row.breaker.cause].into_iter().chain(tools).flatten() {
        cause.stderr = None;
    }
}

fn censor_event(event: &mut Event) {
    event.withhold_error_text();
    event.message.stderr = None;
}
