mod damping;
mod formats;

use std::sync::Arc;

use crate::model::InstanceKey;
use crate::snapshot::{Event, EventKind};

/// Makes an event from a line such as `db at_risk errors lookup`: a server, a kind, a reason and a tool.
fn event(line: &str) -> Arc<Event> {
    let words: Vec<_> = line.split(' ').collect();
    let event = Event::about(&InstanceKey::shared(words[0]), EventKind::from_word(words[1]).unwrap(), "why");
    let reason = words.get(2).filter(|word| **word != "-").map(|word| (*word).into());
    Arc::new(Event { tool: words.get(3).map(|word| (*word).into()), ..event.because(reason) })
}
