//! Sends alerts. The webhook and the command each have a queue, so that neither delays the other or anything else.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};

use super::alert::{Alert, Medium};
use super::damper::Damper;
use super::webhook;
use crate::config::Alerts;
use crate::model::Text;
use crate::process::Processes;
use crate::snapshot::Event;
use crate::sys::clock;

/// Alerts that wait for each destination. Further ones are dropped, with a warning.
const MAX_QUEUED: usize = 16;
const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the last alerts may hold up a stop or an upgrade.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

type Warn = Arc<dyn Fn(String) + Send + Sync>;

#[derive(Clone)]
pub struct Alerter(Arc<Shared>);

struct Shared {
    host: Text,
    settings: Mutex<Alerts>,
    damper: Mutex<Damper>,
    offered: Notify,
    webhook: mpsc::Sender<Delivery>,
    command: mpsc::Sender<Delivery>,
    /// Each delivery holds a receiver until it is over.
    unfinished: watch::Sender<()>,
    warn: Warn,
}

struct Delivery {
    destination: Destination,
    body: Vec<u8>,
    _receipt: watch::Receiver<()>,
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
            damper: Mutex::default(),
            offered: Notify::new(),
            webhook,
            command,
            unfinished: watch::Sender::new(()),
            warn,
        }));
        tokio::spawn(alerter.clone().keep_time());
        alerter
    }

    pub fn configure(&self, settings: Alerts) {
        *self.0.settings.lock() = settings;
    }

    /// Takes any event, and never waits.
    pub fn offer(&self, event: &Arc<Event>) {
        if Damper::is_alerting(event) && *self.0.settings.lock() != Alerts::default() {
            self.0.damper.lock().offer(event, clock::now());
            self.0.offered.notify_one();
        }
    }

    /// Sends what is gathered or withheld, and waits briefly for it and for all that was queued before.
    pub async fn flush(&self) {
        let alert = self.0.damper.lock().take_all(clock::now());
        if let Some(alert) = alert {
            self.dispatch(&alert);
        }
        if tokio::time::timeout(FLUSH_TIMEOUT, self.0.unfinished.closed()).await.is_err() {
            (self.0.warn)("an alert was still on its way as the supervisor left, and may be lost".into());
        }
    }

    async fn keep_time(self) {
        loop {
            let (alert, deadline) = {
                let mut damper = self.0.damper.lock();
                (damper.take_due(clock::now()), damper.deadline())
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
        let webhook = webhook.map(|url| (&self.0.webhook, Destination::Webhook(url), Medium::Chat));
        let command = command.map(|argv| (&self.0.command, Destination::Command(argv), Medium::Plain));
        for (queue, destination, medium) in webhook.into_iter().chain(command) {
            let name = destination.name();
            let delivery = Delivery {
                destination,
                body: alert.to_json(&self.0.host, medium),
                _receipt: self.0.unfinished.subscribe(),
            };
            if queue.try_send(delivery).is_err() {
                (self.0.warn)(format!("an alert was dropped: {MAX_QUEUED} already wait for the {name}"));
            }
        }
    }
}

async fn deliver_all(mut deliveries: mpsc::Receiver<Delivery>, processes: Processes, warn: Warn) {
    while let Some(Delivery { destination, body, _receipt }) = deliveries.recv().await {
        if let Err(error) = destination.deliver(body, &processes).await {
            warn(format!("an alert did not reach the {}: {error:#}", destination.name()));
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
            Self::Webhook(url) => webhook::post(url, body).await,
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
        let processes = Processes::unguarded().unwrap();
        let alerter = Alerter::start(settings, "host".into(), processes, move |text| drop(warn.send(text)));
        // With no await, none is delivered meanwhile.
        (0..=MAX_QUEUED).for_each(|_| alerter.dispatch(&Alert::default()));
        let dropped = "an alert was dropped: 16 already wait for the alert command";
        assert_eq!(Vec::from_iter(warnings.try_iter()), [dropped]);
    }
}
