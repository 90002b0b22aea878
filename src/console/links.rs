//! Carries snapshots from each supervisor to the console, and its jobs back to them.

use std::sync::Arc;

use futures_util::future::{join_all, select_all};
use futures_util::{StreamExt, stream};
use tokio::sync::watch;

use super::app::{Job, JobResult};
use super::hosts::{HostId, On};
use crate::model::Text;
use crate::snapshot::{Answer, Command, CommandError, Commander, ServerCommand, Snapshot};

/// An action on many marked servers has at most this many commands outstanding on each host.
const PARALLEL_COMMANDS: usize = 8;

/// The console's way to one supervisor.
pub struct Link {
    /// This is its name in the config, under `--hosts`.
    pub name: Option<Text>,
    pub snapshots: watch::Receiver<Snapshot>,
    pub commander: Commander,
}

pub struct Links {
    /// A link whose publisher has stopped leaves this list.
    snapshots: Vec<(HostId, watch::Receiver<Snapshot>)>,
    commanders: Arc<[Commander]>,
}

impl Links {
    pub fn new(links: Vec<Link>) -> Self {
        let commanders = links.iter().map(|link| link.commander.clone()).collect();
        let mut snapshots: Vec<_> = (0..).map(HostId).zip(links.into_iter().map(|link| link.snapshots)).collect();
        snapshots.iter_mut().for_each(|(_, receiver)| receiver.mark_changed());
        Self { snapshots, commanders }
    }

    /// Waits until [`Self::take_news`] has something to give.
    pub async fn changed(&mut self) {
        if self.snapshots.is_empty() {
            return std::future::pending().await;
        }
        let (_, index, _) = select_all(self.snapshots.iter_mut().map(|(_, link)| Box::pin(link.changed()))).await;
        self.snapshots[index].1.mark_changed();
    }

    pub fn take_news(&mut self) -> Vec<On<Snapshot>> {
        let mut news = Vec::new();
        self.snapshots.retain_mut(|(host, receiver)| {
            let change = receiver.has_changed();
            if !matches!(change, Ok(false)) {
                let mut snapshot = receiver.borrow_and_update().clone();
                if change.is_err() {
                    snapshot.attachment.lost.get_or_insert_with(|| "the supervisor has stopped".into());
                }
                news.push(host.with(snapshot));
            }
            change.is_ok()
        });
        news
    }

    pub fn perform(&self, job: Job) -> impl Future<Output = JobResult> + use<> {
        let commanders = self.commanders.clone();
        async move {
            match job {
                Job::Query { ticket, command } => {
                    JobResult::Answered { ticket, answer: ask(command, &commanders).await }
                }
                Job::Seek { ticket, command } => JobResult::Found { ticket, answer: ask(command, &commanders).await },
                Job::Act(commands) => JobResult::Acted(act(commands, &commanders).await),
            }
        }
    }
}

async fn ask(On { host, item: command }: On<Command>, commanders: &[Commander]) -> On<Answer> {
    host.with(commanders[host.0].ask(command).await)
}

/// Acts on all hosts at once, unless the action goes host by host. Then the first failure ends it.
async fn act(mut commands: Vec<On<Command>>, commanders: &[Commander]) -> Vec<On<Answer>> {
    commands.sort_by_key(|command| command.host);
    let hosts: Vec<_> = commands.chunk_by(|one, other| one.host == other.host).map(<[_]>::to_vec).collect();
    if !commands.iter().any(|command| goes_host_by_host(command)) {
        return join_all(hosts.into_iter().map(|commands| act_on_one_host(commands, commanders))).await.concat();
    }
    let mut answers: Vec<On<Answer>> = Vec::new();
    for commands in hosts {
        if answers.iter().any(|answer| answer.is_err()) {
            let not_tried = Err(CommandError::failed("not tried, since an earlier host failed"));
            answers.extend(commands.iter().map(|command| command.host.with(not_tried.clone())));
        } else {
            answers.extend(act_on_one_host(commands, commanders).await);
        }
    }
    answers
}

async fn act_on_one_host(commands: Vec<On<Command>>, commanders: &[Commander]) -> Vec<On<Answer>> {
    let asked: Vec<_> = commands.into_iter().map(|command| ask(command, commanders)).collect();
    stream::iter(asked).buffer_unordered(PARALLEL_COMMANDS).collect().await
}

fn goes_host_by_host(command: &Command) -> bool {
    matches!(command, Command::Server(ServerCommand::Restart { .. }) | Command::Daemon(_))
}
