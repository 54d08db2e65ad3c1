//! What is left after `fork`. The child has all the memory, but only the thread that forked.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

/// How many forks lie between this process and the first that asked.
static GENERATION: AtomicU64 = AtomicU64::new(0);

static NEXT_THREAD: AtomicU64 = AtomicU64::new(1);
/// Threads with lower numbers were an ancestor's, but for the one that forked.
static FIRST_OWN_THREAD: AtomicU64 = AtomicU64::new(0);
static THREAD_THAT_FORKED: AtomicU64 = AtomicU64::new(0);

static WAITING_FORKS: AtomicUsize = AtomicUsize::new(0);
static WRITING_THREADS: AtomicUsize = AtomicUsize::new(0);
/// Forks are rare, so both sides poll rather than share a lock that the child would inherit.
const POLL: Duration = Duration::from_micros(100);

thread_local! {
    static THREAD: Cell<u64> = const { Cell::new(0) };
    static OWN_WRITES: Cell<usize> = const { Cell::new(0) };
}

fn watch_for_forks() {
    #[cfg(unix)]
    {
        static IS_WATCHING: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        // Threads that race here each register the handler, which does no harm.
        if !IS_WATCHING.load(Acquire) {
            // SAFETY: the handler only stores numbers, which a child may do.
            let status = unsafe { libc::pthread_atfork(None, None, Some(start_child)) };
            IS_WATCHING.store(status == 0, SeqCst);
        }
    }
}

#[cfg(unix)]
extern "C" fn start_child() {
    GENERATION.fetch_add(1, SeqCst);
    FIRST_OWN_THREAD.store(NEXT_THREAD.load(SeqCst), SeqCst);
    THREAD_THAT_FORKED.store(THREAD.get(), SeqCst);
    WAITING_FORKS.store(0, SeqCst);
    WRITING_THREADS.store(OWN_WRITES.get().min(1), SeqCst);
}

/// The process in which something was made. Unlike a process id, it takes no system call to compare.
#[derive(Clone, Copy)]
pub struct Process(u64);

impl Process {
    /// This one.
    pub fn current() -> Process {
        watch_for_forks();
        Process(GENERATION.load(Relaxed))
    }

    /// False in its children.
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Relaxed)
    }
}

/// A number for the calling thread, which is never zero and never given to another.
pub(crate) fn current_thread() -> u64 {
    if THREAD.get() == 0 {
        watch_for_forks();
        THREAD.set(NEXT_THREAD.fetch_add(1, SeqCst));
    }
    THREAD.get()
}

/// Whether a fork left this thread behind in the parent.
pub(crate) fn was_left_behind(thread: u64) -> bool {
    thread < FIRST_OWN_THREAD.load(SeqCst) && thread != THREAD_THAT_FORKED.load(SeqCst)
}

/// Held while a session's state is half written. [`before_fork`] waits for it.
pub(crate) struct WritingState(());

impl WritingState {
    pub fn begin() -> WritingState {
        if OWN_WRITES.get() == 0 {
            watch_for_forks();
            WRITING_THREADS.fetch_add(1, SeqCst);
            while WAITING_FORKS.load(SeqCst) > 0 {
                WRITING_THREADS.fetch_sub(1, SeqCst);
                std::thread::sleep(POLL);
                WRITING_THREADS.fetch_add(1, SeqCst);
            }
        }
        OWN_WRITES.set(OWN_WRITES.get() + 1);
        WritingState(())
    }
}

impl Drop for WritingState {
    fn drop(&mut self) {
        OWN_WRITES.set(OWN_WRITES.get() - 1);
        if OWN_WRITES.get() == 0 {
            WRITING_THREADS.fetch_sub(1, SeqCst);
        }
    }
}

/// Waits until no other thread is writing a session's state, and keeps it so until [`after_fork_in_parent`].
///
/// It waits for one delegate at most, and never for a loop or a registered kernel.
pub fn before_fork() {
    watch_for_forks();
    WAITING_FORKS.fetch_add(1, SeqCst);
    while WRITING_THREADS.load(SeqCst) > OWN_WRITES.get().min(1) {
        std::thread::sleep(POLL);
    }
}

/// Lets the other threads go on.
pub fn after_fork_in_parent() {
    // It fails if a host began to call these two in the middle of a fork.
    let _ = WAITING_FORKS.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
}
