//! The same bytes as another dtype.

use super::{Args, Table, kernel};
use crate::error::{ensure, invalid};
use crate::ops::meaning::{Meaning, Primitive};
use crate::{Result, TensorType, Val, args};

pub(super) fn register(table: &mut Table) {
    let mut primitive = Primitive::new(
        |args, _| shape(args),
        |_| {
            kernel(|inputs, outputs| {
                outputs[0].bytes.copy_from_slice(inputs[0].bytes);
                Ok(())
            })
        },
    );
    primitive.undo = Some(|c, new| new.apply("view_copy.dtype", args![c.input().dtype()]));
    table.add("aten.view_copy.dtype(Tensor self, ScalarType dtype) -> Tensor", Meaning::Primitive(primitive));
}

/// If the two dtypes differ in width, the last dim makes up for it.
fn shape(args: &Args<'_>) -> Result<Val> {
    let source = args.tensor("self")?;
    let dtype = args.dtype("dtype").ok_or_else(|| invalid!("`dtype` must be a dtype"))?;
    let mut shape = source.shape.to_vec();
    if dtype.size() != source.dtype.size() {
        let last = shape.last_mut().ok_or_else(|| invalid!("a 0-dim tensor cannot be viewed as {dtype}"))?;
        let bytes = &*last * source.dtype.size();
        ensure!(bytes.modulo(dtype.size()).may_equal(&0.into()), "the rows of {source} do not divide into {dtype}");
        *last = bytes.floor_div(dtype.size());
    }
    Ok(TensorType::new(dtype, shape).into())
}
