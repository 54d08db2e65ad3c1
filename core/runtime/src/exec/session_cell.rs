//! A session that a child process can take over from the middle of a call.

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::{Error, Module, Result, Session, fork};

const NOBODY: u64 = 0;

/// Lends a session to one thread at a time. A mutex would stay locked in a child whose parent was in a call.
pub struct SessionCell {
    module: Module,
    threads: usize,
    holder: AtomicU64,
    session: UnsafeCell<ManuallyDrop<Session>>,
}

// SAFETY: a session is `Send`, and only the thread in `holder` touches it.
unsafe impl Sync for SessionCell {}

/// Hands the cell on when it is dropped.
struct Hold<'a> {
    holder: &'a AtomicU64,
    next: u64,
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.holder.store(self.next, Release);
    }
}

impl SessionCell {
    /// A new session of `module`.
    ///
    /// # Safety
    /// A child process may use the cell only if [`before_fork`](fork::before_fork) was called for its fork.
    pub unsafe fn new(module: &Module, threads: usize) -> Result<SessionCell> {
        // SAFETY: the caller answers for forks.
        Ok(unsafe { SessionCell::around(module.session_with_threads(threads)?) })
    }

    /// A cell around a session that exists.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub unsafe fn around(session: Session) -> SessionCell {
        let module = session.module().clone();
        let threads = session.threads();
        SessionCell {
            module,
            threads,
            holder: AtomicU64::new(NOBODY),
            session: UnsafeCell::new(ManuallyDrop::new(session)),
        }
    }

    /// Lends the session to `work`. It never waits, and fails if the session is in use.
    pub fn with<T>(&self, work: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        let claim = |holder| (holder == NOBODY || fork::was_left_behind(holder)).then(fork::current_thread);
        let Ok(earlier) = self.holder.fetch_update(AcqRel, Acquire, claim) else {
            return Err(Error::Input("the session is in the middle of a call; use another session".into()));
        };
        let mut hold = Hold { holder: &self.holder, next: earlier };
        // SAFETY: this thread holds the cell, and an earlier holder has let go or does not exist in this process.
        let session = unsafe { &mut *self.session.get() };
        if earlier != NOBODY {
            let mut successor = self.module.session_with_threads(self.threads)?;
            successor.take_state_from(session)?;
            // The rest of the old one stopped at any point, so it cannot even be dropped.
            *session = ManuallyDrop::new(successor);
            hold.next = NOBODY;
        }
        work(session)
    }
}

impl Drop for SessionCell {
    fn drop(&mut self) {
        if *self.holder.get_mut() == NOBODY {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(self.session.get_mut()) };
        }
    }
}
