//! The descriptors that pass to the next binary in an upgrade.
//!
//! Every module saves itself the same way: synchronously, and without disturbing anything. Nothing runs between
//! the last save and the `exec`, so what was saved is exact, and a failed upgrade has nothing to undo.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Serialize};

/// Names one descriptor in a saved form, by its place in the handover's list.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Slot(usize);

impl Slot {
    pub const FIRST: Self = Self(0);
}

#[derive(Debug, Default)]
pub struct Descriptors(Vec<Option<OwnedFd>>);

impl Descriptors {
    /// Keeps a copy of a descriptor for the next binary.
    pub fn keep(&mut self, descriptor: impl AsFd) -> io::Result<Slot> {
        self.0.push(Some(descriptor.as_fd().try_clone_to_owned()?));
        Ok(Slot(self.0.len() - 1))
    }

    pub fn take(&mut self, slot: Slot) -> io::Result<OwnedFd> {
        let descriptor = self.0.get_mut(slot.0).and_then(Option::take);
        descriptor.ok_or_else(|| io::Error::other("the handover names a descriptor that it does not hold"))
    }

    /// Gives the numbers of the copies, in the order of their slots.
    pub fn numbers(&self) -> Vec<RawFd> {
        self.0.iter().flatten().map(AsRawFd::as_raw_fd).collect()
    }

    /// Lets the copies survive an `exec`.
    pub fn make_inheritable(&self) -> io::Result<()> {
        Ok(self.0.iter().flatten().try_for_each(|fd| fcntl_setfd(fd, FdFlags::empty()))?)
    }

    /// Takes ownership of what the previous binary left open.
    ///
    /// # Safety
    /// Each number must be an open descriptor that nothing else in this process owns.
    pub unsafe fn inherit(numbers: &[RawFd]) -> io::Result<Self> {
        let own = |&number: &RawFd| {
            // Asked first, since an `OwnedFd` must not hold a number that is not open.
            std::fs::symlink_metadata(format!("/proc/self/fd/{number}"))?;
            // SAFETY: the caller promises that nothing else owns it. A descriptor can cross an `exec` only as a bare number.
            let fd = unsafe { OwnedFd::from_raw_fd(number) };
            fcntl_setfd(&fd, FdFlags::CLOEXEC)?;
            Ok(Some(fd))
        };
        numbers.iter().map(own).collect::<io::Result<_>>().map(Self)
    }
}
