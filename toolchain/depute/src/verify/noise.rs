//! Signal-to-noise ratios, and how much noise a right backend may add to a program of many layers.
//!
//! A value that rounds the other way in one layer makes others do so in the next. How far that spreads depends on the
//! model, so it is measured: the reference is run again with a little noise wherever a backend may differ.

use depute_ir::quantization::{is_product, is_quantize};
use depute_ir::{Builder, DType, Graph, NodeId, NodeView, Options, Program, Tensor, args, rewrite};
use depute_lower::{Backend, Tolerance};

use super::compare::epsilon;
use crate::Result;

/// The relative noise before a rounding. It moves a few values in a hundred to the next integer.
const BEFORE_ROUNDING: f64 = 1e-3;
/// About the size of one step of an 8-bit tensor, relative to its values.
const ONE_STEP: f64 = 0.02;
/// A backend may have twice the noise that was measured.
const MARGIN_DB: f64 = 6.0;
/// This always passes, since in a small tensor the noise may happen to move nothing.
const ENOUGH_DB: f64 = 40.0;
/// Each makes other noise.
const FREQUENCIES: [f64; 2] = [12_345.678, -23_456.789];

/// In dB, with `zero` as the value that carries no signal. It is infinite if the two are equal.
pub(super) fn snr_db(actual: &Tensor, expected: &Tensor, zero: f64) -> f64 {
    let (Ok(actual), Ok(expected)) = (actual.to_vec::<f64>(), expected.to_vec::<f64>()) else { return f64::NAN };
    let mut signal = 0.0;
    let mut noise = 0.0;
    for (got, want) in actual.into_iter().zip(expected) {
        if want.is_finite() {
            signal += (want - zero).powi(2);
        }
        if got != want && !(got.is_nan() && want.is_nan()) {
            noise += if (got - want).is_finite() { (got - want).powi(2) } else { f64::INFINITY };
        }
    }
    if noise == 0.0 { f64::INFINITY } else { 10.0 * (signal / noise).log10() }
}

/// Whether a lossy backend's promise is about this op.
pub(super) fn is_layer(node: NodeView<'_>) -> bool {
    is_product(node) || ["aten.addmm", "aten.scaled_dot_product_attention"].iter().any(|op| node.is(op))
}

/// What a backend says of its own accuracy.
#[derive(Clone, Copy, Default)]
pub(super) struct Accuracy {
    /// The ratio that it promises for each layer, if it is lossy.
    pub promised_db: Option<f64>,
    pub tolerance: Tolerance,
}

impl Accuracy {
    pub fn of(backend: &dyn Backend, options: &Options) -> Accuracy {
        Accuracy { promised_db: backend.least_snr_db(options), tolerance: backend.tolerance(options) }
    }

    /// The worse of the two in each respect.
    pub fn worse(self, other: Accuracy) -> Accuracy {
        let relative = self.tolerance.relative.max(other.tolerance.relative);
        let steps = self.tolerance.steps.max(other.tolerance.steps);
        Accuracy {
            promised_db: self.promised_db.into_iter().chain(other.promised_db).reduce(f64::min),
            tolerance: Tolerance::default().with_relative(relative).with_steps(steps),
        }
    }
}

/// Where a right backend may differ from the reference by more than a rounding error.
pub(super) struct Liberties {
    accuracy: Accuracy,
    has_8_bit_values: bool,
}

impl Liberties {
    pub fn of(graph: &Graph, accuracy: Accuracy) -> Liberties {
        let has_8_bit_values = graph.nodes().any(|node| node.tensor().is_some_and(|tensor| tensor.dtype.is_8_bit()));
        Liberties { accuracy, has_8_bit_values }
    }

    /// A quantize that has been taken apart shows as a `round`.
    fn rounds(&self, node: NodeView<'_>) -> bool {
        let is_fake = node.op().is_some_and(|op| op.name().starts_with("aten.fake_quantize"));
        is_quantize(node) || is_fake || self.has_8_bit_values && node.is("aten.round")
    }

    /// The relative noise that this node's result may have.
    fn loss(&self, node: NodeView<'_>) -> f64 {
        let promised = self.accuracy.promised_db.filter(|_| is_layer(node)).map_or(0.0, |db| 10f64.powf(-db / 20.0));
        let computes = !node.is_leaf() && node.tensor().is_some_and(|tensor| tensor.dtype.is_float());
        promised.max(if computes { self.accuracy.tolerance.relative } else { 0.0 })
    }

    /// For each node, whether noise can reach it.
    pub fn reach(&self, graph: &Graph) -> Vec<bool> {
        let mut is_reached: Vec<bool> = Vec::with_capacity(graph.node_count());
        for node in graph.nodes() {
            let is_fed = node.operands().iter().any(|id| is_reached[id.index()]);
            is_reached.push(is_fed || self.rounds(node) || self.loss(node) > 0.0);
        }
        is_reached
    }

    /// For each output of `program`, the least ratio that passes, or `None` if no noise reaches it.
    pub fn least_db(
        &self,
        program: &Program,
        expected: &[Tensor],
        run: impl Fn(&Program) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Option<f64>>> {
        let graph = program.graph();
        let is_reached = self.reach(graph);
        let mut least: Vec<_> = graph.outputs().iter().map(|id| is_reached[id.index()].then_some(ENOUGH_DB)).collect();
        if least.iter().all(Option::is_none) {
            return Ok(least);
        }
        for frequency in FREQUENCIES {
            // The noise may break one of the model's assertions.
            let Ok(moved) = run(&program.with_graph(self.with_noise(graph, frequency)?)?) else { continue };
            for ((least, moved), expected) in least.iter_mut().zip(&moved).zip(expected) {
                *least = least.map(|least| least.min(snr_db(moved, expected, 0.0) - MARGIN_DB));
            }
        }
        // An index or a flag can change by any amount when two values are nearly tied.
        for (least, expected) in least.iter_mut().zip(expected) {
            if !expected.dtype().is_float() && !expected.dtype().is_8_bit() {
                *least = least.and(Some(f64::NEG_INFINITY));
            }
        }
        Ok(least)
    }

    fn with_noise(&self, graph: &Graph, frequency: f64) -> Result<Graph> {
        Ok(rewrite(graph, |rewriter, node| {
            if let Some(source) = node.inputs().next().filter(|_| self.rounds(node)) {
                let amount = BEFORE_ROUNDING.max(source.tensor().map_or(0.0, |tensor| epsilon(tensor.dtype)));
                let amount = amount.max(f64::from(self.accuracy.tolerance.steps) * ONE_STEP);
                let clean = rewriter.get(source.id())?;
                let noisy = add_noise(rewriter.builder(), clean, amount, frequency)?;
                rewriter.replace(source.id(), noisy);
                rewriter.keep(node)?;
                rewriter.replace(source.id(), clean);
                return Ok(());
            }
            let kept = rewriter.keep(node)?;
            if self.loss(node) > 0.0 {
                let noisy = add_noise(rewriter.builder(), kept, self.loss(node), frequency)?;
                rewriter.replace(node.id(), noisy);
            }
            Ok::<_, depute_ir::Error>(())
        })?)
    }
}

/// `x + amount * rms * noise`, where the noise is a sine of `x` that is too fast to follow it.
fn add_noise(builder: &mut Builder, x: NodeId, amount: f64, frequency: f64) -> depute_ir::Result<NodeId> {
    let Some(dtype) = builder.node(x).tensor().map(|tensor| tensor.dtype).filter(|dtype| dtype.is_float()) else {
        return Ok(x);
    };
    let wide = builder.cast(x, DType::F64)?;
    let squares = builder.call("aten.mul.Tensor", args![wide, wide])?;
    let power = builder.call("aten.mean.default", args![squares])?;
    let rms = builder.call("aten.sqrt", args![power])?;
    let rms = builder.call("aten.clamp.default", args![rms, f64::MIN_POSITIVE])?;
    let relative = builder.call("aten.div.Tensor", args![wide, rms])?;
    let phase = builder.call("aten.mul.Tensor", args![relative, frequency])?;
    let wave = builder.call("aten.sin", args![phase])?;
    let noise = builder.call("aten.mul.Tensor", args![wave, rms])?;
    // A tensor with an infinity in it gets none.
    let noise = builder.call("aten.nan_to_num", args![noise, 0.0, 0.0, 0.0])?;
    let noisy = builder.call("aten.add.Tensor", args![wide, noise, amount * std::f64::consts::SQRT_2])?;
    builder.cast(noisy, dtype)
}
