//! The text of one kernel. A size that is known is written as a number, and any other is an argument.

use std::fmt::Write;

use depute_ir::{DType, Dim, Layout, NodeId};

use super::SymbolicTensor;
use super::scalar::{converted, storage_type};

/// The threads in a block, unless a kernel needs another number.
pub const THREADS: usize = 256;
/// Indices are 32 bits wide while nothing exceeds this, since dividing those is several times faster.
const NARROW: i64 = 1 << 30;

/// The C expressions of a position, one for each dim.
pub type Point = Vec<String>;

#[derive(Default)]
pub struct KernelText {
    /// With whether it writes them.
    pub buffers: Vec<(NodeId, DType, bool)>,
    pub sizes: Vec<Dim>,
    body: String,
    names: usize,
    is_wide: bool,
    /// Each point that was split from one index, with its shape and that index.
    splits: Vec<(Point, Vec<Dim>, String)>,
}

/// Appends a formatted line to a kernel.
macro_rules! code {
    ($kernel:expr, $($text:tt)*) => {{
        let line = format!($($text)*);
        $kernel.line(&line)
    }};
}
pub(super) use code;

impl KernelText {
    /// Ends all but the first `count` threads, and names each one's number `thread`.
    pub fn only_threads_below(&mut self, count: &Dim) {
        code!(self, "const I thread = (I)blockIdx.x * {THREADS} + threadIdx.x;");
        code!(self, "if (thread >= {}) return;", self.size(count));
    }

    /// A kernel with one thread for each position in `shape`, and that position.
    pub fn over(shape: &[Dim]) -> (KernelText, Point) {
        let mut kernel = KernelText::default();
        kernel.only_threads_below(&Dim::product(shape));
        let point = kernel.split("thread", shape);
        (kernel, point)
    }

    pub fn line(&mut self, line: &str) {
        let _ = writeln!(self.body, "    {line}");
    }

    /// Names the value of an expression.
    pub fn bind(&mut self, c_type: &str, expression: &str) -> String {
        self.names += 1;
        code!(self, "const {c_type} v{} = {expression};", self.names);
        format!("v{}", self.names)
    }

    /// Has the indices be wide enough for `dim`.
    pub fn allow_for(&mut self, dim: &Dim) {
        self.is_wide |= !(dim.surely_at_most(NARROW) && Dim::from(-NARROW).surely_at_most(dim));
    }

    /// An expression of the index type `I`.
    pub fn size(&mut self, dim: &Dim) -> String {
        self.allow_for(dim);
        if let Some(value) = dim.as_const() {
            return format!("I({value})");
        }
        let position = self.sizes.iter().position(|known| known == dim).unwrap_or_else(|| {
            self.sizes.push(dim.clone());
            self.sizes.len() - 1
        });
        format!("I(s{position})")
    }

    /// The position that comes `index`th in `shape`, in row-major order.
    pub fn split(&mut self, index: &str, shape: &[Dim]) -> Point {
        let mut point = vec!["0".to_owned(); shape.len()];
        let mut rest = index.to_owned();
        let outermost = shape.iter().position(|size| *size != 1).unwrap_or(0);
        for (axis, size) in shape.iter().enumerate().rev().filter(|(_, size)| **size != 1 && **size != 0) {
            if axis == outermost {
                point[axis] = rest.clone();
            } else {
                let size = self.size(size);
                point[axis] = self.bind("I", &format!("{rest} % {size}"));
                rest = self.bind("I", &format!("{rest} / {size}"));
            }
        }
        self.splits.push((point.clone(), shape.to_vec(), index.to_owned()));
        point
    }

    /// Where a position lies in a layout.
    pub fn offset(&mut self, layout: &Layout, point: &[String]) -> String {
        let whole = self
            .splits
            .iter()
            .rfind(|(own, shape, _)| own == point && *shape == layout.shape && point.iter().any(|at| at != "0"));
        let mut terms: Vec<String> = match whole.filter(|_| layout.is_contiguous()) {
            Some((.., index)) => vec![index.clone()],
            None => {
                let moving = point.iter().zip(&layout.strides).filter(|(at, stride)| *at != "0" && **stride != 0);
                moving.map(|(at, stride)| format!("{at} * {}", self.size(stride))).collect()
            }
        };
        if layout.offset != 0 || terms.is_empty() {
            terms.push(self.size(&layout.offset));
        }
        terms.join(" + ")
    }

    /// The name of the pointer to a value's buffer.
    pub fn pointer(&mut self, value: &SymbolicTensor, writes: bool) -> String {
        let position = self.buffers.iter().position(|(known, ..)| *known == value.buffer).unwrap_or_else(|| {
            self.buffers.push((value.buffer, value.dtype, false));
            self.buffers.len() - 1
        });
        self.buffers[position].2 |= writes;
        format!("b{position}")
    }

    /// An element, in its own storage type.
    pub fn load(&mut self, value: &SymbolicTensor, point: &[String]) -> String {
        format!("{}[{}]", self.pointer(value, false), self.offset(&value.layout, point))
    }

    /// The `count` elements from a position on, as one of the prelude's packs.
    pub fn pack(&mut self, value: &SymbolicTensor, point: &[String], count: usize, writes: bool) -> String {
        format!("pack_at<{count}>({}[{}])", self.pointer(value, writes), self.offset(&value.layout, point))
    }

    pub fn store(&mut self, value: &SymbolicTensor, point: &[String], expression: &str) {
        let pointer = self.pointer(value, true);
        let offset = self.offset(&value.layout, point);
        code!(self, "{pointer}[{offset}] = {};", converted(value.dtype, expression));
    }

    /// Declares `name` as a function. `body` adds its lines, and gives what it returns, or nothing for `void`.
    pub fn function(&mut self, name: &str, signature: &str, body: impl FnOnce(&mut KernelText) -> String) {
        code!(self, "auto {name} = [&]{signature} {{");
        let known = self.splits.len();
        let result = body(self);
        self.splits.truncate(known);
        code!(self, "return {result};\n    }};");
    }

    pub fn can_fault(&self) -> bool {
        self.body.contains("fault")
    }

    /// The kernel's name and its text. The name is a digest of the rest, so equal kernels are compiled once.
    pub fn finish(&self, threads: usize) -> (String, String) {
        let buffers = self.buffers.iter().enumerate().map(|(position, (_, dtype, writes))| {
            format!("{}{}* __restrict__ b{position}, ", if *writes { "" } else { "const " }, storage_type(*dtype))
        });
        let parameters: String =
            buffers.chain((0..self.sizes.len()).map(|position| format!("i64 s{position}, "))).collect();
        let index = if self.is_wide { "i64" } else { "int" };
        let rest = format!("({parameters}Fault* fault, i64 site) {{\n    typedef {index} I;\n{}}}\n", self.body);
        let name = format!("k{:032x}", xxhash_rust::xxh3::xxh3_128(format!("{threads}{rest}").as_bytes()));
        let text = format!("\nextern \"C\" __global__ void __launch_bounds__({threads}) {name}{rest}");
        (name, text)
    }
}

/// A position whose coordinates are these variables.
pub fn point_of<const N: usize>(names: [&str; N]) -> Point {
    names.map(str::to_owned).into()
}

/// The position with another coordinate along one dim.
pub fn moved(point: &[String], axis: usize, to: &str) -> Point {
    let mut moved = point.to_vec();
    moved[axis] = to.to_owned();
    moved
}
