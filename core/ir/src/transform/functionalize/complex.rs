//! Calls on complex tensors. The variable of one is a real tensor with a last dim of two.

use hashbrown::HashMap;

use super::resolve::{Resolved, resolve};
use super::view::ViewCall;
use super::{Functionalizer, Invocation};
use crate::error::unsupported;
use crate::ops::{Parameter, ResultType, is_spectral};
use crate::{Arg, Error, NodeId, Op, Result, Val, args};

/// Views that only complex tensors have, so that the table does not know them.
const COMPLEX_VIEWS: [&str; 3] = ["aten.view_as_real", "aten.view_as_complex", "aten.imag"];

impl Functionalizer {
    /// Whether a call of this op needs [`call_complex`](Self::call_complex) even if all its tensors are real.
    pub fn is_complex_inside(target: &str) -> bool {
        is_spectral(target)
    }

    /// Runs a call in which the variables `pairs` are complex. One that is a Python number is an [`Arg::Number`].
    pub fn call_complex(
        &mut self,
        mut invocation: Invocation<'_>,
        pairs: &[NodeId],
        types: &[ResultType],
    ) -> Result<Vec<NodeId>> {
        // This only has an unknown op resolved, to be looked up among those of complex numbers.
        let recorded = invocation.recorded.clone();
        invocation.recorded.get_or_insert_with(|| crate::TensorType::new(crate::DType::F32, [0; 0]).into());
        let Resolved { op, args, written, restrided, .. } = resolve(&mut invocation)?;
        if restrided.is_some_and(|variable| self.node(variable).is_leaf()) {
            return Err(unsupported!("changing the strides of a complex input or weight in place is not supported"));
        }
        let (values, variables) = self.read_apart(&args)?;
        let is_pairs = |value: &NodeId| pairs.contains(&variables[value]);
        let pairs: Vec<NodeId> = variables.keys().copied().filter(is_pairs).collect();

        let first_new = self.builder.node_count();
        let mut results = match (self.builder.emit_complex(&op, &values, &pairs, types), &recorded) {
            (Err(Error::Unsupported(why)), Some(recorded)) => {
                let parameters = op.schema().parameters().iter().map(Parameter::name);
                let carried = Op::opaque(&op.name().replacen("aten.", "complex.", 1), parameters, Some(why));
                let call = self.builder.call_as(&carried, values, recorded.clone(), invocation.defines.clone());
                self.builder.elements(call)?.as_slice().to_vec()
            }
            (results, _) => results?,
        };
        let known = recorded.as_ref().filter(|_| invocation.defines.is_empty()).map_or(&[][..], Val::tensors);
        for (position, result) in results.iter_mut().enumerate() {
            if result.index() < first_new {
                *result = self.builder.call("aten.alias", args![*result])?;
            }
            known.get(position).map(|tensor| self.builder.refine(*result, tensor.clone().into())).transpose()?;
        }
        for (&variable, &result) in written.iter().zip(&results) {
            self.write(variable, result)?;
        }
        if !written.is_empty() {
            return Ok(written);
        }
        if self.gives_complex_view(&op, &pairs) && !invocation.copied {
            results.iter().try_for_each(|result| self.note_chain_of_views(*result, &variables))?;
        }
        Ok(results)
    }

    /// The arguments' values now, and the variable of each. Two variables never get the same node.
    fn read_apart(&mut self, args: &[Arg]) -> Result<(Vec<Arg>, HashMap<NodeId, NodeId>)> {
        let mut variables = HashMap::new();
        let mut read = |leaf: &Arg| {
            let Some(variable) = leaf.as_operand() else { return Ok(leaf.clone()) };
            let mut value = self.read(variable)?;
            if variables.get(&value).is_some_and(|other| *other != variable) {
                value = self.builder.call("aten.alias", args![value])?;
            }
            variables.insert(value, variable);
            Ok(leaf.map_operands(&mut |_| value))
        };
        let values = args.iter().map(|arg| arg.try_map_leaves(&mut read)).collect::<Result<_>>()?;
        Ok((values, variables))
    }

    fn gives_complex_view(&self, op: &Op, pairs: &[NodeId]) -> bool {
        let is_conjugated = pairs.iter().any(|operand| self.node(*operand).is("depute.conjugate"));
        let copies = op.is("aten.conj_physical") || op.is("aten.resolve_conj") && is_conjugated;
        !copies && (op.schema().returns_view() || COMPLEX_VIEWS.iter().any(|view| op.is(view)))
    }

    /// Records `result` as a view, if views alone lead back from it to one of the values in `variables`.
    fn note_chain_of_views(&mut self, result: NodeId, variables: &HashMap<NodeId, NodeId>) -> Result<()> {
        let mut calls = Vec::new();
        let mut node = self.node(result);
        while !variables.contains_key(&node.id()) {
            let call = ViewCall::of(node).filter(|call| call.op.schema().returns_view());
            let (Some(call), Some(operand)) = (call, node.inputs().next()) else { return Ok(()) };
            calls.insert(0, call);
            node = operand;
        }
        self.note_view(result, variables[&node.id()], calls.into())
    }
}
