//! What goes wrong and when, and what a scripted operator does. All that follows from it is the supervisor's doing.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use tokio::time::{Instant, sleep_until};

use super::server::Fault;
use crate::model::InstanceKey;
use crate::snapshot::{Commander, ServerCommand};

pub const OPERATOR: &str = "on-call";

enum Cue {
    Break(Fault),
    Mend,
    Evict,
    Drain { reason: &'static str, seconds: u64 },
}

const ROUND: Duration = Duration::from_secs(80);

/// Seconds into each round, a server, and what befalls it.
const SCRIPT: &[(u64, &str, Cue)] = &[
    // One thing at a time.
    (1, "postgres", Cue::Break(Fault::Stall)),
    (6, "search", Cue::Break(Fault::Hang)),
    (8, "postgres", Cue::Break(Fault::Slow)),
    (13, "github", Cue::Evict),
    (15, "postgres", Cue::Mend),
    // A bad night.
    (17, "slack", Cue::Break(Fault::Crash)),
    (22, "sentry", Cue::Drain { reason: "rotating its API key", seconds: 30 }),
    (24, "postgres", Cue::Break(Fault::Stall)),
    (27, "search", Cue::Break(Fault::Hang)),
    (42, "slack", Cue::Mend),
    (44, "postgres", Cue::Mend),
    // The faults that no breaker sees.
    (50, "github", Cue::Break(Fault::Reject)),
    (57, "search", Cue::Break(Fault::Leak)),
    (66, "github", Cue::Mend),
];

pub async fn perform(faults: PathBuf, operator: Commander) {
    loop {
        let round = Instant::now();
        for (second, server, cue) in SCRIPT {
            sleep_until(round + Duration::from_secs(*second)).await;
            // The person at the console can make a cue fail, and the show goes on.
            let _ = cue.play(server, &faults, &operator).await;
        }
        sleep_until(round + ROUND).await;
    }
}

impl Cue {
    async fn play(&self, server: &str, faults: &Path, operator: &Commander) -> io::Result<()> {
        let command = match *self {
            Self::Break(fault) => return fs::write(faults.join(server), fault.as_str()),
            Self::Mend => return fs::remove_file(faults.join(server)),
            Self::Evict => ServerCommand::Evict { target: InstanceKey::shared(server), force: false },
            Self::Drain { reason, seconds } => {
                let duration = Some(Duration::from_secs(seconds));
                ServerCommand::Drain { server: server.into(), reason: Some(reason.into()), duration }
            }
        };
        operator.ask(command).await.map(drop).map_err(io::Error::other)
    }
}
