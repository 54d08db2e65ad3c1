//! The archive's symbols, and the recorded types that use them.

use std::collections::BTreeMap;

use depute_ir::{DType, Dim, Layout, Symbol, TensorType};
use hashbrown::HashMap;

use super::expression::evaluate;
use crate::Result;
use crate::error::unsupported;
use crate::schema::{COMPLEX_DTYPES, DTYPES, RangeConstraint, STRIDED, SymValue, TensorMeta};

pub(super) struct Symbols<'a> {
    ranges: &'a BTreeMap<String, RangeConstraint>,
    /// What each of PyTorch's symbols that has been met stands for.
    known: HashMap<String, Dim>,
    parsed: HashMap<String, Dim>,
}

/// For a complex dtype, that of its parts.
pub(super) fn dtype(code: u32) -> Result<DType> {
    let known = DTYPES.iter().chain(&COMPLEX_DTYPES).find(|(known, _)| *known == code);
    known.map(|(_, dtype)| *dtype).ok_or_else(|| match code {
        29..=33 => unsupported!("8-bit floats are not supported"),
        _ => unsupported!("the dtype numbered {code} is not supported"),
    })
}

/// The bounds that a call must keep to. An export assumes sizes of two or more, but like PyTorch we let one through.
pub(super) fn enforced_bounds(range: &RangeConstraint, is_input: bool) -> (Option<i64>, Option<i64>) {
    let [min, max] = [&range.min_val, &range.max_val].map(|bound| bound.as_ref().and_then(serde_json::Number::as_i64));
    (min.map(|min| if is_input && min == 2 { 1 } else { min }), max.filter(|max| *max < i64::MAX - 1))
}

impl<'a> Symbols<'a> {
    pub fn new(ranges: &'a BTreeMap<String, RangeConstraint>) -> Self {
        Symbols { ranges, known: HashMap::new(), parsed: HashMap::new() }
    }

    /// Declares the symbols in the size of an input.
    pub fn declare_in(&mut self, size: &SymValue) {
        let SymValue::AsExpr { expr_str, .. } = size else { return };
        evaluate(expr_str, &mut |name| {
            let symbol = self.symbol(name, true);
            Some(self.known.entry_ref(name).or_insert(symbol.into()).clone())
        });
    }

    /// The symbol that `size` is, if it has not been met yet.
    pub fn new_in(&self, size: &SymValue) -> Option<Symbol> {
        let SymValue::AsExpr { expr_str, .. } = size else { return None };
        let name = expr_str.strip_prefix("Symbol('")?.split('\'').next()?;
        (!self.known.contains_key(name)).then(|| self.symbol(name, false))
    }

    pub fn define(&mut self, symbol: &Symbol, value: Dim) {
        self.known.insert(symbol.name().to_owned(), value);
        self.parsed.clear();
    }

    /// Forgets the symbols that `keeps` refuses, such as those local to a body.
    pub fn retain(&mut self, keeps: impl Fn(&str) -> bool) {
        self.known.retain(|name, _| keeps(name));
        self.parsed.clear();
    }

    pub fn names(&self) -> Vec<String> {
        self.known.keys().cloned().collect()
    }

    pub fn get(&self, name: &str) -> Option<Dim> {
        self.known.get(name).cloned()
    }

    /// `None` if the size cannot be stated exactly in known symbols.
    pub fn dim(&mut self, size: &SymValue) -> Option<Dim> {
        match size {
            SymValue::AsInt(value) => Some((*value).into()),
            SymValue::AsExpr { expr_str, .. } => self.parsed.get(expr_str).cloned().or_else(|| {
                let dim = evaluate(expr_str, &mut |name| self.get(name))?.as_dim()?.clone();
                self.parsed.insert(expr_str.clone(), dim.clone());
                Some(dim)
            }),
            _ => None,
        }
    }

    pub fn tensor_type(&mut self, meta: &TensorMeta) -> Result<Option<TensorType>> {
        if meta.layout != STRIDED {
            return Err(unsupported!("sparse and other special layouts are not supported"));
        }
        let dtype = dtype(meta.dtype)?;
        let Some(mut shape) = self.dims(&meta.sizes) else { return Ok(None) };
        shape.extend(meta.is_complex().then(|| 2.into()));
        Ok(Some(TensorType::new(dtype, shape).with_grad(meta.requires_grad)))
    }

    /// How the tensor lay in memory when it was exported.
    pub fn layout(&mut self, meta: &TensorMeta) -> Option<Layout> {
        let layout = Layout {
            shape: self.dims(&meta.sizes)?,
            strides: self.dims(&meta.strides)?,
            offset: self.dim(&meta.storage_offset)?,
        };
        (layout.shape.len() == layout.strides.len()).then_some(layout)
    }

    fn dims(&mut self, sizes: &[SymValue]) -> Option<Vec<Dim>> {
        sizes.iter().map(|size| self.dim(size)).collect()
    }

    fn symbol(&self, name: &str, is_input: bool) -> Symbol {
        let (min, max) = self.ranges.get(name).map_or((None, None), |range| enforced_bounds(range, is_input));
        Symbol::new(name, min.unwrap_or(if is_input { 0 } else { i64::MIN }), max.unwrap_or(i64::MAX))
    }
}
