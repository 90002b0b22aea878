//! The sentences about symptoms: what they are, and what ends them.

use std::time::Duration;

use super::elapsed;
use crate::model::Moment;
use crate::model::units::count;
use crate::snapshot::{Row, Symptom, SymptomKind};

const SYMPTOMS_TOLD: usize = 3;
/// A sentence says how old its evidence is once that is older than this.
const STALE_AFTER: Duration = Duration::from_secs(10);

impl SymptomKind {
    pub fn headline(self) -> &'static str {
        match self {
            Self::Errors => "calls are failing",
            Self::Refusing => "refusing some calls",
            Self::Canary => "its canary is failing",
            Self::Queueing => "calls are queueing",
            Self::Slow => "slower than usual",
            Self::MemoryGrowth => "memory is growing",
            Self::CpuSpin => "spinning a CPU",
            Self::Stale => "runs its old settings",
            Self::Looping => "is repeating a call",
            Self::Unknown => "has a symptom",
        }
    }
}

impl Symptom {
    /// Gives a few words for a table, with the tool and the server's own words if there are any.
    pub fn note(&self) -> String {
        let lead = match (self.kind, &self.tool) {
            (SymptomKind::Errors, Some(tool)) => format!("{tool} fails"),
            (SymptomKind::Errors, None) => "errors".into(),
            (SymptomKind::Slow, Some(tool)) => format!("{tool} is slow"),
            (kind, _) => kind.headline().into(),
        };
        match &self.error {
            Some(error) => format!("{lead}: {}", error.for_operator()),
            None => lead,
        }
    }
}

/// Gives a sentence or two for each of the worst symptoms. Words that several of them share are quoted once.
pub fn describe(row: &Row, now: Moment) -> Vec<String> {
    let (told, rest) = row.symptoms.split_at(row.symptoms.len().min(SYMPTOMS_TOLD));
    let mut sentences = Vec::new();
    for (index, symptom) in told.iter().enumerate() {
        let mut symptom = symptom.clone();
        symptom.error.take_if(|error| told[..index].iter().any(|earlier| earlier.error.as_ref() == Some(error)));
        if now - symptom.last_seen >= STALE_AFTER && symptom.kind != SymptomKind::Stale {
            symptom.message =
                format!("{} (last seen {} ago)", symptom.message, elapsed(now - symptom.last_seen)).into();
        }
        sentences.push(symptom.for_operator());
    }
    if !rest.is_empty() {
        sentences.push(format!("It has {}.", count(rest.len(), "more symptom")));
    }
    sentences
}

/// Says what ends the worst symptom.
pub fn ending(row: &Row) -> Option<String> {
    let symptom = row.symptoms.first()?;
    let to_tool = symptom.tool.as_ref().map(|tool| format!(" to {tool}")).unwrap_or_default();
    let end = match symptom.kind {
        SymptomKind::Errors => format!("after good calls{to_tool}, or at once on a reset"),
        SymptomKind::Slow => format!("after quick calls{to_tool}, or on a reset, which accepts the new speed"),
        SymptomKind::Refusing => "once calls are no longer refused".into(),
        SymptomKind::Canary => "once the canary passes; a probe runs it now".into(),
        SymptomKind::Queueing => "once calls no longer wait that long".into(),
        SymptomKind::MemoryGrowth => "once its memory stops growing, or on a restart".into(),
        SymptomKind::CpuSpin => "once it rests between calls, or on a restart".into(),
        SymptomKind::Looping => "once the agent stops repeating the call".into(),
        SymptomKind::Stale => "once the file is mended or put back, and reloaded".into(),
        SymptomKind::Unknown => return None,
    };
    Some(format!("This symptom ends {end}."))
}
