//! Ops that turn data into sizes, and assertions.

use super::{Args, Kernel, Table, kernel};
use crate::error::{ensure, unsupported};
use crate::ops::FreshSizes;
use crate::{DType, Result, TensorRef, TensorType, Val};

pub(super) fn register(table: &mut Table) {
    table.measured(
        "aten.nonzero.default(Tensor self) -> Tensor",
        nonzero_shape,
        |inputs| true_positions(inputs[0]).count() as i64,
        nonzero,
    );
    table.measured(
        "aten._local_scalar_dense.default(Tensor self) -> Scalar",
        item_shape,
        |inputs| inputs[0].get(0),
        |_| kernel(|_, _| Ok(())),
    );
    table.primitive("aten._assert_async.default(Tensor self) -> ()", nothing, assert_tensor);
    table.primitive("aten._assert_async.msg(Tensor self, str assert_msg) -> ()", nothing, assert_tensor);
    table.primitive("aten._assert_scalar.default(Scalar self, str assert_msg) -> ()", nothing, |args| {
        match args.get("self").as_operand() {
            Some(_) => assert_tensor(args),
            None => {
                let holds = args.flag("self")?;
                let message = message(args);
                kernel(move |_, _| {
                    ensure!(holds, "{message}");
                    Ok(())
                })
            }
        }
    });
}

pub(super) fn true_positions(tensor: TensorRef<'_>) -> impl Iterator<Item = usize> {
    (0..tensor.numel()).filter(move |index| tensor.get::<f64>(*index) != 0.0)
}

fn nonzero_shape(args: &Args<'_>, fresh: &mut FreshSizes) -> Result<Val> {
    Ok(TensorType::new(DType::I64, [fresh.take(0), args.tensor("self")?.rank().into()]).into())
}

fn nonzero(_: &Args<'_>) -> Result<Kernel> {
    kernel(|inputs, outputs| {
        let shape = inputs[0].shape;
        for (row, mut position) in true_positions(inputs[0]).enumerate() {
            for (axis, size) in shape.iter().enumerate().rev() {
                outputs[0].set(row * shape.len() + axis, (position % size) as i64);
                position /= size;
            }
        }
        Ok(())
    })
}

fn item_shape(args: &Args<'_>, fresh: &mut FreshSizes) -> Result<Val> {
    let tensor = args.tensor("self")?;
    ensure!(tensor.numel() == 1, "{tensor} is not a single number");
    if tensor.dtype.is_float() {
        return Err(unsupported!("a float cannot be used as a size"));
    }
    Ok(Val::Size(fresh.take(i64::MIN)))
}

fn nothing(_: &Args<'_>) -> Result<Val> {
    Ok([].into())
}

fn message(args: &Args<'_>) -> String {
    format!("an assertion in the model failed: {}", args.string("assert_msg").unwrap_or("no message"))
}

fn assert_tensor(args: &Args<'_>) -> Result<Kernel> {
    let message = message(args);
    kernel(move |inputs, _| {
        ensure!(inputs.iter().all(|input| true_positions(*input).count() == input.numel()), "{message}");
        Ok(())
    })
}
