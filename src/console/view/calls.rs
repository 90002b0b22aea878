//! Draws the calls in flight, the finished ones under them, and the story of one. None has arguments or results.

use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::Line;

use super::figures::{self, age, countdown, or_dash};
use super::list::{self, why_no_records};
use super::pane::{Canvas, StyledSpan, list_title, scrolled, span, take_top, why_empty, wrap};
use super::table::Align::{Left, Rest, Right};
use super::table::{Column, column};
use crate::console::app::App;
use crate::console::hosts::On;
use crate::console::theme::{BAD, BOLD, DELIBERATE, FAINT, GOOD, KEY, PLAIN, WARN};
use crate::model::Outcome;
use crate::model::units::count;
use crate::snapshot::{CallView, PastCall};

/// The pane of calls in flight keeps this many rows, so that the one below does not jump as calls come and go.
const MIN_ROWS_IN_FLIGHT: usize = 4;

const IN_FLIGHT: &[Column<CallView>] = &[
    column("ID", 8, Right, 4, |call, _| span(call.id.to_string(), FAINT)),
    column("SERVER", 13, Left, 0, |call, _| span(figures::short_name(&call.instance), BOLD)),
    column("AGENT", 14, Left, 1, |call, _| span(call.agent.to_string(), PLAIN)),
    column("STAGE", 7, Left, 2, |call, _| {
        span(call.stage.as_str(), if &*call.stage == "running" { GOOD } else { WARN })
    }),
    column("AGE", 4, Right, 0, |call, host| span(age(host.now - call.began), PLAIN)),
    column("TIMEOUT", 7, Right, 3, |call, host| or_dash(call.deadline.map(|at| countdown(at - host.now)))),
    column("TOOL", 14, Rest, 0, |call, _| span(call.label().as_str(), PLAIN)),
];

const FINISHED: &[Column<PastCall>] = &[
    column("ENDED", 8, Left, 0, |call, host| span(figures::time_or_day(call.at, host), FAINT)),
    column("SERVER", 13, Left, 0, |call, _| match &call.instance {
        Some(key) => span(figures::short_name(key), BOLD),
        None => or_dash(None),
    }),
    column("AGENT", 14, Left, 2, |call, _| span(call.agent.to_string(), PLAIN)),
    column("TOOL", 14, Left, 1, |call, _| span(call.label().as_str(), PLAIN)),
    column("ID", 16, Right, 5, |call, _| span(call.id.to_string(), FAINT)),
    column("WAITED", 6, Right, 4, |call, _| match call.waited.as_millis() {
        0 => span("0", FAINT),
        _ => span(figures::latency(call.waited), PLAIN),
    }),
    column("TOOK", 5, Right, 3, |call, _| or_dash(call.delivered.then(|| figures::latency(call.took)))),
    column("OUTCOME", 21, Rest, 0, |call, _| outcome(call)),
];

fn outcome(call: &PastCall) -> StyledSpan {
    let words = call.error.as_ref().map(|error| error.for_operator().to_string());
    let reason = call.reason.filter(|_| call.outcome != Outcome::Cancelled).map(|reason| reason.to_string());
    let text = match reason.or(words) {
        Some(why) => format!("{}: {why}", call.outcome),
        None => call.outcome.to_string(),
    };
    span(text, colour(call.outcome))
}

fn colour(outcome: Outcome) -> Style {
    match outcome {
        Outcome::Ok => GOOD,
        Outcome::Error => WARN,
        Outcome::Failed | Outcome::Refused => BAD,
        Outcome::Cancelled => DELIBERATE,
    }
}

pub fn draw(app: &App, canvas: &mut Canvas, mut area: Rect) {
    let in_flight = app.view_data.listed_calls(&app.hosts);
    let selected = app.view_data.selected(&app.hosts);
    // Calls in flight are not recorded, and none of them has failed yet.
    if app.hosts.past.is_none() && !app.view_data.subject.is_failed_only {
        let height = usize::from(area.height);
        let wanted = (in_flight.len() + 1).max(MIN_ROWS_IN_FLIGHT).max(height / 6) + canvas.frame_rows();
        draw_in_flight(app, &in_flight, selected, canvas, take_top(&mut area, wanted.min(height / 2)));
    }
    draw_finished(app, selected.checked_sub(in_flight.len()), canvas, area);
}

fn draw_in_flight(app: &App, calls: &[&On<CallView>], selected: usize, canvas: &mut Canvas, area: Rect) {
    let load = app.calls_in_flight();
    let mut title = list_title(app, format!("Calls in flight {}", load.in_flight));
    title.extend((load.waiting > 0).then(|| span(format!("{} waiting", load.waiting), WARN)));
    let is_partial = calls.len() < app.view_data.calls.len();
    title.extend(is_partial.then(|| span(format!("{} listed", calls.len()), KEY)));
    let order = if app.hosts.are_named() { "by host, oldest first" } else { "oldest first" };
    let inner = canvas.pane(area, FAINT, title, vec![span(order, FAINT)]);
    if calls.is_empty() {
        let nothing = if is_partial { "None of them is of this kind." } else { "No call is in flight." };
        return canvas.empty(inner, &why_empty(app, nothing));
    }
    list::draw(app, canvas, inner, IN_FLIGHT, calls, (selected < calls.len()).then_some(selected));
}

fn draw_finished(app: &App, selected: Option<usize>, canvas: &mut Canvas, area: Rect) {
    let (data, records) = (&app.view_data, &app.view_data.records);
    let calls = data.listed_finished_calls(&app.hosts);
    let is_failed_only = data.subject.is_failed_only;
    let name = if is_failed_only { "Failed calls" } else { "Finished calls" };
    let more = if records.has_oldest_call() { "" } else { "+" };
    let facts = [
        records.warning().map(|_| span("the newest are not stored yet", WARN)),
        (data.is_on_finished_call() && app.hosts.past.is_none()).then(|| span("paused, g follows", WARN)),
        Some(records.counted_only()).filter(|n| *n > 0).map(|n| span(format!("{n} more only counted"), WARN)),
        (!more.is_empty() && !data.filter.without_names().matcher().matches_all())
            .then(|| span(format!("of the newest {}", count(records.calls.len(), "call")), FAINT)),
        Some(span("newest first", FAINT)),
    ];
    let title = list_title(app, list::counted(app, name, format!("{}{more}", calls.len())));
    let inner = canvas.pane(area, FAINT, title, facts.into_iter().flatten().collect());
    if calls.is_empty() {
        let nothing = if is_failed_only { "No call on record has failed." } else { "No finished call is on record." };
        return canvas.empty(inner, &why_no_records(app, nothing));
    }
    list::draw(app, canvas, inner, FINISHED, &calls, selected);
}

pub fn story(app: &App, canvas: &mut Canvas, area: Rect) {
    let subject = &app.view_data.subject;
    let Some(call) = &subject.call else { return };
    let inner = canvas.inner(area);
    let sentences = call.story().into_iter().map(|sentence| (sentence, PLAIN));
    let hint = ("enter rewinds to the moment when it ended, to show the state of its server.".to_owned(), FAINT);
    let mut page = Vec::new();
    for (sentence, style) in sentences.chain([hint]) {
        page.extend(wrap(&sentence, usize::from(inner.width).min(120)).map(|line| Line::from(span(line, style))));
        page.push(Line::default());
    }
    page.pop();
    let (shown, more) = scrolled(app, page, inner.height.into());
    let host = &app.hosts[subject.host.unwrap_or_default()];
    let mut title = vec![span(format!("Call {}", call.id), BOLD), span(call.outcome.to_string(), colour(call.outcome))];
    title.extend(host.name.as_ref().map(|name| span(format!("on {name}"), FAINT)));
    canvas.pane(area, FAINT, title, more.into_iter().collect());
    canvas.lines(inner, shown);
}
