//! The backend's options. An artifact keeps them with each delegate, so the compiler and the planner read the same.

use depute_ir::{Error, Options, Result};

use crate::fused::WeightFormat;

/// Whether a rewrite may change how results round. `docs/arithmetic.md` lists those that do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    Fast,
    Exact,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuOptions {
    pub arithmetic: Arithmetic,
    /// What float weights are rounded to, if they are.
    pub lossy_weights: Option<WeightFormat>,
}

const NAMES: [&str; 3] = ["exact", "precision", "weights"];

impl CpuOptions {
    pub fn of(options: &Options) -> Result<CpuOptions> {
        if let Some(name) = options.keys().find(|name| !NAMES.contains(&name.as_str())) {
            return Err(Error::Invalid(format!(
                "there is no option `{name}`; there are `exact`, `precision` and `weights`"
            )));
        }
        let arithmetic = choice(options, "exact", &[("true", Arithmetic::Exact), ("false", Arithmetic::Fast)])?;
        let precision = choice(options, "precision", &[("bf16", Some(WeightFormat::Bf16)), ("f32", None)])?;
        let weights = choice(options, "weights", &[("int8", WeightFormat::Int8), ("int4", WeightFormat::Int4)])?;
        let requests = [arithmetic == Some(Arithmetic::Exact), precision.flatten().is_some(), weights.is_some()];
        if requests.into_iter().filter(|is_made| *is_made).count() > 1 {
            return Err(Error::Invalid("`exact=true`, `precision=bf16` and `weights` exclude each other".into()));
        }
        Ok(CpuOptions {
            arithmetic: arithmetic.unwrap_or(Arithmetic::Fast),
            lossy_weights: weights.or(precision.flatten()),
        })
    }
}

/// What the option's value stands for, in any letter case; `None` if it is not given.
fn choice<T: Copy>(options: &Options, name: &str, choices: &[(&str, T); 2]) -> Result<Option<T>> {
    let Some(given) = options.get(name) else { return Ok(None) };
    let [(first, _), (second, _)] = choices;
    match choices.iter().find(|(word, _)| given.eq_ignore_ascii_case(word)) {
        Some((_, meaning)) => Ok(Some(*meaning)),
        None => Err(Error::Invalid(format!("the option `{name}` is `{first}` or `{second}`, not `{given}`"))),
    }
}
