use std::io::{IsTerminal, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

/// A line on stderr that says what is going on, if stderr is a terminal. It is wiped when dropped.
pub(super) struct Progress(ProgressBar);

impl Progress {
    pub fn new() -> Progress {
        if !std::io::stderr().is_terminal() {
            return Progress(ProgressBar::hidden());
        }
        let bar = ProgressBar::new_spinner();
        bar.enable_steady_tick(Duration::from_millis(100));
        Progress(bar)
    }

    pub fn stage(&self, what: String) {
        self.0.set_message(what);
    }

    pub fn warn(&self, warning: &str) {
        self.0.suspend(|| log::warn!("{warning}"));
    }

    /// Shows how many of `total` bytes have gone through the writer that it gives.
    pub fn writing<'a>(&self, total: u64, sink: &'a mut dyn Write) -> impl Write + 'a {
        self.0.set_length(total);
        ProgressStyle::with_template("{msg} {bar:30} {bytes}/{total_bytes}")
            .into_iter()
            .for_each(|style| self.0.set_style(style));
        self.0.wrap_write(sink)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}
