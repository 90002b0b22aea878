//! Keeps the budget for messages in step with the config, and tells operators when it has run out.

use std::time::Duration;

use crate::model::units;
use crate::snapshot::{Event, EventKind};
use crate::supervisor::Handle;
use crate::sys::throttle::Throttle;
use crate::sys::{clock, task};
use crate::wire::BUDGET;

const CHECK_INTERVAL: Duration = Duration::from_secs(5);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// The budget is set before this returns, and the task that it starts lasts as long as the process.
pub fn keep_budget(supervisor: &Handle) {
    BUDGET.set_max_message(supervisor.config().gateway.max_message);
    task::keep_running_with(supervisor, watch);
}

async fn watch(supervisor: Handle) {
    let mut configs = supervisor.reconfigured();
    let mut warnings = Throttle::default();
    let mut refusals = 0;
    loop {
        BUDGET.set_max_message(configs.borrow_and_update().gateway.max_message);
        refusals += BUDGET.take_refusals();
        if refusals > 0 && warnings.admits(clock::now(), WARNING_INTERVAL) {
            supervisor.record(warning(std::mem::take(&mut refusals)));
        }
        if let Ok(Err(_)) = tokio::time::timeout(CHECK_INTERVAL, configs.changed()).await {
            return;
        }
    }
}

fn warning(refusals: usize) -> Event {
    let total = units::size(BUDGET.total() as u64);
    let message = format!(
        "the {total} of memory for messages ran out, and refused {refusals} of them; it grows with [gateway] max_message"
    );
    Event::new(EventKind::Warning, message)
}
