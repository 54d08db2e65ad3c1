//! Weights that are tensor subclasses. Each inner tensor becomes a weight of its own, and the wrapper disappears.

use std::rc::Rc;

use depute_ir::{NodeId, Tensor, Weight, WeightKind};

use super::scope::{Binding, Reader, Scope};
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
    /// The refusal of any use but taking an inner tensor. What such a use means is in the subclass's Python code.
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
        let Binding::Subclass(subclass) = scope.get(&whole.name)? else {
            return Err(unsupported!("`{}` is a tensor subclass, which only a weight may be", whole.name));
        };
        let part = subclass.parts.iter().find(|(known, _)| known == attribute);
        let &(_, id) = part.ok_or_else(|| damaged!("the weight `{}` has no `{attribute}`", subclass.name))?;
        if let Some(recorded) = self.symbols.tensor_type(scope.meta(&result.name)?)? {
            let checked = self.graph.builder().refine(id, recorded.into());
            checked.map_err(|error| damaged!("the `{attribute}` of the weight `{}`: {error}", subclass.name))?;
        }
        Ok(Binding::Tensor(id))
    }
}
