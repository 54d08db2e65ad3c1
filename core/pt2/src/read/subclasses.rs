//! Weights that are tensor subclasses. Each inner tensor becomes a weight of its own, and the wrapper disappears.

use std::rc::Rc;

use depute_ir::{DType, Invocation, NodeId, Tensor, Weight, WeightKind};

use super::scope::{Binding, Reader, Scope};
use super::symbols::dtype;
use crate::error::{damaged, unsupported};
use crate::schema::{Argument, Node};
use crate::{Error, Result};

/// The op with which an exported graph takes an inner tensor.
pub(super) const ACCESS: &str = "export.access_subclass_inner_tensor.default";

/// An inner tensor, with the name that it gets as a weight.
pub(super) struct InnerWeight {
    pub attribute: &'static str,
    pub name: String,
    pub tensor: Tensor,
}

/// What the name of a subclass stands for.
pub(super) struct Subclass {
    name: String,
    /// The constant for each attribute.
    parts: Vec<(&'static str, NodeId)>,
}

impl Subclass {
    fn part(&self, attribute: &str) -> Result<NodeId> {
        let part = self.parts.iter().find(|(known, _)| *known == attribute);
        part.map(|(_, id)| *id).ok_or_else(|| damaged!("the weight `{}` has no `{attribute}`", self.name))
    }

    /// The refusal of an op that takes the subclass itself. What that means is in the subclass's Python code.
    pub fn used_whole(&self) -> Error {
        unsupported!(
            "the quantized weight `{}` is used as a whole; save the program after `run_decompositions()`",
            self.name
        )
    }
}

impl Reader<'_> {
    pub fn subclass(&mut self, placeholder: &str, name: &str, kind: WeightKind, inner: Vec<InnerWeight>) -> Binding {
        let mut parts = Vec::new();
        for InnerWeight { attribute, name, tensor } in inner {
            let weight = Weight::new(name, kind, tensor);
            parts.push((attribute, self.graph.builder().weight(&format!("{placeholder}_{attribute}"), weight)));
        }
        Binding::Subclass(Rc::new(Subclass { name: name.to_owned(), parts }))
    }

    /// What a call of [`ACCESS`] gives.
    pub fn inner_tensor(&mut self, scope: &Scope<'_>, node: &Node) -> Result<Binding> {
        let arguments: Vec<&Argument> = node.inputs.iter().map(|input| &input.arg).collect();
        let ([Argument::AsTensor(whole), Argument::AsString(attribute)], [Argument::AsTensor(result)]) =
            (&arguments[..], &node.outputs[..])
        else {
            return Err(damaged!("it must take a tensor and a name, and give a tensor"));
        };
        let Some(subclass) = scope.subclass(arguments[0]) else {
            return Err(unsupported!("`{}` is a tensor subclass, which only a weight may be", whole.name));
        };
        let id = subclass.part(attribute)?;
        if let Some(recorded) = self.symbols.tensor_type(scope.meta(&result.name)?)? {
            let checked = self.graph.builder().refine(id, recorded.into());
            checked.map_err(|error| damaged!("the `{attribute}` of the weight `{}`: {error}", subclass.name))?;
        }
        Ok(Binding::Tensor(id))
    }

    /// An export hands an `Int8Tensor` to `aten.embedding` whole. This adds what torchao then does first.
    pub fn dequantize_table(&mut self, scope: &Scope<'_>, embedding: &Node, table: &Subclass) -> Result<NodeId> {
        let values = table.part("qdata")?;
        let scale = table.part("scale")?;
        let shape_of = |id| self.graph.node(id).as_constant().map(|tensor| tensor.shape().to_vec()).unwrap_or_default();
        let block = block_size(&shape_of(values), &shape_of(scale));
        let block = block.ok_or_else(|| damaged!("the scales of the weight `{}` do not fit its shape", table.name))?;
        let result = embedding.outputs.first().and_then(Argument::name).unwrap_or_default();
        let args = vec![
            ("input", values.into()),
            ("block_size", block.into()),
            ("scale", scale.into()),
            ("zero_point", table.part("zero_point").ok().into()),
            ("input_dtype", DType::I8.into()),
            ("output_dtype", dtype(scope.meta(result)?.dtype)?.into()),
        ];
        Ok(self.graph.call(Invocation::new("torchao.dequantize_affine.default", args))?[0])
    }
}

/// How many values along each dim share a scale.
fn block_size(values: &[usize], scales: &[usize]) -> Option<Vec<usize>> {
    if values.len() != scales.len() {
        return None;
    }
    let along = |(size, count): (&usize, &usize)| size.checked_div(*count).filter(|block| block * count == *size);
    values.iter().zip(scales).map(along).collect()
}
