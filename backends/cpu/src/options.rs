//! The backend's options. An artifact keeps them with each delegate, so the compiler and the planner read the same.

use depute_ir::{Error, Options, Result};

/// Whether a rewrite may change how results round. `docs/arithmetic.md` lists those that do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    Fast,
    Exact,
}

impl Arithmetic {
    pub fn of(options: &Options) -> Result<Arithmetic> {
        if let Some(name) = options.keys().find(|name| *name != "exact") {
            return Err(Error::Invalid(format!("there is no option `{name}`; the only one is `exact`")));
        }
        match options.get("exact").map(|value| value.to_lowercase()).as_deref() {
            None | Some("false") => Ok(Arithmetic::Fast),
            Some("true") => Ok(Arithmetic::Exact),
            Some(other) => Err(Error::Invalid(format!("the option `exact` is `true` or `false`, not `{other}`"))),
        }
    }
}
