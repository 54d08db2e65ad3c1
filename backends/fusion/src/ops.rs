//! The fused ops that every target has kernels for. The CPU's artifacts store them, with these names and parameters.

use std::sync::Arc;

use depute_ir::once::Lazy;
use depute_ir::ops::Args;
use depute_ir::{Arg, Error, Graph, NodeId, Op, Result};

use crate::{Argument, Field, FusedOp, fused_op, mode};

fused_op! {
    /// Scaled dot-product attention.
    pub struct AttentionOp = "fused.attention.default" {
        /// `[..., heads, queries, depth]`.
        pub query: NodeId,
        /// It may have fewer heads than the query. Each then serves several in a row.
        pub key: NodeId,
        /// It may have fewer heads too.
        pub value: NodeId,
        /// What is added to the scores.
        pub mask: Option<NodeId>,
        /// Whether a query sees only the keys up to its own position.
        pub is_causal: bool,
        /// By default, one over the root of the depth.
        pub scale: Option<f64>,
    }
}

mode! {
    /// What a [`NormOp`] makes of each row.
    pub enum NormMode {
        /// Subtracts the mean and divides by the standard deviation.
        Layer = "layer",
        /// Divides by the root of the mean square.
        Rms = "rms",
        /// Divides the exponentials by their sum.
        Softmax = "softmax",
    }
}

fused_op! {
    /// A norm or a softmax.
    pub struct NormOp = "fused.normalize.default" {
        /// The tensor whose rows are normalized.
        pub input: NodeId,
        /// Which function it is.
        pub mode: NormMode,
        /// The dims that a row runs over.
        pub dim: ReducedDims,
        /// A factor for each position in a row.
        pub weight: Option<NodeId>,
        /// What is then added at each position.
        pub bias: Option<NodeId>,
        /// What is added under the root.
        pub eps: f64,
    }
}

fused_op! {
    /// A chain of pointwise ops that runs as one loop.
    pub struct LoopOp = "fused.loop.default" {
        /// It maps one element of each operand to one of the result.
        pub body: Arc<Graph>,
        /// They are broadcast to the result's shape.
        pub operands: Vec<NodeId>,
    }
}

/// One or more dims, which count from the end if they are negative.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReducedDims(pub Vec<i64>);

impl ReducedDims {
    /// Their positions in a tensor of this rank, sorted.
    pub fn positions(&self, rank: usize) -> Result<Vec<usize>> {
        let from_start = |dim: &i64| if *dim < 0 { dim + rank as i64 } else { *dim };
        let is_named = |position: &usize| self.0.iter().any(|dim| from_start(dim) == *position as i64);
        let positions: Vec<usize> = (0..rank).filter(is_named).collect();
        if positions.is_empty() || positions.len() != self.0.len() {
            return Err(Error::Invalid(format!("{:?} are not distinct dims of a tensor of rank {rank}", self.0)));
        }
        Ok(positions)
    }
}

impl Argument for ReducedDims {
    fn to_arg(&self) -> Arg {
        self.0.to_arg()
    }

    fn from_arg(arg: &Arg) -> Option<ReducedDims> {
        Vec::from_arg(arg).map(ReducedDims)
    }
}

/// A loop that a product applies to its result before storing it. It must be its op's last field.
#[derive(Clone, Debug, Default)]
pub struct EpilogueLoop {
    /// Its first input is the product's result.
    pub body: Option<Arc<Graph>>,
    /// The body's other inputs.
    pub extras: Vec<NodeId>,
}

impl Field for EpilogueLoop {
    fn parameters(_: &'static str) -> Vec<&'static str> {
        vec!["epilogue", "extras"]
    }

    fn encode(&self) -> Vec<Arg> {
        vec![self.body.to_arg(), self.extras.to_arg()]
    }

    fn decode(args: &Args<'_>, _: &str) -> Result<EpilogueLoop> {
        Ok(EpilogueLoop { body: Field::decode(args, "epilogue")?, extras: Field::decode(args, "extras")? })
    }
}

/// Attention with an additive `mask`. Keys and values may have fewer heads than queries.
pub static ATTENTION: Lazy<Op> = Lazy::new(|| AttentionOp::op().clone());

/// The `mode` "layer", "rms" or "softmax" over the dims `dim`.
pub static NORMALIZE: Lazy<Op> = Lazy::new(|| NormOp::op().clone());

/// The name of a fused loop. Its `body` maps one element of each of its `operands`, broadcast, to one result.
pub const LOOP: &str = LoopOp::NAME;

/// A loop reads at most this many tensors.
pub const MOST_OPERANDS: usize = 10;

#[cfg(test)]
mod tests {
    use depute_ir::{Builder, DType, TensorType, args};

    use super::*;

    /// Decodes a norm of one input, called with these parameters and, after the input, these arguments.
    fn decode(parameters: &[&str], rest: Vec<Arg>) -> Result<NormOp> {
        let mut builder = Builder::default();
        let tensor = TensorType::new(DType::F32, [2, 3]);
        let input = builder.input("x", tensor.clone());
        let op = Op::opaque(NormOp::NAME, parameters.iter().copied(), None);
        let call = builder.call_as(&op, [args![input], rest].concat(), tensor.into(), Vec::new());
        NormOp::decode(&builder.node(call).args().unwrap())
    }

    const STORED: [&str; 6] = ["input", "mode", "dim", "weight", "bias", "eps"];

    fn with_mode(mode: &str) -> Vec<Arg> {
        args![mode, [-1], Arg::None, Arg::None, 0.5]
    }

    #[test]
    fn a_stored_call_decodes_to_its_fields() {
        let norm = decode(&STORED, with_mode("rms")).unwrap();
        assert_eq!(norm.mode, NormMode::Rms);
        assert_eq!(norm.dim, ReducedDims(vec![-1]));
        assert_eq!(norm.eps, 0.5);
    }

    #[test]
    fn an_unknown_mode_is_refused() {
        let error = decode(&STORED, with_mode("group")).unwrap_err().to_string();
        assert!(error.contains("`mode`") && error.contains("group"), "{error}");
    }

    #[test]
    fn a_misspelt_parameter_is_refused() {
        let misspelt = ["input", "mode", "dim", "wieght", "bias", "eps"];
        let error = decode(&misspelt, with_mode("rms")).unwrap_err().to_string();
        assert!(error.contains("wieght"), "{error}");
    }

    #[test]
    fn an_argument_of_the_wrong_kind_is_refused() {
        assert!(decode(&STORED, args!["rms", [-1], 2.0, Arg::None, 0.5]).is_err());
    }

    #[test]
    fn reduced_dims_must_be_distinct_and_in_range() {
        assert_eq!(ReducedDims(vec![-1, 0]).positions(3).unwrap(), [0, 2]);
        for wrong in [vec![], vec![3], vec![-4], vec![2, -1]] {
            assert!(ReducedDims(wrong).positions(3).is_err());
        }
    }
}
