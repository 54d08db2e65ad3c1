//! Stopping a call at its caller's wish.

use std::time::{Duration, Instant};

use crate::{Error, Result};

/// Asking may be slow: Python must take its interpreter's lock.
const INTERVAL: Duration = Duration::from_millis(100);
/// A call that ends this soon after the caller last had its say commits without asking again.
const MOMENT: Duration = Duration::from_millis(1);

pub(crate) type IsWanted = Box<dyn FnMut() -> bool + Send>;

pub(crate) struct Interrupt {
    pub is_wanted: Option<IsWanted>,
    asked_at: Instant,
    has_fired: bool,
}

impl Interrupt {
    pub fn never() -> Interrupt {
        Interrupt { is_wanted: None, asked_at: Instant::now(), has_fired: false }
    }

    pub fn start_call(&mut self) {
        self.has_fired = false;
        if self.is_wanted.is_some() {
            self.asked_at = Instant::now();
        }
    }

    pub fn has_fired(&self) -> bool {
        self.has_fired
    }

    pub fn check(&mut self) -> Result<()> {
        self.ask_after(INTERVAL)
    }

    /// A wish that came during the last step must still keep the state from changing.
    pub fn check_before_commit(&mut self) -> Result<()> {
        self.ask_after(MOMENT)
    }

    fn ask_after(&mut self, pause: Duration) -> Result<()> {
        if let Some(is_wanted) = &mut self.is_wanted
            && !self.has_fired
            && self.asked_at.elapsed() >= pause
        {
            self.has_fired = is_wanted();
            self.asked_at = Instant::now();
        }
        if self.has_fired { Err(Error::Interrupted) } else { Ok(()) }
    }
}
