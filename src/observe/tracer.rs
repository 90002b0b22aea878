//! Exports a span for each finished call. A call only adds its record to a bounded queue, so no collector can delay it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;
use url::Url;

use super::poster::Poster;
use super::span;
use crate::config::Telemetry;
use crate::model::{CallRecord, Text, units};
use crate::sys::task;
use crate::sys::throttle::Throttle;
use crate::sys::{blocking, clock};

/// At most this many spans wait. The oldest gives way to a further one.
const MAX_QUEUED: usize = 16_384;
const MAX_BATCH: usize = 1024;
/// A span waits this long for others to share its request.
const BATCH_WAIT: Duration = Duration::from_secs(2);
const WARNING_GAP: Duration = Duration::from_secs(600);
/// The last spans may delay a stop or an upgrade by this long.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Tracer(Arc<Shared>);

struct Shared {
    host: Text,
    queue: Mutex<Queue>,
    first_queued: Notify,
    batch_full: Notify,
    /// This is locked while spans are on their way, so that a flush also waits for those.
    collector: tokio::sync::Mutex<Option<(Telemetry, Poster)>>,
    warn: Box<dyn Fn(String) + Send + Sync>,
}

#[derive(Default)]
struct Queue {
    settings: Telemetry,
    calls: VecDeque<CallRecord>,
    /// This counts the spans that were lost since the last warning.
    lost: usize,
    warnings: Throttle,
}

impl Tracer {
    /// `warn` is never called from `offer`.
    pub fn start(settings: Telemetry, host: Text, warn: impl Fn(String) + Send + Sync + 'static) -> Self {
        let tracer = Self(Arc::new(Shared {
            host,
            queue: Mutex::new(Queue { settings, ..Queue::default() }),
            first_queued: Notify::new(),
            batch_full: Notify::new(),
            collector: Default::default(),
            warn: Box::new(warn),
        }));
        task::keep_running_with(&tracer, Self::export_when_due);
        tracer
    }

    pub fn configure(&self, settings: Telemetry) {
        let mut queue = self.0.queue.lock();
        if settings.otlp.is_none() {
            queue.calls = VecDeque::new();
        }
        queue.settings = settings;
    }

    pub fn offer(&self, call: &CallRecord) {
        let mut queue = self.0.queue.lock();
        if queue.settings.otlp.is_none() {
            return;
        }
        if queue.calls.len() == MAX_QUEUED {
            queue.calls.pop_front();
            queue.lost += 1;
        }
        queue.calls.push_back(call.clone());
        match queue.calls.len() {
            1 => self.0.first_queued.notify_one(),
            MAX_BATCH => self.0.batch_full.notify_one(),
            _ => {}
        }
    }

    /// Sends what waits, if that is quick. An upgrade calls this, so the tracer has no state to hand over.
    pub async fn flush(&self) {
        let export_all = async { while self.export_batch().await > 0 {} };
        if timeout(FLUSH_TIMEOUT, export_all).await.is_err() {
            (self.0.warn)("spans were still on their way as the supervisor left, and may be lost".into());
        }
    }

    async fn export_when_due(self) {
        loop {
            let waiting = self.0.queue.lock().calls.len();
            if waiting == 0 {
                self.0.first_queued.notified().await;
                continue;
            }
            if waiting < MAX_BATCH {
                let _ = timeout(BATCH_WAIT, self.0.batch_full.notified()).await;
            }
            self.export_batch().await;
        }
    }

    /// Gives the number of spans that it took from the queue.
    async fn export_batch(&self) -> usize {
        let mut collector = self.0.collector.lock().await;
        let (settings, calls) = self.0.queue.lock().take_batch();
        let count = calls.len();
        if count == 0 {
            return 0;
        }
        let exported = self.export(&mut collector, settings, calls).await;
        let warning = self.0.queue.lock().note_export(count, exported);
        warning.into_iter().for_each(&self.0.warn);
        count
    }

    async fn export(
        &self,
        collector: &mut Option<(Telemetry, Poster)>,
        settings: Telemetry,
        calls: Vec<CallRecord>,
    ) -> anyhow::Result<()> {
        let poster = match collector.take() {
            Some((made_for, poster)) if made_for == settings => poster,
            _ => Poster::new(traces_url(&settings)?, "application/x-protobuf", &settings.headers).await?,
        };
        let (_, poster) = collector.insert((settings, poster));
        let (host, now, wall) = (self.0.host.clone(), clock::now(), SystemTime::now());
        let body = blocking::run(move || span::encode(&calls, &host, now, wall)).await;
        poster.post(body.into()).await
    }
}

impl Queue {
    fn take_batch(&mut self) -> (Telemetry, Vec<CallRecord>) {
        let count = self.calls.len().min(MAX_BATCH);
        (self.settings.clone(), self.calls.drain(..count).collect())
    }

    /// Gives a warning if spans have been lost, and none has been given lately.
    fn note_export(&mut self, count: usize, exported: anyhow::Result<()>) -> Option<String> {
        if exported.is_err() {
            self.lost += count;
        }
        if self.lost == 0 || !self.warnings.admits(clock::now(), WARNING_GAP) {
            return None;
        }
        let lost = units::count(std::mem::take(&mut self.lost), "span");
        Some(match exported {
            Ok(()) => format!("{lost} did not reach the OTLP collector, which is taking them now"),
            Err(error) => format!("{lost} did not reach the OTLP collector: {error:#}"),
        })
    }
}

/// Many backends' manuals give the URL with its path already on it.
fn traces_url(settings: &Telemetry) -> anyhow::Result<Url> {
    let mut url = Url::parse(settings.otlp.as_deref().unwrap_or_default()).context("its URL is not valid")?;
    let base = url.path().trim_end_matches('/').trim_end_matches("/v1/traces");
    url.set_path(&format!("{base}/v1/traces"));
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{InstanceKey, Moment};

    fn settings(url: &str) -> Telemetry {
        Telemetry { otlp: Some(url.into()), ..Telemetry::default() }
    }

    #[test]
    fn the_path_for_traces_is_appended_once() {
        for given in ["http://c/otel?k=1", "http://c/otel/?k=1", " http://c/otel/v1/traces/?k=1"] {
            assert_eq!(traces_url(&settings(given)).unwrap().as_str(), "http://c/otel/v1/traces?k=1");
        }
    }

    #[tokio::test]
    async fn a_full_queue_keeps_the_newest_spans_and_the_loss_is_told_once() {
        let tracer = Tracer::start(Telemetry::default(), "prod-1".into(), drop);
        let call = CallRecord::example(&InstanceKey::shared("db"), "lookup", "nightly", Moment::ZERO);
        tracer.offer(&call);
        assert!(tracer.0.queue.lock().calls.is_empty());

        // The test never yields, so nothing is sent.
        tracer.configure(settings("http://unused.invalid"));
        (0..MAX_QUEUED as u64 + 5).for_each(|id| tracer.offer(&CallRecord { id, ..call.clone() }));
        let mut queue = tracer.0.queue.lock();
        assert_eq!((queue.calls.len(), queue.calls[0].id), (MAX_QUEUED, 5));
        assert!(queue.note_export(2, Err(anyhow::anyhow!("no"))).unwrap().starts_with("7 spans did not reach"));
        assert_eq!(queue.note_export(2, Err(anyhow::anyhow!("no"))), None);
        queue.calls.clear();
    }
}
