//! The inputs of a sample.

use depute_ir::{DType, NodeView};

use super::samples::Dice;
use crate::{Program, Result, Tensor};

/// Its square still fits in f32, and it does in f16 itself.
const LARGE: f64 = 3e4;

/// Copies of `inputs` in which some floats are large, then infinite, then NaN.
///
/// PyTorch does not say what integers the last two become, so a program that makes any gets only the first.
pub fn extreme(program: &Program, inputs: &[Tensor]) -> Result<Vec<Vec<Tensor>>> {
    let kinds = if program.graph().nodes().any(makes_integers) { 1 } else { 3 };
    if !inputs.iter().any(|input| input.dtype().is_float()) {
        return Ok(Vec::new());
    }
    let mut dice = Dice::seeded_by(&["extremes"]);
    let mut with = |extreme: f64| inputs.iter().map(|input| sprinkled(input, extreme, &mut dice)).collect();
    [LARGE, f64::INFINITY, f64::NAN][..kinds].iter().map(|extreme| with(*extreme)).collect()
}

fn makes_integers(node: NodeView<'_>) -> bool {
    let dtype = |node: NodeView<'_>| node.tensor().map(|tensor| tensor.dtype);
    let mut found = false;
    node.for_each_part(&mut |part| {
        let is_from_floats = part.is("aten._to_copy") && part.inputs().filter_map(dtype).any(DType::is_float);
        found |= is_from_floats && dtype(part).is_some_and(|to| !to.is_float() && to != DType::Bool);
    });
    found
}

/// Few elements change, so that most results of a product or a reduction stay finite.
fn sprinkled(input: &Tensor, extreme: f64, dice: &mut Dice) -> Result<Tensor> {
    let mut values = input.to_vec::<f64>()?;
    if !input.dtype().is_float() || values.is_empty() {
        return Ok(input.clone());
    }
    let positions = Vec::from_iter(0..values.len());
    let signed = dice.pick(&[-extreme, extreme]);
    values[dice.pick(&positions)] = signed;
    // Two large values could cancel, and leave only their rounding errors.
    if !extreme.is_finite() {
        values[dice.pick(&positions)] = -signed;
    }
    Ok(Tensor::from_values(input.dtype(), input.shape(), &values)?)
}
