//! Who a peer is, what it may ask and what it may see.

use std::sync::Arc;

use super::update::Update;
use crate::snapshot::{Command, Event, Failure, Reply, Row, STDERR_MARK, Text};
use crate::{config, paths};

/// As the kernel reports them for the other end of a socket.
#[derive(Clone, Copy, Debug)]
pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
}

impl Credentials {
    /// The supervisor's own account, or root.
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
    pub fn identify(credentials: Credentials, groups: &config::Control) -> Result<Self, Text> {
        let name = paths::account(credentials.uid);
        let within = |group: &Option<String>| {
            group.as_ref().is_some_and(|group| paths::in_group(credentials.uid, credentials.gid, group))
        };
        let role = if credentials.is_owner() {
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

    pub fn permit(&self, command: &Command) -> Result<(), Failure> {
        let (least, what) = requirement(command);
        if self.role < least {
            Err(Failure::failed(format!("{} may not do that: only {what}", self.name)))
        } else if self.read_only && !is_query(command) {
            Err(Failure::failed("this attachment is read-only"))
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
        if let (Role::Viewer, Reply::Events(events)) = (self.role, reply) {
            events.iter_mut().for_each(censor_event);
        }
    }
}

/// Whether a command changes nothing.
pub fn is_query(command: &Command) -> bool {
    use Command::*;
    matches!(command, Logs { .. } | Events(_) | Detail { .. } | Calls | Agents)
}

fn requirement(command: &Command) -> (Role, &'static str) {
    use Command::*;
    match command {
        Events(_) | Detail { .. } | Calls | Agents => (Role::Viewer, "viewers may look"),
        Logs { .. } => (Role::Operator, "operators may read servers' logs"),
        Probe { .. } | Trip { .. } | Reset { .. } | Evict { .. } | Restart { .. } | Drain { .. } | Cancel { .. } => {
            (Role::Operator, "operators may act on servers")
        }
        Reload | Stop | Upgrade { .. } | Check { .. } => {
            (Role::Owner, "the supervisor's owner and root may stop, reload, upgrade or check it")
        }
    }
}

fn censor_row(row: &mut Row) {
    row.log_tail.clear();
    let tools = row.tool_breakers.iter_mut().map(|(_, breaker)| &mut breaker.cause);
    let sentences = [&mut row.last_error, &mut row.cause, &mut row.breaker.cause].into_iter().chain(tools);
    sentences.flatten().for_each(cut_stderr);
}

fn censor_event(event: &mut Event) {
    cut_stderr(&mut event.message);
    event.reason.iter_mut().for_each(cut_stderr);
}

fn cut_stderr(sentence: &mut Text) {
    if let Some((ours, _)) = sentence.split_once(STDERR_MARK) {
        *sentence = Text::new(ours);
    }
}
