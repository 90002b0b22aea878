//! The terminal dashboard. It knows only snapshots and commands, wherever the supervisor is.

mod app;
mod dialog;
mod feed;
mod input;
mod keys;
mod roster;
mod terminal;
#[cfg(test)]
mod tests;
mod theme;
mod view;

use std::io;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

pub use app::App;
use app::{Errand, Outcome};
use input::Keyboard;
use terminal::Screen;
use theme::Theme;
pub use view::draw;

use crate::snapshot::{Commander, Snapshot};

/// How many commands of one action on marked servers are outstanding at a time.
const PARALLEL_COMMANDS: usize = 8;

#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Options {
    /// Draw with ASCII only (the default when the locale is not UTF-8)
    #[arg(long)]
    pub ascii: bool,
}

/// Runs until the operator leaves, a signal arrives or the terminal dies.
pub async fn run(mut snapshots: watch::Receiver<Snapshot>, commander: Commander, options: Options) -> io::Result<()> {
    let mut endings = Endings::listen()?;
    let mut resized = signal(SignalKind::window_change())?;
    crate::sys::stderr::stop_debug_log_on_terminal();
    let mut screen = Screen::open(Theme::detect(options.ascii))?;
    let mut keyboard = Keyboard::open()?;
    let mut app = App::new(snapshots.borrow_and_update().clone());
    let mut heard = Instant::now();
    let mut errands = JoinSet::new();
    let mut published = true;

    while !app.is_done() {
        app.tick(heard.elapsed());
        for errand in app.errands() {
            errands.spawn(perform(errand, commander.clone()));
        }
        if app.take_repaint() {
            screen.forget();
        }
        screen.draw(|buffer| draw(&app, buffer))?;
        app.drawn();

        tokio::select! {
            keys = keyboard.keys() => match keys {
                Some(keys) => keys.into_iter().for_each(|key| app.press(key)),
                None => break,
            },
            change = snapshots.changed(), if published => {
                published = change.is_ok();
                let mut snapshot = snapshots.borrow_and_update().clone();
                if !published {
                    snapshot.attachment.lost.get_or_insert_with(|| "the supervisor has stopped".into());
                }
                if snapshot.now != app.snapshot.now {
                    heard = Instant::now();
                }
                app.update(snapshot);
            }
            Some(Ok(outcome)) = errands.join_next() => app.settle(outcome),
            _ = resized.recv() => screen.forget(),
            () = sleep_until(next_second(&app)) => {}
            () = endings.arrived() => break,
        }
    }
    Ok(())
}

/// Just past the moment at which the clock on screen changes.
fn next_second(app: &App) -> Instant {
    let wall = app.snapshot.wall + app.age;
    Instant::now() + Duration::from_millis(u64::from(1005 - wall.timestamp_subsec_millis().min(1000)))
}

async fn perform(errand: Errand, commander: Commander) -> Outcome {
    match errand {
        Errand::Query { epoch, command } => Outcome::Answered { epoch, answer: commander.ask(command).await },
        Errand::Act(commands) => {
            let asked = stream::iter(commands).map(|command| commander.ask(command));
            Outcome::Acted(asked.buffer_unordered(PARALLEL_COMMANDS).collect().await)
        }
    }
}

/// The signals that would otherwise end the process with the terminal still raw.
pub(crate) struct Endings(Vec<Signal>);

impl Endings {
    pub fn listen() -> io::Result<Self> {
        let kinds = [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup(), SignalKind::quit()];
        kinds.into_iter().map(signal).collect::<io::Result<_>>().map(Self)
    }

    pub async fn arrived(&mut self) {
        futures_util::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
