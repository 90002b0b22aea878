//! Runs the terminal console. It knows only snapshots and commands, wherever the supervisor is.

mod app;
mod dialog;
mod input;
mod keys;
mod server_list;
mod terminal;
#[cfg(test)]
mod tests;
mod theme;
mod view;
mod view_data;

use std::io;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

pub use app::App;
use app::{Job, JobResult};
use input::Keyboard;
use terminal::Screen;
use theme::Theme;
pub use view::draw;

use crate::snapshot::{Commander, Snapshot};

/// An action on many marked servers has at most this many commands outstanding.
const PARALLEL_COMMANDS: usize = 8;

#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Options {
    /// Draw with ASCII only (the default when the locale is not UTF-8)
    #[arg(long)]
    pub ascii: bool,
}

/// Runs until the operator leaves, a signal arrives or the terminal dies.
pub async fn run(mut snapshots: watch::Receiver<Snapshot>, commander: Commander, options: Options) -> io::Result<()> {
    let mut exit_signals = ExitSignals::listen()?;
    let mut resized = signal(SignalKind::window_change())?;
    crate::sys::stderr::stop_debug_log_on_terminal();
    let mut screen = Screen::open(Theme::detect(options.ascii))?;
    let mut keyboard = Keyboard::open()?;
    let mut app = App::new(snapshots.borrow_and_update().clone());
    let mut last_update = Instant::now();
    let mut jobs = JoinSet::new();
    let mut has_publisher = true;

    while !app.is_done() {
        app.tick(last_update.elapsed());
        for job in app.jobs() {
            jobs.spawn(perform(job, commander.clone()));
        }
        if app.take_repaint() {
            screen.invalidate();
        }
        screen.draw(|buffer| draw(&app, buffer))?;
        app.drawn();

        tokio::select! {
            keys = keyboard.keys() => match keys {
                Some(keys) => keys.into_iter().for_each(|key| app.press(key)),
                None => break,
            },
            change = snapshots.changed(), if has_publisher => {
                has_publisher = change.is_ok();
                let mut snapshot = snapshots.borrow_and_update().clone();
                if !has_publisher {
                    snapshot.attachment.lost.get_or_insert_with(|| "the supervisor has stopped".into());
                }
                if snapshot.now != app.snapshot.now {
                    last_update = Instant::now();
                }
                app.update(snapshot);
            }
            Some(Ok(result)) = jobs.join_next() => app.finish_job(result),
            _ = resized.recv() => screen.invalidate(),
            () = sleep_until(next_second(&app)) => {}
            () = exit_signals.arrived() => break,
        }
    }
    Ok(())
}

/// Returns the instant just after the clock on screen next changes.
fn next_second(app: &App) -> Instant {
    let wall = app.snapshot.wall + app.age;
    Instant::now() + Duration::from_millis(u64::from(1005 - wall.timestamp_subsec_millis().min(1000)))
}

async fn perform(job: Job, commander: Commander) -> JobResult {
    match job {
        Job::Query { epoch, command } => JobResult::Answered { epoch, answer: commander.ask(command).await },
        Job::Act(commands) => {
            let asked = stream::iter(commands).map(|command| commander.ask(command));
            JobResult::Acted(asked.buffer_unordered(PARALLEL_COMMANDS).collect().await)
        }
    }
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
