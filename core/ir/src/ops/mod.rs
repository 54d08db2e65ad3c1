//! The op table. An op is its schema and one meaning, from which its shape, result and cost all follow.
//!
//! | Meaning | It states |
//! |---|---|
//! | composite | its expansion into other ops |
//! | pointwise | type promotion and a scalar [`Formula`] |
//! | view | how it changes a [`Layout`], and how a write through it is undone |
//! | primitive | a shape rule and a reference kernel |
//! | control | how it runs its bodies |

mod args;
mod axes;
mod complex;
mod composite;
mod control;
mod core_aten;
mod expansion;
#[doc(hidden)]
pub mod formula;
mod fresh;
mod meaning;
mod pointwise;
mod primitive;
mod promotion;
mod schema;
mod specialize;
mod table;
mod term;
mod unsigned;
mod views;

use std::fmt;
use std::sync::Arc;

pub use args::Args;
pub use control::Control;
pub use meaning::Kind;
pub use schema::{Parameter, Schema};

// For depute's own crates.
#[doc(hidden)]
pub use {
    axes::{AxisMap, Labels},
    complex::ResultType,
    meaning::{Kernel, Written},
    primitive::{Cell, Convolution, Indexing, Window, group_end},
    specialize::{Measure, Specialized},
};

pub(crate) use complex::is_spectral;
pub(crate) use fresh::FreshSizes;
pub(crate) use promotion::common_dtype;

use meaning::Meaning;

#[cfg(doc)]
use crate::{Layout, formula::Formula};

/// Says whether a composite op stays whole or is replaced by its expansion.
#[doc(hidden)]
pub type KeepWhole = Arc<dyn Fn(&Args<'_>) -> bool + Send + Sync>;

/// An operator. Cloning is cheap.
#[derive(Clone)]
pub struct Op(Arc<Definition>);

struct Definition {
    schema: Schema,
    /// The name without namespace and overload, after which nodes are named.
    stem: Arc<str>,
    meaning: Meaning,
    axis_rule: Option<axes::AxisRule>,
}

impl Op {
    fn new(schema: Schema, meaning: Meaning) -> Op {
        let stem = schema.name().split('.').nth(1).unwrap_or(schema.name()).into();
        Op(Arc::new(Definition { schema, stem, meaning, axis_rule: None }))
    }

    /// The op of the table with this name. `aten.` and `.default` may be left out.
    pub fn find(name: &str) -> Option<&'static Op> {
        table::TABLE.find(name)
    }

    /// Every op of the table.
    pub fn all() -> &'static [Op] {
        table::TABLE.ops()
    }

    /// An op that the table does not know, with its parameters' names. A backend or a user's kernel may run it.
    pub fn opaque<'a>(name: &str, parameters: impl IntoIterator<Item = &'a str>, why: Option<String>) -> Op {
        Op::new(Schema::untyped(name, parameters), Meaning::Opaque(why))
    }

    pub(crate) fn as_opaque(&self, why: String) -> Op {
        Op::opaque(self.name(), self.schema().parameters().iter().map(Parameter::name), Some(why))
    }

    /// The full name, such as `aten.add.Tensor`.
    pub fn name(&self) -> &str {
        self.0.schema.name()
    }

    /// The name without its overload, such as `aten.add`.
    pub fn family(&self) -> &str {
        self.name().rsplit_once('.').map_or(self.name(), |(family, _)| family)
    }

    /// Whether this op has that name. A name without an overload stands for every overload.
    pub fn is(&self, name: &str) -> bool {
        self.name()
            .strip_prefix(name)
            .is_some_and(|rest| rest.is_empty() || rest.rfind('.') == Some(0) && name.contains('.'))
    }

    /// Its parameters and results.
    pub fn schema(&self) -> &Schema {
        &self.0.schema
    }

    /// Which kind of meaning it has.
    pub fn kind(&self) -> Kind {
        self.0.meaning.kind()
    }

    /// Whether it is defined by an expansion into other ops.
    pub fn is_composite(&self) -> bool {
        self.kind() == Kind::Composite
    }

    /// Whether its result is its first operand with some elements replaced.
    ///
    /// The reference kernel of such an op, given no bytes for that operand, updates the result where it is.
    #[doc(hidden)]
    pub fn is_update(&self) -> bool {
        matches!(&self.0.meaning, Meaning::Primitive(primitive) if primitive.written.is_some())
    }

    /// Whether the table says how its calls can be cut into parts.
    #[doc(hidden)]
    pub fn has_axis_map(&self) -> bool {
        self.0.axis_rule.is_some()
    }

    /// Whether it is a primitive view whose operand can be made again from a new value of the view.
    pub(crate) fn can_be_written_through(&self) -> bool {
        self.0.meaning.undo().is_some()
    }

    /// Whether nothing is known of it but its recorded result.
    pub fn is_opaque(&self) -> bool {
        self.kind() == Kind::Opaque
    }

    /// Whether it is in PyTorch's Core ATen operator set.
    pub fn is_core(&self) -> bool {
        core_aten::contains(self.name())
    }

    /// For a known op that is opaque because of its arguments, what is not supported.
    pub fn why_opaque(&self) -> Option<&str> {
        if let Meaning::Opaque(why) = &self.0.meaning { why.as_deref() } else { None }
    }

    /// How it runs its bodies, if it is a control-flow op.
    pub fn control(&self) -> Option<Control> {
        if let Meaning::Control(control) = self.0.meaning { Some(control) } else { None }
    }

    pub(crate) fn stem(&self) -> &Arc<str> {
        &self.0.stem
    }
}

impl fmt::Debug for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
