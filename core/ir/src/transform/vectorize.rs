//! `torch.vmap`: calls that were made on one row of some tensors are made again on all the rows.

use hashbrown::{HashMap, HashSet};

use crate::error::{invalid, unsupported};
use crate::ops::{Args, Kind};
use crate::{Arg, Builder, Dim, Graph, NodeId, NodeKind, NodeView, Result, Rewriter, args, passes};

/// Primitives that do the same to each row of their operands once their `dim` is one greater.
const ALONG_DIM: &str =
    "amax amin argmax argmin cat cumprod cumsum gather prod scatter scatter_add slice slice_scatter sort sum topk";

/// One level of `vmap`.
pub struct Vectorizer {
    rows: Dim,
    /// The first node that may belong to it.
    start: usize,
    /// The nodes that stand for one row of an input.
    stand_ins: Vec<NodeId>,
    /// What the nodes that depend on those come to for all the rows.
    done: HashMap<NodeId, Vec<Operand>>,
}

#[derive(Clone, Copy)]
struct Operand {
    id: NodeId,
    /// Whether it has a first dim of rows. If not, it is the same for each.
    has_rows: bool,
}

impl Vectorizer {
    /// Starts a level at the end of `builder`.
    pub fn new(builder: &Builder, rows: Dim) -> Vectorizer {
        Vectorizer { rows, start: builder.node_count(), stand_ins: Vec::new(), done: HashMap::new() }
    }

    /// A stand-in for one row of `whole`, whose rows lie along `axis`.
    pub fn one_row(&mut self, builder: &mut Builder, whole: NodeId, axis: i64) -> Result<NodeId> {
        let id = builder.call("aten.movedim.int", args![whole, axis, 0])?;
        let stand_in = builder.call("aten.select.int", args![id, 0, 0])?;
        self.stand_ins.push(stand_in);
        self.done.insert(stand_in, vec![Operand { id, has_rows: true }]);
        Ok(stand_in)
    }

    /// What [`one_row`](Self::one_row) has given.
    pub fn stand_ins(&self) -> &[NodeId] {
        &self.stand_ins
    }

    /// What `value` is for each row, along `axis`.
    pub fn all_rows(&mut self, builder: &mut Builder, value: NodeId, axis: i64) -> Result<NodeId> {
        self.catch_up(builder, vec![value])?;
        let whole = with_rows(builder, self.operand(value), &self.rows)?;
        builder.call("aten.movedim.int", args![whole, 0, axis])
    }

    /// Ends the level. Its assertions are made for every row.
    pub fn finish(mut self, builder: &mut Builder) -> Result<()> {
        let nodes = || (self.start..builder.node_count()).map(|index| builder.node(NodeId::new(index)));
        if let Some(random) = nodes().find(|node| node.is_ordered()) {
            return Err(unsupported!("{} is random, which is not supported under `vmap`", random.describe()));
        }
        let assertions = nodes().filter(|node| node.is("aten._assert_async")).map(NodeView::id).collect();
        self.catch_up(builder, assertions)
    }

    fn operand(&self, id: NodeId) -> Operand {
        self.done.get(&id).map_or(Operand { id, has_rows: false }, |results| results[0])
    }

    /// Vectorizes what `wanted` needs and has not been done yet.
    fn catch_up(&mut self, builder: &mut Builder, mut wanted: Vec<NodeId>) -> Result<()> {
        let mut needed = HashSet::new();
        while let Some(id) = wanted.pop() {
            if id.index() >= self.start && !self.done.contains_key(&id) && needed.insert(id) {
                wanted.extend(builder.node(id).operands());
            }
        }
        let mut needed = Vec::from_iter(needed);
        needed.sort();
        for id in needed {
            let node = builder.node(id);
            if !node.operands().iter().any(|operand| self.done.contains_key(operand)) {
                continue;
            }
            let results = if let NodeKind::GetItem { tuple, index } = node.kind {
                vec![self.done[&tuple][index]]
            } else {
                let operands: Vec<Operand> = node.operands().into_iter().map(|id| self.operand(id)).collect();
                let (origin, call) = (node.origin.clone(), alone(node)?);
                builder.set_origin(origin);
                Rows { builder, count: &self.rows }.call(call, &operands)?
            };
            self.done.insert(id, results);
        }
        Ok(())
    }
}

/// A graph of just this call, with an input for each operand.
fn alone(node: NodeView<'_>) -> Result<Graph> {
    let mut rewriter = Rewriter::new();
    for input in node.inputs() {
        let own = rewriter.builder().input(&input.name, input.val.clone());
        rewriter.replace(input.id(), own);
    }
    let call = rewriter.keep(node)?;
    let results = rewriter.builder().elements(call)?;
    Ok(std::mem::take(rewriter.builder()).finish(results.as_slice().to_vec()))
}

fn shape_of(builder: &Builder, id: NodeId) -> Result<Vec<Dim>> {
    Ok(builder.node(id).tensor().ok_or_else(|| invalid!("expected a tensor"))?.shape.to_vec())
}

fn with_rows(builder: &mut Builder, operand: Operand, rows: &Dim) -> Result<NodeId> {
    if operand.has_rows {
        return Ok(operand.id);
    }
    let shape = [vec![rows.clone()], shape_of(builder, operand.id)?].concat();
    builder.call("aten.expand", args![operand.id, shape])
}

/// Adds calls on all the rows.
struct Rows<'a> {
    builder: &'a mut Builder,
    count: &'a Dim,
}

impl Rows<'_> {
    /// The results of a graph that [`alone`] has made.
    fn call(&mut self, call: Graph, operands: &[Operand]) -> Result<Vec<Operand>> {
        let parts = passes::decompose(&call, |_| false)?;
        if parts.nodes().any(|part| !part.defines().is_empty()) {
            return self.row_by_row(&call, operands);
        }
        let mut values: Vec<Vec<Operand>> = operands.iter().map(|operand| vec![*operand]).collect();
        for part in parts.nodes().skip(operands.len()) {
            values.push(match part.kind {
                NodeKind::GetItem { tuple, index } => vec![values[tuple.index()][index]],
                _ => self.primitive(part, &Vec::from_iter(part.inputs().map(|input| values[input.id().index()][0])))?,
            });
        }
        Ok(parts.outputs().iter().map(|output| values[output.index()][0]).collect())
    }

    fn primitive(&mut self, node: NodeView<'_>, operands: &[Operand]) -> Result<Vec<Operand>> {
        let args = node.args().ok_or_else(|| invalid!("expected a call"))?;
        let has_rows = operands.iter().any(|operand| operand.has_rows);
        let call = match has_rows {
            true => self.by_rule(node, &args, operands)?,
            false => Some(self.again(&args, operands.iter().map(|operand| operand.id).collect(), None)?),
        };
        let Some(call) = call else { return self.row_by_row(&alone(node)?, operands) };
        let results = self.builder.elements(call)?;
        // A 0-dim operand that has gained a dim may have widened the result.
        let typed = results.as_slice().iter().zip(node.val.tensors());
        typed.map(|(id, own)| Ok(Operand { id: self.builder.cast(*id, own.dtype)?, has_rows })).collect()
    }

    /// The same op on other operands, and perhaps with another value for one more argument.
    fn again(&mut self, args: &Args<'_>, operands: Vec<NodeId>, change: Option<(&str, Arg)>) -> Result<NodeId> {
        let mut operands = operands.into_iter();
        let mut next = |old| operands.next().unwrap_or(old);
        let mut values: Vec<Arg> = args.values().iter().map(|arg| arg.map_operands(&mut next)).collect();
        if let Some((position, value)) =
            change.and_then(|(name, value)| Some((args.op().schema().position(name)?, value)))
        {
            values[position] = value;
        }
        self.builder.call_op(args.op(), values)
    }

    /// With dims of one after the rows, so that each row has `rank` dims.
    fn aligned(&mut self, operand: Operand, rank: usize) -> Result<NodeId> {
        let mut shape = shape_of(self.builder, operand.id)?;
        if !operand.has_rows || shape.len() > rank {
            return Ok(operand.id);
        }
        shape.splice(1..1, vec![1.into(); rank + 1 - shape.len()]);
        self.builder.call("aten.view", args![operand.id, shape])
    }

    fn by_rule(&mut self, node: NodeView<'_>, args: &Args<'_>, operands: &[Operand]) -> Result<Option<NodeId>> {
        let Some(result) = node.val.tensors().first() else { return Ok(None) };
        let ranks: Vec<usize> = node.inputs().filter_map(|input| Some(input.tensor()?.rank())).collect();
        let shape = Arg::from([std::slice::from_ref(self.count), &result.shape].concat());
        let first = operands[0];
        let name = args.op().family().strip_prefix("aten.").unwrap_or_default();
        Ok(Some(match name {
            _ if args.op().kind() == Kind::Pointwise => {
                let aligned =
                    operands.iter().map(|operand| self.aligned(*operand, result.rank())).collect::<Result<_>>()?;
                self.again(args, aligned, None)?
            }
            "view" => self.builder.call("aten.view", args![first.id, shape])?,
            "expand" => {
                let aligned = self.aligned(first, result.rank())?;
                self.builder.call("aten.expand", args![aligned, shape])?
            }
            "permute" => {
                let own = args.ints("dims")?.into_iter().map(|axis| axis.rem_euclid(ranks[0].max(1) as i64) + 1);
                self.builder.call("aten.permute", args![first.id, Vec::from_iter([0].into_iter().chain(own))])?
            }
            "mm" | "bmm" => self.builder.call("aten.matmul", args![first.id, operands[1].id])?,
            "convolution" if operands[1..].iter().all(|weight| !weight.has_rows) => {
                let mut merged: Vec<NodeId> = operands.iter().map(|operand| operand.id).collect();
                merged[0] = self.builder.call("aten.flatten.using_ints", args![first.id, 0, 1])?;
                let convolved = self.again(args, merged, None)?;
                self.builder.call("aten.view", args![convolved, shape])?
            }
            "index" if !first.has_rows && args.list("indices").len() == operands.len() - 1 => {
                let rank = ranks[1..].iter().copied().max().unwrap_or(0);
                let aligned = operands.iter().map(|operand| self.aligned(*operand, rank)).collect::<Result<_>>()?;
                self.again(args, aligned, None)?
            }
            "index_select" if !first.has_rows && ranks[0] > 0 && args.axis("dim", ranks[0])? == 0 => {
                let index = self.builder.call("aten.flatten.using_ints", args![operands[1].id])?;
                let picked = self.again(args, vec![first.id, index], None)?;
                self.builder.call("aten.view", args![picked, shape])?
            }
            _ if ALONG_DIM.split(' ').any(|listed| listed == name) => return self.along_dim(args, operands, &ranks),
            _ => return Ok(None),
        }))
    }

    fn along_dim(&mut self, args: &Args<'_>, operands: &[Operand], ranks: &[usize]) -> Result<Option<NodeId>> {
        let rank = ranks[0];
        let schema = args.op().schema();
        let Some(dim) = schema.position("dim").map(|position| &schema.parameters()[position]) else { return Ok(None) };
        let shifted: Arg = match dim.kind().contains('[') {
            _ if rank == 0 || ranks.iter().any(|other| *other != rank) => return Ok(None),
            true => Vec::from_iter(args.reduced_axes("dim", rank)?.into_iter().map(|axis| axis + 1)).into(),
            false if args.has("dim") => (args.axis("dim", rank)? + 1).into(),
            false => return Ok(None),
        };
        let whole =
            operands.iter().map(|operand| with_rows(self.builder, *operand, self.count)).collect::<Result<_>>()?;
        self.again(args, whole, Some(("dim", shifted))).map(Some)
    }

    /// A loop, which serves for any op.
    fn row_by_row(&mut self, call: &Graph, operands: &[Operand]) -> Result<Vec<Operand>> {
        let (mapped, passed): (Vec<_>, Vec<_>) = call.inputs().zip(operands).partition(|(_, operand)| operand.has_rows);
        let mut body = Rewriter::new();
        let inputs = mapped.iter().chain(&passed).map(|(input, _)| *input);
        for node in inputs.chain(call.nodes().skip(operands.len())) {
            body.keep(node)?;
        }
        let [mapped, passed] = [mapped, passed].map(|list| Vec::from_iter(list.iter().map(|(_, operand)| operand.id)));
        let map = self.builder.call("higher_order.map_impl", args![body.finish(call)?, mapped, passed])?;
        Ok(self.builder.elements(map)?.as_slice().iter().map(|id| Operand { id: *id, has_rows: true }).collect())
    }
}
