//! Drops the words of servers' errors from all that can hold them, for viewers, reports and recordings.

use std::sync::Arc;

use super::{Event, Reply, Row, Snapshot};

impl Row {
    pub fn withhold_error_text(&mut self) {
        self.error_text = None;
        self.symptoms.iter_mut().for_each(|symptom| symptom.error = None);
    }
}

impl Event {
    pub fn withhold_error_text(&mut self) {
        self.error = None;
    }
}

impl Snapshot {
    pub fn withhold_error_text(&mut self) {
        self.servers.iter_mut().map(Arc::make_mut).for_each(Row::withhold_error_text);
        self.events.iter_mut().map(Arc::make_mut).for_each(Event::withhold_error_text);
    }
}

impl Reply {
    /// This names every variant, so that a new reply does not compile until it is known what it holds.
    pub fn withhold_error_text(&mut self) {
        match self {
            Self::Events(events) => events.iter_mut().for_each(Event::withhold_error_text),
            Self::Agents(agents) => {
                agents.iter_mut().flat_map(|agent| &mut agent.symptoms).for_each(|own| own.symptom.error = None);
            }
            Self::Tools(tools) => tools.iter_mut().for_each(|tool| tool.view.error_text = None),
            Self::Called(output) => output.text.clear(),
            Self::History(reply) => reply.withhold_error_text(),
            Self::Detail(detail) => detail.tools.iter_mut().for_each(|tool| tool.error_text = None),
            Self::Done(_) | Self::Logs(_) | Self::Calls(_) => {}
        }
    }
}
