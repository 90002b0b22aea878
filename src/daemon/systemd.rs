//! Tells systemd how we are. Outside a unit of `Type=notify`, all of this does nothing.

use sd_notify::NotifyState;

use crate::sys::task;

fn notify(states: &[NotifyState]) {
    let _ = sd_notify::notify(states);
}

pub fn ready() {
    notify(&[NotifyState::Ready]);
}

pub fn reloading() {
    if let Ok(now) = NotifyState::monotonic_usec_now() {
        notify(&[NotifyState::Reloading, now]);
    }
}

pub fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// The watchdog is fed from the thread that carries calls, so that if it stalls, systemd knows.
pub fn keep_watchdog_fed() {
    let Some(limit) = sd_notify::watchdog_enabled() else { return };
    task::keep_running(move || async move {
        loop {
            notify(&[NotifyState::Watchdog]);
            tokio::time::sleep(limit / 3).await;
        }
    });
}
