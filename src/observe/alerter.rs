//! Sends alerts. The webhook and the command each have a queue, so that neither delays the other or anything else.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};

use super::alert::{Alert, TextFormat};
use super::limiter::AlertLimiter;
use super::poster::Poster;
use crate::config::Alerts;
use crate::model::Text;
use crate::process::Processes;
use crate::snapshot::Event;
use crate::sys::clock;

/// At most this many alerts wait for each destination. Further ones are dropped, with a warning.
const MAX_QUEUED: usize = 16;
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
/// The last alerts may delay a stop or an upgrade by this long.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

type Warn = Arc<dyn Fn(String) + Send + Sync>;

#[derive(Clone)]
pub struct Alerter(Arc<Shared>);

struct Shared {
    host: Text,
    settings: Mutex<Alerts>,
    limiter: Mutex<AlertLimiter>,
    offered: Notify,
    webhook: mpsc::Sender<Delivery>,
    command: mpsc::Sender<Delivery>,
    /// Each delivery holds a receiver until it is over, so this channel is closed when none is in progress.
    unfinished: watch::Sender<()>,
    warn: Warn,
}

struct Delivery {
    destination: Destination,
    body: Vec<u8>,
    _in_progress: watch::Receiver<()>,
}

enum Destination {
    Webhook(String),
    Command(Vec<String>),
}

impl Alerter {
    /// `warn` is called from the alerter's own tasks and from `flush`, never from `offer`.
    pub fn start(
        settings: Alerts,
        host: Text,
        processes: Processes,
        warn: impl Fn(String) + Send + Sync + 'static,
    ) -> Self {
        let warn: Warn = Arc::new(warn);
        let [webhook, command] = [(); 2].map(|()| {
            let (queue, deliveries) = mpsc::channel(MAX_QUEUED);
            tokio::spawn(deliver_all(deliveries, processes.clone(), warn.clone()));
            queue
        });
        let settings = Mutex::new(settings);
        let alerter = Self(Arc::new(Shared {
            host,
            settings,
            limiter: Mutex::default(),
            offered: Notify::new(),
            webhook,
            command,
            unfinished: watch::Sender::new(()),
            warn,
        }));
        tokio::spawn(alerter.clone().send_when_due());
        alerter
    }

    pub fn configure(&self, settings: Alerts) {
        *self.0.settings.lock() = settings;
    }

    /// Considers an event for an alert. It takes events of any kind, and never waits.
    pub fn offer(&self, event: &Arc<Event>) {
        if !AlertLimiter::is_alerting(event) {
            return;
        }
        if *self.0.settings.lock() == Alerts::default() {
            log::debug!(
                "event {} ({}) sends no alert, since [alerts] names no webhook or command",
                event.seq,
                event.kind
            );
            return;
        }
        self.0.limiter.lock().offer(event, clock::now());
        self.0.offered.notify_one();
    }

    /// Sends what is gathered or withheld, and waits briefly for all deliveries. An upgrade calls this, so the alerter
    /// has no state to hand over.
    pub async fn flush(&self) {
        let alert = self.0.limiter.lock().take_all(clock::now());
        if let Some(alert) = alert {
            self.dispatch(&alert);
        }
        if tokio::time::timeout(FLUSH_TIMEOUT, self.0.unfinished.closed()).await.is_err() {
            (self.0.warn)("an alert was still on its way as the supervisor left, and may be lost".into());
        }
    }

    async fn send_when_due(self) {
        loop {
            let (alert, deadline) = {
                let mut limiter = self.0.limiter.lock();
                (limiter.take_due(clock::now()), limiter.deadline())
            };
            if let Some(alert) = alert {
                self.dispatch(&alert);
            }
            tokio::select! {
                () = self.0.offered.notified() => {}
                () = tokio::time::sleep(deadline.unwrap_or_default() - clock::now()), if deadline.is_some() => {}
            }
        }
    }

    fn dispatch(&self, alert: &Alert) {
        let Alerts { webhook, command } = self.0.settings.lock().clone();
        let webhook = webhook.map(|url| (&self.0.webhook, Destination::Webhook(url), TextFormat::Chat));
        let command = command.map(|argv| (&self.0.command, Destination::Command(argv), TextFormat::Plain));
        for (queue, destination, text_format) in webhook.into_iter().chain(command) {
            let name = destination.name();
            let delivery = Delivery {
                destination,
                body: alert.to_json(&self.0.host, text_format),
                _in_progress: self.0.unfinished.subscribe(),
            };
            if queue.try_send(delivery).is_err() {
                (self.0.warn)(format!("an alert was dropped: {MAX_QUEUED} already wait for the {name}"));
            }
        }
    }
}

async fn deliver_all(mut deliveries: mpsc::Receiver<Delivery>, processes: Processes, warn: Warn) {
    while let Some(Delivery { destination, body, _in_progress }) = deliveries.recv().await {
        match destination.deliver(body, &processes).await {
            Ok(()) => log::debug!("an alert reached the {}", destination.name()),
            Err(error) => warn(format!("an alert did not reach the {}: {error:#}", destination.name())),
        }
    }
}

impl Destination {
    fn name(&self) -> &'static str {
        match self {
            Self::Webhook(_) => "webhook",
            Self::Command(_) => "alert command",
        }
    }

    async fn deliver(&self, body: Vec<u8>, processes: &Processes) -> anyhow::Result<()> {
        match self {
            Self::Webhook(url) => Poster::for_json(url).await?.post(body.into()).await,
            Self::Command(argv) => {
                let (exit, stderr) = processes.run(argv, body, COMMAND_TIMEOUT).await?;
                ensure!(exit.success(), "it {exit}. {}", String::from_utf8_lossy(&stderr).trim());
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_alert_past_those_that_wait_is_dropped_with_a_warning() {
        let (warn, warnings) = std::sync::mpsc::channel();
        let settings = Alerts { webhook: None, command: Some(vec!["true".into()]) };
        let processes = Processes::without_watchdog().unwrap();
        let alerter = Alerter::start(settings, "host".into(), processes, move |text| drop(warn.send(text)));
        // This test never awaits, so no alert leaves the queue.
        (0..=MAX_QUEUED).for_each(|_| alerter.dispatch(&Alert::default()));
        let dropped = "an alert was dropped: 16 already wait for the alert command";
        assert_eq!(Vec::from_iter(warnings.try_iter()), [dropped]);
    }
}
