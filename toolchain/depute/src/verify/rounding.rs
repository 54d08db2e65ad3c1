//! What one quantized op may give. PyTorch sums in floats and a right integer kernel does not, so a value that is
//! nearly halfway between two integers may go to either. Any other value may not.

use std::collections::HashMap;

use depute_ir::quantization::{Granularity, Operand, Parameters, QuantizedOp, Scheme, is_quantize};
use depute_ir::{Graph, NodeId, Tensor};
use depute_lower::CompileUnit;

use super::compare::epsilon;
use super::noise::snr_db;

/// How near to halfway a result may be and still round the other way, in steps.
const NEARLY_HALFWAY: f64 = 1.0 / 16.0;
/// The largest magnitude of an 8-bit value, in steps. It turns a float's relative error into steps.
const MOST_STEPS: f64 = 256.0;
/// An input's noise reaches the result through uneven weights.
const MARGIN_DB: f64 = 12.0;

/// The reference's values in one call of a region.
pub(super) struct ReferenceValues<'a> {
    pub graph: &'a Graph,
    pub values: HashMap<NodeId, Tensor>,
}

/// A scheme's scales and zero points, as they are in this call.
struct SchemeValues {
    scales: Vec<f64>,
    zero_points: Vec<f64>,
    /// How many neighbouring elements share them.
    run: usize,
}

impl SchemeValues {
    fn scale(&self, element: usize) -> f64 {
        self.scales[element / self.run % self.scales.len()]
    }

    /// The integer that `value` would be if it were not rounded.
    fn steps(&self, element: usize, value: f64) -> f64 {
        value / self.scale(element) + self.zero_points[element / self.run % self.zero_points.len()]
    }
}

impl ReferenceValues<'_> {
    pub fn value(&self, id: NodeId) -> Option<&Tensor> {
        self.values.get(&id).or(self.graph.node(id).node().as_constant())
    }

    /// Whether `actual` is the result of `unit` but for values that may round either way, or are `steps` further off.
    pub fn allows(&self, unit: &CompileUnit, actual: &Tensor, expected: &Tensor, steps: u32) -> bool {
        let least_db = unit.quantized.as_ref().and_then(|op| self.least_db_of_dynamic_operands(op));
        least_db.is_some_and(|least| snr_db(actual, expected, zero_of(unit)) >= least)
            || self.rounds_alike(unit, actual, expected, steps) == Some(true)
    }

    fn rounds_alike(&self, unit: &CompileUnit, actual: &Tensor, expected: &Tensor, steps: u32) -> Option<bool> {
        let quantize = Some(self.graph.node(*unit.calls.last()?)).filter(|last| is_quantize(*last))?;
        let scheme = Scheme::of(quantize)?;
        let floats = self.value(*quantize.operands().first()?)?;
        let parameters = self.parameters(&scheme, floats).filter(|_| floats.shape() == actual.shape())?;
        let bias_error = unit.quantized.as_ref().and_then(|op| self.bias_error(op)).unwrap_or(0.0);
        let slack = f64::from(steps) + NEARLY_HALFWAY + MOST_STEPS * epsilon(floats.dtype());
        let [floats, actual, expected] = [floats, actual, expected].map(|tensor| tensor.to_vec::<f64>().ok());
        let [floats, actual, expected] = [floats?, actual?, expected?];
        let is_right = |at: usize| {
            let exact =
                parameters.steps(at, floats[at]).clamp(*scheme.range.start() as f64, *scheme.range.end() as f64);
            actual[at] == expected[at] || (actual[at] - exact).abs() <= 0.5 + slack + bias_error / parameters.scale(at)
        };
        Some((0..floats.len()).all(is_right))
    }

    /// An integer kernel may round its bias to the unit of its i32 sums.
    fn bias_error(&self, op: &QuantizedOp) -> Option<f64> {
        op.bias.as_ref()?;
        let largest_scale = |operand: &Operand| {
            let scales = self.parameters(operand.scheme.as_ref()?, self.value(operand.value)?)?.scales;
            scales.into_iter().reduce(f64::max)
        };
        op.operands.iter().map(largest_scale).product::<Option<f64>>().map(|unit| unit / 2.0)
    }

    /// The ratio if every element of a dynamic operand that is halfway, to a float's precision, went the other way.
    fn least_db_of_dynamic_operands(&self, op: &QuantizedOp) -> Option<f64> {
        let least_db = |operand: &Operand| {
            let scheme = operand.scheme.as_ref()?;
            let floats = self.value(scheme.choice()?.source)?;
            let parameters = self.parameters(scheme, floats)?;
            let slack = 2.0 * MOST_STEPS * epsilon(floats.dtype());
            let mut signal = 0.0;
            let mut noise = 0.0;
            for (at, value) in floats.to_vec::<f64>().ok()?.into_iter().enumerate() {
                signal += value * value;
                if (parameters.steps(at, value).rem_euclid(1.0) - 0.5).abs() <= slack {
                    noise += parameters.scale(at).powi(2);
                }
            }
            (noise > 0.0).then(|| 10.0 * (signal / noise).log10() - MARGIN_DB)
        };
        op.operands.iter().filter_map(least_db).reduce(f64::min)
    }

    fn parameters(&self, scheme: &Scheme, tensor: &Tensor) -> Option<SchemeValues> {
        let (scales, zero_points) = match &scheme.parameters {
            Parameters::Static { scales, zero_points, .. } => (scales, zero_points.as_ref()),
            Parameters::Dynamic { scales, zero_points, .. } => {
                (self.value(*scales)?, zero_points.and_then(|id| self.value(id)))
            }
            _ => return None,
        };
        let scales: Vec<f64> = scales.to_vec().ok()?;
        let zero_points = zero_points.map_or(Some(vec![0.0]), |values| values.to_vec().ok())?;
        let run = match scheme.granularity {
            Granularity::Channel { axis } => tensor.shape().iter().skip(axis + 1).product(),
            _ => tensor.layout().numel().checked_div(scales.len())?,
        };
        (run > 0 && !scales.is_empty() && !zero_points.is_empty()).then_some(SchemeValues { scales, zero_points, run })
    }
}

/// The value of a unit's result that stands for zero.
pub(super) fn zero_of(unit: &CompileUnit) -> f64 {
    let output = unit.quantized.as_ref().and_then(|op| op.output.as_ref()?.per_tensor());
    output.map_or(0.0, |(_, zero_point)| zero_point as f64)
}
