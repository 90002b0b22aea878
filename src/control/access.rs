//! Who a peer is, what it may ask and what it may see.

use std::sync::Arc;

use super::update::Update;
use crate::config;
use crate::model::Text;
use crate::snapshot::{Command, CommandError, Event, HistoryQuery, HistoryReply, Query, Reply, Row};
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
        match reply {
            Reply::Events(events) => events.iter_mut().for_each(censor_event),
            Reply::History(reply) => censor_past(reply),
            _ => {}
        }
    }
}

fn requirement(command: &Command) -> (Role, &'static str) {
    match command {
        Command::Query(Query::History(HistoryQuery::Export { .. })) => {
            (Role::Operator, "operators may write a replay file, since it holds servers' logs")
        }
        Command::Query(Query::Logs { .. }) => (Role::Operator, "operators may read servers' logs"),
        Command::Query(
            Query::Events(_)
            | Query::History(_)
            | Query::Detail { .. }
            | Query::Tools { .. }
            | Query::Calls
            | Query::Agents,
        ) => (Role::Viewer, "viewers may look"),
        Command::Server(_) => (Role::Operator, "operators may act on servers"),
        Command::Alerts(_) => (Role::Operator, "operators may send a test alert"),
        Command::Daemon(_) | Command::Check(_) => {
            (Role::Owner, "the supervisor's owner and root may stop, reload, upgrade or check it")
        }
    }
}

/// A viewer sees no more of the past than of the present.
fn censor_past(reply: &mut HistoryReply) {
    match reply {
        HistoryReply::Frame(None) => {}
        HistoryReply::Frame(Some(frame)) => {
            frame.snapshot.servers.iter_mut().map(Arc::make_mut).for_each(censor_row);
            frame.snapshot.events.iter_mut().map(Arc::make_mut).for_each(censor_event);
        }
        HistoryReply::Calls(page) => page.calls.iter_mut().for_each(|call| call.sentence = None),
        HistoryReply::Incidents(incidents) => incidents.iter_mut().for_each(|incident| incident.cause.stderr = None),
        HistoryReply::Timeline(timeline) => {
            timeline.incident.cause.stderr = None;
            timeline.stderr.clear();
            timeline.first_failure.iter_mut().for_each(|call| call.sentence = None);
            timeline.changes.iter_mut().chain(&mut timeline.events).for_each(censor_event);
        }
        HistoryReply::Export(piece) => piece.lines.clear(),
        HistoryReply::Totals(_) | HistoryReply::Uptime(_) | HistoryReply::Chart(_) => {}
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::snapshot::Snapshot;

    fn peer(role: Role) -> Peer {
        Peer { name: "someone".into(), role, read_only: true }
    }

    #[test]
    fn a_viewer_sees_no_stderr_and_no_errors_words_in_the_past() {
        let (at, cause) = ("2026-03-01T12:00:00Z", "it exited; stderr: pelican");
        let (line, took) = (json!({"seq": 1, "at": at, "text": "pelican"}), json!({"secs": 0, "nanos": 0}));
        let event = json!({"seq": 1, "at": at, "kind": "exited", "message": cause, "error": "pelican"});
        let call = json!({
            "seq": 1, "id": 1, "at": at, "agent": "a", "method": "m", "outcome": "failed", "delivered": true,
            "waited": took, "took": took, "sentence": "pelican", "error": "pelican",
        });
        let incident =
            json!({"id": 1, "from": at, "servers": [], "cause": cause, "planned": false, "calls": 0, "agents": []});
        let mut snapshot = json!(Snapshot { servers: vec![Arc::default()], ..Snapshot::default() });
        snapshot["events"] = json!([event]);
        for (field, value) in
            [("log_tail", json!([line])), ("last_error", json!(cause)), ("error_text", json!("pelican"))]
        {
            snapshot["servers"][0][field] = value;
        }
        for reply in [
            json!({"frame": {"snapshot": snapshot}}),
            json!({"calls": {"calls": [call], "counted_only": 0, "last_seq": 1}}),
            json!({"incidents": [incident]}),
            json!({"timeline": {
                "incident": incident, "changes": [event], "versions": [], "events": [event], "events_left_out": 0,
                "first_failure": call, "stderr": [[{"server": "db"}, [line]]], "was_cut_short": false,
            }}),
        ] {
            let is_seen_by = |role| {
                let mut reply = Reply::History(serde_json::from_value(reply.clone()).unwrap());
                peer(role).censor_reply(&mut reply);
                json!(reply).to_string().contains("pelican")
            };
            assert_eq!([Role::Viewer, Role::Operator].map(is_seen_by), [false, true], "{reply}");
        }
        let export = HistoryQuery::Export { since: Default::default(), until: Default::default(), cursor: None }.into();
        assert_eq!([Role::Viewer, Role::Operator].map(|role| peer(role).permit(&export).is_ok()), [false, true]);
    }
}
