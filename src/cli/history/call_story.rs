//! Runs `calls ID`, which says what happened to one call, and what state its server was in.

use chrono::TimeDelta;

use super::{Source, calls};
use crate::cli::output::{self, Format};
use crate::cli::{Context, status, wrong_reply};
use crate::model::{InstanceKey, Outcome};
use crate::snapshot::{
    CommandError, Health, HistoryQuery, HistoryReply, Incident, PastCall, Period, Query, Reply, Row, Seek, Snapshot,
};

/// Trouble is recorded with the next snapshot, which may be this long after a call that it refused.
const RECORDING_DELAY: TimeDelta = TimeDelta::milliseconds(1100);

pub async fn run(id: u64, format: Format, context: &Context) -> anyhow::Result<()> {
    let mut source = Source::open(context).await?;
    let HistoryReply::Calls(mut page) = source.history(HistoryQuery::Call { id }).await? else {
        return Err(wrong_reply());
    };
    let Some(call) = page.calls.pop() else {
        let is_in_flight =
            matches!(source.ask(Query::Calls).await, Ok(Reply::Calls(calls)) if calls.iter().any(|call| call.id == id));
        let why = match page.warning {
            _ if is_in_flight => "it is still in flight, and gets another id when it ends".into(),
            Some(warning) => warning,
            None => "it may be older than the history, or have come in a flood and only been counted".into(),
        };
        anyhow::bail!(CommandError::failed(format!("no finished call has the id {id}; {why}")));
    };
    if format.json {
        return output::json(&calls::as_json(&call));
    }
    output::lines(call.story())?;
    let Some(key) = &call.instance else { return Ok(()) };
    output::lines(describe_server(&call, key, &mut source).await?)?;
    if let Some(incident) = incident_of(&call, key, &mut source).await? {
        output::line(format_args!(
            "\nThat was in incident {0}; `mcpwarden incidents {0}` has its timeline.",
            incident.id
        ))?;
    }
    Ok(())
}

fn row_of<'a>(snapshot: &'a Snapshot, key: &InstanceKey) -> Option<&'a Row> {
    let rows = || snapshot.servers.iter().map(AsRef::<Row>::as_ref);
    rows().find(|row| row.key == *key).or_else(|| rows().find(|row| row.key.covers(key)))
}

async fn describe_server(call: &PastCall, key: &InstanceKey, source: &mut Source) -> anyhow::Result<Vec<String>> {
    let health = |snapshot: &Option<Snapshot>| snapshot.as_ref().and_then(|it| row_of(it, key)).map(Row::health);
    let mut snapshot = source.seek(Seek::At(call.at)).await?;
    let mut when = "When the call ended";
    if matches!(call.outcome, Outcome::Failed | Outcome::Refused) && health(&snapshot) != Some(Health::Blocked) {
        let next = source.seek(Seek::ChangeAfter(call.at)).await?.filter(|next| next.wall - call.at <= RECORDING_DELAY);
        if health(&next) > health(&snapshot) {
            (snapshot, when) = (next, "A moment after the call ended");
        }
    }
    let Some((snapshot, row)) = snapshot.as_ref().and_then(|snapshot| Some((snapshot, row_of(snapshot, key)?))) else {
        return Ok(vec![String::new(), format!("The state of {key} at that time was not recorded.")]);
    };
    Ok([String::new(), format!("{when}:")].into_iter().chain(status::describe_instance(row, snapshot)).collect())
}

async fn incident_of(call: &PastCall, key: &InstanceKey, source: &mut Source) -> anyhow::Result<Option<Incident>> {
    if call.outcome == Outcome::Ok {
        return Ok(None);
    }
    let period = Period { since: Some(call.at), until: Some(call.at + RECORDING_DELAY) };
    match source.history(HistoryQuery::Incidents { period, server: Some(key.server.clone()), limit: 1 }).await? {
        HistoryReply::Incidents(mut incidents) => Ok(incidents.pop()),
        _ => Err(wrong_reply()),
    }
}
