//! Makes the casts of an autocast block explicit, as calls are added.

use std::sync::Arc;

use crate::ops::Args;
use crate::{Arg, Builder, DType, NodeId, Op, Result, Values};

/// What autocast does to the float operands of an op. It never touches f64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cast {
    /// They are cast to this dtype.
    To(DType),
    /// They are cast to the widest among them.
    ToWidest,
    /// The op is expanded, and the rule applies to its parts.
    InParts,
}

/// Gives the cast for a call.
pub type CastRule = Arc<dyn Fn(&Args<'_>) -> Option<Cast> + Send + Sync>;

impl Builder {
    /// [`emit`](Self::emit), with `rule` applied to the call or to its parts.
    pub(crate) fn emit_with_casts(&mut self, op: &Op, args: Vec<Arg>, rule: &CastRule) -> Result<Values> {
        let of_parts = rule.clone();
        self.keep_whole = Some(Arc::new(move |args: &Args<'_>| of_parts(args) != Some(Cast::InParts)));
        self.cast_rule = Some(rule.clone());
        let values = self.emit(op, args);
        self.keep_whole = None;
        self.cast_rule = None;
        values
    }

    /// The arguments after `cast`.
    pub(crate) fn cast_operands(&mut self, args: Vec<Arg>, cast: Option<Cast>) -> Result<Vec<Arg>> {
        let dtype = match cast {
            Some(Cast::To(dtype)) => Some(dtype),
            Some(Cast::ToWidest) => self.widest_among(&args),
            _ => None,
        };
        let Some(dtype) = dtype else { return Ok(args) };
        let mut cast_leaf = |leaf: &Arg| match leaf {
            Arg::Value(id) if self.castable_dtype(*id).is_some() => self.cast(*id, dtype).map(Arg::Value),
            other => Ok(other.clone()),
        };
        args.iter().map(|arg| arg.try_map_leaves(&mut cast_leaf)).collect()
    }

    fn widest_among(&self, args: &[Arg]) -> Option<DType> {
        let mut dtypes = Vec::new();
        for arg in args {
            arg.for_each_leaf(&mut |leaf| dtypes.extend(leaf.as_operand().and_then(|id| self.castable_dtype(id))));
        }
        dtypes.into_iter().reduce(DType::promote)
    }

    fn castable_dtype(&self, id: NodeId) -> Option<DType> {
        let dtype = self.node(id).tensor()?.dtype;
        (dtype.arithmetic() == DType::F32).then_some(dtype)
    }
}
