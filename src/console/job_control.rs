//! Lets a shell stop the console and bring it back.

use std::io;

use nix::sys::signal::{self, SaFlags, SigAction, SigHandler, SigSet};
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex};
use tokio::signal::unix::{Signal, SignalKind};

pub struct JobControl {
    stops: Signal,
    continues: Signal,
}

#[derive(Clone, Copy, PartialEq)]
pub enum JobSignal {
    Stop,
    Continue,
}

impl JobControl {
    pub fn listen() -> io::Result<Self> {
        let listen = |number| tokio::signal::unix::signal(SignalKind::from_raw(number));
        Ok(Self { stops: listen(libc::SIGTSTP)?, continues: listen(libc::SIGCONT)? })
    }

    /// It is safe to cancel.
    pub async fn next(&mut self) -> JobSignal {
        tokio::select! {
            _ = self.stops.recv() => JobSignal::Stop,
            _ = self.continues.recv() => JobSignal::Continue,
        }
    }
}

/// Has a raw terminal turn ctrl-z into a signal again. The terminal sends that to the whole job, which may include ssh
/// or a wrapper script, and a shell takes over only once those have stopped too.
pub fn allow_suspend_key() -> io::Result<()> {
    let mut modes = termios::tcgetattr(io::stdin())?;
    modes.local_modes |= LocalModes::ISIG;
    for key in [SpecialCodeIndex::VINTR, SpecialCodeIndex::VQUIT] {
        modes.special_codes[key] = libc::_POSIX_VDISABLE;
    }
    Ok(termios::tcsetattr(io::stdin(), OptionalActions::Now, &modes)?)
}

/// Returns true if a shell has taken the terminal already, and has set its own modes.
pub fn is_in_background() -> bool {
    termios::tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != rustix::process::getpgrp())
}

/// Stops this process until it is continued. Where no shell could continue it, as under `ssh -t`, the kernel discards
/// SIGTSTP and this returns at once, which SIGSTOP would not.
pub fn stop_ourselves() -> io::Result<()> {
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: The default action runs no code of ours.
    let ours = unsafe { signal::sigaction(signal::SIGTSTP, &default) }?;
    let raised = signal::raise(signal::SIGTSTP);
    // SAFETY: This puts back the handler that was installed a moment ago.
    unsafe { signal::sigaction(signal::SIGTSTP, &ours) }?;
    Ok(raised?)
}
