//! Makes, probes and replaces one instance's link, and passes on what it says.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use super::launch::Endpoint;
use super::listing::ListFetcher;
use super::runner::Runner;
use crate::policy::{InstanceError, InstanceErrorKind, Report};
use crate::snapshot::{Event, EventKind};
use crate::sys::clock;
use crate::upstream::{Link, LinkError, LinkErrorKind, LinkEvent, Options, Sink};
use crate::wire::Message;

/// A server whose lists take longer is ready without them, and they follow.
const LISTING_WAIT: Duration = Duration::from_secs(3);
/// Every violation goes to the log, but a stream of them does not fill the history.
const VIOLATION_EVENT_GAP: Duration = Duration::from_secs(10);
const MAX_EARLY_MESSAGES: usize = 16;

pub fn instance_error(error: LinkError) -> InstanceError {
    let kind = match error.fault {
        LinkErrorKind::Unreachable => InstanceErrorKind::Unreachable,
        LinkErrorKind::Lost => InstanceErrorKind::Lost,
        LinkErrorKind::ServerError | LinkErrorKind::Unparsable => InstanceErrorKind::BadReply,
        LinkErrorKind::TooLarge => InstanceErrorKind::TooLarge,
        LinkErrorKind::RateLimited(rest) | LinkErrorKind::Away(rest) => InstanceErrorKind::RateLimited(rest),
        LinkErrorKind::NeedsAuth => InstanceErrorKind::NeedsAuth,
        LinkErrorKind::IssuerDown => InstanceErrorKind::IssuerDown,
        LinkErrorKind::Rejected => InstanceErrorKind::Rejected,
        LinkErrorKind::Busy => InstanceErrorKind::NotReading,
    };
    InstanceError { kind, delivered: error.delivered, detail: error.detail.into() }
}

impl Runner {
    pub fn spawn_for_link(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.with_resources(|resources| {
            while resources.link_tasks.try_join_next().is_some() {}
            resources.link_tasks.spawn(task);
        });
    }

    pub fn link_options(&self) -> Options {
        let (settings, listener) = (self.settings(), self.handle.0.listener.get());
        Options {
            transport: settings.launch.transport,
            protocol: settings.launch.protocol,
            max_message: self.handle.config().gateway.max_message,
            capabilities: listener.map_or_else(|| serde_json::json!({}), |listener| listener.capabilities(&self.key)),
            session: self.with_resources(|resources| resources.session.clone()).flatten(),
        }
    }

    pub fn sink(&self, stdio: bool) -> Sink {
        let runner = self.clone();
        Arc::new(move |event| runner.on_link_event(event, stdio))
    }

    pub async fn connect(self, endpoint: Endpoint) {
        let stdio = endpoint.is_stdio();
        let child = self.with_resources(|resources| resources.child.clone()).flatten();
        let opened = endpoint.open(self.link_options(), self.sink(stdio)).await;
        let ready = match opened {
            Ok(link) => self.make_ready(link).await,
            Err(error) => Err(error),
        };
        match (ready, child) {
            (Ok(()), _) => self.handle.0.measure_soon.notify_one(),
            (Err(error), Some(_)) if stdio && error.fault == LinkErrorKind::Lost => {
                self.report_exit(&error.detail).await
            }
            (Err(error), child) => {
                let detail =
                    child.map_or_else(|| error.detail.as_str().into(), |child| child.cause_with_stderr(&error.detail));
                self.report(Report::StartFailed(InstanceError { detail, ..instance_error(error) }));
            }
        }
    }

    async fn make_ready(&self, link: Link) -> Result<(), LinkError> {
        link.set_max_message(self.handle.config().gateway.max_message);
        self.with_resources(|resources| {
            resources.link = Some(link.clone());
            resources.session = None;
        });
        self.pass_on_early();
        self.prove(&link).await?;
        // Agents see nothing of a second life until it takes over.
        let is_second = self.is_second();
        if !is_second {
            let _ = tokio::time::timeout(LISTING_WAIT, self.fetch_lists(&link)).await;
        }
        self.await_roots(&link).await;
        if let Some(error) = self.with_resources(|resources| resources.lost.take()).flatten() {
            return Err(error);
        }
        let (transport, protocol) = (link.transport().into(), link.handshake().version.as_str().into());
        self.report(Report::Linked { transport, protocol });
        if !is_second {
            self.handle.tell_listener(|listener| listener.linked(&self.key, &link));
        }
        Ok(())
    }

    /// The fetch goes on even if what is returned is dropped.
    pub fn fetch_lists(&self, link: &Link) -> tokio::sync::oneshot::Receiver<()> {
        let (runner, link) = (self.clone(), link.clone());
        let (done, finished) = tokio::sync::oneshot::channel();
        self.spawn_for_link(async move {
            ListFetcher::new(&runner.handle, &runner.key, &link).refresh_all().await;
            let _ = done.send(());
        });
        finished
    }

    pub fn reconnect(self) {
        self.unlink();
        self.clone().spawn_for_link(async move {
            let attempt_timeout = self.settings().keepalive.timeout;
            let prepared = self.prepare(self.settings(), self.files_for_link()).await;
            match prepared.and_then(|prepared| prepared.into_endpoint(attempt_timeout)) {
                Ok(endpoint) => self.connect(endpoint).await,
                Err(problem) => self.report(Report::StartFailed(InstanceError::unreachable(problem))),
            }
        });
    }

    pub fn unlink(&self) -> Option<Link> {
        let (link, tasks) = self.with_resources(|resources| {
            resources.early.clear();
            resources.lost = None;
            (resources.link.take(), std::mem::replace(&mut resources.link_tasks, JoinSet::new()))
        })?;
        drop(tasks);
        let link = link?;
        link.close();
        if !self.is_second() {
            self.handle.tell_listener(|listener| listener.unlinked(&self.key));
        }
        Some(link)
    }

    pub fn link(&self) -> Option<Link> {
        self.with_resources(|resources| resources.link.clone())?
    }

    pub fn probe(self, number: u64) {
        let Some(link) = self.link() else { return };
        let rules = self.settings().keepalive;
        self.clone().spawn_for_link(async move {
            let sent = clock::now();
            let error = link.probe(rules.method, rules.timeout).await.err().map(instance_error);
            // Whether silence is a miss is for the policy to say, since it knows if we ourselves were stalled.
            if error.is_none() || clock::now() - sent < rules.timeout {
                self.report(Report::Probed { probe: number, error });
            }
        });
    }

    pub fn replace_idle_connections(self) {
        if let Some(link) = self.link() {
            link.replace_idle_connections();
        }
    }

    fn on_link_event(&self, event: LinkEvent, stdio: bool) {
        match event {
            LinkEvent::Message(message) => self.pass_on(message),
            LinkEvent::Noise(line) => {
                self.with_resources(|resources| resources.log.add_line(&line));
            }
            LinkEvent::Violation(what) => self.note_violation(what),
            LinkEvent::Renewed => {
                if let Some(link) = self.link() {
                    self.announce_link(&link);
                }
            }
            LinkEvent::CredentialChanged => {
                self.handle.tell_listener(|listener| listener.credential_changed(&self.key))
            }
            LinkEvent::Closed(error) => self.closed(error, stdio),
        }
    }

    fn note_violation(&self, what: String) {
        let now = clock::now();
        let is_news = self.with_resources(|resources| {
            resources.log.add_line(format!("[mcpwarden] {what}").as_bytes());
            resources.violation_events.admits(now, VIOLATION_EVENT_GAP)
        });
        if is_news == Some(true) {
            self.handle.record(Event::about(&self.key, EventKind::ProtocolError, what));
        }
    }

    pub fn pass_on_early(&self) {
        let early = self.with_resources(|resources| std::mem::take(&mut resources.early));
        early.into_iter().flatten().for_each(|message| self.pass_on(message));
    }

    fn pass_on(&self, message: Message) {
        if message.method() == "roots/list" && self.key.scope.is_some() {
            self.with_resources(|resources| resources.asked_for_roots = true);
        }
        // Whatever else a candidate says would be taken for the work of a call to the process that serves.
        let must_wait = self.handle.0.state.lock().policy.is_candidate(self.life) && message.method() != "roots/list";
        if !must_wait && let Some(link) = self.link() {
            return self.handle.tell_listener(|listener| listener.heard(&self.key, &link, message));
        }
        self.with_resources(|resources| {
            if resources.early.len() < MAX_EARLY_MESSAGES {
                resources.early.push(message);
            }
        });
    }

    /// A link that stays ready is announced again when its session is renewed, and after an upgrade.
    pub fn announce_link(&self, link: &Link) {
        if self.is_second() {
            return;
        }
        self.fetch_lists(link);
        self.handle.tell_listener(|listener| listener.linked(&self.key, link));
    }

    fn closed(&self, error: LinkError, stdio: bool) {
        let detail = error.detail.clone();
        self.with_resources(|resources| resources.lost = Some(error));
        if !stdio {
            // The policy has not heard of a rest that was asked for in answer to a stream or a listing.
            if let Some(rest) = self.link().and_then(|link| link.rest_left()) {
                self.report(Report::RateLimited(rest));
            }
            return self.report(Report::LinkLost(detail.into()));
        }
        // This is reported before the link fails its calls, so that they wait to hear the cause.
        self.report(Report::Dying);
        let runner = self.clone();
        self.spawn_for_link(async move { runner.report_exit(&detail).await });
    }
}
