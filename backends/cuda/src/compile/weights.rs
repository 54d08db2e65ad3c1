//! Keeps quantized weights small on the device. Each becomes floats in scratch memory just before it is read.

use depute_fusion::{FusedOp, fused_op};
use depute_ir::ops::Args;
use depute_ir::quantization::{Granularity, Parameters, Scheme, is_dequantize};
use depute_ir::{Builder, DType, Dim, Error, Graph, NodeId, NodeView, Result, Strided, Tensor, passes, rewrite};
use hashbrown::HashMap;

use super::indexing::position;
use super::kernel::KernelText;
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
    let op = DequantizeOp::decode(args)?;
    let results = planner.results(node);
    let integers = planner.value(op.integers);
    let (mut kernel, point) = KernelText::over(results[0].shape());
    kernel.allow_for(&(&integers.shape()[0] * 2));
    let element = match op.rows.zip(point.split_last()) {
        Some((rows, (column, among))) => {
            let row = position(&mut kernel, &planner.value(rows), among, &Dim::from(op.row_count), false, "return");
            let width = kernel.size(&results[0].shape()[among.len()]);
            kernel.bind("I", &format!("{row} * {width} + {column}"))
        }
        None => "thread".to_owned(),
    };
    let integer = if op.is_packed {
        let pair = kernel.bind("I", &format!("{element} / 2"));
        format!("((({} >> ({element} % 2 * 4)) & 15) - {INT4_OFFSET})", kernel.load(&integers, &[pair]))
    } else {
        kernel.load(&integers, std::slice::from_ref(&element))
    };
    let mut parameter = |id: NodeId| {
        let values = planner.value(id);
        let run = kernel.size(&Dim::from(op.run));
        let count = kernel.size(&values.shape()[0]);
        let at = kernel.bind("I", &format!("{element} / {run} % {count}"));
        format!("(float){}", kernel.load(&values, &[at]))
    };
    let scale = parameter(op.scales);
    let zero_point = op.zero_points.map_or("0.0f".to_owned(), parameter);
    kernel.store(&results[0], &point, &format!("((float){integer} - {zero_point}) * {scale}"));
    planner.launch_over(kernel, results[0].shape());
    Ok(results)
}
