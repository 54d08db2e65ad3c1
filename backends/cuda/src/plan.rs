//! The launch plan. It is a program whose tensors are buffers and whose calls fill them, so it is stored and verified
//! as any other. These ops are in artifacts, and may only be added to.
//!
//! Its last node is the CUDA C. A call of an op of the table is never run: its shape rule is, once sizes are known,
//! to settle what was assumed of them.

use depute_ir::once::Lazy;
use depute_ir::{Delegate, Op, Program};
use depute_runtime::artifact;

use crate::Result;
use crate::error::malformed;

macro_rules! ops {
    ($($(#[$doc:meta])+ $item:ident = $name:literal [$($parameter:ident),*];)*) => {$(
        $(#[$doc])+
        pub static $item: Lazy<Op> = Lazy::new(|| Op::opaque(concat!("cuda.", $name, ".default"), [$(stringify!($parameter)),*], None));
    )*};
}
pub(crate) use ops;

ops! {
    /// Memory that holds leftovers. If it is `kept`, it lasts until the delegate's next run.
    BUFFER = "buffer" [kept];
    /// Starts `kernel(buffers..., sizes..., fault, site)`, or with `undoes` does so only to undo a run. `site` says where
    /// in the model it is, if it can fault.
    LAUNCH = "launch" [kernel, buffers, sizes, blocks, threads, site, undoes];
    /// What cuBLASLt may do in place of the next launch: `result = left @ right + addend`, for `shape` as
    /// `[batches, rows, terms, columns]`. A layout is an offset and then strides for batches, rows and columns.
    PRODUCT = "product" [left, left_layout, right, right_layout, addend, addend_layout, result, shape, allows_tf32];
}

/// What a kernel can report. The prelude has the same numbers.
pub const BAD_INDEX: i64 = 1;
pub const DIVISION_BY_ZERO: i64 = 2;

pub fn read(delegate: &Delegate) -> Result<Program> {
    let plan = artifact::embedded::read(&delegate.compiled)?;
    let fits = plan.graph().inputs().count() == delegate.inputs.len()
        && plan.graph().outputs().len() == delegate.outputs.len();
    if fits { Ok(plan) } else { Err(malformed("its signature")) }
}

pub fn source(plan: &Program) -> Result<&str> {
    let text = plan
        .graph()
        .nodes()
        .next_back()
        .and_then(|node| node.node().as_constant())
        .ok_or_else(|| malformed("it has no code"))?;
    std::str::from_utf8(text.storage().bytes()?).map_err(|_| malformed("its code is no text"))
}
