//! cuBLASLt. Its matrices are column-major, so a row-major `left @ right` is its `right @ left`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use depute_ir::DType;
use depute_runtime::Address;

use super::driver::Current;
use super::{Answer, Handle, LibrarySearch, alignment_of, call, functions, versions};
use crate::{Error, Result};

const NOT_SUPPORTED: c_int = 15;
/// Some kernels load a bias in vectors of this many bytes, whatever the heuristic was told.
const BIAS_ALIGNMENT: u32 = 16;

const COMPUTE_32F: c_int = 68;
const COMPUTE_64F: c_int = 70;
const COMPUTE_32F_FAST_TF32: c_int = 77;
const LAYOUT_BATCH_COUNT: c_int = 5;
const LAYOUT_BATCH_OFFSET: c_int = 6;
const TRANSPOSE_A: c_int = 3;
const TRANSPOSE_B: c_int = 4;
const EPILOGUE: c_int = 7;
const BIAS_POINTER: c_int = 8;
const EPILOGUE_BIAS: u32 = 4;
const MAX_WORKSPACE_BYTES: c_int = 1;
const REDUCTION_SCHEMES: c_int = 3;
const REDUCE_IN_COMPUTE_TYPE: u32 = 2;
/// Those of B and C follow.
const MIN_ALIGNMENT_A: c_int = 5;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Choice {
    algorithm: [u64; 8],
    workspace_bytes: usize,
    status: c_int,
    waves: f32,
    reserved: [c_int; 4],
}

functions!(Table {
    cublasLtCreate(*mut Handle);
    cublasLtDestroy(Handle);
    cublasLtMatrixLayoutCreate(*mut Handle, c_int, u64, u64, i64);
    cublasLtMatrixLayoutSetAttribute(Handle, c_int, *const c_void, usize);
    cublasLtMatrixLayoutDestroy(Handle);
    cublasLtMatmulDescCreate(*mut Handle, c_int, c_int);
    cublasLtMatmulDescSetAttribute(Handle, c_int, *const c_void, usize);
    cublasLtMatmulDescDestroy(Handle);
    cublasLtMatmulPreferenceCreate(*mut Handle);
    cublasLtMatmulPreferenceSetAttribute(Handle, c_int, *const c_void, usize);
    cublasLtMatmulPreferenceDestroy(Handle);
    cublasLtMatmulAlgoGetHeuristic(
        Handle, Handle, Handle, Handle, Handle, Handle, Handle, c_int, *mut Choice, *mut c_int
    );
    cublasLtMatmul(
        Handle, Handle, *const c_void, Address, Handle, Address, Handle, *const c_void, Address, Handle,
        Address, Handle, *const Choice, Address, usize, Handle
    );
});

pub struct Blas {
    table: Table,
    handle: Handle,
    /// What a product may use for itself.
    workspace_bytes: usize,
}

/// Where a batch of row-major matrices lies in a buffer, in elements.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub offset: usize,
    /// For batches, rows and columns.
    pub strides: [usize; 3],
}

/// `left @ right + addend`, into a contiguous result.
pub struct ProductShape {
    pub dtype: DType,
    pub allows_tf32: bool,
    /// Batches, rows, depth and columns.
    pub sizes: [usize; 4],
    pub left: Matrix,
    pub right: Matrix,
    pub addend: Option<Matrix>,
}

/// A product for which cuBLASLt has chosen an algorithm.
pub struct BlasProduct {
    blas: Arc<Blas>,
    shape: ProductShape,
    description: Handle,
    preference: Handle,
    /// Those of A, B, C and D.
    layouts: [Handle; 4],
    adds_bias: bool,
    choice: Choice,
}

macro_rules! set {
    ($blas:ident . $function:ident($object:expr, $attribute:expr, $value:expr)) => {{
        let value = $value;
        call!($blas.$function($object, $attribute, (&raw const value).cast(), size_of_val(&value)))
    }};
}

impl Blas {
    /// No later than the major release `newest`. The error says why it is not there.
    pub fn open(search: &LibrarySearch, newest: u32, capability: u32, _: &Current<'_>) -> Result<Blas, String> {
        // As NVIDIA recommends, for Hopper and later and for the rest.
        let workspace_bytes = if capability >= 90 { 32 << 20 } else { 4 << 20 };
        let table =
            Table::of(search.open(&versions(newest, "libcublasLt", |major| format!("cublasLt64_{major}.dll")))?)?;
        let mut handle = Handle::NULL;
        // SAFETY: a context is current.
        match unsafe { (table.cublasLtCreate)(&mut handle) } {
            0 => Ok(Blas { table, handle, workspace_bytes }),
            status => Err(format!("cublasLtCreate failed with status {status}")),
        }
    }

    fn check(&self, function: &'static str, status: c_int) -> Result<()> {
        let cause = match status {
            0 => return Ok(()),
            3 => "it is out of memory",
            7 => "a value is invalid",
            13 => "its kernel did not start",
            NOT_SUPPORTED => "it does not support this",
            _ => "an internal error",
        };
        Err(Error::Call { function, cause: format!("{cause} (status {status})") })
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        if super::process::is_forked() {
            return;
        }
        // SAFETY: every product holds on to `self`, so none is left.
        unsafe { (self.table.cublasLtDestroy)(self.handle) };
    }
}

/// Whether a row-major matrix is stored transposed, with its size and leading dimension as cuBLASLt then sees it.
fn stored([rows, columns]: [usize; 2], matrix: Matrix) -> Option<(bool, [usize; 3])> {
    let [_, down, across] = matrix.strides;
    let fits = |inner: usize, step: usize, outer: usize, leading: usize| {
        let leading = if outer == 1 { inner } else { leading };
        ((inner == 1 || step == 1) && leading >= inner).then_some([inner, outer, leading])
    };
    fits(columns, across, rows, down)
        .map(|layout| (false, layout))
        .or(fits(rows, down, columns, across).map(|layout| (true, layout)))
}

impl BlasProduct {
    /// `None` if cuBLASLt cannot take these layouts or has no algorithm for them. Buffers start on 256-byte boundaries.
    pub fn plan(blas: &Arc<Blas>, shape: ProductShape, _: &Current<'_>) -> Result<Option<BlasProduct>> {
        let [batches, rows, depth, columns] = shape.sizes;
        let (data_type, compute, scale_type) = match shape.dtype {
            DType::F32 => (0, if shape.allows_tf32 { COMPUTE_32F_FAST_TF32 } else { COMPUTE_32F }, 0),
            DType::F16 => (2, COMPUTE_32F, 0),
            DType::BF16 => (14, COMPUTE_32F, 0),
            _ => (1, COMPUTE_64F, 1),
        };
        let result = Matrix { offset: 0, strides: [rows * columns, columns, 1] };
        let adds_bias = shape.addend.is_some_and(|addend| {
            let is_vector = batches == 1 && addend.strides[1..] == [0, 1];
            is_vector && shape.dtype != DType::F64 && alignment_of(addend.offset, shape.dtype) >= BIAS_ALIGNMENT
        });
        let addend = shape.addend.filter(|_| !adds_bias).unwrap_or(result);
        let matrices = [
            ([depth, columns], shape.right),
            ([rows, depth], shape.left),
            ([rows, columns], addend),
            ([rows, columns], result),
        ];
        let [Some(a), Some(b), Some(c @ (false, _)), Some(d)] = matrices.map(|(sizes, matrix)| stored(sizes, matrix))
        else {
            return Ok(None);
        };
        if shape.sizes.iter().any(|size| !(1..=i32::MAX as usize).contains(size)) {
            return Ok(None);
        }
        let width = shape.dtype.size();
        let bias_offset = shape.addend.map_or(0, |addend| addend.offset);
        let null = Handle::NULL;
        let choice = Choice::default();
        let mut found = 0;
        let mut own = BlasProduct {
            blas: blas.clone(),
            shape,
            description: null,
            preference: null,
            layouts: [null; 4],
            adds_bias,
            choice,
        };
        // SAFETY: a context is current, each attribute has the type that the header gives, and `own` frees what is
        // made.
        let status = unsafe {
            call!(blas.cublasLtMatmulDescCreate(&mut own.description, compute, scale_type))?;
            call!(blas.cublasLtMatmulPreferenceCreate(&mut own.preference))?;
            set!(blas.cublasLtMatmulDescSetAttribute(own.description, TRANSPOSE_A, i32::from(a.0)))?;
            set!(blas.cublasLtMatmulDescSetAttribute(own.description, TRANSPOSE_B, i32::from(b.0)))?;
            if adds_bias {
                set!(blas.cublasLtMatmulDescSetAttribute(own.description, EPILOGUE, EPILOGUE_BIAS))?;
                // The heuristic looks only at its alignment.
                set!(blas.cublasLtMatmulDescSetAttribute(
                    own.description,
                    BIAS_POINTER,
                    (256 + bias_offset * width) as Address
                ))?;
            }
            for (position, ((_, [height, length, leading]), (_, matrix))) in
                [a, b, c, d].into_iter().zip(matrices).enumerate()
            {
                let layout = &mut own.layouts[position];
                call!(blas.cublasLtMatrixLayoutCreate(
                    layout,
                    data_type,
                    height as u64,
                    length as u64,
                    leading as i64
                ))?;
                if batches > 1 {
                    set!(blas.cublasLtMatrixLayoutSetAttribute(*layout, LAYOUT_BATCH_COUNT, batches as i32))?;
                    set!(blas.cublasLtMatrixLayoutSetAttribute(
                        *layout,
                        LAYOUT_BATCH_OFFSET,
                        matrix.strides[0] as i64
                    ))?;
                }
                let alignment = alignment_of(matrix.offset, own.shape.dtype);
                set!(blas.cublasLtMatmulPreferenceSetAttribute(
                    own.preference,
                    MIN_ALIGNMENT_A + position as c_int,
                    alignment
                ))?;
            }
            set!(blas.cublasLtMatmulPreferenceSetAttribute(
                own.preference,
                MAX_WORKSPACE_BYTES,
                blas.workspace_bytes as u64
            ))?;
            set!(blas.cublasLtMatmulPreferenceSetAttribute(own.preference, REDUCTION_SCHEMES, REDUCE_IN_COMPUTE_TYPE))?;
            let [a, b, c, d] = own.layouts;
            (blas.table.cublasLtMatmulAlgoGetHeuristic)(
                blas.handle,
                own.description,
                a,
                b,
                c,
                d,
                own.preference,
                1,
                &mut own.choice,
                &mut found,
            )
        };
        Ok((status == 0 && found > 0 && own.choice.status == 0).then_some(own))
    }

    pub fn workspace_bytes(&self) -> usize {
        self.blas.workspace_bytes
    }

    /// The buffers are those of the left, the right, the result and, if there is one, the addend.
    pub fn launch(&self, buffers: &[Address], workspace: Address, stream: Handle, _: &Current<'_>) -> Result<Answer> {
        let blas = &self.blas;
        let shape = &self.shape;
        let [a, b, c, d] = self.layouts;
        let start = |buffer: usize, matrix: Matrix| buffers[buffer] + (matrix.offset * shape.dtype.size()) as Address;
        let result = buffers[2];
        let addend = shape.addend.map(|addend| start(3, addend));
        let matrix = addend.filter(|_| !self.adds_bias);
        let single = [1.0, f32::from(matrix.is_some())];
        let double = [1.0, f64::from(matrix.is_some())];
        let [alpha, beta]: [*const c_void; 2] = [0, 1].map(|at| {
            if shape.dtype == DType::F64 { (&raw const double[at]).cast() } else { (&raw const single[at]).cast() }
        });
        // SAFETY: a context is current, the objects live as long as `self`, and the factors are read before it returns.
        unsafe {
            if let Some(bias) = addend.filter(|_| self.adds_bias) {
                set!(blas.cublasLtMatmulDescSetAttribute(self.description, BIAS_POINTER, bias))?;
            }
            let right = start(1, shape.right);
            let left = start(0, shape.left);
            let added = matrix.unwrap_or(result);
            let status = (blas.table.cublasLtMatmul)(
                blas.handle,
                self.description,
                alpha,
                right,
                a,
                left,
                b,
                beta,
                added,
                c,
                result,
                d,
                &self.choice,
                workspace,
                blas.workspace_bytes,
                stream,
            );
            // Even an algorithm that the heuristic gave may not run.
            if status == NOT_SUPPORTED {
                return Ok(Answer::Refused);
            }
            blas.check("cublasLtMatmul", status).map(|()| Answer::Queued)
        }
    }
}

impl Drop for BlasProduct {
    fn drop(&mut self) {
        if super::process::is_forked() {
            return;
        }
        let table = &self.blas.table;
        let layouts = self.layouts.map(|layout| (layout, table.cublasLtMatrixLayoutDestroy));
        let others = [
            (self.description, table.cublasLtMatmulDescDestroy),
            (self.preference, table.cublasLtMatmulPreferenceDestroy),
        ];
        for (object, destroy) in layouts.into_iter().chain(others).filter(|(object, _)| *object != Handle::NULL) {
            // SAFETY: each was made once, and queued work does not refer to it.
            unsafe { destroy(object) };
        }
    }
}
