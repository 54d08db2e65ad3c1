//! Keeps quantized weights small on the device. A product of few rows reads one as it is. For any other reader it
//! becomes floats in scratch memory first.

use depute_fusion::{FusedOp, fused_op};
use depute_ir::ops::Args;
use depute_ir::quantization::{Granularity, Parameters, Scheme, is_dequantize};
use depute_ir::{Builder, DType, Dim, Error, Graph, NodeId, NodeView, Result, Strided, Tensor, passes, rewrite};
use hashbrown::HashMap;

use super::indexing::position;
use super::kernel::{KernelText, code};
use super::scalar::converted;
use super::{CudaPlanner, SymbolicTensor};

fused_op! {
    /// The floats of a quantized weight, or of some of its rows. Its constants are flat, in row-major order.
    pub struct DequantizeOp = "cuda.dequantize.default" {
        pub integers: NodeId,
        /// Whether a byte holds two, the first in its low half, each plus `INT4_OFFSET`.
        pub is_packed: bool,
        pub scales: NodeId,
        pub zero_points: Option<NodeId>,
        /// How many neighbouring elements share a scale.
        pub run: usize,
        /// For an embedding, which of its `row_count` rows to give.
        pub rows: Option<NodeId>,
        pub row_count: usize,
    }
}

const INT4_OFFSET: i8 = 8;

/// Puts a [`DequantizeOp`] before each reader of a dequantized constant, or in place of an embedding of one.
pub fn select(graph: &Graph) -> Result<Option<Graph>> {
    if !graph.nodes().any(is_dequantize) {
        return Ok(None);
    }
    let mut packed = HashMap::new();
    let selected = rewrite(graph, |rewriter, node| {
        for (position, input) in node.inputs().enumerate() {
            let Some(mut op) = DequantizeOp::for_weight(input, rewriter.builder(), &mut packed)? else { continue };
            let is_matrix = input.tensor().is_some_and(|table| table.rank() == 2);
            if node.is("aten.embedding") && position == 0 && is_matrix {
                op.rows = node.operands().get(1).map(|indices| rewriter.get(*indices)).transpose()?;
                let rows = op.emit(rewriter.builder(), node.val.clone());
                rewriter.builder().rename(rows, node.name.clone());
                rewriter.replace(node.id(), rows);
                return Ok(());
            }
            let floats = op.emit(rewriter.builder(), input.val.clone());
            rewriter.replace(input.id(), floats);
        }
        rewriter.keep(node).map(drop)
    })?;
    Ok(Some(passes::remove_dead_nodes(selected)))
}

impl DequantizeOp {
    /// `packed` holds what [`pack`] has made of each weight so far, so that a tied one is stored once.
    fn for_weight(
        dequantize: NodeView<'_>,
        builder: &mut Builder,
        packed: &mut HashMap<String, Option<Tensor>>,
    ) -> Result<Option<DequantizeOp>> {
        let gives_f32_at_most = dequantize.tensor().is_some_and(|result| result.dtype != DType::F64);
        let Some(weight) = dequantize.inputs().next().filter(|_| is_dequantize(dequantize) && gives_f32_at_most) else {
            return Ok(None);
        };
        let Some(integers) = weight.node().as_constant().filter(|own| own.dtype().is_8_bit()) else { return Ok(None) };
        let Some(Scheme { granularity, parameters: Parameters::Static { scales, zero_points, .. }, .. }) =
            Scheme::of(dequantize)
        else {
            return Ok(None);
        };
        let count = integers.layout().numel();
        if count == 0 {
            return Ok(None);
        }
        let run = match granularity {
            Granularity::Channel { axis } => integers.shape()[axis + 1..].iter().product(),
            _ => count / scales.layout().numel(),
        };
        let identity = integers.identity();
        if !packed.contains_key(&identity) {
            packed.insert(identity.clone(), pack(integers)?);
        }
        let halves = packed[&identity].as_ref();
        let is_zero = |values: &Tensor| values.to_vec::<f64>().is_ok_and(|all| all.iter().all(|value| *value == 0.0));
        let mut constant = |tensor: &Tensor| Ok::<_, Error>(builder.constant(&weight.name, flat(tensor)?));
        Ok(Some(DequantizeOp {
            integers: constant(halves.unwrap_or(integers))?,
            is_packed: halves.is_some(),
            scales: constant(&scales)?,
            zero_points: zero_points.filter(|values| !is_zero(values)).as_ref().map(constant).transpose()?,
            run,
            rows: None,
            row_count: integers.shape().first().copied().unwrap_or(1),
        }))
    }
}

fn flat(tensor: &Tensor) -> Result<Tensor> {
    let dense = tensor.contiguous()?;
    dense.with_layout(Strided { offset: dense.layout().offset, ..Strided::contiguous(&[dense.layout().numel()]) })
}

/// Two to a byte, if every value fits in four bits. The scheme's range does not promise that.
fn pack(integers: &Tensor) -> Result<Option<Tensor>> {
    if integers.dtype() != DType::I8 {
        return Ok(None);
    }
    let dense = integers.contiguous()?;
    let values = dense.as_ref()?.as_slice::<i8>();
    if !values.iter().all(|value| (-INT4_OFFSET..INT4_OFFSET).contains(value)) {
        return Ok(None);
    }
    let packed = Tensor::filled(DType::U8, &[values.len().div_ceil(2)], |mut bytes| {
        for (byte, pair) in bytes.as_mut_slice::<u8>().iter_mut().zip(values.chunks(2)) {
            *byte = pair.iter().rev().fold(0, |high, value| high << 4 | (value + INT4_OFFSET) as u8);
        }
        Ok(())
    })?;
    Ok(Some(packed))
}

pub fn dequantize(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let results = planner.results(node);
    DequantizeOp::decode(args)?.launch(planner, &results[0]);
    Ok(results)
}

impl DequantizeOp {
    /// Fills a contiguous result.
    pub fn launch(&self, planner: &mut CudaPlanner<'_>, result: &SymbolicTensor) {
        let integers = planner.value(self.integers);
        let (mut kernel, point) = KernelText::over(result.shape());
        kernel.allow_for(&(&integers.shape()[0] * 2));
        let element = match self.rows.zip(point.split_last()) {
            Some((rows, (column, among))) => {
                let row_count = Dim::from(self.row_count);
                let row = position(&mut kernel, &planner.value(rows), among, &row_count, false, "return");
                let width = kernel.size(&result.shape()[among.len()]);
                kernel.bind("I", &format!("{row} * {width} + {column}"))
            }
            None => "thread".to_owned(),
        };
        let integer = if self.is_packed {
            let pair = kernel.bind("I", &format!("{element} / 2"));
            half_of(&kernel.load(&integers, &[pair]), &element)
        } else {
            kernel.load(&integers, std::slice::from_ref(&element))
        };
        let float = self.float_of(planner, &mut kernel, &element, &integer);
        kernel.store(result, &point, &float);
        planner.launch_over(kernel, result.shape());
    }

    /// Whether [`eight_floats`](Self::eight_floats) serves every multiple of eight.
    pub fn has_packs(&self, planner: &CudaPlanner<'_>) -> bool {
        self.run.is_multiple_of(8) && planner.value(self.integers).layout.offset.modulo(8) == 0
    }

    /// The pack of floats from `element` on, each rounded to `dtype`.
    pub fn eight_floats(
        &self,
        planner: &CudaPlanner<'_>,
        kernel: &mut KernelText,
        element: &str,
        dtype: DType,
    ) -> String {
        let integers = planner.value(self.integers);
        kernel.allow_for(&(&integers.shape()[0] * 2));
        let per_byte = if self.is_packed { 2 } else { 1 };
        let first = kernel.bind("I", &format!("{element} / {per_byte}"));
        let bytes = kernel.pack(&integers, &[first], 8 / per_byte, false);
        let byte = format!("{}.at[at / {per_byte}]", kernel.bind("auto", &bytes));
        let integer = if self.is_packed { half_of(&byte, "at") } else { byte };
        let float = converted(dtype, &self.float_of(planner, kernel, element, &integer));
        code!(kernel, "Pack<float, 8> floats;");
        code!(kernel, "#pragma unroll\n    for (int at = 0; at < 8; ++at) floats.at[at] = {float};");
        "floats".into()
    }

    /// What an integer stands for, by the scale and the zero point of `element`.
    fn float_of(&self, planner: &CudaPlanner<'_>, kernel: &mut KernelText, element: &str, integer: &str) -> String {
        let mut parameter = |id: NodeId| {
            let values = planner.value(id);
            let run = kernel.size(&Dim::from(self.run));
            let count = kernel.size(&values.shape()[0]);
            let at = kernel.bind("I", &format!("{element} / {run} % {count}"));
            let value = kernel.load(&values, &[at]);
            kernel.bind("float", &value)
        };
        let scale = parameter(self.scales);
        let zero_point = self.zero_points.map_or("0.0f".to_owned(), parameter);
        format!("((float){integer} - {zero_point}) * {scale}")
    }
}

/// The integer that a packed byte holds for an even or an odd element.
fn half_of(byte: &str, element: &str) -> String {
    format!("((({byte} >> ({element} % 2 * 4)) & 15) - {INT4_OFFSET})")
}
