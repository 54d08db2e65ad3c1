use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{Dim, Result, Symbol};

/// Where a shape rule gets a size that depends on data.
#[derive(Default)]
pub(crate) struct FreshSizes {
    offered: VecDeque<Dim>,
    taken: Vec<Symbol>,
    /// Shared by the builders of one program's graphs.
    made: Arc<AtomicU32>,
}

impl FreshSizes {
    pub fn offering(symbols: &[Symbol]) -> Self {
        FreshSizes::known(symbols.iter().cloned().map(Dim::from).collect())
    }

    pub fn known(offered: VecDeque<Dim>) -> Self {
        FreshSizes { offered, ..Self::default() }
    }

    pub fn sibling(&self) -> Self {
        FreshSizes { made: self.made.clone(), ..Self::default() }
    }

    pub fn offer(&mut self, symbols: &[Symbol]) {
        self.offered = symbols.iter().cloned().map(Dim::from).collect();
    }

    /// The next size on offer, or else a new symbol of at least `min`.
    pub fn take(&mut self, min: i64) -> Dim {
        let new = || Symbol::new(format!("n{}", self.made.fetch_add(1, Ordering::Relaxed)), min, i64::MAX).into();
        let size = self.offered.pop_front().unwrap_or_else(new);
        self.taken.extend(size.as_symbol().cloned());
        size
    }

    /// Runs a shape rule, and also gives the symbols that it took.
    pub fn recording<T>(&mut self, rule: impl FnOnce(&mut Self) -> Result<T>) -> Result<(T, Vec<Symbol>)> {
        let start = self.taken.len();
        let result = rule(self)?;
        Ok((result, self.taken[start..].to_vec()))
    }
}
