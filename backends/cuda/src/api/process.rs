//! CUDA belongs to the process that started it. In a forked child, any call of it may hang.

use depute_ir::once::OnceBox;
use depute_runtime::fork::Process;

use crate::{Error, Result};

static OWNER: OnceBox<Process> = OnceBox::new();

/// Called before the driver is started.
pub fn claim() -> Result<()> {
    OWNER.get_or_init(|| Box::new(Process::current()));
    check_not_forked()
}

pub fn is_forked() -> bool {
    OWNER.get().is_some_and(|owner| !owner.is_current())
}

pub fn check_not_forked() -> Result<()> {
    const WHY: &str = "CUDA cannot be used in a process that was forked after it started; \
        load the model after the fork, or start the process with `spawn`";
    if is_forked() { Err(Error::Unusable(WHY.into())) } else { Ok(()) }
}
