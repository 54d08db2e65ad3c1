//! Keeps activations that have one static scale in u8, from one layer to the next.
//!
//! The dot products take unsigned bytes on the left, so int8 is shifted by 128 where it is made, and back only where
//! something else needs it. A dequantize is put off past the ops that can work on the bytes.

use depute_fusion::{FusedOp, Windows, first_result_of};
use depute_ir::ops::{Kind, Window};
use depute_ir::quantization::{Scheme, is_dequantize, is_quantize};
use depute_ir::{Arg, Builder, DType, Dim, Graph, NodeId, NodeView, Result, TensorType, args, rewrite};
use hashbrown::HashMap;

use crate::compile::recognize::pool_of;
use crate::fused::{PoolMode, PoolOp};

const QUANTIZE: &str = "quantized_decomposed.quantize_per_tensor.default";
const DEQUANTIZE: &str = "quantized_decomposed.dequantize_per_tensor.default";

/// What is added to an int8 to make it a u8.
pub const SHIFT: i64 = 128;

/// More taps than this could overflow an i32 sum of bytes.
const MOST_POOLED: usize = 1 << 23;

/// A static scheme for a whole tensor of f32, as it is in u8.
#[derive(Clone, Copy, PartialEq)]
pub struct ByteScheme {
    pub scale: f64,
    pub zero_point: i64,
    range: [i64; 2],
}

impl ByteScheme {
    pub fn of(scheme: &Scheme) -> Option<ByteScheme> {
        let (scale, zero_point) = scheme.per_tensor()?;
        let shift = if scheme.dtype == DType::I8 { SHIFT } else { 0 };
        let is_usual = scheme.dtype.is_8_bit()
            && (0..=255).contains(&zero_point.saturating_add(shift))
            && (1e-30..1e30).contains(&scale);
        let range = [scheme.range.start().saturating_add(shift), scheme.range.end().saturating_add(shift)];
        is_usual.then(|| ByteScheme { scale, zero_point: zero_point + shift, range })
    }

    /// That of a conversion of something other than a weight.
    fn of_conversion(node: NodeView<'_>) -> Option<ByteScheme> {
        let operand = node.inputs().next().filter(|operand| operand.as_constant().is_none())?;
        let floats = if is_quantize(node) { operand } else { node };
        ByteScheme::of(&Scheme::of(node)?).filter(|_| floats.tensor().is_some_and(|own| own.dtype == DType::F32))
    }

    fn call(self, builder: &mut Builder, op: &str, operand: NodeId) -> Result<NodeId> {
        builder.call(op, args![operand, self.scale, self.zero_point, self.range[0], self.range[1], DType::U8])
    }

    /// Whether quantizing by this scheme gives back the bytes that were dequantized by `earlier`.
    fn undoes(self, earlier: ByteScheme) -> bool {
        (self.scale, self.zero_point, self.range) == (earlier.scale, earlier.zero_point, [0, 255])
    }
}

/// The same values in the other 8-bit dtype, shifted by 128. It is written as conversions, which loops merge.
pub fn with_other_sign(builder: &mut Builder, bytes: NodeId) -> Result<NodeId> {
    let signed = args![1.0, 0, i64::from(i8::MIN), i64::from(i8::MAX), DType::I8];
    let unsigned = args![1.0, SHIFT, 0, i64::from(u8::MAX), DType::U8];
    let is_signed = builder.node(bytes).tensor().is_some_and(|tensor| tensor.dtype == DType::I8);
    let [from, to] = if is_signed { [signed, unsigned] } else { [unsigned, signed] };
    let steps = builder.call(DEQUANTIZE, [args![bytes], from].concat())?;
    builder.call(QUANTIZE, [args![steps], to].concat())
}

/// Tables of nodes of the new graph.
#[derive(Default)]
struct Activations {
    /// For a value in int8, the same in u8.
    unsigned: HashMap<NodeId, NodeId>,
    /// For a dequantized value, its bytes and their scheme.
    dequantized: HashMap<NodeId, (NodeId, ByteScheme)>,
}

pub fn keep_unsigned(graph: &Graph) -> Result<Graph> {
    let mut activations = Activations::default();
    rewrite(graph, |rewriter, node| {
        let kept = rewriter.keep(node)?;
        if let Some(replacement) = activations.replacement(rewriter.builder(), kept)? {
            rewriter.builder().refine(replacement, node.val.clone())?;
            rewriter.replace(node.id(), replacement);
        }
        Ok(())
    })
}

impl Activations {
    fn replacement(&mut self, builder: &mut Builder, id: NodeId) -> Result<Option<NodeId>> {
        let node = builder.node(id);
        let Some(result) = node.tensor().cloned() else { return Ok(None) };
        let Some(&operand) = node.producer().operands().first() else { return Ok(None) };
        if let Some(scheme) = ByteScheme::of_conversion(node) {
            return Ok(Some(match is_dequantize(node) {
                true => {
                    let bytes = self.unsigned(builder, operand)?;
                    self.dequantize(builder, bytes, scheme)?
                }
                false => self.quantize(builder, operand, scheme, result.dtype)?,
            }));
        }
        let Some(&(bytes, scheme)) = self.dequantized.get(&operand) else { return Ok(None) };
        if let Some(args) = self.with_bytes(node, scheme) {
            let op = node.op().cloned();
            let moved = op.map(|op| builder.call_op(&op, args)).transpose()?;
            return moved.map(|moved| self.dequantize(builder, moved, scheme)).transpose();
        }
        let Some(pool) = byte_pool(node).filter(|_| result.dtype == DType::F32) else { return Ok(None) };
        self.pool(builder, PoolOp { input: bytes, ..pool }, scheme, &result).map(Some)
    }

    fn unsigned(&mut self, builder: &mut Builder, bytes: NodeId) -> Result<NodeId> {
        if builder.node(bytes).tensor().is_some_and(|tensor| tensor.dtype == DType::U8) {
            return Ok(bytes);
        }
        if let Some(known) = self.unsigned.get(&bytes) {
            return Ok(*known);
        }
        let shifted = with_other_sign(builder, bytes)?;
        self.unsigned.insert(bytes, shifted);
        Ok(shifted)
    }

    fn dequantize(&mut self, builder: &mut Builder, bytes: NodeId, scheme: ByteScheme) -> Result<NodeId> {
        let floats = scheme.call(builder, DEQUANTIZE, bytes)?;
        self.dequantized.insert(floats, (bytes, scheme));
        Ok(floats)
    }

    fn quantize(&mut self, builder: &mut Builder, floats: NodeId, scheme: ByteScheme, dtype: DType) -> Result<NodeId> {
        let bytes = match self.dequantized.get(&floats) {
            Some((bytes, earlier)) if scheme.undoes(*earlier) => *bytes,
            _ => scheme.call(builder, QUANTIZE, floats)?,
        };
        if dtype == DType::U8 {
            return Ok(bytes);
        }
        let signed = with_other_sign(builder, bytes)?;
        self.unsigned.insert(signed, bytes);
        Ok(signed)
    }

    /// The arguments of a call that only moves elements, with bytes for its floats, if they all have this scheme.
    fn with_bytes(&self, node: NodeView<'_>, scheme: ByteScheme) -> Option<Vec<Arg>> {
        let call = node.node().as_call()?;
        let only_moves = call.op.kind() == Kind::View || node.is("aten.cat") || node.is("aten.index_select");
        let bytes_of =
            |id: &NodeId| self.dequantized.get(id).filter(|(_, own)| *own == scheme).map(|(bytes, _)| *bytes);
        let mut floats = node.inputs().filter(|input| input.tensor().is_some_and(|tensor| tensor.dtype.is_float()));
        let is_alike = only_moves && floats.all(|input| bytes_of(&input.id()).is_some());
        is_alike.then(|| call.args.iter().map(|arg| arg.map_operands(&mut |id| bytes_of(&id).unwrap_or(id))).collect())
    }

    fn pool(&mut self, builder: &mut Builder, pool: PoolOp, scheme: ByteScheme, result: &TensorType) -> Result<NodeId> {
        if pool.mode == PoolMode::Max {
            let greatest = pool.emit(builder, result.with_dtype(DType::U8).into());
            return self.dequantize(builder, greatest, scheme);
        }
        // A mean that drops its dims is a pool that gives one pixel.
        let pixel = result.shape.iter().cloned().chain(std::iter::repeat(Dim::from(1))).take(4);
        let mean = pool.emit(builder, TensorType::new(DType::F32, pixel).into());
        let mean = builder.call("aten.view", args![mean, &result.shape[..]])?;
        let steps = builder.call("aten.sub.Tensor", args![mean, scheme.zero_point])?;
        builder.call("aten.mul.Tensor", args![steps, scheme.scale])
    }
}

/// The pool that stands for a node, if only the pixels inside a batch of images count in it.
fn byte_pool(node: NodeView<'_>) -> Option<PoolOp> {
    let args = first_result_of(node)?;
    let image = args.tensor("self").ok().filter(|image| image.rank() == 4)?;
    let pool = if node.is("aten.mean.dim") && args.reduced_axes("dim", 4).ok()? == [2, 3] {
        let whole = |size: &Dim| {
            let kernel = usize::try_from(size.as_const()?).ok().filter(|size| *size > 0)?;
            Some(Window { kernel, stride: kernel, padding: 0, dilation: 1 })
        };
        let windows = Windows(vec![whole(&image.shape[2])?, whole(&image.shape[3])?]);
        PoolOp {
            input: args.operand("self").ok()?,
            mode: PoolMode::Mean,
            windows,
            count_include_pad: None,
            divisor_override: None,
        }
    } else {
        pool_of(node)?
    };
    let Windows(windows) = &pool.windows;
    let counts_padding = pool.count_include_pad == Some(true) && windows.iter().any(|window| window.padding > 0);
    let is_plain = windows.iter().all(|window| window.dilation == 1) && pool.divisor_override.is_none();
    let taps = windows[0].kernel.saturating_mul(windows[1].kernel);
    (is_plain && !counts_padding && taps <= MOST_POOLED).then_some(pool)
}
