//! Reads the config file again, and puts it in force.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::{Daemon, load_config, systemd};
use crate::config::Config;
use crate::model::Text;
use crate::snapshot::{Answer, CommandError, Event, EventKind, ReloadOptions, Reply};
use crate::supervisor::{ChangedFiles, Trials};
use crate::sys::blocking;

type Adopted = Result<(Vec<Text>, Trials), CommandError>;

impl Daemon {
    /// The config is in force when this returns. What it gives waits for the verdicts, and need not be run.
    pub(super) async fn reload(&self, options: ReloadOptions, by: Text) -> BoxFuture<'static, Answer> {
        let (path, supervisor) = (self.config_path.clone(), self.supervisor.clone());
        let read = blocking::run(move || (load_config(&path), supervisor.changed_files()));
        if options.dry_run {
            let (loaded, changed) = read.await;
            return std::future::ready(loaded.map(|config| self.dry_run(&config, &changed, options.force))).boxed();
        }
        systemd::reloading();
        let (loaded, changed) = read.await;
        let adopted = self.adopt(loaded, &changed, options.force, by);
        systemd::ready();
        let supervisor = self.supervisor.clone();
        let answer = async move {
            let lines = match adopted {
                Ok((lines, trials)) if options.no_wait => Ok(lines.into_iter().chain(trials.describe()).collect()),
                Ok((lines, trials)) => supervisor.await_verdicts(trials, lines).await,
                Err(failure) => Err(failure),
            };
            supervisor.conclude(lines).await
        };
        answer.boxed()
    }

    fn dry_run(&self, config: &Config, changed: &ChangedFiles, force: bool) -> Reply {
        let mut lines = self.differences(config, changed);
        lines.extend(self.supervisor.effects(config, changed, force));
        lines.push("This was a dry run, so nothing was changed.".into());
        Reply::Done(lines.into_iter().map(Text::from).collect())
    }

    fn differences(&self, config: &Config, changed: &ChangedFiles) -> Vec<String> {
        let mut lines = self.supervisor.differences(config, changed);
        if lines.is_empty() {
            lines.push(format!("the config has not changed in {}", self.config_path.display()));
        }
        lines
    }

    /// Puts all of a config in force, or none of it.
    pub(super) fn adopt(
        &self,
        loaded: Result<Config, CommandError>,
        changed: &ChangedFiles,
        force: bool,
        by: Text,
    ) -> Adopted {
        let rebind = |config: Config| self.rebind(&config).map(|()| config).map_err(CommandError::failed);
        match loaded.and_then(rebind) {
            Ok(config) => Ok(self.apply(config, changed, force, by)),
            Err(mut failure) => {
                let message = format!("the reload changed nothing: {failure}");
                self.supervisor.record(Event::new(EventKind::Warning, message).by(Some(by)));
                failure.lines.push("Nothing was changed.".into());
                Err(failure)
            }
        }
    }

    /// Moves all listeners, or none.
    fn rebind(&self, config: &Config) -> std::io::Result<()> {
        self.control.rebind(&config.control)?;
        let put_back = |_: &_| drop(self.control.rebind(&self.supervisor.config().control));
        self.gateway.rebind(&config.gateway).inspect_err(put_back)
    }

    fn apply(&self, config: Config, changed: &ChangedFiles, force: bool, by: Text) -> (Vec<Text>, Trials) {
        let differences = self.differences(&config, changed);
        self.alerter.configure(config.alerts.clone());
        self.tracer.configure(config.telemetry.clone());
        let trials = self.supervisor.reconfigure(Arc::new(config), changed, force, by.clone());
        self.supervisor.record(Event::new(EventKind::Reloaded, differences.join("; ")).by(Some(by)));
        (differences.into_iter().map(Text::from).collect(), trials)
    }
}
