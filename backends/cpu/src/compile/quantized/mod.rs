//! Puts integer kernels in place of quantized ops.
//!
//! Only the ops themselves are replaced here. Their results are f32, and the conversions that follow are pointwise, so
//! they become epilogues as any other loop does.

mod activations;
mod layers;

use depute_ir::{Graph, Result, passes};

pub fn select(graph: &Graph) -> Result<Graph> {
    let unsigned = passes::remove_dead_nodes(activations::keep_unsigned(graph)?);
    Ok(passes::remove_dead_nodes(layers::select(&unsigned)?))
}
