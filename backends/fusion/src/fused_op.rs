//! Gives a backend's own ops types.
//!
//! In a graph a fused op is a name and a list of arguments. [`fused_op!`](crate::fused_op!) declares a struct for it,
//! and both directions of the conversion, so that compilers and planners never spell a parameter's name.

use std::sync::Arc;

use depute_ir::ops::{Args, Window};
use depute_ir::{Arg, Builder, Dim, Error, Graph, NodeId, NodeView, Op, Result, Val};

/// An op that a backend makes for itself, as a struct with a field for each parameter.
pub trait FusedOp: Sized {
    /// The op's name in a graph.
    const NAME: &'static str;

    /// The op that calls of this type have.
    fn op() -> &'static Op;

    /// The call that this stands for.
    fn to_call(&self) -> FusedCall;

    /// Reads a call. Another op, another list of parameters, or an argument of the wrong kind is an error.
    fn decode(args: &Args<'_>) -> Result<Self>;

    /// `None` if the node calls something else.
    fn of(node: NodeView<'_>) -> Result<Option<Self>> {
        node.args().filter(|_| node.is(Self::NAME)).map(|args| Self::decode(&args)).transpose()
    }

    /// Adds the call to a graph. Nothing can infer its result, so that is given.
    fn emit(&self, builder: &mut Builder, result: Val) -> NodeId {
        self.to_call().emit(builder, result)
    }
}

/// A call of any fused op, for code that treats them all alike.
pub struct FusedCall {
    /// What is called.
    pub op: &'static Op,
    /// One for each of its parameters.
    pub args: Vec<Arg>,
}

impl FusedCall {
    /// Adds the call to a graph.
    pub fn emit(self, builder: &mut Builder, result: Val) -> NodeId {
        builder.call_as(self.op, self.args, result, Vec::new())
    }
}

/// A value that is stored as one argument.
pub trait Argument: Sized {
    /// Its form in a graph.
    fn to_arg(&self) -> Arg;

    /// `None` if the argument is of another kind.
    fn from_arg(arg: &Arg) -> Option<Self>;
}

/// A field of a fused op. Most are one [`Argument`], under the field's name.
pub trait Field: Sized {
    /// The parameters that hold a field of this name.
    fn parameters(name: &'static str) -> Vec<&'static str>;

    /// An argument for each of those.
    fn encode(&self) -> Vec<Arg>;

    /// Reads the field of this name.
    fn decode(args: &Args<'_>, name: &str) -> Result<Self>;
}

impl<T: Argument> Field for T {
    fn parameters(name: &'static str) -> Vec<&'static str> {
        vec![name]
    }

    fn encode(&self) -> Vec<Arg> {
        vec![self.to_arg()]
    }

    fn decode(args: &Args<'_>, name: &str) -> Result<T> {
        let arg = args.get(name);
        T::from_arg(arg).ok_or_else(|| Error::Invalid(format!("`{name}` of {} cannot be {arg:?}", args.op().name())))
    }
}

/// Fails unless `args` belong to an op with the name and the parameters of `known`.
pub fn check_parameters(args: &Args<'_>, known: &Op) -> Result<()> {
    fn names(op: &Op) -> impl Iterator<Item = &str> {
        op.schema().parameters().iter().map(|parameter| parameter.name())
    }
    let found = args.op();
    if found.name() == known.name() && names(found).eq(names(known)) {
        return Ok(());
    }
    let signature = |op: &Op| format!("{}({})", op.name(), names(op).collect::<Vec<_>>().join(", "));
    Err(Error::Unsupported(format!("this release knows {}, not {}", signature(known), signature(found))))
}

/// Declares a struct that is a [`FusedOp`]. Its fields' names and order are the op's parameters.
#[doc(hidden)]
#[macro_export]
macro_rules! fused_op {
    (
        $(#[$doc:meta])*
        pub struct $name:ident = $stored_name:literal {
            $($(#[$field_doc:meta])* pub $field:ident: $type:ty,)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl $crate::FusedOp for $name {
            const NAME: &'static str = $stored_name;

            fn op() -> &'static depute_ir::Op {
                static OP: depute_ir::once::Lazy<depute_ir::Op> = depute_ir::once::Lazy::new(|| {
                    let parameters = [$(<$type as $crate::Field>::parameters(stringify!($field))),*];
                    depute_ir::Op::opaque($stored_name, parameters.concat(), None)
                });
                &OP
            }

            fn to_call(&self) -> $crate::FusedCall {
                let args = [$($crate::Field::encode(&self.$field)),*].concat();
                $crate::FusedCall { op: Self::op(), args }
            }

            fn decode(args: &depute_ir::ops::Args<'_>) -> depute_ir::Result<Self> {
                $crate::check_parameters(args, Self::op())?;
                Ok($name { $($field: $crate::Field::decode(args, stringify!($field))?,)* })
            }
        }
    };
}

/// Declares an enum that is stored as a string. Any other string is refused.
#[doc(hidden)]
#[macro_export]
macro_rules! mode {
    ($(#[$doc:meta])* pub enum $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $stored:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($(#[$variant_doc])* $variant,)*
        }

        impl $crate::Argument for $name {
            fn to_arg(&self) -> depute_ir::Arg {
                match self {
                    $($name::$variant => $stored.into(),)*
                }
            }

            fn from_arg(arg: &depute_ir::Arg) -> Option<Self> {
                match &*<std::sync::Arc<str> as $crate::Argument>::from_arg(arg)? {
                    $($stored => Some($name::$variant),)*
                    _ => None,
                }
            }
        }
    };
}

/// Types that are one variant of [`Arg`].
macro_rules! variants {
    ($($type:ty => $variant:ident),*) => {$(
        impl Argument for $type {
            fn to_arg(&self) -> Arg {
                Arg::$variant(Clone::clone(self))
            }

            fn from_arg(arg: &Arg) -> Option<Self> {
                if let Arg::$variant(value) = arg { Some(Clone::clone(value)) } else { None }
            }
        }
    )*};
}
variants!(NodeId => Value, Dim => Int, Arc<str> => Str, Arc<Graph> => Graph);

impl Argument for bool {
    fn to_arg(&self) -> Arg {
        Arg::Bool(*self)
    }

    fn from_arg(arg: &Arg) -> Option<bool> {
        match arg {
            Arg::Bool(flag) => Some(*flag),
            number => i64::from_arg(number).map(|number| number != 0),
        }
    }
}

impl Argument for i64 {
    fn to_arg(&self) -> Arg {
        (*self).into()
    }

    fn from_arg(arg: &Arg) -> Option<i64> {
        Dim::from_arg(arg)?.as_const()
    }
}

impl Argument for usize {
    fn to_arg(&self) -> Arg {
        (*self).into()
    }

    fn from_arg(arg: &Arg) -> Option<usize> {
        i64::from_arg(arg)?.try_into().ok()
    }
}

impl Argument for f64 {
    fn to_arg(&self) -> Arg {
        Arg::Float(*self)
    }

    fn from_arg(arg: &Arg) -> Option<f64> {
        arg.as_f64()
    }
}

impl<T: Argument> Argument for Option<T> {
    fn to_arg(&self) -> Arg {
        self.as_ref().map_or(Arg::None, T::to_arg)
    }

    fn from_arg(arg: &Arg) -> Option<Self> {
        if arg.is_none() { Some(None) } else { T::from_arg(arg).map(Some) }
    }
}

impl<T: Argument> Argument for Vec<T> {
    fn to_arg(&self) -> Arg {
        Arg::List(self.iter().map(T::to_arg).collect())
    }

    fn from_arg(arg: &Arg) -> Option<Self> {
        let Arg::List(items) = arg else { return None };
        items.iter().map(T::from_arg).collect()
    }
}

impl<T: Argument, const N: usize> Argument for [T; N] {
    fn to_arg(&self) -> Arg {
        Arg::List(self.iter().map(T::to_arg).collect())
    }

    fn from_arg(arg: &Arg) -> Option<Self> {
        Vec::from_arg(arg)?.try_into().ok()
    }
}

/// How a convolution or a pool slides along each spatial dim.
#[derive(Clone, Debug)]
pub struct Windows(pub Vec<Window>);

impl Field for Windows {
    fn parameters(_: &'static str) -> Vec<&'static str> {
        vec!["kernel_size", "stride", "padding", "dilation"]
    }

    fn encode(&self) -> Vec<Arg> {
        Window::to_args(&self.0)
    }

    fn decode(args: &Args<'_>, _: &str) -> Result<Windows> {
        Window::listed(args, args.list("kernel_size").len()).map(Windows)
    }
}
