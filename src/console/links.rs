//! Carries snapshots from each supervisor to the console, and its jobs back to them.

use std::sync::Arc;

use futures_util::future::{join_all, select_all};
use futures_util::{StreamExt, stream};
use tokio::sync::watch;

use super::app::{Job, JobResult};
use super::hosts::{HostId, On};
use crate::model::Text;
use crate::snapshot::{
    Answer, Command, CommandError, Commander, DaemonCommand, ReloadOptions, ServerCommand, Snapshot,
};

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
                Job::DryRun(hosts) => {
                    let options = ReloadOptions { dry_run: true, ..ReloadOptions::default() };
                    let command = Command::from(DaemonCommand::ReloadWith(options));
                    let asked = hosts.into_iter().map(|host| ask(host.with(command.clone()), &commanders));
                    JobResult::DryRun(join_all(asked).await)
                }
                Job::Act(commands) => JobResult::Acted(act(commands, &commanders).await),
            }
        }
    }
}

async fn ask(On { host, item: command }: On<Command>, commanders: &[Commander]) -> On<Answer> {
    host.with(commanders[host.0].ask(command).await)
}

/// Acts on all hosts at once, unless the action goes in turn. Then the first failure ends it.
async fn act(mut commands: Vec<On<Command>>, commanders: &[Commander]) -> Vec<On<Answer>> {
    commands.sort_by_key(|command| command.host);
    if !commands.iter().any(|command| goes_in_turn(command)) {
        let hosts: Vec<_> = commands.chunk_by(|one, other| one.host == other.host).map(<[_]>::to_vec).collect();
        return join_all(hosts.into_iter().map(|commands| act_on_one_host(commands, commanders))).await.concat();
    }
    let mut answers: Vec<On<Answer>> = Vec::new();
    for command in commands {
        if answers.last().is_some_and(|answer| answer.is_err()) {
            answers.push(command.host.with(Err(not_tried(&command))));
        } else {
            answers.push(ask(command, commanders).await);
        }
    }
    answers
}

fn not_tried(command: &Command) -> CommandError {
    CommandError::failed(match command {
        Command::Server(ServerCommand::Restart { target, .. }) => format!("not tried after a failure: {target}"),
        Command::Server(ServerCommand::Rollback { server, .. }) => format!("not tried after a failure: {server}"),
        _ => "not tried, since an earlier host failed".into(),
    })
}

async fn act_on_one_host(commands: Vec<On<Command>>, commanders: &[Commander]) -> Vec<On<Answer>> {
    let asked: Vec<_> = commands.into_iter().map(|command| ask(command, commanders)).collect();
    stream::iter(asked).buffer_unordered(PARALLEL_COMMANDS).collect().await
}

fn goes_in_turn(command: &Command) -> bool {
    matches!(
        command,
        Command::Server(ServerCommand::Restart { .. } | ServerCommand::Rollback { .. }) | Command::Daemon(_)
    )
}
