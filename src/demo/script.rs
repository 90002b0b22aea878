//! Schedules the demo's faults and an operator's commands. Everything that follows from them is the supervisor's own
//! doing.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use tokio::time::{Instant, sleep_until};

use super::server::InjectedFault;
use crate::model::InstanceKey;
use crate::snapshot::{Commander, ServerCommand};

pub const OPERATOR: &str = "on-call";

enum Action {
    Inject(InjectedFault),
    ClearFault,
    Evict,
    Drain { reason: &'static str, seconds: u64 },
}

const ROUND: Duration = Duration::from_secs(80);

/// Each line gives the seconds into a round, a server, and what is done to it.
const SCRIPT: &[(u64, &str, Action)] = &[
    // At first the faults are few and brief.
    (1, "postgres", Action::Inject(InjectedFault::Stall)),
    (2, "browser", Action::Inject(InjectedFault::Outage)),
    (2, "github", Action::Inject(InjectedFault::Outage)),
    (6, "search", Action::Inject(InjectedFault::Hang)),
    (8, "postgres", Action::Inject(InjectedFault::Slow)),
    (12, "browser", Action::ClearFault),
    (12, "github", Action::ClearFault),
    (13, "github", Action::Evict),
    (15, "postgres", Action::ClearFault),
    // Then several servers fail at once.
    (17, "slack", Action::Inject(InjectedFault::Crash)),
    (22, "sentry", Action::Drain { reason: "rotating its API key", seconds: 30 }),
    (24, "postgres", Action::Inject(InjectedFault::Stall)),
    (27, "search", Action::Inject(InjectedFault::Hang)),
    (42, "slack", Action::ClearFault),
    (44, "postgres", Action::ClearFault),
    // Last come the faults that no breaker sees.
    (50, "github", Action::Inject(InjectedFault::Reject)),
    (57, "search", Action::Inject(InjectedFault::Leak)),
    (66, "github", Action::ClearFault),
];

pub async fn run(faults: PathBuf, operator: Commander) {
    loop {
        let round = Instant::now();
        for (second, server, action) in SCRIPT {
            sleep_until(round + Duration::from_secs(*second)).await;
            // The person at the console can make a step fail, which must not end the script.
            let _ = action.apply(server, &faults, &operator).await;
        }
        sleep_until(round + ROUND).await;
    }
}

impl Action {
    async fn apply(&self, server: &str, faults: &Path, operator: &Commander) -> io::Result<()> {
        let command = match *self {
            Self::Inject(fault) => return fs::write(faults.join(server), fault.as_str()),
            Self::ClearFault => return fs::remove_file(faults.join(server)),
            Self::Evict => ServerCommand::Evict { target: InstanceKey::shared(server), force: false },
            Self::Drain { reason, seconds } => {
                let duration = Some(Duration::from_secs(seconds));
                ServerCommand::Drain { server: server.into(), reason: Some(reason.into()), duration }
            }
        };
        operator.ask(command).await.map(drop).map_err(io::Error::other)
    }
}
