//! Calls with complex operands or results. Their variables are real tensors with a last dim of two.

use depute_ir::ops::ResultType;
use depute_ir::{Arg, DType, Functionalizer, Invocation, args};

use super::scope::{Binding, Reader, Scope};
use super::symbols::dtype;
use crate::Result;
use crate::schema::{Argument, Node};

pub(super) fn is_involved(scope: &Scope<'_>, node: &Node, target: &str) -> bool {
    let is_complex = |argument: &Argument| match argument {
        Argument::AsComplex(_) => true,
        Argument::AsTensors(list) => list.iter().any(|named| scope.is_complex(&named.name)),
        single => single.name().is_some_and(|name| scope.is_complex(name)),
    };
    let mut arguments = node.inputs.iter().map(|input| &input.arg).chain(&node.outputs);
    arguments.any(is_complex) || Functionalizer::is_complex_inside(target)
}

impl Reader<'_> {
    pub fn complex_op(&mut self, scope: &Scope<'_>, node: &Node, target: &str) -> Result<Vec<Binding>> {
        let mut args = Vec::new();
        let mut pairs = Vec::new();
        for input in &node.inputs {
            let arg = if let Argument::AsComplex(number) = &input.arg {
                let builder = self.graph.builder();
                let mut part = |value: f64| builder.call("aten.scalar_tensor", args![value, DType::F64]);
                let parts = [part(number.real.value())?, part(number.imag.value())?];
                let pair = builder.call("aten.stack", args![parts])?;
                pairs.push(pair);
                Arg::Number(pair)
            } else {
                for name in input.arg.names().into_iter().flatten().filter(|name| scope.is_complex(name)) {
                    pairs.push(scope.tensor(name)?);
                }
                self.arg(scope, &input.arg)?
            };
            args.push((input.name.as_str(), arg));
        }
        let mut invocation = Invocation::new(target, args);
        (invocation.recorded, invocation.defines) = self.recorded(scope, node)?;
        invocation.copied = self.copied(scope, node, target);
        let result_type = |name| {
            let meta = scope.meta(name)?;
            Ok(ResultType { is_complex: meta.is_complex(), dtype: dtype(meta.dtype)? })
        };
        let types = node.result_names().into_iter().flatten().map(result_type).collect::<Result<Vec<_>>>()?;
        let first_new = self.graph.builder().node_count();
        let variables = self.graph.call_complex(invocation, &pairs, &types)?;
        self.named_results(variables, node, first_new)
    }
}
