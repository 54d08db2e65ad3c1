//! Counts the memory that a piece of work takes: on any thread, from the allocator or as a mapping.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use depute::ir::Buffer;

const CHILD: &str = "DEPUTE_TEST_IS_ALONE";

static IS_COUNTING: AtomicBool = AtomicBool::new(false);
static ALLOCATED: AtomicUsize = AtomicUsize::new(0);
static FREED: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if IS_COUNTING.load(Relaxed) {
            ALLOCATED.fetch_add(layout.size(), Relaxed);
        }
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        if IS_COUNTING.load(Relaxed) {
            FREED.fetch_add(layout.size(), Relaxed);
        }
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Only a test that has its process to itself gets one, since the counts are the whole process's.
pub struct Meter(());

impl Meter {
    /// Also gives the bytes that were taken meanwhile.
    pub fn counting<T>(&self, work: impl FnOnce() -> T) -> (T, usize) {
        let taken = || ALLOCATED.load(Relaxed) + Buffer::bytes_ever_mapped();
        let before = taken();
        let result = work();
        (result, taken() - before)
    }

    /// The bytes that are held, from an arbitrary start. A mapping counts for ever.
    pub fn held(&self) -> usize {
        (ALLOCATED.load(Relaxed) + Buffer::bytes_ever_mapped()).wrapping_sub(FREED.load(Relaxed))
    }
}

/// Runs the calling test again in a process of its own, and there runs `body`.
pub fn alone(body: impl FnOnce(&Meter)) {
    if std::env::var_os(CHILD).is_some() {
        IS_COUNTING.store(true, Relaxed);
        return body(&Meter(()));
    }
    let closure = std::any::type_name_of_val(&body);
    let test = closure.trim_start_matches("suite::").trim_end_matches("::{{closure}}");
    let mut command = Command::new(std::env::current_exe().unwrap());
    let child = command.args([test, "--exact", "--test-threads=1"]).env(CHILD, "1").output().unwrap();
    let report = String::from_utf8_lossy(&child.stdout);
    assert!(child.status.success() && report.contains(" 1 passed"), "{report}");
}
