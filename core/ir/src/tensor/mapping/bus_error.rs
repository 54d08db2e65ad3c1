//! Keeps the process alive when a mapped file is cut short.
//!
//! Reading a page past the file's new end raises SIGBUS. The handler notes that and puts zeros in the mapping's place,
//! so the reader goes on to its check. Any other SIGBUS goes to the handler that was there before.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use crate::once::OnceBox;

/// The addresses of one mapping. A handler can take no lock, so entries are reused and never freed.
#[derive(Default)]
struct Entry {
    is_taken: AtomicBool,
    /// Zero while the entry holds no mapping.
    start: AtomicUsize,
    length: AtomicUsize,
    has_faulted: AtomicBool,
    next: OnceBox<Entry>,
}

static FIRST: OnceBox<Entry> = OnceBox::new();
/// The action that ours took the place of.
static DISPLACED: AtomicPtr<libc::sigaction> = AtomicPtr::new(null_mut());
/// Set while the displaced handler runs. It may have displaced ours earlier, and then hands the signal back.
static IS_FORWARDING: AtomicBool = AtomicBool::new(false);

/// While it lives, a fault in its mapping is survived.
pub struct Cover(&'static Entry);

impl Cover {
    pub fn new(mapping: &[u8]) -> Cover {
        install_handler();
        let mut entry = FIRST.get_or_init(Box::default);
        while entry.is_taken.swap(true, SeqCst) {
            entry = entry.next.get_or_init(Box::default);
        }
        entry.has_faulted.store(false, SeqCst);
        entry.length.store(mapping.len(), SeqCst);
        entry.start.store(mapping.as_ptr().expose_provenance(), SeqCst);
        Cover(entry)
    }

    pub fn has_faulted(&self) -> bool {
        self.0.has_faulted.load(SeqCst)
    }
}

impl Drop for Cover {
    fn drop(&mut self) {
        self.0.start.store(0, SeqCst);
        self.0.is_taken.store(false, SeqCst);
    }
}

impl Entry {
    /// Puts zeros in the mapping's place if it holds `address`, and says whether it did.
    fn absorb_fault(&self, address: usize) -> bool {
        let start = self.start.load(SeqCst);
        let length = self.length.load(SeqCst);
        let was_reused = self.start.load(SeqCst) != start;
        if start == 0 || was_reused || !(start..start + length).contains(&address) {
            return false;
        }
        self.has_faulted.store(true, SeqCst);
        let place = std::ptr::with_exposed_provenance_mut(start);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the range is a read-only mapping of ours, which the faulting thread's borrow keeps in place.
        unsafe { libc::mmap(place, length, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
    }
}

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// Does nothing if it is installed. Hosts put in handlers of their own at any time, as a DataLoader's workers do.
pub fn install_handler() {
    let ours = on_bus_error as Handler as libc::sighandler_t;
    // SAFETY: zeros are a valid action, the pointers are to locals, and the handler has the form that its flags say.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        if libc::sigaction(libc::SIGBUS, null(), &mut action) != 0 || action.sa_sigaction == ours {
            return;
        }
        // The one before it is leaked, since a handler may be reading it.
        DISPLACED.store(Box::into_raw(Box::new(action)), SeqCst);
        action.sa_sigaction = ours;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER;
        libc::sigemptyset(&mut action.sa_mask);
        libc::sigaction(libc::SIGBUS, &action, null_mut());
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: with SA_SIGINFO the system passes a valid record.
    let address = unsafe { (*info).si_addr() }.addr();
    let mut entries = std::iter::successors(FIRST.get(), |entry| entry.next.get());
    if !entries.any(|entry| entry.absorb_fault(address)) {
        forward(signal, info, context);
    }
}

fn forward(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the action was stored before our handler was installed, and is never freed.
    let displaced = unsafe { &*DISPLACED.load(SeqCst) };
    let handler = displaced.sa_sigaction;
    if handler == libc::SIG_DFL || handler == libc::SIG_IGN || IS_FORWARDING.swap(true, SeqCst) {
        // SAFETY: both may be called in a handler. They end the process as it would have ended without ours.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
        return;
    }
    // SAFETY: it was installed as a handler of this signal, in the form that its flags say.
    unsafe {
        if displaced.sa_flags & libc::SA_SIGINFO == 0 {
            std::mem::transmute::<libc::sighandler_t, extern "C" fn(c_int)>(handler)(signal);
        } else {
            std::mem::transmute::<libc::sighandler_t, Handler>(handler)(signal, info, context);
        }
    }
    IS_FORWARDING.store(false, SeqCst);
}
