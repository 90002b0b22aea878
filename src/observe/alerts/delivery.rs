//! Delivers alerts. The webhook and the command each have a queue, so that neither delays the other or anything else.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use bytes::Bytes;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, watch};
use tokio::time::{Instant, sleep};

use super::format::Contents;
use crate::config::{AlertFormat, Alerts};
use crate::model::units::count;
use crate::observe::poster::{self, Poster};
use crate::process::Processes;
use crate::sys::task;

/// At most this many alerts wait for each destination. The oldest gives way, since the newest is the last word.
const MAX_QUEUED: usize = 16;
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
/// A webhook that is down is tried again this often, until the alert has waited for `RETRY_TIME`.
const RETRY_INTERVAL: Duration = Duration::from_secs(15);
const RETRY_TIME: Duration = Duration::from_secs(3600);

pub type Warn = Arc<dyn Fn(String) + Send + Sync>;

#[derive(Clone)]
pub enum Destination {
    Webhook(String, AlertFormat),
    Command(Vec<String>),
}

impl Destination {
    pub fn all(settings: &Alerts) -> Vec<Self> {
        let webhook = settings.webhook.clone().map(|url| Self::Webhook(url, settings.format));
        webhook.into_iter().chain(settings.command.clone().map(Self::Command)).collect()
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Webhook(..) => "webhook",
            Self::Command(_) => "alert command",
        }
    }

    pub fn is_alertmanager(&self) -> bool {
        matches!(self, Self::Webhook(_, AlertFormat::Alertmanager))
    }

    pub fn body(&self, contents: &Contents) -> Bytes {
        let json = match self {
            Self::Webhook(_, format) => contents.for_webhook(*format),
            Self::Command(_) => contents.for_command(),
        };
        format!("{json}\n").into()
    }

    /// Makes one attempt, and says what the destination answered.
    pub async fn try_once(&self, body: Bytes, processes: &Processes) -> anyhow::Result<String> {
        match self {
            Self::Webhook(url, _) => Ok(format!("it answered {}", Poster::for_json(url).await?.post_once(body).await?)),
            Self::Command(argv) => {
                let (exit, stderr) = processes.run(argv, body.into(), COMMAND_TIMEOUT).await?;
                ensure!(exit.success(), "it {exit}. {}", String::from_utf8_lossy(&stderr).trim());
                Ok(format!("it {exit}"))
            }
        }
    }

    async fn deliver(&self, body: Bytes, processes: &Processes) -> anyhow::Result<()> {
        match self {
            Self::Webhook(url, _) => Poster::for_json(url).await?.post(body).await,
            Self::Command(_) => self.try_once(body, processes).await.map(drop),
        }
    }

    /// Alertmanager needs no late attempts, since all that fires is repeated and all else expires.
    fn is_worth_retrying(&self, error: &anyhow::Error) -> bool {
        matches!(self, Self::Webhook(..)) && !self.is_alertmanager() && poster::is_temporary(error)
    }
}

#[derive(Clone)]
struct Delivery {
    destination: Destination,
    body: Bytes,
    queued: Instant,
    /// This changes when the settings do, and an alert is then no longer tried on a webhook that may be gone.
    settings: watch::Receiver<Alerts>,
    _in_progress: watch::Receiver<()>,
}

pub struct Queues {
    webhook: broadcast::Sender<Delivery>,
    command: broadcast::Sender<Delivery>,
    /// Each delivery holds a receiver until it is over, so this channel is closed when none is in progress.
    unfinished: watch::Sender<()>,
}

impl Queues {
    pub fn start(processes: &Processes, warn: &Warn) -> Self {
        let [webhook, command] = [(); 2].map(|()| {
            let (queue, mut deliveries) = broadcast::channel(MAX_QUEUED);
            let (processes, warn) = (processes.clone(), warn.clone());
            tokio::spawn(
                async move { while task::has_panicked(deliver_all(&mut deliveries, &processes, &warn)).await {} },
            );
            queue
        });
        Self { webhook, command, unfinished: watch::Sender::new(()) }
    }

    pub fn push(&self, destination: Destination, body: Bytes, settings: watch::Receiver<Alerts>) {
        let queue = match destination {
            Destination::Webhook(..) => &self.webhook,
            Destination::Command(_) => &self.command,
        };
        let _in_progress = self.unfinished.subscribe();
        let _ = queue.send(Delivery { destination, body, queued: Instant::now(), settings, _in_progress });
    }

    pub async fn emptied(&self) {
        self.unfinished.closed().await;
    }
}

async fn deliver_all(deliveries: &mut broadcast::Receiver<Delivery>, processes: &Processes, warn: &Warn) {
    loop {
        match deliveries.recv().await {
            Ok(delivery) => delivery.run(processes, warn).await,
            Err(RecvError::Lagged(dropped)) => {
                warn(format!("{} dropped, since {MAX_QUEUED} newer ones were waiting", count(dropped, "alert")));
            }
            Err(RecvError::Closed) => return,
        }
    }
}

impl Delivery {
    async fn run(self, processes: &Processes, warn: &Warn) {
        let Self { destination, body, .. } = &self;
        let name = destination.name();
        let Err(mut error) = destination.deliver(body.clone(), processes).await else {
            return log::debug!("an alert reached the {name}");
        };
        if self.should_retry(&error) {
            warn(format!("an alert did not reach the {name}, and is tried again for up to an hour: {error:#}"));
        }
        while self.should_retry(&error) {
            sleep(RETRY_INTERVAL).await;
            match destination.try_once(body.clone(), processes).await {
                Ok(_) => return log::debug!("an alert reached the {name} at last"),
                Err(latest) => error = latest,
            }
        }
        warn(format!("an alert did not reach the {name}: {error:#}"));
    }

    fn should_retry(&self, error: &anyhow::Error) -> bool {
        let are_settings_unchanged = matches!(self.settings.has_changed(), Ok(false));
        self.destination.is_worth_retrying(error) && self.queued.elapsed() < RETRY_TIME && are_settings_unchanged
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_oldest_of_too_many_alerts_is_dropped_with_a_warning() {
        let (warnings, mut warned) = tokio::sync::mpsc::unbounded_channel();
        let warn: Warn = Arc::new(move |text| drop(warnings.send(text)));
        let queues = Queues::start(&Processes::without_watchdog().unwrap(), &warn);
        let settings = watch::Sender::new(Alerts::default());
        // Nothing is awaited meanwhile, so no alert leaves the queue.
        for _ in 0..=MAX_QUEUED {
            queues.push(Destination::Webhook("no URL".into(), AlertFormat::Json), Bytes::new(), settings.subscribe());
        }
        assert_eq!(warned.recv().await.unwrap(), "1 alert dropped, since 16 newer ones were waiting");
        queues.emptied().await;
        assert_eq!(warned.len(), MAX_QUEUED);
    }
}
