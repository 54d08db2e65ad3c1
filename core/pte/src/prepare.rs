//! Brings a graph to calls that the runtime's kernels take as they are.

use std::collections::BTreeMap;
use std::sync::Arc;

use depute_ir::ops::Args;
use depute_ir::quantization::{Granularity, Parameters, Scheme, is_dequantize};
use depute_ir::{Arg, Builder, DType, Dim, Graph, NodeId, NodeKind, NodeView, Rewriter, Tensor, args, passes, rewrite};

use crate::kernels::{self, Kernel, Operands};
use crate::{Error, Result};

pub fn graph(graph: &Graph) -> Result<Graph> {
    let looked_up = each_call(graph, &look_up_before_dequantizing)?;
    let stays_whole = |args: &Args<'_>| kernels::of(args.op()).is_some() && kernels::objection(args).is_none();
    let decomposed = passes::decompose(&looked_up, stays_whole)?;
    let primitive = passes::decompose(&each_call(&decomposed, &respell)?, stays_whole)?;
    check_kernels(&primitive)?;
    Ok(passes::remove_dead_nodes(each_call(&primitive, &fit_operands)?))
}

/// A step may give the calls that replace a call's results, or leave it.
type Step = dyn Fn(&mut Rewriter, NodeView<'_>) -> Result<Option<Vec<NodeId>>>;

fn each_call(graph: &Graph, step: &Step) -> Result<Graph> {
    let mut replaced: Vec<Option<Vec<NodeId>>> = Vec::with_capacity(graph.node_count());
    rewrite(graph, |rewriter, node| {
        let results = if node.op().is_some() { step(rewriter, node)? } else { None };
        match (&node.kind, &results) {
            (NodeKind::GetItem { tuple, index }, _) if replaced[tuple.index()].is_some() => {
                replaced[tuple.index()].iter().for_each(|elements| rewriter.replace(node.id(), elements[*index]));
            }
            (_, Some(results)) if node.tensor().is_some() => rewriter.replace(node.id(), results[0]),
            (_, Some(_)) => {}
            (_, None) => _ = rewriter.keep_with_bodies(node, |body| each_call(body, step).map(Arc::new))?,
        }
        replaced.push(results);
        Ok(())
    })
}

fn arguments(rewriter: &Rewriter, node: NodeView<'_>) -> Result<Vec<Arg>> {
    let old = node.args().map_or(&[][..], |args| args.values());
    Ok(old.iter().map(|arg| rewriter.arg(arg)).collect::<Result<_, _>>()?)
}

/// Makes floats of the rows that a quantized embedding is asked for, and not of its whole table.
fn look_up_before_dequantizing(rewriter: &mut Rewriter, node: NodeView<'_>) -> Result<Option<Vec<NodeId>>> {
    let operands: Vec<NodeView<'_>> = node.inputs().collect();
    let (&[table, indices], Some(result)) = (&operands[..], node.tensor()) else { return Ok(None) };
    let scheme = Scheme::of(table).filter(|_| node.is("aten.embedding") && is_dequantize(table));
    let shape = table.tensor().and_then(|tensor| tensor.static_shape());
    let (Some(scheme), Some(&[rows, width])) = (scheme, shape.as_deref()) else { return Ok(None) };
    let Parameters::Static { scales, zero_points, .. } = &scheme.parameters else { return Ok(None) };
    let group = match scheme.granularity {
        Granularity::Channel { axis: 0 } => width,
        Granularity::Group { size } => size,
        _ => return Ok(None),
    };
    if rows * width == 0 || result.dtype != DType::F32 {
        return Ok(None);
    }
    let integers = rewriter.get(table.operands()[0])?;
    let indices = rewriter.get(indices.id())?;
    let builder = rewriter.builder();
    let count = Dim::product(&result.shape[..result.rank() - 1]);
    let look_up = |builder: &mut Builder, table: NodeId, length: usize| -> Result<NodeId> {
        let found = builder.call("aten.embedding", args![table, indices])?;
        let grouped =
            builder.call("aten.view", args![found, [count.clone(), (width / group).into(), length.into()]])?;
        Ok(builder.cast(grouped, DType::F32)?)
    };
    let look_up_parameters = |builder: &mut Builder, values: &Tensor| {
        let dense = values.contiguous()?;
        let stored = builder.constant("parameters", dense);
        let table = builder.call("aten.view", args![stored, [rows, width / group]])?;
        look_up(builder, table, 1)
    };
    let mut steps = look_up(builder, integers, group)?;
    if let Some(zero_points) =
        zero_points.as_ref().filter(|own| own.to_vec::<f64>().map_or(true, |all| all.iter().any(|x| *x != 0.0)))
    {
        let zero_points = look_up_parameters(builder, zero_points)?;
        steps = builder.call("aten.sub.Tensor", args![steps, zero_points])?;
    }
    let scales = look_up_parameters(builder, scales)?;
    let floats = builder.call("aten.mul.Tensor", args![steps, scales])?;
    Ok(Some(vec![builder.call("aten.view", args![floats, &result.shape[..]])?]))
}

/// Spells primitives that the runtime lacks with those that it has.
fn respell(rewriter: &mut Rewriter, node: NodeView<'_>) -> Result<Option<Vec<NodeId>>> {
    let view = match node.op().map(|op| op.name()) {
        Some("aten.diagonal_scatter.default") => "aten.diagonal",
        Some("aten.as_strided_scatter.default") => "aten.as_strided",
        _ => return Ok(None),
    };
    let mut args = arguments(rewriter, node)?;
    let Some(result) = node.tensor() else { return Ok(None) };
    let builder = rewriter.builder();
    let source = args.remove(1);
    let flat = builder.call("aten.view", args![args[0].clone(), [result.numel()]])?;
    let all_positions = builder.call("aten.arange.start_step", args![0, result.numel()])?;
    args[0] = builder.call("aten.view", args![all_positions, &result.shape[..]])?.into();
    let positions = builder.call(view, args)?;
    let written = builder.call("aten.index_put", args![flat, [positions], source])?;
    Ok(Some(vec![builder.call("aten.view", args![written, &result.shape[..]])?]))
}

/// These are written as jumps and operations on integers.
pub fn needs_no_kernel(node: NodeView<'_>) -> bool {
    let is_check = ["aten._assert_scalar", "aten._assert_async"].iter().any(|op| node.is(op));
    is_check || node.is("aten._local_scalar_dense") || node.op().is_some_and(|op| op.control().is_some())
}

fn check_kernels(graph: &Graph) -> Result<()> {
    let mut missing: BTreeMap<&str, String> = BTreeMap::new();
    graph.walk(&mut |node| {
        let Some(args) = node.args().filter(|_| !needs_no_kernel(node)) else { return };
        let objection = kernels::objection(&args);
        if objection.is_some() || kernels::of(args.op()).is_none() {
            let place = node.origin.as_ref().and_then(|origin| origin.source_line());
            let place = place.unwrap_or_else(|| format!("node `{}`", node.name));
            let why = objection.map(|why| format!(": {why}")).unwrap_or_default();
            missing.entry(args.op().name()).or_insert(format!("{}, at {place}{why}", args.op().name()));
        }
    });
    if missing.is_empty() { Ok(()) } else { Err(Error::MissingKernels(missing.into_values().collect())) }
}

/// Gives a kernel tensors of one dtype, and casts its results back.
fn fit_operands(rewriter: &mut Rewriter, node: NodeView<'_>) -> Result<Option<Vec<NodeId>>> {
    let Some((op, kernel)) = node.op().and_then(|op| Some((op, kernels::of(op)?))) else { return Ok(None) };
    let mut args = arguments(rewriter, node)?;
    let builder = rewriter.builder();
    let Some(dtype) = operand_dtype(builder, node, kernel, &args)? else { return Ok(None) };
    let widened = if node.is("aten.cat") { dtype } else { dtype.arithmetic() };
    for (parameter, arg) in op.schema().parameters().iter().zip(&mut args) {
        if parameter.name() == "dtype" {
            *arg = Arg::None;
        } else if kernels::is_operand(op, parameter.name(), parameter.kind()) {
            // PyTorch rounds a number to a 16-bit operand's dtype before it compares them.
            let rounded = if kernel.operands == Operands::Common { dtype } else { widened };
            *arg = arg.try_map_leaves(&mut |leaf| -> Result<Arg> {
                let Some(tensor) = as_tensor(builder, leaf, rounded)? else { return Ok(Arg::None) };
                Ok(builder.cast(tensor, widened)?.into())
            })?;
        }
    }
    let declared = node.val.tensors();
    let computed = |tensor: &depute_ir::TensorType| match tensor.dtype {
        own if own.is_float() => tensor.with_dtype(widened),
        _ => tensor.clone(),
    };
    let val = match node.tensor() {
        Some(only) => computed(only).into(),
        None => depute_ir::Val::Tuple(declared.iter().map(computed).collect()),
    };
    let call = builder.call_as(op, args, val, node.defines().to_vec());
    let results = builder.elements(call)?;
    let cast_back = results.as_slice().iter().zip(declared).map(|(result, tensor)| builder.cast(*result, tensor.dtype));
    Ok(Some(cast_back.collect::<Result<_, _>>()?))
}

fn operand_dtype(builder: &mut Builder, node: NodeView<'_>, kernel: &Kernel, args: &[Arg]) -> Result<Option<DType>> {
    let of_result = node.val.tensors().first().map(|tensor| tensor.dtype);
    Ok(match kernel.operands {
        Operands::AsTheyAre => of_result.filter(|_| node.is("aten.cat")),
        Operands::OfResult => of_result,
        Operands::Bools => Some(DType::Bool),
        Operands::Common if node.args().is_some_and(|args| args.has("other")) => {
            // A product has the common dtype of its operands. This one is never used.
            let product = builder.call("aten.mul.Tensor", args[..2].to_vec())?;
            builder.node(product).tensor().map(|tensor| tensor.dtype)
        }
        Operands::Common => node.inputs().next().and_then(|input| input.tensor()).map(|tensor| tensor.dtype),
    })
}

fn as_tensor(builder: &mut Builder, arg: &Arg, dtype: DType) -> Result<Option<NodeId>> {
    let constant = match arg {
        Arg::Value(id) | Arg::Number(id) => return Ok(Some(builder.cast(*id, dtype)?)),
        Arg::Int(size) => match size.as_const() {
            Some(value) => Tensor::from_values(dtype, &[], &[value])?,
            None => return Ok(Some(builder.call("aten.scalar_tensor", args![size, dtype])?)),
        },
        _ => match arg.as_f64() {
            Some(value) => Tensor::from_values(dtype, &[], &[value])?,
            None => return Ok(None),
        },
    };
    Ok(Some(builder.constant("number", constant)))
}
