//! cuDNN 9, through its graph API: a graph of one operation, the engines that its heuristic suggests, and a plan.

mod descriptor;

use std::ffi::{c_int, c_void};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, PoisonError};

use depute_ir::DType;
use depute_ir::ops::Window;
use depute_runtime::Address;

use super::driver::Current;
use super::{Answer, Handle, LibrarySearch, alignment_of, call, functions};
use crate::{Error, Result};
use descriptor::{Descriptor, attribute, kind, value};

const NOT_SUPPORTED: RangeInclusive<c_int> = 3000..=3999;
const CROSS_CORRELATION: c_int = 1;
const HEURISTIC_A: c_int = 3;
const MOST_ENGINES: usize = 16;
const MOST_WORKSPACE_BYTES: i64 = 256 << 20;

/// Numerical notes. These two round f32 operands to TF32.
const ROUNDING: [c_int; 2] = [0, 1];
/// Short sums, FFT, atomics and Winograd's: each loses precision, spreads a NaN or differs from run to run.
const UNFAITHFUL: [c_int; 7] = [2, 3, 4, 5, 6, 7, 8];
const MOST_NOTES: usize = 16;

functions!(Table {
    cudnnCreate(*mut Handle);
    cudnnDestroy(Handle);
    cudnnSetStream(Handle, Handle);
    cudnnBackendCreateDescriptor(c_int, *mut Handle);
    cudnnBackendDestroyDescriptor(Handle);
    cudnnBackendSetAttribute(Handle, c_int, c_int, i64, *const c_void);
    cudnnBackendGetAttribute(Handle, c_int, c_int, i64, *mut i64, *mut c_void);
    cudnnBackendFinalize(Handle);
    cudnnBackendExecute(Handle, Handle, Handle);
});

pub struct Dnn {
    table: Table,
    /// One thread at a time may use it.
    handle: Mutex<Handle>,
}

/// Where a tensor lies in a buffer, in elements.
pub struct DnnTensor {
    pub offset: usize,
    pub sizes: Vec<i64>,
    pub strides: Vec<i64>,
}

pub enum DnnOperation {
    /// Of an image and filters.
    Convolution { windows: Vec<Window>, allows_tf32: bool },
    /// Of queries, keys and values.
    Attention { scale: f32 },
}

/// An operation for which cuDNN has an engine.
pub struct DnnPlan {
    plan: Descriptor,
    /// What the plan was made from, the earliest last.
    _parts: Vec<Descriptor>,
    offsets: Vec<Address>,
    /// An operand that stays on the host, after those in buffers.
    scale: Option<f32>,
    pub workspace_bytes: usize,
}

impl Dnn {
    /// The error says why it is not there.
    pub fn open(search: &LibrarySearch, _: &Current<'_>) -> Result<Dnn, String> {
        let table = Table::of(search.open(&[if cfg!(windows) { "cudnn64_9.dll" } else { "libcudnn.so.9" }.into()])?)?;
        let mut handle = Handle::NULL;
        // SAFETY: a context is current.
        match unsafe { (table.cudnnCreate)(&mut handle) } {
            0 => Ok(Dnn { table, handle: Mutex::new(handle) }),
            status => Err(format!("cudnnCreate failed with status {status}")),
        }
    }

    fn check(&self, function: &'static str, status: c_int) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(Error::Call { function, cause: format!("status {status}") }) }
    }
}

impl Drop for Dnn {
    fn drop(&mut self) {
        if !super::process::is_forked() {
            // SAFETY: every descriptor holds on to `self`, so none is left.
            unsafe { (self.table.cudnnDestroy)(*self.handle.get_mut().unwrap_or_else(PoisonError::into_inner)) };
        }
    }
}

fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F64 => 1,
        DType::F16 => 2,
        DType::BF16 => 9,
        _ => 0,
    }
}

/// `position` is its place among the operands.
fn describe_tensor(dnn: &Arc<Dnn>, position: usize, dtype: DType, tensor: &DnnTensor) -> Result<Descriptor> {
    Descriptor::new(dnn, kind::TENSOR)?
        .with(attribute::TENSOR_DATA_TYPE, value::DATA_TYPE, &[data_type(dtype)])?
        .with(attribute::TENSOR_DIMENSIONS, value::INT64, &tensor.sizes)?
        .with(attribute::TENSOR_STRIDES, value::INT64, &tensor.strides)?
        .with(attribute::TENSOR_UNIQUE_ID, value::INT64, &[position as i64 + 1])?
        .with(attribute::TENSOR_BYTE_ALIGNMENT, value::INT64, &[alignment_of(tensor.offset, dtype).min(32).into()])
}

/// Adds the convolution's own descriptor to `parts`, which are its tensors.
fn describe_convolution(
    dnn: &Arc<Dnn>,
    dtype: DType,
    windows: &[Window],
    parts: &mut Vec<Descriptor>,
) -> Result<Descriptor> {
    let each = |part: fn(&Window) -> usize| windows.iter().map(|window| part(window) as i64).collect::<Vec<_>>();
    let convolution = Descriptor::new(dnn, kind::CONVOLUTION)?
        .with(attribute::CONVOLUTION_COMPUTE_TYPE, value::DATA_TYPE, &[data_type(dtype.arithmetic())])?
        .with(attribute::CONVOLUTION_MODE, value::CONVOLUTION_MODE, &[CROSS_CORRELATION])?
        .with(attribute::CONVOLUTION_SPATIAL_DIMS, value::INT64, &[windows.len() as i64])?
        .with(attribute::CONVOLUTION_PRE_PADDINGS, value::INT64, &each(|window| window.padding))?
        .with(attribute::CONVOLUTION_POST_PADDINGS, value::INT64, &each(|window| window.padding))?
        .with(attribute::CONVOLUTION_DILATIONS, value::INT64, &each(|window| window.dilation))?
        .with(attribute::CONVOLUTION_STRIDES, value::INT64, &each(|window| window.stride))?;
    parts.push(convolution.finalize()?);
    let mut operation = Descriptor::new(dnn, kind::CONVOLUTION_FORWARD)?.linked(&attribute::FORWARD_PARTS, parts)?;
    for (name, factor) in [(attribute::FORWARD_ALPHA, 1.0), (attribute::FORWARD_BETA, 0.0)] {
        operation = match dtype {
            DType::F64 => operation.with(name, value::DOUBLE, &[factor])?,
            _ => operation.with(name, value::FLOAT, &[factor as f32])?,
        };
    }
    operation.finalize()
}

/// Adds the scale's descriptor to `parts`, which are the other tensors. cuDNN has this operation since 9.13.
fn describe_attention(dnn: &Arc<Dnn>, parts: &mut Vec<Descriptor>) -> Result<Descriptor> {
    let number = DnnTensor { offset: 1, sizes: vec![1; 4], strides: vec![1; 4] };
    let scale = describe_tensor(dnn, parts.len(), DType::F32, &number)?;
    parts.push(scale.with(attribute::TENSOR_IS_BY_VALUE, value::BOOLEAN, &[true])?.finalize()?);
    Descriptor::new(dnn, kind::ATTENTION_FORWARD)?.linked(&attribute::ATTENTION_PARTS, parts)?.finalize()
}

fn suggested_engines(dnn: &Arc<Dnn>, heuristic: &Descriptor) -> Result<Vec<Descriptor>> {
    let mut engines =
        (0..MOST_ENGINES).map(|_| Descriptor::new(dnn, kind::ENGINE_CONFIG)).collect::<Result<Vec<_>>>()?;
    let count = heuristic.fill(attribute::HEURISTIC_RESULTS, &engines)?;
    engines.truncate(count);
    Ok(engines)
}

fn notes_of(dnn: &Arc<Dnn>, config: &Descriptor) -> Result<Vec<c_int>> {
    let engine = [Descriptor::new(dnn, kind::ENGINE)?];
    config.fill(attribute::CONFIG_ENGINE, &engine)?;
    let mut notes = vec![0; MOST_NOTES];
    let count = engine[0].get(attribute::ENGINE_NUMERICAL_NOTE, value::NUMERICAL_NOTE, &mut notes)?;
    notes.truncate(count);
    Ok(notes)
}

/// With its workspace in bytes.
fn plan_of(dnn: &Arc<Dnn>, handle: Handle, config: &Descriptor) -> Result<(Descriptor, i64)> {
    let plan = Descriptor::new(dnn, kind::EXECUTION_PLAN)?
        .with(attribute::PLAN_HANDLE, value::HANDLE, &[handle])?
        .linked(&[attribute::PLAN_ENGINE_CONFIG], std::slice::from_ref(config))?
        .finalize()?;
    let mut workspace = [0];
    plan.get(attribute::PLAN_WORKSPACE_SIZE, value::INT64, &mut workspace)?;
    Ok((plan, workspace[0]))
}

impl DnnPlan {
    /// `tensors` are the operands and then the result. An error means only that cuDNN cannot do this.
    pub fn new(
        dnn: &Arc<Dnn>,
        operation: &DnnOperation,
        dtype: DType,
        tensors: &[DnnTensor],
        _: &Current<'_>,
    ) -> Result<DnnPlan> {
        let handle = dnn.handle.lock().unwrap_or_else(PoisonError::into_inner);
        let describe = |(position, tensor)| describe_tensor(dnn, position, dtype, tensor)?.finalize();
        let mut parts = tensors.iter().enumerate().map(describe).collect::<Result<Vec<_>>>()?;
        let (described, scale, may_round) = match *operation {
            DnnOperation::Convolution { ref windows, allows_tf32 } => {
                (describe_convolution(dnn, dtype, windows, &mut parts)?, None, allows_tf32 || dtype != DType::F32)
            }
            DnnOperation::Attention { scale } => (describe_attention(dnn, &mut parts)?, Some(scale), true),
        };
        let graph = Descriptor::new(dnn, kind::OPERATION_GRAPH)?
            .with(attribute::GRAPH_HANDLE, value::HANDLE, &[*handle])?
            .linked(&[attribute::GRAPH_OPERATIONS], std::slice::from_ref(&described))?
            .finalize()?;
        let heuristic = Descriptor::new(dnn, kind::HEURISTIC)?
            .with(attribute::HEURISTIC_MODE, value::HEURISTIC_MODE, &[HEURISTIC_A])?
            .linked(&[attribute::HEURISTIC_GRAPH], std::slice::from_ref(&graph))?
            .finalize()?;
        for config in suggested_engines(dnn, &heuristic)? {
            let is_barred = |note: &c_int| UNFAITHFUL.contains(note) || !may_round && ROUNDING.contains(note);
            if !notes_of(dnn, &config)?.iter().any(is_barred)
                && let Ok((plan, workspace @ 0..=MOST_WORKSPACE_BYTES)) = plan_of(dnn, *handle, &config)
            {
                parts.extend([described, graph, heuristic, config]);
                parts.reverse();
                let offsets = tensors.iter().map(|tensor| (tensor.offset * dtype.size()) as Address).collect();
                return Ok(DnnPlan { plan, _parts: parts, offsets, scale, workspace_bytes: workspace as usize });
            }
        }
        Err(Error::Call { function: "cudnnBackendFinalize", cause: "no engine is faithful enough".into() })
    }

    /// There is a buffer for each tensor.
    pub fn launch(&self, buffers: &[Address], workspace: Address, stream: Handle, _: &Current<'_>) -> Result<Answer> {
        let dnn = &self.plan.dnn;
        let mut pointers: Vec<Address> =
            buffers.iter().zip(&self.offsets).map(|(start, offset)| start + offset).collect();
        pointers.extend(self.scale.as_ref().map(|scale| std::ptr::from_ref(scale).expose_provenance() as Address));
        let ids: Vec<i64> = (1..=pointers.len() as i64).collect();
        let operands = Descriptor::new(dnn, kind::VARIANT_PACK)?
            .with(attribute::PACK_DATA_POINTERS, value::POINTER, &pointers)?
            .with(attribute::PACK_UNIQUE_IDS, value::INT64, &ids)?
            .with(attribute::PACK_WORKSPACE, value::POINTER, &[workspace])?
            .finalize()?;
        let handle = dnn.handle.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: a context is current, this thread has the handle to itself, and the descriptors outlive the call.
        let status = unsafe {
            call!(dnn.cudnnSetStream(*handle, stream))?;
            (dnn.table.cudnnBackendExecute)(*handle, self.plan.handle, operands.handle)
        };
        if NOT_SUPPORTED.contains(&status) {
            return Ok(Answer::Refused);
        }
        dnn.check("cudnnBackendExecute", status).map(|()| Answer::Queued)
    }
}
