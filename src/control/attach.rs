//! Makes a connection look like a supervisor in this process, and keeps it up.

use std::collections::HashMap;
use std::time::Duration;

use tokio::sync::{mpsc, watch};

use super::client::{Client, Error, Purpose, Target};
use super::protocol::MAX_PENDING;
use super::tunnel::Prompts;
use crate::model::Text;
use crate::snapshot::{self, CommandError, Commander, Request, Snapshot};

/// The first and the longest pause between attempts. A login costs its host something, so those are rarer.
const LOCAL_RETRY_DELAYS: (Duration, Duration) = (Duration::from_millis(50), Duration::from_millis(500));
const REMOTE_RETRY_DELAYS: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(5));

/// While the link is down the last snapshot stays, marked lost, and commands are refused. Dropping the last
/// [`Commander`] detaches.
pub fn attach(client: Client) -> (watch::Receiver<Snapshot>, Commander) {
    let (snapshots, receiver) = watch::channel(client.snapshot().clone());
    // The supervisor names the sender of each command itself.
    let (commander, requests) = Commander::channel(Text::default());
    tokio::spawn(Attachment { snapshots, requests }.run(client));
    (receiver, commander)
}

/// Works like [`attach`], but returns at once, and makes the first connection in the background too.
pub fn attach_when_reached(target: Target, purpose: Purpose) -> (watch::Receiver<Snapshot>, Commander) {
    let attachment = snapshot::Attachment {
        read_only: purpose == Purpose::Watch,
        lost: Some("connecting".into()),
        is_first_attempt: true,
    };
    let (snapshots, receiver) = watch::channel(Snapshot { attachment, ..Snapshot::default() });
    let (commander, requests) = Commander::channel(Text::default());
    tokio::spawn(Attachment { snapshots, requests }.connect_and_run(target, purpose));
    (receiver, commander)
}

struct Attachment {
    snapshots: watch::Sender<Snapshot>,
    requests: mpsc::Receiver<Request>,
}

impl Attachment {
    async fn connect_and_run(mut self, target: Target, purpose: Purpose) -> Option<()> {
        let connect = async {
            match Client::attempt(&target, purpose, Prompts::Never).await {
                Ok(client) => client,
                Err(error) => {
                    self.snapshots.send_modify(|last| last.attachment.is_first_attempt = false);
                    reconnect(&target, purpose, error, &self.snapshots).await
                }
            }
        };
        let client = tokio::select! {
            client = connect => client,
            () = refuse_all(&mut self.requests) => return None,
        };
        self.snapshots.send_replace(client.snapshot().clone());
        self.run(client).await
    }

    async fn run(mut self, mut client: Client) -> Option<()> {
        loop {
            let (target, purpose) = client.destination();
            let error = self.relay(client).await?;
            client = tokio::select! {
                client = reconnect(&target, purpose, error, &self.snapshots) => client,
                () = refuse_all(&mut self.requests) => return None,
            };
            self.snapshots.send_replace(client.snapshot().clone());
        }
    }

    /// Returns why the link was lost, or `None` once nobody is attached.
    async fn relay(&mut self, mut client: Client) -> Option<Error> {
        let mut pending = HashMap::new();
        let error = loop {
            tokio::select! {
                request = self.requests.recv(), if pending.len() < MAX_PENDING => {
                    let Request { command, reply, .. } = request?;
                    match client.submit(&command).await {
                        Ok(Ok(id)) => drop(pending.insert(id, reply)),
                        Ok(Err(refusal)) => drop(reply.send(Err(refusal))),
                        Err(error) => break error,
                    }
                }
                frame = client.receive() => match frame {
                    Ok(Some((id, answer))) => drop(pending.remove(&id).map(|reply| reply.send(answer))),
                    Ok(None) => drop(self.snapshots.send_replace(client.snapshot().clone())),
                    Err(error) => break error,
                },
            }
        };
        for (_, reply) in pending {
            let _ =
                reply.send(Err(CommandError::failed("disconnected before the answer came; it may have taken effect")));
        }
        Some(error)
    }
}

async fn reconnect(target: &Target, purpose: Purpose, mut error: Error, snapshots: &watch::Sender<Snapshot>) -> Client {
    let (mut pause, longest) = match target {
        Target::Socket(_) => LOCAL_RETRY_DELAYS,
        Target::Remote(_) => REMOTE_RETRY_DELAYS,
    };
    loop {
        let why = Some(Text::new(error.to_string()));
        snapshots.send_if_modified(|last| std::mem::replace(&mut last.attachment.lost, why.clone()) != why);
        tokio::time::sleep(pause).await;
        pause = longest.min(pause * 2);
        match Client::attempt(target, purpose, Prompts::Never).await {
            Ok(client) => return client,
            Err(next) => error = next,
        }
    }
}

/// An action is never kept for later, when the operator may no longer mean it.
async fn refuse_all(requests: &mut mpsc::Receiver<Request>) {
    while let Some(request) = requests.recv().await {
        let _ = request.reply.send(Err(CommandError::failed("disconnected from the supervisor; nothing was sent")));
    }
}
