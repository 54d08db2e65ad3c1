use depute_ir::Result;

use crate::kernels::walk::{Grid, PLAIN_BLOCK, Walk};
use crate::kernels::{CpuKernel, Machine, PlannedTensor};
use crate::simd::{Routine, Vector};

/// Moves elements of any dtype from one layout to another.
pub struct Copy(Walk);

impl Copy {
    /// The two have the same dtype and shape.
    pub fn new(from: PlannedTensor, to: PlannedTensor) -> Copy {
        let walk = Walk::new(vec![from, to]);
        Copy(if walk.has_strided_rows() { walk } else { walk.with_blocks_of(PLAIN_BLOCK) })
    }
}

impl CpuKernel for Copy {
    unsafe fn run(&mut self, machine: &Machine<'_>) -> Result<()> {
        machine.for_ranges(self.0.block_count(), self.0.block_size(), |task, blocks| {
            self.0.visit(task.memory, blocks, |grids, rows, columns| {
                // SAFETY: the walk gives blocks that lie in the two values.
                unsafe { task.instructions.run(&Move { from: grids[0], to: grids[1], rows, columns }) }
            });
        });
        Ok(())
    }
}

/// Both grids hold `rows` by `columns` elements of one dtype, and do not overlap.
pub struct Move {
    pub from: Grid,
    pub to: Grid,
    pub rows: usize,
    pub columns: usize,
}

impl Routine for Move {
    #[inline(always)]
    unsafe fn run<V: Vector>(&self) {
        let Move { from, to, rows, columns } = *self;
        // SAFETY: every position is within `rows` by `columns`.
        unsafe {
            match (from.dtype.size(), from.column_stride, to.column_stride) {
                (4, 1, 1) => {
                    for row in 0..rows {
                        copy_run::<V>(from.from(row, 0).first.cast(), to.from(row, 0).first.cast(), columns);
                    }
                }
                (4, _, 1) if from.row_stride == 1 && (columns, to.row_stride) == (3, 3) => self.colours(),
                (1, _, 1) if from.row_stride == 1 && (columns, to.row_stride) == (3, 4) => self.colours_into_words(),
                (4, 2.., 1) if from.row_stride == 1 => self.transpose::<V>(),
                (1, ..) => self.elements::<u8>(),
                (2, ..) => self.elements::<u16>(),
                (4, ..) => self.elements::<u32>(),
                _ => self.elements::<u64>(),
            }
        }
    }
}

/// # Safety
/// `count` values must be readable, and as many writable elsewhere.
#[inline(always)]
pub unsafe fn copy_run<V: Vector>(from: *const f32, to: *mut f32, count: usize) {
    // SAFETY: no position reaches `count`.
    unsafe {
        let whole = count - count % V::LANES;
        for at in (0..whole).step_by(V::LANES) {
            V::load(from.add(at)).store(to.add(at));
        }
        if whole < count {
            V::load_first(from.add(whole), count - whole).store_first(to.add(whole), count - whole);
        }
    }
}

impl Move {
    /// The three planes of a picture, as their first elements.
    #[inline(always)]
    fn planes<T>(&self) -> [*const T; 3] {
        [0, 1, 2].map(|plane| self.from.first.cast::<T>().wrapping_add(plane * self.from.column_stride).cast_const())
    }

    /// Interleaves three planes, in a loop that the compiler vectorizes.
    #[inline(always)]
    unsafe fn colours(&self) {
        let [red, green, blue] = self.planes::<u32>();
        // SAFETY: each plane has a value for each row, and the rows lie back to back.
        unsafe {
            for (row, pixel) in
                std::slice::from_raw_parts_mut(self.to.first.cast::<[u32; 3]>(), self.rows).iter_mut().enumerate()
            {
                *pixel = [*red.add(row), *green.add(row), *blue.add(row)];
            }
        }
    }

    /// Likewise for bytes with a gap after each pixel, which keeps its value.
    #[inline(always)]
    unsafe fn colours_into_words(&self) {
        let [red, green, blue] = self.planes::<u8>();
        let Some(last) = self.rows.checked_sub(1) else { return };
        // SAFETY: each plane has a value for each row. Every gap but the last lies between two rows of the block.
        unsafe {
            for (row, pixel) in
                std::slice::from_raw_parts_mut(self.to.first.cast::<[u8; 4]>(), last).iter_mut().enumerate()
            {
                let colour =
                    u32::from(*red.add(row)) | u32::from(*green.add(row)) << 8 | u32::from(*blue.add(row)) << 16;
                *pixel = (u32::from_le_bytes(*pixel) & 0xff00_0000 | colour).to_le_bytes();
            }
            self.to.first.add(4 * last).cast::<[u8; 3]>().write([*red.add(last), *green.add(last), *blue.add(last)]);
        }
    }

    #[inline(always)]
    unsafe fn transpose<V: Vector>(&self) {
        let Move { from, to, rows, columns } = *self;
        let whole_rows = rows - rows % 8;
        let whole_columns = columns - columns % 8;
        // SAFETY: the squares and the two strips that they leave over lie within `rows` by `columns`.
        unsafe {
            for column in (0..whole_columns).step_by(8) {
                for row in (0..whole_rows).step_by(8) {
                    V::transpose(
                        from.from(row, column).first.cast(),
                        from.column_stride,
                        to.from(row, column).first.cast(),
                        to.row_stride,
                    );
                }
            }
            Move { from: from.from(whole_rows, 0), to: to.from(whole_rows, 0), rows: rows % 8, columns }
                .elements::<u32>();
            Move {
                from: from.from(0, whole_columns),
                to: to.from(0, whole_columns),
                rows: whole_rows,
                columns: columns % 8,
            }
            .elements::<u32>();
        }
    }

    #[inline(always)]
    unsafe fn elements<T: std::marker::Copy>(&self) {
        let from = self.from.first.cast::<T>();
        let to = self.to.first.cast::<T>();
        // Very short rows, such as an image's three channels, are cheaper to do a column at a time.
        let Move { rows, columns, .. } = *self;
        if columns < 8 && rows > columns {
            for column in 0..columns {
                let from = from.wrapping_add(column * self.from.column_stride);
                let to = to.wrapping_add(column * self.to.column_stride);
                // SAFETY: every position is within `rows` by `columns`, and `T` is as wide as the dtype.
                (0..rows).for_each(|row| unsafe {
                    *to.add(row * self.to.row_stride) = *from.add(row * self.from.row_stride)
                });
            }
            return;
        }
        if self.from.row_stride == 1 && self.from.column_stride > 1 && self.to.column_stride == 1 && rows >= 8 {
            // A few columns at a time, since the lines of many would push each other out of the cache.
            let whole = columns - columns % 4;
            // SAFETY: every position is within `rows` by `columns`, and `T` is as wide as the dtype.
            let read = |row: usize, column: usize| unsafe { *from.add(row + column * self.from.column_stride) };
            let place = |row: usize, column: usize| to.wrapping_add(row * self.to.row_stride + column);
            for first in (0..whole).step_by(4) {
                for row in 0..rows {
                    let four: [T; 4] = std::array::from_fn(|column| read(row, first + column));
                    // SAFETY: likewise.
                    unsafe { *place(row, first).cast() = four };
                }
            }
            for column in whole..columns {
                // SAFETY: likewise.
                (0..rows).for_each(|row| unsafe { *place(row, column) = read(row, column) });
            }
            return;
        }
        for row in 0..rows {
            // SAFETY: every position is within `rows` by `columns`, and `T` is as wide as the dtype.
            unsafe {
                let from = from.add(row * self.from.row_stride);
                let to = to.add(row * self.to.row_stride);
                match (self.from.column_stride, self.to.column_stride) {
                    (1, 1) => to.copy_from_nonoverlapping(from, self.columns),
                    // The parts of complex numbers. With a known stride the compiler uses vectors.
                    (2, 1) => (0..columns).for_each(|column| *to.add(column) = *from.add(2 * column)),
                    (0, 1) => std::slice::from_raw_parts_mut(to, self.columns).fill(*from),
                    (read, write) => {
                        (0..self.columns).for_each(|column| *to.add(column * write) = *from.add(column * read))
                    }
                }
            }
        }
    }
}
