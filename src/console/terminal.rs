//! Takes over the terminal, draws on it with as few bytes as possible, and always restores it.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use crossterm::event::{DisableBracketedPaste, EnableBracketedPaste};
use crossterm::style::{Attribute, SetAttribute};
use crossterm::terminal::{self as term, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use ratatui::backend::{Backend, CrosstermBackend};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;

use super::job_control::{self, JobSignal};
use super::theme::Theme;

/// A window's size is whatever its other end claims, and a buffer is allocated for it.
const MAX_COLUMNS: u16 = 1000;
const MAX_ROWS: u16 = 500;

static IS_RAW: AtomicBool = AtomicBool::new(false);

pub struct Screen {
    theme: Theme,
    /// This is what the terminal shows now. It is empty if that is not known.
    shown: Buffer,
}

impl Screen {
    pub fn open(theme: Theme) -> io::Result<Self> {
        if !io::stdin().is_terminal() || !io::stdout().is_terminal() {
            return Err(io::Error::other(
                "the console needs a terminal: use `ssh -t`, or `mcpwarden status` in a script",
            ));
        }
        let report = std::panic::take_hook();
        let console = std::thread::current().id();
        std::panic::set_hook(Box::new(move |panic| {
            // The terminal is restored first, or the message would vanish with the alternate screen.
            if std::thread::current().id() == console {
                restore();
            }
            report(panic);
        }));
        let screen = Self { theme, shown: Buffer::default() };
        take_over()?;
        Ok(screen)
    }

    /// Gives the terminal back for as long as we are stopped. Afterwards nothing is known of its modes or its content.
    pub fn follow(&mut self, signal: JobSignal) -> io::Result<()> {
        restore();
        if signal == JobSignal::Stop {
            job_control::stop_ourselves()?;
        }
        self.invalidate();
        take_over()
    }

    /// Makes the next frame redraw every cell.
    pub fn invalidate(&mut self) {
        self.shown = Buffer::default();
    }

    /// Writes the cells that changed as one synchronised frame, and nothing at all if none did.
    pub fn draw(&mut self, paint: impl FnOnce(&mut Buffer)) -> io::Result<()> {
        let mut next = Buffer::empty(size()?);
        paint(&mut next);
        self.theme.adapt(&mut next);
        if next == self.shown {
            return Ok(());
        }
        let mut frame = Vec::new();
        queue!(frame, term::BeginSynchronizedUpdate)?;
        if next.area != self.shown.area {
            queue!(frame, Clear(ClearType::All))?;
            self.shown = Buffer::empty(next.area);
        }
        CrosstermBackend::new(&mut frame).draw(self.shown.diff_iter(&next))?;
        queue!(frame, term::EndSynchronizedUpdate)?;
        self.shown = next;
        let mut stdout = io::stdout().lock();
        stdout.write_all(&frame)?;
        stdout.flush()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore();
    }
}

fn size() -> io::Result<Rect> {
    let size = rustix::termios::tcgetwinsize(io::stdout())?;
    Ok(match (size.ws_col, size.ws_row) {
        // A serial line, or a pty that nobody has sized, reports zero.
        (0, _) | (_, 0) => Rect::new(0, 0, 80, 24),
        (columns, rows) => Rect::new(0, 0, columns.min(MAX_COLUMNS), rows.min(MAX_ROWS)),
    })
}

fn take_over() -> io::Result<()> {
    // crossterm does nothing if it believes the terminal to be raw still.
    term::disable_raw_mode()?;
    term::enable_raw_mode()?;
    IS_RAW.store(true, Ordering::SeqCst);
    job_control::allow_suspend_key()?;
    execute!(io::stdout(), term::EnterAlternateScreen, term::DisableLineWrap, EnableBracketedPaste, cursor::Hide)
}

/// Errors go unreported, since the only place to report them is the terminal that caused them.
fn restore() {
    if IS_RAW.swap(false, Ordering::SeqCst) {
        if !job_control::is_in_background() {
            let _ = term::disable_raw_mode();
        }
        let _ = execute!(
            io::stdout(),
            SetAttribute(Attribute::Reset),
            DisableBracketedPaste,
            term::EnableLineWrap,
            term::LeaveAlternateScreen,
            cursor::Show
        );
    }
}
