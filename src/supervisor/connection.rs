//! Makes, probes and replaces one instance's link, and passes on what it says.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;

use super::launch::Endpoint;
use super::runner::Subject;
use crate::clock;
use crate::policy::{Report, Trouble, TroubleKind};
use crate::snapshot::{Event, EventKind};
use crate::upstream::{Fault, Link, LinkError, LinkEvent, Options, Sink};
use crate::wire::Message;

/// A server whose lists take longer is ready without them, and they follow.
const LISTING_WAIT: Duration = Duration::from_secs(3);
/// Every violation goes to the log, but a stream of them does not fill the history.
const VIOLATION_EVENT_GAP: Duration = Duration::from_secs(10);
const MAX_EARLY_MESSAGES: usize = 16;

pub fn trouble(error: LinkError) -> Trouble {
    let kind = match error.fault {
        Fault::Unreachable => TroubleKind::Unreachable,
        Fault::Lost => TroubleKind::Lost,
        Fault::ServerError | Fault::Unparsable => TroubleKind::Broken,
        Fault::TooLarge => TroubleKind::TooLarge,
        Fault::RateLimited(rest) => TroubleKind::RateLimited(rest),
        Fault::NeedsAuth => TroubleKind::NeedsAuth,
        Fault::Rejected => TroubleKind::Rejected,
        Fault::Busy => TroubleKind::Clogged,
    };
    Trouble { kind, delivered: error.delivered, detail: error.detail.into() }
}

impl Subject {
    pub fn spawn_for_link(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runner(|runner| {
            while runner.link_tasks.try_join_next().is_some() {}
            runner.link_tasks.spawn(task);
        });
    }

    pub fn link_options(&self) -> Options {
        let (settings, listener) = (self.settings(), self.handle.0.listener.get());
        Options {
            transport: settings.launch.transport,
            protocol: settings.launch.protocol,
            max_message: self.handle.config().gateway.max_message,
            capabilities: listener.map_or_else(|| serde_json::json!({}), |listener| listener.capabilities(&self.key)),
            session: self.runner(|runner| runner.session.take()).flatten(),
        }
    }

    pub fn sink(&self, stdio: bool) -> Sink {
        let subject = self.clone();
        Arc::new(move |event| subject.on_link_event(event, stdio))
    }

    pub async fn connect(self, endpoint: Endpoint) {
        let stdio = endpoint.is_stdio();
        let child = self.runner(|runner| runner.child.clone()).flatten();
        let opened = endpoint.open(self.link_options(), self.sink(stdio)).await;
        let ready = match opened {
            Ok(link) => self.take_into_use(link).await,
            Err(error) => Err(error),
        };
        match (ready, child) {
            (Ok(()), _) => self.handle.0.measure_soon.notify_one(),
            (Err(error), Some(_)) if stdio && error.fault == Fault::Lost => self.mourn(&error.detail).await,
            (Err(error), child) => {
                let detail = child.map_or_else(|| error.detail.clone(), |child| child.with_last_words(&error.detail));
                self.report(Report::StartFailed(trouble(LinkError { detail, ..error })));
            }
        }
    }

    async fn take_into_use(&self, link: Link) -> Result<(), LinkError> {
        link.set_max_message(self.handle.config().gateway.max_message);
        let early = self.runner(|runner| {
            runner.link = Some(link.clone());
            std::mem::take(&mut runner.early)
        });
        early.into_iter().flatten().for_each(|message| self.pass_on(message));
        let _ = tokio::time::timeout(LISTING_WAIT, self.fetch_lists(&link)).await;
        if let Some(error) = self.runner(|runner| runner.lost.take()).flatten() {
            return Err(error);
        }
        let (transport, protocol) = (link.transport().into(), link.handshake().version.as_str().into());
        self.report(Report::Linked { transport, protocol });
        self.handle.tell_listener(|listener| listener.linked(&self.key, &link));
        Ok(())
    }

    /// The fetch goes on even if what is returned is dropped.
    pub fn fetch_lists(&self, link: &Link) -> tokio::sync::oneshot::Receiver<()> {
        let (subject, link) = (self.clone(), link.clone());
        let (done, finished) = tokio::sync::oneshot::channel();
        self.spawn_for_link(async move {
            subject.handle.refresh_catalog(&subject.key, &link).await;
            let _ = done.send(());
        });
        finished
    }

    pub fn reconnect(self) {
        self.unlink();
        self.clone().spawn_for_link(async move {
            let patience = self.settings().keepalive.timeout;
            match self.prepare().await.and_then(|prepared| prepared.into_endpoint(patience)) {
                Ok(endpoint) => self.connect(endpoint).await,
                Err(problem) => self.report(Report::StartFailed(Trouble::unreachable(problem))),
            }
        });
    }

    pub fn unlink(&self) -> Option<Link> {
        let (link, tasks) = self.runner(|runner| {
            (runner.early, runner.lost) = (Vec::new(), None);
            (runner.link.take(), std::mem::replace(&mut runner.link_tasks, JoinSet::new()))
        })?;
        drop(tasks);
        let link = link?;
        link.close();
        self.handle.tell_listener(|listener| listener.unlinked(&self.key));
        Some(link)
    }

    fn link(&self) -> Option<Link> {
        self.runner(|runner| runner.link.clone())?
    }

    pub fn probe(self, number: u64) {
        let Some(link) = self.link() else { return };
        let rules = self.settings().keepalive;
        self.clone().spawn_for_link(async move {
            let sent = clock::now();
            let trouble = link.probe(rules.method, rules.timeout).await.err().map(trouble);
            // Whether silence is a miss is for the policy to say, since it knows if we ourselves were stalled.
            if trouble.is_none() || clock::now() - sent < rules.timeout {
                self.report(Report::Probed { probe: number, trouble });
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
                self.runner(|runner| runner.log.add_line(&line));
            }
            LinkEvent::Violation(what) => self.note_violation(what),
            LinkEvent::Renewed => {
                if let Some(link) = self.link() {
                    self.greet(&link);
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
        let is_news = self.runner(|runner| {
            runner.log.add_line(format!("[mcpwarden] {what}").as_bytes());
            runner.violation_events.admits(now, VIOLATION_EVENT_GAP)
        });
        if is_news == Some(true) {
            self.handle.record(Event::about(&self.key, EventKind::ProtocolError, what));
        }
    }

    fn pass_on(&self, message: Message) {
        if let Some(link) = self.link() {
            return self.handle.tell_listener(|listener| listener.heard(&self.key, &link, message));
        }
        self.runner(|runner| {
            if runner.early.len() < MAX_EARLY_MESSAGES {
                runner.early.push(message);
            }
        });
    }

    /// For a link that stays ready, though its session is new or we are.
    pub fn greet(&self, link: &Link) {
        self.fetch_lists(link);
        self.handle.tell_listener(|listener| listener.linked(&self.key, link));
    }

    fn closed(&self, error: LinkError, stdio: bool) {
        let detail = error.detail.clone();
        self.runner(|runner| runner.lost = Some(error));
        if !stdio {
            return self.report(Report::LinkLost(detail.into()));
        }
        // Said before the link fails its calls, so that they wait to hear the cause.
        self.report(Report::Dying);
        let subject = self.clone();
        self.spawn_for_link(async move { subject.mourn(&detail).await });
    }
}
