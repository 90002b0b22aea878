//! Runs the terminal console. It knows only snapshots and commands, wherever the supervisors are.

mod actions;
mod app;
mod consequences;
mod dialog;
mod entry;
mod filter;
mod hosts;
mod input;
mod job_control;
mod keys;
mod links;
mod listing;
mod navigation;
mod problems;
mod question;
mod records;
mod repeats;
mod rewind;
mod selection;
mod server_list;
mod terminal;
#[cfg(test)]
mod tests;
mod theme;
mod traffic;
mod view;
mod view_data;

use std::io;
use std::time::Duration;

use chrono::Utc;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

pub use app::App;
use app::JobResult;
pub use hosts::{HostId, On};
use input::Keyboard;
use job_control::JobControl;
pub use links::Link;
use links::Links;
pub use rewind::Start;
use terminal::Screen;
use theme::Theme;
pub use view::draw;

use crate::snapshot::{Commander, Snapshot};

/// With several hosts some news is always arriving, so it is drawn at most this often. Keys are drawn at once.
const NEWS_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Options {
    /// Draw with ASCII only (the default when the locale is not UTF-8)
    #[arg(long)]
    pub ascii: bool,
    #[arg(skip)]
    pub start: Start,
}

/// Runs on one supervisor until the operator leaves, a signal arrives or the terminal dies.
pub async fn run(snapshots: watch::Receiver<Snapshot>, commander: Commander, options: Options) -> io::Result<()> {
    run_on_hosts(vec![Link { name: None, snapshots, commander }], options).await
}

pub async fn run_on_hosts(links: Vec<Link>, options: Options) -> io::Result<()> {
    let mut exit_signals = ExitSignals::listen()?;
    let mut job_control = JobControl::listen()?;
    let mut resized = signal(SignalKind::window_change())?;
    crate::sys::stderr::stop_debug_log_on_terminal();
    let mut screen = Screen::open(Theme::detect(options.ascii))?;
    let mut keyboard = Keyboard::open()?;
    let news_interval = if links.len() > 1 { NEWS_INTERVAL } else { Duration::ZERO };
    let mut app = App::on_hosts(links.iter().map(|link| link.name.clone()));
    let mut links = Links::new(links);
    let mut jobs = JoinSet::new();
    let opened = Instant::now();
    app.tick(Duration::ZERO, Utc::now());
    app.update(links.take_news());
    app.start(options.start);

    while !app.is_done() {
        app.tick(opened.elapsed(), Utc::now());
        app.update(links.take_news());
        while let Some(result) = jobs.try_join_next() {
            result.into_iter().for_each(|result| app.finish_job(result));
        }
        if app.take_repaint() {
            screen.invalidate();
        }
        screen.draw(|buffer| draw(&app, buffer))?;
        app.drawn();
        for job in app.jobs() {
            jobs.spawn(links.perform(job));
        }

        tokio::select! {
            keys = keyboard.keys() => match keys {
                Some(keys) => keys.into_iter().for_each(|key| app.press(key)),
                None => break,
            },
            result = news(&mut links, &mut jobs, news_interval) => {
                result.into_iter().for_each(|result| app.finish_job(result));
            }
            signal = job_control.next() => screen.follow(signal)?,
            _ = resized.recv() => screen.invalidate(),
            () = sleep_until(next_second(&app)) => {}
            () = exit_signals.arrived() => break,
        }
    }
    Ok(())
}

/// Waits for a snapshot or the result of a job, but for no less than `at_least`. This is cancel safe.
async fn news(links: &mut Links, jobs: &mut JoinSet<JobResult>, at_least: Duration) -> Option<JobResult> {
    if !at_least.is_zero() {
        tokio::time::sleep(at_least).await;
    }
    tokio::select! {
        () = links.changed() => None,
        Some(result) = jobs.join_next() => result.ok(),
    }
}

/// Returns the instant just after the clock on screen next changes.
fn next_second(app: &App) -> Instant {
    let millis = app.hosts.present_wall().timestamp_subsec_millis().min(1000);
    // The clock of a lost supervisor or of a recording stands still, and its age goes on.
    let stands_still = app.hosts.are_all_lost() || !app.hosts.has_clock;
    let millis = if stands_still { app.hosts.first().age.subsec_millis() } else { millis };
    Instant::now() + Duration::from_millis(u64::from(1005 - millis))
}

/// Listens for the signals that would otherwise end the process with the terminal still in raw mode.
pub(crate) struct ExitSignals(Vec<Signal>);

impl ExitSignals {
    pub fn listen() -> io::Result<Self> {
        let kinds = [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup(), SignalKind::quit()];
        kinds.into_iter().map(signal).collect::<io::Result<_>>().map(Self)
    }

    pub async fn arrived(&mut self) {
        futures_util::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
