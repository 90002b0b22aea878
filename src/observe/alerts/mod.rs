//! Sends alerts, and sees to it that each trouble that it tells of is followed by its end.

mod alert;
mod delivery;
mod format;
mod limiter;
mod news;
#[cfg(test)]
mod tests;
mod trouble;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use self::alert::{Alert, Item};
use self::delivery::{Destination, Queues, Warn};
use self::format::{Contents, REPEAT_INTERVAL};
use self::limiter::AlertLimiter;
use crate::config::Alerts;
use crate::model::Text;
use crate::process::Processes;
use crate::snapshot::{Answer, CommandError, Event, EventKind, Reply, Row};
use crate::sys::{blocking, clock, disk, task};

/// The last alerts may delay a stop or an upgrade by this long.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// Open troubles are compared with the servers' rows this often.
const COMPARE_INTERVAL: Duration = Duration::from_secs(5);

/// What the alerter needs of the supervisor. It calls neither from `offer`, which runs under the supervisor's lock.
pub trait Supervised: Send + Sync + 'static {
    fn record(&self, event: Event);
    fn rows(&self) -> Vec<Arc<Row>>;
}

#[derive(Clone)]
pub struct Alerter(Arc<Shared>);

struct Shared {
    host: Text,
    settings: watch::Sender<Alerts>,
    limiter: Mutex<AlertLimiter>,
    offered: Notify,
    queues: Queues,
    processes: Processes,
    supervisor: Arc<dyn Supervised>,
    /// This file holds what has been told. Its lock is held from the making of an alert until the file is written.
    told_file: tokio::sync::Mutex<PathBuf>,
}

/// A file that cannot be read costs only the ends of the troubles in it.
fn load(told_file: &Path) -> AlertLimiter {
    let text = std::fs::read_to_string(told_file).unwrap_or_default();
    serde_json::from_str(&text).map(AlertLimiter::restore).unwrap_or_default()
}

impl Alerter {
    pub fn start(
        settings: Alerts,
        host: Text,
        told_file: PathBuf,
        processes: Processes,
        supervisor: Arc<dyn Supervised>,
    ) -> Self {
        let recorder = supervisor.clone();
        let warn: Warn = Arc::new(move |warning| recorder.record(Event::new(EventKind::Warning, warning)));
        let alerter = Self(Arc::new(Shared {
            host,
            settings: watch::Sender::new(settings),
            limiter: Mutex::new(load(&told_file)),
            offered: Notify::new(),
            queues: Queues::start(&processes, &warn),
            processes,
            supervisor,
            told_file: told_file.into(),
        }));
        task::keep_running_with(&alerter, Self::send_when_due);
        task::keep_running_with(&alerter, Self::keep_comparing);
        task::keep_running_with(&alerter, Self::keep_repeating);
        alerter
    }

    pub fn configure(&self, settings: Alerts) {
        self.0.settings.send_if_modified(|current| std::mem::replace(current, settings.clone()) != settings);
    }

    /// Considers an event for an alert. It takes events of any kind, and never waits.
    pub fn offer(&self, event: &Arc<Event>) {
        if self.0.limiter.lock().offer(event, clock::now()) {
            self.0.offered.notify_one();
        }
    }

    /// Sends what is gathered or withheld, and waits briefly for all deliveries. The next supervisor then needs
    /// nothing but the file of what has been told.
    pub async fn flush(&self) {
        self.send(AlertLimiter::take_all).await;
        if timeout(FLUSH_TIMEOUT, self.0.queues.emptied()).await.is_err() {
            let warning = "an alert was still on its way as the supervisor left, and may be lost";
            self.0.supervisor.record(Event::new(EventKind::Warning, warning));
        }
    }

    /// Tries each destination once, past its queue, and says what each answered.
    pub async fn test(self, by: Text) -> Answer {
        let destinations = self.destinations();
        if destinations.is_empty() {
            let remedy = "set `webhook` or `command` under [alerts], and run `mcpwarden reload`";
            return Err(CommandError::failed(format!("the supervisor has nowhere to send an alert; {remedy}")));
        }
        let event = Event::new(EventKind::AlertTest, format!("this is a test, which {by} asked for")).by(Some(by));
        self.0.supervisor.record(event.clone());
        let alert = Alert { items: vec![Item::new(Arc::new(Event { at: Utc::now(), ..event }))], ended: Vec::new() };
        let contents = Contents { alert: &alert, firing: &[], rows: &[], host: &self.0.host, now: Utc::now() };
        let attempts = destinations.iter().map(|one| one.try_once(one.body(&contents), &self.0.processes));
        let answers = join_all(attempts).await;
        let describe = |(destination, answer): (&Destination, &anyhow::Result<String>)| match answer {
            Ok(said) => Text::from(format!("the test alert reached the {}: {said}", destination.name())),
            Err(error) => Text::from(format!("the test alert did not reach the {}: {error:#}", destination.name())),
        };
        let lines = destinations.iter().zip(&answers).map(describe).collect();
        if answers.iter().all(Result::is_ok) {
            Ok(Reply::Done(lines))
        } else {
            Err(CommandError { lines, misuse: false })
        }
    }

    fn destinations(&self) -> Vec<Destination> {
        Destination::all(&self.0.settings.borrow())
    }

    async fn send_when_due(self) {
        loop {
            self.send(|limiter| limiter.take_due(clock::now())).await;
            let deadline = self.0.limiter.lock().deadline();
            tokio::select! {
                () = self.0.offered.notified() => {}
                () = sleep(deadline.unwrap_or_default() - clock::now()), if deadline.is_some() => {}
            }
        }
    }

    async fn keep_comparing(self) {
        loop {
            sleep(COMPARE_INTERVAL).await;
            let rows = self.0.supervisor.rows();
            let ends = self.0.limiter.lock().compare_with(&rows);
            ends.into_iter().for_each(|end| self.0.supervisor.record(end));
        }
    }

    /// An Alertmanager that a reload has just named is told at once of all that fires.
    async fn keep_repeating(self) {
        let (mut ticks, mut settings) = (interval(REPEAT_INTERVAL), self.0.settings.subscribe());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                _ = ticks.tick() => {}
                _ = settings.changed() => {}
            }
            // Without this lock, a repeat could follow the alert that resolves it.
            let _in_order = self.0.told_file.lock().await;
            let is_any_firing = !self.0.limiter.lock().told().is_empty();
            if is_any_firing {
                self.dispatch(&Alert::default(), self.destinations().into_iter().filter(Destination::is_alertmanager));
            }
        }
    }

    async fn send(&self, take: impl FnOnce(&mut AlertLimiter) -> Option<Alert>) {
        let told_file = self.0.told_file.lock().await;
        let Some(alert) = take(&mut self.0.limiter.lock()) else { return };
        let destinations = self.destinations();
        if destinations.is_empty() && !told_file.exists() {
            return log::debug!("no alert is sent, since [alerts] names no webhook or command");
        }
        self.dispatch(&alert, destinations);
        let (path, saved) = (told_file.clone(), self.0.limiter.lock().save());
        let store =
            move || -> anyhow::Result<()> { disk::replace(&path, &serde_json::to_string(&saved)?, disk::PRIVATE) };
        match timeout(FLUSH_TIMEOUT, blocking::run(store)).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => log::debug!("what alerts have told is not stored: {error:#}"),
            Err(_) => log::debug!("alerts go on without waiting for the disk"),
        }
    }

    fn dispatch(&self, alert: &Alert, destinations: impl IntoIterator<Item = Destination>) {
        let rows = self.0.supervisor.rows();
        let firing = self.0.limiter.lock().told();
        let contents = Contents { alert, firing: &firing, rows: &rows, host: &self.0.host, now: Utc::now() };
        for destination in destinations {
            let body = destination.body(&contents);
            self.0.queues.push(destination, body, self.0.settings.subscribe());
        }
    }
}
