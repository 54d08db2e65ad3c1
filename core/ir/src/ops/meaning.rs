//! What follows from an op's meaning: its result's type and its cost.

use std::ops::Range;
use std::sync::Arc;

use super::expansion::Expansion;
use super::table::ThreadSafe;
use super::term::Term;
use super::{Args, Control, FreshSizes, Measure, Op, promotion};
use crate::error::invalid;
use crate::ops::formula::{Expr, Formula, Rule};
use crate::{
    Builder, Dim, Layout, Node, NodeKind, NodeView, Result, Symbol, TensorMut, TensorRef, TensorType, Val, Values,
};

/// A reference kernel for fixed shapes. It takes a call's operands in order, fills its results, and does not allocate.
pub type Kernel = Box<dyn FnMut(&[TensorRef<'_>], &mut [TensorMut<'_>]) -> Result<()> + Send>;

/// Given the operands of an [update](super::Op::is_update), visits each run of row-major positions that it replaces.
pub type Written = Box<dyn FnMut(&[TensorRef<'_>], &mut dyn FnMut(Range<usize>)) -> Result<()> + Send>;

/// The kinds of meaning that an op can have. The [module's page](super) describes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
#[allow(missing_docs, reason = "described together")]
pub enum Kind {
    Composite,
    Pointwise,
    View,
    Primitive,
    Control,
    Opaque,
}

pub(super) enum Meaning {
    Composite(Box<dyn for<'c> Fn(&'c Expansion<'c>) -> Values + Send + Sync>),
    Pointwise(Box<dyn for<'r> Fn(&'r Rule<'r>) -> Expr<'r> + Send + Sync>),
    View(ViewRule),
    Primitive(Primitive),
    Control(Control),
    Opaque(Option<String>),
}

pub(super) struct ViewRule {
    /// `None` if the result cannot be expressed as strides over this layout. A contiguous one always can.
    pub layout: fn(&Args<'_>, &Layout) -> Result<Option<Layout>>,
    /// The operand's value after its view has been given a new one.
    pub undo: Undo,
}

pub(super) type Undo = for<'c> fn(&'c Expansion<'c>, Term<'c>) -> Term<'c>;

type ShapeRule = dyn Fn(&Args<'_>, &mut FreshSizes) -> Result<Val> + Send + Sync;
type MakeKernel = dyn Fn(&Args<'_>) -> Result<Kernel> + Send + Sync;

type MakeWritten = dyn Fn(&Args<'_>) -> Result<Written> + Send + Sync;

pub(super) struct Primitive {
    pub written: Option<Box<MakeWritten>>,
    pub shape: Box<ShapeRule>,
    pub kernel: Box<MakeKernel>,
    pub depth: Option<fn(&Args<'_>) -> Result<Dim>>,
    pub measure: Option<Measure>,
    /// For an op that in PyTorch is a view, although strides cannot express it.
    pub undo: Option<Undo>,
}

impl Primitive {
    pub fn new(
        shape: impl Fn(&Args<'_>, &mut FreshSizes) -> Result<Val> + ThreadSafe,
        kernel: impl Fn(&Args<'_>) -> Result<Kernel> + ThreadSafe,
    ) -> Primitive {
        Primitive {
            shape: Box::new(shape),
            kernel: Box::new(kernel),
            depth: None,
            measure: None,
            written: None,
            undo: None,
        }
    }
}

impl Meaning {
    pub fn undo(&self) -> Option<Undo> {
        match self {
            Meaning::View(view) => Some(view.undo),
            Meaning::Primitive(primitive) => primitive.undo,
            _ => None,
        }
    }

    pub fn kind(&self) -> Kind {
        match self {
            Meaning::Composite(_) => Kind::Composite,
            Meaning::Pointwise(_) => Kind::Pointwise,
            Meaning::View(_) => Kind::View,
            Meaning::Primitive(_) => Kind::Primitive,
            Meaning::Control(_) => Kind::Control,
            Meaning::Opaque(_) => Kind::Opaque,
        }
    }
}

impl Args<'_> {
    /// The formula, if the op is pointwise.
    #[doc(hidden)]
    pub fn formula(&self) -> Result<Option<Formula>> {
        let Meaning::Pointwise(define) = &self.op().0.meaning else { return Ok(None) };
        Rule::formula(*self, define).map(Some)
    }

    /// For a view op, the layout of its result over an operand laid out as `operand`, if strides can express it.
    #[doc(hidden)]
    pub fn view_of(&self, operand: &Layout) -> Result<Option<Layout>> {
        let Meaning::View(view) = &self.op().0.meaning else { return Ok(None) };
        (view.layout)(self, operand)
    }

    pub(super) fn contiguous_view(&self) -> Result<Layout> {
        self.view_of(&Layout::contiguous(&self.tensor("self")?.shape))?.ok_or_else(|| invalid!("is not a view"))
    }

    /// The one shape rule, which both builds and verifies.
    pub(crate) fn infer(&self, fresh: &mut FreshSizes) -> Result<Val> {
        self.operands().iter().flat_map(|id| self.val_of(*id).tensors()).try_for_each(TensorType::check_limits)?;
        super::unsigned::check_signless(self)?;
        let val: Val = match &self.op().0.meaning {
            Meaning::Composite(_) => {
                let (scratch, values) = self.expand_apart(fresh)?;
                match values {
                    Values::One(id) => scratch.node(id).val.clone(),
                    Values::Many(ids) => {
                        Val::Tuple(ids.iter().filter_map(|id| scratch.node(*id).tensor().cloned()).collect())
                    }
                }
            }
            Meaning::Pointwise(define) => {
                let formula = Rule::formula(*self, define)?;
                let mut shape: Arc<[Dim]> = Arc::new([]);
                for id in formula.operands {
                    let operand = &self.type_of(id)?.shape;
                    shape =
                        if shape.is_empty() { operand.clone() } else { promotion::broadcast(&shape, operand)?.into() };
                }
                TensorType { dtype: formula.result, shape, requires_grad: false }.into()
            }
            Meaning::View(_) => TensorType::new(self.tensor("self")?.dtype, self.contiguous_view()?.shape).into(),
            Meaning::Primitive(primitive) => (primitive.shape)(self, fresh)?,
            Meaning::Control(control) => control.infer(self, fresh)?,
            Meaning::Opaque(_) => return Err(invalid!("{} is opaque, so its result must be given", self.op().name())),
        };
        let tracked = self.operands().iter().any(|id| self.type_of(*id).is_ok_and(|operand| operand.requires_grad));
        val.map_tensors(|tensor| {
            tensor.check_limits()?;
            Ok(tensor.clone().with_grad(tracked && tensor.dtype.is_float()))
        })
    }

    /// [`expand_apart`](Self::expand_apart), for a call that is known to define these symbols.
    pub(crate) fn expand_apart_with(&self, defines: &[Symbol]) -> Result<(Builder, Values)> {
        self.expand_apart(&mut FreshSizes::offering(defines))
    }

    /// Expands a composite op all the way, in a graph of its own whose first nodes stand for the operands.
    fn expand_apart(&self, fresh: &mut FreshSizes) -> Result<(Builder, Values)> {
        let mut scratch = Builder::new();
        let mut stand_in = |id| {
            let name = self.op().stem().clone();
            let val = self.val_of(id).clone();
            scratch.push(Node { name, kind: NodeKind::Input, val, origin: None }, false)
        };
        let args: Vec<_> = self.values().iter().map(|arg| arg.map_operands(&mut stand_in)).collect();
        scratch.keep_whole = Some(Arc::new(|_| false));
        std::mem::swap(&mut scratch.fresh, fresh);
        let values = scratch.expand(self.op(), &args);
        std::mem::swap(&mut scratch.fresh, fresh);
        Ok((scratch, values?))
    }
}

impl NodeView<'_> {
    /// Visits the calls that this one comes to when it is expanded all the way: itself, if it is no composite op.
    pub fn for_each_part(self, visit: &mut dyn FnMut(NodeView<'_>)) {
        let Some(args) = self.args() else { return };
        let expanded = args.op().is_composite().then(|| args.expand_apart_with(self.defines()));
        let Some(Ok((scratch, _))) = expanded else { return visit(self) };
        let parts = (0..scratch.node_count()).map(|index| scratch.node(crate::NodeId::new(index)));
        parts.filter(|part| part.op().is_some()).for_each(visit);
    }
    /// The arithmetic that this node does, for [typical](Dim::typical) sizes. Bodies count once, and views are free.
    pub fn flops(self) -> u64 {
        let sum =
            |parts: &mut dyn Iterator<Item = NodeView<'_>>| parts.map(NodeView::flops).fold(0, u64::saturating_add);
        let Some(args) = self.args() else { return self.as_delegate().map_or(0, |delegate| delegate.flops) };
        let elements = |node: NodeView<'_>| node.val.tensors().first().map_or(0, |first| first.numel().typical());
        match &args.op().0.meaning {
            Meaning::View(_) => 0,
            Meaning::Composite(_) => {
                let mut total = 0u64;
                self.for_each_part(&mut |part| {
                    total = total.saturating_add(if part.op().is_some_and(Op::is_composite) { 0 } else { part.flops() })
                });
                total
            }
            Meaning::Control(_) => sum(&mut self.bodies().flat_map(|body| body.nodes())),
            Meaning::Primitive(Primitive { depth: Some(depth), .. }) => {
                elements(self).saturating_mul(depth(&args).map_or(0, |depth| (depth * 2).typical()))
            }
            // An op that picks from its first operand by index does no work on the rest of it.
            _ if self.inputs().skip(1).any(|input| input.tensor().is_some_and(|index| !index.dtype.is_float())) => {
                elements(self)
            }
            _ => self.inputs().map(elements).fold(elements(self), u64::max),
        }
    }
}
