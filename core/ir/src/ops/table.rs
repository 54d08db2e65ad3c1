use std::collections::BTreeMap;
use std::sync::Arc;

use super::axes::{self, AxisRule};
use super::expansion::Expansion;
use super::meaning::{Meaning, Primitive, ViewRule};
use super::term::Term;
use super::{Args, Definition, FreshSizes, Kernel, Op, Schema, composite, control, pointwise, primitive, views};
use crate::once::Lazy;
use crate::ops::formula::{Expr, Rule};
use crate::{Layout, Result, TensorRef, Val, Values};

pub(super) static TABLE: Lazy<Table> = Lazy::new(|| {
    let mut table = Table::default();
    pointwise::register(&mut table);
    views::register(&mut table);
    primitive::register(&mut table);
    composite::register(&mut table);
    control::register(&mut table);
    table
});

#[derive(Default)]
pub(super) struct Table {
    ops: Vec<Op>,
    /// It lasts for good, and valgrind takes a hash table that does for a leak.
    by_short_name: BTreeMap<String, usize>,
}

/// The op that has just been added, for what only some ops state.
pub(super) struct NewEntry<'a>(&'a mut Definition);

impl NewEntry<'_> {
    /// Says how a call can be cut into independent parts. Without that it is only ever done whole.
    pub fn axes(self, rule: AxisRule) {
        self.0.axis_rule = Some(rule);
    }
}

fn short_name(name: &str) -> &str {
    let name = name.strip_prefix("aten.").unwrap_or(name);
    name.strip_suffix(".default").unwrap_or(name)
}

/// Bounds that every definition meets.
pub(super) trait ThreadSafe: Send + Sync + 'static {}
impl<T: Send + Sync + 'static> ThreadSafe for T {}

impl Table {
    pub fn find(&self, name: &str) -> Option<&Op> {
        self.by_short_name.get(short_name(name)).map(|&index| &self.ops[index])
    }

    pub fn ops(&self) -> &[Op] {
        &self.ops
    }

    pub fn add(&mut self, schema: &str, meaning: Meaning) -> NewEntry<'_> {
        let op = Op::new(Schema::parse(schema), meaning);
        let earlier = self.by_short_name.insert(short_name(op.name()).to_owned(), self.ops.len());
        debug_assert!(earlier.is_none(), "{} is defined twice", op.name());
        self.ops.push(op);
        NewEntry(self.ops.last_mut().and_then(|op| Arc::get_mut(&mut op.0)).expect("the op has just been made"))
    }

    pub fn pointwise(&mut self, schema: &str, define: impl for<'r> Fn(&'r Rule<'r>) -> Expr<'r> + ThreadSafe) {
        self.add(schema, Meaning::Pointwise(Box::new(define))).axes(axes::pointwise);
    }

    pub fn composite(
        &mut self,
        schema: &str,
        expand: impl for<'c> Fn(&'c Expansion<'c>) -> Term<'c> + ThreadSafe,
    ) -> NewEntry<'_> {
        self.add(schema, Meaning::Composite(Box::new(move |c| Values::One(expand(c).id()))))
    }

    /// A composite op that gives a tuple.
    pub fn composite_many(
        &mut self,
        schema: &str,
        expand: impl for<'c> Fn(&'c Expansion<'c>) -> Vec<Term<'c>> + ThreadSafe,
    ) -> NewEntry<'_> {
        self.add(
            schema,
            Meaning::Composite(Box::new(move |c| Values::Many(expand(c).iter().map(|term| term.id()).collect()))),
        )
    }

    pub fn view(
        &mut self,
        schema: &str,
        layout: fn(&Args<'_>, &Layout) -> Result<Option<Layout>>,
        undo: for<'c> fn(&'c Expansion<'c>, Term<'c>) -> Term<'c>,
    ) -> NewEntry<'_> {
        self.add(schema, Meaning::View(ViewRule { layout, undo }))
    }

    pub fn primitive(
        &mut self,
        schema: &str,
        shape: impl Fn(&Args<'_>) -> Result<Val> + ThreadSafe,
        kernel: impl Fn(&Args<'_>) -> Result<Kernel> + ThreadSafe,
    ) -> NewEntry<'_> {
        self.add(schema, Meaning::Primitive(Primitive::new(move |args, _| shape(args), kernel)))
    }

    /// A primitive that sums `depth` products for each element of its result.
    pub fn contraction(
        &mut self,
        schema: &str,
        shape: impl Fn(&Args<'_>) -> Result<Val> + ThreadSafe,
        depth: fn(&Args<'_>) -> Result<crate::Dim>,
        kernel: impl Fn(&Args<'_>) -> Result<Kernel> + ThreadSafe,
    ) -> NewEntry<'_> {
        let primitive = Primitive { depth: Some(depth), ..Primitive::new(move |args, _| shape(args), kernel) };
        self.add(schema, Meaning::Primitive(primitive))
    }

    /// A primitive that replaces the `written` elements of its first operand.
    pub fn update(
        &mut self,
        schema: &str,
        shape: impl Fn(&Args<'_>) -> Result<Val> + ThreadSafe,
        written: impl Fn(&Args<'_>) -> Result<super::Written> + ThreadSafe,
        kernel: impl Fn(&Args<'_>) -> Result<Kernel> + ThreadSafe,
    ) -> NewEntry<'_> {
        let primitive = Primitive::new(move |args, _| shape(args), kernel);
        self.add(schema, Meaning::Primitive(Primitive { written: Some(Box::new(written)), ..primitive }))
    }

    /// A primitive with a size that `measure` finds from the operands' values.
    pub fn measured(
        &mut self,
        schema: &str,
        shape: fn(&Args<'_>, &mut FreshSizes) -> Result<Val>,
        measure: fn(&[TensorRef<'_>]) -> i64,
        kernel: impl Fn(&Args<'_>) -> Result<Kernel> + ThreadSafe,
    ) -> NewEntry<'_> {
        self.add(schema, Meaning::Primitive(Primitive { measure: Some(measure), ..Primitive::new(shape, kernel) }))
    }
}
