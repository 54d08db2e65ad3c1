//! A call whose sizes have become known.

use super::meaning::Meaning;
use super::{Args, FreshSizes, Kernel};
use crate::error::{ensure, invalid, unsupported};
use crate::{Arg, Dim, Node, NodeId, NodeKind, NodeView, Op, Result, Sizes, TensorRef, TensorType, Val, formula};

/// Finds the size that a call defines from the values of its operands.
pub type Measure = fn(&[TensorRef<'_>]) -> i64;

/// A call with every symbol replaced by its value. Its operands are numbered from zero in order.
///
/// Making one runs the shape rule again. That settles what the rule had to assume about symbolic sizes, so a kernel
/// never meets shapes that do not fit.
pub struct Specialized {
    op: Op,
    args: Vec<Arg>,
    operands: Vec<Node>,
    val: Val,
}

impl NodeView<'_> {
    /// This call for the given sizes.
    #[doc(hidden)]
    pub fn specialize(self, sizes: &Sizes) -> Result<Specialized> {
        Specialized::new(self, sizes).map_err(|error| error.at(self))
    }

    /// How to find the size that this call defines, if it defines one and is a primitive.
    #[doc(hidden)]
    pub fn measure(self) -> Option<Measure> {
        match &self.op()?.0.meaning {
            Meaning::Primitive(primitive) if !self.defines().is_empty() => primitive.measure,
            _ => None,
        }
    }
}

impl Specialized {
    fn new(node: NodeView<'_>, sizes: &Sizes) -> Result<Specialized> {
        let call = node.node().as_call().ok_or_else(|| invalid!("is not a call"))?;
        let concrete = |val: &Val| {
            val.map_tensors(|tensor| sizes.shape(&tensor.shape).map(|shape| TensorType::new(tensor.dtype, shape)))
        };
        let operand = |input: NodeView<'_>| {
            Ok(Node { name: input.name.clone(), kind: NodeKind::Input, val: concrete(&input.val)?, origin: None })
        };
        let operands = node.inputs().map(operand).collect::<Result<_>>()?;
        let mut slots = (0..).map(NodeId::new);
        let mut specialize = |leaf: &Arg| match leaf {
            Arg::Int(dim) => sizes.eval(dim).map(Arg::from),
            other => Ok(other.map_operands(&mut |id| slots.next().unwrap_or(id))),
        };
        let args = call.args.iter().map(|arg| arg.try_map_leaves(&mut specialize)).collect::<Result<_>>()?;
        let specialized = Specialized { op: call.op.clone(), args, operands, val: concrete(&node.val)? };
        if !call.op.is_opaque() {
            let defined = call.defines.iter().map(|symbol| sizes.eval(&symbol.clone().into()).map(Dim::from));
            let inferred = specialized.args().infer(&mut FreshSizes::known(defined.collect::<Result<_>>()?))?;
            let expected = &specialized.val;
            ensure!(
                inferred.may_equal(expected),
                "gives {inferred} for these sizes, where the export expects {expected}"
            );
        }
        Ok(specialized)
    }

    /// The arguments, with no symbol in them or in their types.
    pub fn args(&self) -> Args<'_> {
        Args::new(&self.op, &self.args, &self.operands)
    }

    /// The shape of each result.
    pub fn shapes(&self) -> Vec<Vec<usize>> {
        self.val.tensors().iter().filter_map(TensorType::static_shape).collect()
    }

    /// For an [update](Op::is_update), how to find the elements that it replaces.
    pub fn written(&self) -> Result<Option<super::Written>> {
        let Meaning::Primitive(primitive) = &self.op.0.meaning else { return Ok(None) };
        match &primitive.written {
            Some(_) if self.is_empty() => Ok(Some(Box::new(|_, _| Ok(())))),
            written => written.as_ref().map(|written| written(&self.args())).transpose(),
        }
    }

    /// Whether there are results, but no element in any.
    fn is_empty(&self) -> bool {
        let results = self.val.tensors();
        !results.is_empty() && results.iter().all(|result| result.numel() == 0)
    }

    /// The reference kernel. A composite op has none until it is expanded.
    pub fn kernel(&self) -> Result<Kernel> {
        let args = self.args();
        let mut kernel: Kernel = match (&self.op.0.meaning, args.formula()?) {
            (_, Some(formula)) => formula::kernel(&args, formula, &self.shapes()[0])?,
            (Meaning::Primitive(primitive), _) => (primitive.kernel)(&args)?,
            (Meaning::View(_), _) => {
                let layout = args.contiguous_view()?.eval(&Sizes::new())?;
                Box::new(move |inputs, outputs| {
                    layout.gather(inputs[0].dtype.size(), inputs[0].bytes, outputs[0].bytes);
                    Ok(())
                })
            }
            _ => return Err(unsupported!("{} has no reference kernel", self.op.name())),
        };
        // Kernels may take it that there is something to compute.
        if self.is_empty() {
            kernel = Box::new(|_, _| Ok(()));
        }
        Ok(kernel)
    }
}
