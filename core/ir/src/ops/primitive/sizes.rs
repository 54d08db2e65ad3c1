//! Ops that turn data into sizes, and assertions.

use super::{Args, Kernel, Table, kernel};
use crate::error::{ensure, unsupported};
use crate::ops::FreshSizes;
use crate::{DType, Element, Result, TensorRef, TensorType, Val, by_element};

pub(super) fn register(table: &mut Table) {
    table.measured(
        "aten.nonzero.default(Tensor self) -> Tensor",
        nonzero_shape,
        |inputs| count_true(inputs[0]) as i64,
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

fn is_true<T: Element>(element: &T) -> bool {
    element.widen() != Default::default()
}

pub(super) fn count_true(tensor: TensorRef<'_>) -> usize {
    fn count<T: Element>(tensor: TensorRef<'_>) -> usize {
        // Counts of a byte's width go many to a vector.
        let of_chunk = |chunk: &[T]| chunk.iter().fold(0u8, |count, element| count + u8::from(is_true(element)));
        tensor.as_slice().chunks(224).map(|chunk| usize::from(of_chunk(chunk))).sum()
    }
    by_element!(tensor.dtype, count(tensor))
}

/// Puts the row-major positions of the elements that are not zero in place of what `positions` holds.
pub(super) fn list_true(tensor: TensorRef<'_>, positions: &mut Vec<i64>) {
    fn list<T: Element>(tensor: TensorRef<'_>, positions: &mut [i64]) -> usize {
        // Each is written, and only some are kept, since a branch would be mispredicted.
        tensor.as_slice::<T>().iter().zip(0..).fold(0, |count, (element, position)| {
            positions[count] = position;
            count + usize::from(is_true(element))
        })
    }
    positions.resize(tensor.numel(), 0);
    let count = by_element!(tensor.dtype, list(tensor, positions));
    positions.truncate(count);
}

fn nonzero_shape(args: &Args<'_>, fresh: &mut FreshSizes) -> Result<Val> {
    Ok(TensorType::new(DType::I64, [fresh.take(0), args.tensor("self")?.rank().into()]).into())
}

fn nonzero(_: &Args<'_>) -> Result<Kernel> {
    let mut positions = Vec::new();
    kernel(move |inputs, outputs| {
        list_true(inputs[0], &mut positions);
        let inner_sizes = &inputs[0].shape[1..];
        let rows = outputs[0].as_mut_slice::<i64>().chunks_exact_mut(inputs[0].shape.len());
        for (coordinates, mut position) in rows.zip(positions.iter().map(|position| *position as usize)) {
            for (coordinate, size) in coordinates[1..].iter_mut().zip(inner_sizes).rev() {
                *coordinate = (position % size) as i64;
                position /= size;
            }
            coordinates[0] = position as i64;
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
        ensure!(inputs.iter().all(|input| count_true(*input) == input.numel()), "{message}");
        Ok(())
    })
}
