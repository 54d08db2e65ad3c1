//! `torch.vmap`. An export holds the calls on one row, between nodes that mark where rows come in and go out.

use depute_ir::{Arg, Vectorizer};

use super::scope::{Binding, Reader, Scope};
use crate::Result;
use crate::error::{damaged, unsupported};
use crate::schema::Node;

pub(super) const NAMESPACE: &str = "torch._functorch.predispatch.";

impl Reader<'_> {
    pub fn vmap_op(&mut self, scope: &Scope<'_>, node: &Node, name: &str) -> Result<Vec<Binding>> {
        let args = node.inputs.iter().map(|input| self.arg(scope, &input.arg)).collect::<Result<Vec<_>>>()?;
        let outside = || damaged!("it stands outside any `vmap`");
        // A complex tensor has one more dim here, so a dim cannot count from the end.
        let axis_in = |tensor: Option<&str>, axis: &Arg| {
            let rank = scope.meta(tensor.unwrap_or_default())?.sizes.len().max(1) as i64;
            axis.as_f64().map(|axis| (axis as i64).rem_euclid(rank)).ok_or_else(|| damaged!("a dim is no number"))
        };
        let result = match (name, &args[..]) {
            ("lazy_load_decompositions", _) => None,
            ("_vmap_increment_nesting", [Arg::Int(rows), ..]) => {
                self.vmaps.push(Vectorizer::new(self.graph.builder(), rows.clone()));
                None
            }
            ("_add_batch_dim", [Arg::Value(variable), axis, ..]) => {
                let axis = axis_in(node.inputs[0].arg.name(), axis)?;
                let whole = self.graph.read(*variable)?;
                Some(self.vmaps.last_mut().ok_or_else(outside)?.one_row(self.graph.builder(), whole, axis)?)
            }
            ("_remove_batch_dim", [Arg::Value(variable), _, _, axis]) => {
                let axis = axis_in(node.result_names().first().copied().flatten(), axis)?;
                let row = self.graph.read(*variable)?;
                Some(self.vmaps.last_mut().ok_or_else(outside)?.all_rows(self.graph.builder(), row, axis)?)
            }
            ("_vmap_decrement_nesting", _) => {
                let level = self.vmaps.pop().ok_or_else(outside)?;
                for stand_in in level.stand_ins() {
                    if self.graph.read(*stand_in)? != *stand_in {
                        return Err(unsupported!(
                            "a function under `vmap` writes to its argument, which is not supported"
                        ));
                    }
                }
                level.finish(self.graph.builder())?;
                None
            }
            _ => return Err(unsupported!("of `torch.func`'s transforms, only `vmap` is supported")),
        };
        Ok(result.into_iter().map(Binding::Tensor).collect())
    }
}
