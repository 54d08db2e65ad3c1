//! Finds the inner tensors in a parsed pickle. Only one fixed pattern is followed, so its depth is fixed too:
//!
//! ```text
//! _rebuild_from_type_v2(_rebuild_wrapper_subclass, class, ..., {
//!     "qdata": _rebuild_tensor_v2(persistent("storage", CharStorage, key, ...), offset, shape, strides, ...),
//!     ...
//! })
//! ```

use depute_ir::{DType, Strided};

use super::globals::Global;
use super::parser::{Pickle, Value, ValueId};
use crate::Result;
use crate::error::{damaged, unsupported};

/// The attributes in which the known subclasses keep tensors.
const ATTRIBUTES: [&str; 6] =
    ["qdata", "scale", "zero_point", "act_quant_scale", "act_quant_zero_point", "act_pre_scale"];

/// As in any tensor. It is checked here because each name of the weight gets a copy of the shape.
const MOST_DIMS: usize = 64;

/// A plain tensor inside a subclass, less its bytes.
pub(super) struct InnerTensor<'p> {
    pub attribute: &'static str,
    pub dtype: DType,
    pub layout: Strided,
    /// The name of the entry that holds its storage. A tensor on the `meta` device has none.
    pub storage_key: Option<&'p str>,
}

pub(super) fn inner_tensors<'p>(pickle: &Pickle<'p>) -> Result<Vec<InnerTensor<'p>>> {
    let state =
        state(pickle).ok_or_else(|| unsupported!("its pickle does not hold a quantized tensor of torchao's"))?;
    let mut tensors = Vec::new();
    for attribute in ATTRIBUTES {
        let is_its_key = |key: ValueId| matches!(pickle[key], Value::Text(text) if text == attribute);
        // Of two equal keys, Python keeps the later.
        let Some([_, value]) = state.iter().rfind(|[key, _]| is_its_key(*key)) else { continue };
        if !matches!(pickle[*value], Value::Ignored) {
            let tensor = plain_tensor(pickle, attribute, *value);
            tensors.push(tensor.ok_or_else(|| damaged!("its `{attribute}` is no plain tensor"))?);
        }
    }
    Ok(tensors)
}

/// The subclass's attributes, as pairs of a key and a value.
fn state<'a>(pickle: &'a Pickle<'_>) -> Option<&'a [[ValueId; 2]]> {
    let (Global::RebuildFromType, &[constructor, class, _, state]) = call(pickle, pickle.root)? else { return None };
    match (&pickle[constructor], &pickle[class], &pickle[state]) {
        (
            Value::Global(Global::RebuildWrapper | Global::RebuildMetaTensor),
            Value::Global(Global::Subclass),
            Value::Dict(entries),
        ) => Some(entries.as_chunks().0),
        _ => None,
    }
}

fn plain_tensor<'p>(pickle: &Pickle<'p>, attribute: &'static str, id: ValueId) -> Option<InnerTensor<'p>> {
    let layout = |shape, strides, offset| {
        Some(Strided { shape: counts(pickle, shape)?, strides: counts(pickle, strides)?, offset })
    };
    match call(pickle, id)? {
        // A seventh argument would say that the values are stored negated or conjugated.
        (Global::RebuildTensor, &[storage, offset, shape, strides, _requires_grad, _hooks]) => {
            let (dtype, key) = storage_of(pickle, storage)?;
            let layout = layout(shape, strides, count(pickle, offset)?)?;
            Some(InnerTensor { attribute, dtype, layout, storage_key: Some(key) })
        }
        (Global::RebuildMetaTensor, &[dtype, shape, strides, _requires_grad]) => {
            let Value::Global(Global::DType(dtype)) = pickle[dtype] else { return None };
            Some(InnerTensor { attribute, dtype, layout: layout(shape, strides, 0)?, storage_key: None })
        }
        _ => None,
    }
}

/// The type of a storage's elements, and its key.
fn storage_of<'p>(pickle: &Pickle<'p>, id: ValueId) -> Option<(DType, &'p str)> {
    let Value::Persistent(description) = pickle[id] else { return None };
    let &[kind, class, key, _device, _elements] = tuple(pickle, description)? else { return None };
    match (&pickle[kind], &pickle[class], &pickle[key]) {
        (Value::Text("storage"), Value::Global(Global::Storage(dtype)), Value::Text(key)) => Some((*dtype, key)),
        _ => None,
    }
}

fn call<'a>(pickle: &'a Pickle<'_>, id: ValueId) -> Option<(Global, &'a [ValueId])> {
    let Value::Call { function, arguments } = pickle[id] else { return None };
    Some((function, tuple(pickle, arguments)?))
}

fn tuple<'a>(pickle: &'a Pickle<'_>, id: ValueId) -> Option<&'a [ValueId]> {
    if let Value::Tuple(items) = &pickle[id] { Some(items) } else { None }
}

fn count(pickle: &Pickle<'_>, id: ValueId) -> Option<usize> {
    if let Value::Int(value) = pickle[id] { value.try_into().ok() } else { None }
}

fn counts(pickle: &Pickle<'_>, id: ValueId) -> Option<Vec<usize>> {
    let items = tuple(pickle, id).filter(|items| items.len() <= MOST_DIMS)?;
    items.iter().map(|item| count(pickle, *item)).collect()
}
