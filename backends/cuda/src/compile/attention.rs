//! Attention: by cuDNN or in tiles for many queries, and in chunks of keys for a few.

use depute_fusion::{AttentionOp, FusedOp, fused_op};
use depute_ir::ops::Args;
use depute_ir::{DType, Dim, Error, Graph, NodeId, NodeView, Result, passes, rewrite};

use super::kernel::{KernelText, THREADS, code, point_of};
use super::scalar::float;
use super::{CudaPlanner, SymbolicTensor};
use crate::plan::DnnAttentionOp;

/// The queries of one tile, and its threads.
const BAND: usize = 16;
const TILE_THREADS: usize = 128;
/// The keys of one chunk.
const CHUNK: usize = 128;
/// Up to this many queries, each has blocks of its own for chunks of the keys, unless there are hardly any.
const FEW_QUERIES: i64 = 4;
const FEW_KEYS: i64 = 32;
/// Wider heads would not fit a block's shared memory.
const WIDEST: i64 = 256;

fused_op! {
    /// Attention in which each query sees only its first `ends` keys, so that a step costs what a cache holds.
    pub struct BoundedAttentionOp = "cuda.bounded_attention.default" {
        pub query: NodeId,
        pub key: NodeId,
        pub value: NodeId,
        pub ends: NodeId,
        pub scale: Option<f64>,
    }
}

/// False for attention that has to be taken apart.
pub fn fits(node: NodeView<'_>) -> bool {
    let is_narrow = |operand: NodeView<'_>| {
        operand
            .tensor()
            .and_then(|tensor| tensor.shape.last()?.as_const())
            .is_some_and(|width| (1..=WIDEST).contains(&width))
    };
    !node.is("aten.scaled_dot_product_attention") || node.inputs().take(3).all(is_narrow)
}

/// Puts a [`BoundedAttentionOp`] wherever a mask allows.
pub fn bound_by_prefixes(graph: &Graph) -> Result<Graph> {
    let bounded = rewrite(graph, |rewriter, node| {
        let kept = rewriter.keep(node)?;
        let builder = rewriter.builder();
        if let Some(attention) = AttentionOp::of(builder.node(kept))?
            && let Some(ends) = attention.prefix_ends(builder)?
        {
            let AttentionOp { query, key, value, scale, .. } = attention;
            let call = BoundedAttentionOp { query, key, value, ends, scale }.emit(builder, node.val.clone());
            rewriter.replace(node.id(), call);
        }
        Ok::<_, Error>(())
    })?;
    Ok(passes::remove_dead_nodes(bounded))
}

struct Attention {
    query: SymbolicTensor,
    key: SymbolicTensor,
    value: SymbolicTensor,
    output: SymbolicTensor,
    /// Broadcast to the scores, and to one column of those.
    mask: Option<SymbolicTensor>,
    ends: Option<SymbolicTensor>,
    is_causal: bool,
    scale: f64,
}

fn from_end(value: &SymbolicTensor, back: usize) -> Dim {
    value.shape()[value.rank() - back].clone()
}

pub fn attention(planner: &mut CudaPlanner<'_>, node: NodeView<'_>, args: &Args<'_>) -> Result<Vec<SymbolicTensor>> {
    let (op, ends) = match BoundedAttentionOp::of(node)? {
        Some(BoundedAttentionOp { query, key, value, ends, scale }) => {
            (AttentionOp { query, key, value, mask: None, is_causal: false, scale }, Some(ends))
        }
        None => (AttentionOp::decode(args)?, None),
    };
    let [query, key, value] = [op.query, op.key, op.value].map(|id| planner.value(id));
    let result = &node.val.tensors()[0];
    let rank = result.rank();
    // The heads of one query lie side by side, so that joining them afterwards is a view.
    let mut order: Vec<usize> = (0..rank).collect();
    if rank > 3 {
        order.swap(rank - 3, rank - 2);
    }
    let stored: Vec<Dim> = order.iter().map(|axis| result.shape[*axis].clone()).collect();
    let output = planner.buffer(result.dtype, &stored, false).permuted(&order);
    let keys = from_end(&key, 2);
    let spread = |id, columns: Dim| planner.value(id).broadcast_to(&[&result.shape[..rank - 1], &[columns]].concat());
    let attention = Attention {
        mask: op.mask.map(|mask| spread(mask, keys.clone())),
        ends: ends.map(|ends| spread(ends, 1.into())),
        is_causal: op.is_causal,
        scale: op.scale.unwrap_or((from_end(&query, 1).typical() as f64).sqrt().recip()),
        query,
        key,
        value,
        output,
    };
    let is_decoding = attention.queries().less_than(FEW_QUERIES + 1) * Dim::from(FEW_KEYS).less_than(keys);
    planner.when(&is_decoding, |planner| attention.launch_in_chunks(planner))?;
    planner.when(&(Dim::from(1) - is_decoding), |planner| attention.launch_in_tiles(planner))?;
    Ok(vec![attention.output])
}

impl Attention {
    fn heads(&self) -> &[Dim] {
        &self.output.shape()[..self.output.rank() - 2]
    }

    fn queries(&self) -> Dim {
        from_end(&self.output, 2)
    }

    /// The prelude's `DEPTH, WIDTH`.
    fn widths(&self) -> String {
        format!("{}, {}", from_end(&self.query, 1), from_end(&self.value, 1))
    }

    /// Declares `query`, `key`, `value` and `mask` for one head.
    fn declare_operands(&self, kernel: &mut KernelText, head: &[String]) {
        let at = |head: &[String]| [head, &point_of(["row", "column"])].concat();
        for (name, matrix) in [("query", &self.query), ("key", &self.key), ("value", &self.value)] {
            let mut shape = [self.heads(), &[from_end(matrix, 2), from_end(matrix, 1)]].concat();
            let mut own = head.to_vec();
            // If there are fewer, each serves several heads in a row.
            if matrix.rank() > 2 && from_end(matrix, 3) != shape[head.len() - 1] {
                let last = head.len() - 1;
                let all = std::mem::replace(&mut shape[last], from_end(matrix, 3));
                let sharing = all.floor_div(from_end(matrix, 3).at_least(1)).at_least(1);
                own[last] = format!("({} / {})", own[last], kernel.size(&sharing));
            }
            kernel.function(name, "(I row, I column) -> float", |kernel| {
                kernel.load(&matrix.broadcast_to(&shape), &at(&own))
            });
        }
        kernel.function("mask", "(I row, I column) -> float", |kernel| {
            self.mask.as_ref().map_or("0".into(), |mask| kernel.load(mask, &at(head)))
        });
    }

    fn declare_reach(&self, kernel: &mut KernelText, head: &[String]) {
        kernel.function("reach", "(I row) -> I", |kernel| {
            let keys = kernel.size(&from_end(&self.key, 2));
            match &self.ends {
                Some(ends) => {
                    let end = kernel.load(ends, &[head, &point_of(["row", "0"])].concat());
                    format!("larger<i64>(smaller<i64>({end}, {keys}), 0)")
                }
                None if self.is_causal => format!("smaller<I>(row + 1, {keys})"),
                None => keys,
            }
        });
    }

    /// cuDNN's fused attention takes 16-bit floats, in heads of up to 128.
    fn offer_to_cudnn(&self, planner: &mut CudaPlanner<'_>) {
        let tensors = [&self.query, &self.key, &self.value, &self.output];
        let fits = |own: &&SymbolicTensor| {
            own.rank() == 4
                && own.shape()[0] == self.output.shape()[0]
                && own.has_packs_of(8)
                && from_end(own, 1).surely_at_most(128)
                && own.layout.strides.iter().zip(own.shape()).all(|(stride, size)| *stride != 0 || *size == 1)
        };
        let sees_all = self.mask.is_none() && self.ends.is_none() && !self.is_causal;
        let has_every_head = self.query.rank() == 4 && self.query.shape()[1] == self.output.shape()[1];
        if sees_all
            && has_every_head
            && matches!(self.output.dtype, DType::F16 | DType::BF16)
            && tensors.iter().all(fits)
        {
            planner.step(&DnnAttentionOp {
                buffers: tensors.map(|own| own.buffer).into(),
                layouts: tensors.map(SymbolicTensor::description).concat(),
                scale: self.scale,
                condition: planner.condition.clone(),
            });
        }
    }

    fn launch_in_tiles(&self, planner: &mut CudaPlanner<'_>) -> Result<()> {
        self.offer_to_cudnn(planner);
        let mut kernel = KernelText::default();
        let blocks = [self.heads(), &[self.queries().ceil_div(BAND)]].concat();
        let mut head = kernel.split("(I)blockIdx.x", &blocks);
        let band = head.pop().unwrap_or_default();
        self.declare_operands(&mut kernel, &head);
        self.declare_reach(&mut kernel, &head);
        kernel.function("store", "(I row, I column, float sum)", |kernel| {
            kernel.store(&self.output, &[&head[..], &point_of(["row", "column"])].concat(), "sum");
            String::new()
        });
        let format = planner.word_format(self.output.dtype).unwrap_or("EXACT");
        let sizes = format!("I({band} * {BAND}), {}, {}", kernel.size(&self.queries()), float(self.scale));
        code!(kernel, "attend<{format}, {}>({sizes}, query, key, value, mask, reach, store);", self.widths());
        planner.launch(kernel, Dim::product(&blocks), TILE_THREADS);
        Ok(())
    }

    fn launch_in_chunks(&self, planner: &mut CudaPlanner<'_>) -> Result<()> {
        let width = from_end(&self.value, 1);
        let blocks = [self.heads(), &[self.queries(), from_end(&self.key, 2).ceil_div(CHUNK)]].concat();
        let partials = planner.buffer(DType::F32, &[&blocks[..], &[&width + 2]].concat(), false);
        let head_rank = self.heads().len();

        let mut kernel = KernelText::default();
        let block = kernel.split("(I)blockIdx.x", &blocks);
        self.declare_operands(&mut kernel, &block[..head_rank]);
        self.declare_reach(&mut kernel, &block[..head_rank]);
        kernel.function("store", "(I column, float partial)", |kernel| {
            kernel.store(&partials, &[&block[..], &point_of(["column"])].concat(), "partial");
            String::new()
        });
        let (row, chunk) = (&block[head_rank], &block[head_rank + 1]);
        let sizes = format!("I({row}), I({chunk} * {CHUNK}), reach({row}), {}", float(self.scale));
        code!(kernel, "attend_to_chunk<{}>({sizes}, query, key, value, mask, store);", self.widths());
        planner.launch(kernel, Dim::product(&blocks), THREADS);

        let (mut kernel, point) = KernelText::over(self.output.shape());
        self.declare_reach(&mut kernel, &point[..head_rank]);
        kernel.function("stored", "(I chunk, I column)", |kernel| {
            kernel.load(&partials, &[&point[..=head_rank], &point_of(["chunk", "column"])].concat())
        });
        let (row, column) = (&point[head_rank], &point[head_rank + 1]);
        kernel.store(&self.output, &point, &format!("merge_chunks<{width}>(reach({row}), I({column}), stored)"));
        planner.launch_over(kernel, self.output.shape());
        Ok(())
    }
}
