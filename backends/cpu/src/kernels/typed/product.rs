//! Matrix products of f64 and of integers, and those of f32 with one column.

use depute_ir::ops::{Args, Kernel};
use depute_ir::{DType, Element, Result, Scalar};

use crate::simd::InstructionSet;

/// The sums of one tile fill most of the vector registers.
const TILE_ROWS: usize = 4;
const TILE_COLUMNS: usize = 8;
/// A dot product keeps this many sums, and moves them to f64 after each stretch so that a long one stays accurate.
const DOT_LANES: usize = 32;
const DOT_STRETCH: usize = 4096;

pub fn kernel(args: &Args<'_>, instructions: InstructionSet) -> Result<Option<Kernel>> {
    let (left, right) = (args.shape("self")?, args.shape("mat2")?);
    let extents = [left[left.len() - 2], left[left.len() - 1], right[right.len() - 1]];
    Ok(match args.tensor("self")?.dtype {
        DType::F32 if extents[2] == 1 => Some(dot_products(extents, instructions)),
        DType::F64 => Some(product::<f64>(extents, instructions)),
        DType::I64 => Some(product::<i64>(extents, instructions)),
        DType::I32 => Some(product::<i32>(extents, instructions)),
        _ => None,
    })
}

fn product<T: Element>([rows, depth, columns]: [usize; 3], instructions: InstructionSet) -> Kernel {
    let mut panel = vec![[T::zeroed(); TILE_COLUMNS]; depth];
    Box::new(move |inputs, outputs| {
        let lefts = inputs[0].as_slice::<T>().chunks_exact(rows * depth);
        let rights = inputs[1].as_slice::<T>().chunks_exact(depth * columns);
        for ((left, right), result) in
            lefts.zip(rights).zip(outputs[0].as_mut_slice::<T>().chunks_exact_mut(rows * columns))
        {
            for first in (0..columns).step_by(TILE_COLUMNS) {
                let width = TILE_COLUMNS.min(columns - first);
                for (packed, row) in panel.iter_mut().zip(right.chunks_exact(columns)) {
                    packed[..width].copy_from_slice(&row[first..first + width]);
                }
                for (band, targets) in left.chunks(TILE_ROWS * depth).zip(result.chunks_mut(TILE_ROWS * columns)) {
                    let sums = instructions.vectorized(
                        #[inline(always)]
                        || tile(band, &panel),
                    );
                    for (target, sums) in targets.chunks_exact_mut(columns).zip(&sums) {
                        target[first..first + width].copy_from_slice(&sums[..width]);
                    }
                }
            }
        }
        Ok(())
    })
}

/// A band with too few rows repeats its last one.
#[inline(always)]
fn tile<T: Element>(band: &[T], panel: &[[T; TILE_COLUMNS]]) -> [[T; TILE_COLUMNS]; TILE_ROWS] {
    let depth = panel.len();
    let rows: [&[T]; TILE_ROWS] = std::array::from_fn(|row| &band[(row * depth).min(band.len() - depth)..][..depth]);
    let mut sums = [[T::zeroed(); TILE_COLUMNS]; TILE_ROWS];
    for (term, factors) in panel.iter().enumerate() {
        for (sums, row) in sums.iter_mut().zip(rows) {
            for (sum, factor) in sums.iter_mut().zip(factors) {
                *sum = T::narrow(sum.widen().plus(row[term].widen().times(factor.widen())));
            }
        }
    }
    sums
}

fn dot_products([rows, depth, _]: [usize; 3], instructions: InstructionSet) -> Kernel {
    Box::new(move |inputs, outputs| {
        let matrices = inputs[0].as_slice::<f32>().chunks_exact(rows * depth);
        let columns = inputs[1].as_slice::<f32>().chunks_exact(depth);
        for ((matrix, column), sums) in matrices.zip(columns).zip(outputs[0].as_mut_slice().chunks_exact_mut(rows)) {
            instructions.vectorized(
                #[inline(always)]
                || {
                    for (row, sum) in matrix.chunks_exact(depth).zip(sums) {
                        *sum = dot(row, column);
                    }
                },
            );
        }
        Ok(())
    })
}

#[inline(always)]
fn dot(row: &[f32], column: &[f32]) -> f32 {
    let mut total = 0.0;
    for (row, column) in row.chunks(DOT_STRETCH).zip(column.chunks(DOT_STRETCH)) {
        let (row, row_tail) = row.as_chunks::<DOT_LANES>();
        let (column, column_tail) = column.as_chunks::<DOT_LANES>();
        let mut sums = [0.0; DOT_LANES];
        for (row, column) in row.iter().zip(column) {
            sums = std::array::from_fn(|lane| sums[lane] + row[lane] * column[lane]);
        }
        let folded: [f32; 8] = std::array::from_fn(|lane| sums[lane..].iter().step_by(8).sum());
        let tail: f32 = row_tail.iter().zip(column_tail).map(|(a, b)| a * b).sum();
        total += f64::from(folded.iter().sum::<f32>() + tail);
    }
    total as f32
}
