//! Fits attention to a key-value cache, so that a step costs what the filled part of the cache costs.

use depute_fusion::{AttentionOp, FusedCall, FusedOp};
use depute_ir::{Builder, DType, Result};

use crate::fused::{PrefixAttentionOp, is_tuned_dtype};
use crate::options::Arithmetic;

/// Keys and values keep their dtype, since converting them would touch the whole cache.
pub fn select(builder: &mut Builder, attention: AttentionOp, arithmetic: Arithmetic) -> Result<FusedCall> {
    let AttentionOp { query, mut key, mut value, mask, is_causal, scale } = attention;
    let query = builder.cast(query, DType::F32)?;
    let [key_dtype, value_dtype] = [key, value].map(|id| builder.node(id).tensor().map(|tensor| tensor.dtype));
    if key_dtype != value_dtype || !key_dtype.is_some_and(is_tuned_dtype) {
        key = builder.cast(key, DType::F32)?;
        value = builder.cast(value, DType::F32)?;
    }
    if arithmetic == Arithmetic::Fast
        && let Some(ends) = attention.prefix_ends(builder)?
    {
        return Ok(PrefixAttentionOp { query, key, value, ends, scale }.to_call());
    }
    let mask = mask.map(|mask| builder.cast(mask, DType::F32)).transpose()?;
    Ok(AttentionOp { query, key, value, mask, is_causal, scale }.to_call())
}
