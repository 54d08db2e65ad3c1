//! One rank's program: local shapes, slices of the weights, and collectives where placements change.

use depute_ir::{
    Builder, Dim, NodeId, NodeKind, NodeView, Op, Program, Rewriter, Storage, Strided, Tensor, TensorType, Weight, args,
};
use hashbrown::HashMap;

use crate::Placement::{Partial, Sharded};
use crate::mesh::stretch;
use crate::redistribute::{self, Redistribution};
use crate::{Error, Mesh, Placements, Plan, Result, strategy};

struct Rank<'a> {
    plan: &'a Plan,
    mesh: &'a Mesh,
    rank: usize,
    rewriter: Rewriter,
    /// Each value in the other placements that it has been brought to.
    moved: HashMap<(NodeId, Placements), NodeId>,
}

impl Plan {
    /// The program of one rank. Its collectives name the process groups `mesh_dim_0`, `mesh_dim_1` and `mesh_dim_2`.
    pub fn program_of(&self, rank: usize) -> Result<Program> {
        let graph = self.program.graph();
        let mesh = &self.request.mesh;
        if rank >= mesh.ranks() {
            return Err(Error::Impossible(format!("the mesh {mesh} has no rank {rank}")));
        }
        let mut own = Rank { plan: self, mesh, rank, rewriter: Rewriter::new(), moved: HashMap::new() };
        graph.nodes().try_for_each(|node| own.add(node))?;
        own.rewriter.builder().set_origin(None);
        for write in graph.write_backs() {
            let target = own.rewriter.get(write.target)?;
            let value = own.bring(graph.node(write.value), Placements::default())?;
            own.rewriter.builder().write_back(target, value);
        }
        let outputs = self.outputs().map(|(id, wanted)| own.bring(graph.node(id), wanted)).collect::<Result<_>>()?;
        let mut interface = self.program.interface().clone();
        interface.rank = Some(rank as u32);
        Ok(Program::with_interface(std::mem::take(own.rewriter.builder()).finish(outputs), interface)?)
    }
}

impl Rank<'_> {
    fn add(&mut self, node: NodeView<'_>) -> Result<()> {
        let strategy = self.plan.strategy(node.id());
        let local = node.tensor().map(|whole| {
            TensorType::new(whole.dtype, self.mesh.local_shape(&whole.shape, strategy.result, self.rank))
                .with_grad(whole.requires_grad)
        });
        self.rewriter.builder().set_origin(node.origin.clone());
        let new = match (&node.kind, &local) {
            (NodeKind::Input, Some(local)) => self.rewriter.builder().input(&node.name, local.clone()),
            (NodeKind::Constant(weight), _) => {
                let tensor = self.slice_of(&weight.tensor, strategy.result)?;
                self.rewriter.builder().weight(&node.name, Weight::new(&weight.name, weight.kind, tensor))
            }
            (NodeKind::GetItem { tuple, index }, _) => {
                let tuple = self.rewriter.get(*tuple)?;
                self.rewriter.builder().get_item(tuple, *index)?
            }
            (NodeKind::Call(_), _) => {
                let operands = node
                    .inputs()
                    .zip(&strategy.operands)
                    .map(|(input, wanted)| self.bring(input, *wanted))
                    .collect::<Result<_>>()?;
                strategy::local_call(self.rewriter.builder(), node, strategy, operands, self.mesh, self.rank)?
            }
            _ => self.rewriter.keep(node)?,
        };
        // This also checks the inferred shape against the one that the placement promises.
        local
            .into_iter()
            .try_for_each(|local| self.rewriter.builder().refine(new, local.into()))
            .map_err(|error| error.at(node))?;
        self.rewriter.builder().rename(new, node.name.clone());
        self.rewriter.replace(node.id(), new);
        Ok(())
    }

    /// In storage of its own, so that a rank's file holds no more than its share.
    fn slice_of(&self, whole: &Tensor, placements: Placements) -> Result<Tensor> {
        let mut layout = whole.layout().clone();
        for axis in 0..layout.shape.len() {
            let part = self.mesh.part(layout.shape[axis], placements, axis, self.rank);
            layout.shape[axis] = part.len();
            layout.offset += part.start * layout.strides[axis];
        }
        Ok(match whole.storage().is_absent() {
            true => Tensor::new(whole.dtype(), Strided::contiguous(&layout.shape), Storage::absent())?,
            false if layout.numel() * whole.dtype().size() == whole.storage().size() => whole.with_layout(layout)?,
            false => Tensor::copy_of(whole.with_layout(layout)?.contiguous()?.as_ref()?)?,
        })
    }

    fn bring(&mut self, node: NodeView<'_>, wanted: Placements) -> Result<NodeId> {
        let unreachable = || Error::Impossible(format!("the plan cannot bring `{}` to its placement", node.name));
        let steps = redistribute::steps(self.plan.strategy(node.id()).result, wanted).ok_or_else(unreachable)?;
        let mut value = self.rewriter.get(node.id())?;
        for step in steps {
            value = match self.moved.get(&(node.id(), step.after())) {
                Some(known) => *known,
                None => self.step(value, node.tensor().ok_or_else(unreachable)?, step)?,
            };
            self.moved.insert((node.id(), step.after()), value);
        }
        Ok(value)
    }

    /// Collectives work on dim 0 and on equal parts, so other dims are moved there and uneven ones padded.
    fn step(&mut self, value: NodeId, whole: &TensorType, step: Redistribution) -> Result<NodeId> {
        let parts = self.mesh.dims()[step.dim];
        let index = self.mesh.coordinate(self.rank, step.dim);
        let builder = self.rewriter.builder();
        let [before, after] =
            [step.before, step.after()].map(|placements| self.mesh.local_shape(&whole.shape, placements, self.rank));
        let group = format!("mesh_dim_{}", step.dim);
        let (axis, gathers) = match (step.before.0[step.dim], step.to) {
            (Sharded(axis), _) => (usize::from(axis), true),
            (_, Sharded(axis)) => (usize::from(axis), false),
            _ => {
                return collective(
                    builder,
                    step,
                    value,
                    [("reduce_op", "sum".into()), ("group_name", (*group).into())],
                    before,
                );
            }
        };
        let size = if gathers { &after[axis] } else { &before[axis] }.typical() as usize;
        if !gathers && step.before.0[step.dim] != Partial {
            let own = stretch(size, parts, index);
            return Ok(builder.call("aten.slice.Tensor", args![value, axis, own.start, own.end])?);
        }
        let swap = |builder: &mut Builder, value| {
            if axis == 0 { Ok(value) } else { builder.call("aten.transpose.int", args![value, 0, axis]) }
        };
        let each = size.div_ceil(parts);
        let mut shape = before.clone();
        let mut value = swap(builder, value)?;
        let (given, taken) = if gathers { (each, each * parts) } else { (each * parts, each) };
        if before[axis] != given as i64 {
            let padding = [vec![Dim::from(0); 2 * shape.len() - 1], vec![Dim::from(given) - &before[axis]]].concat();
            value = builder.call("aten.constant_pad_nd", args![value, padding])?;
        }
        value = builder.call("aten.clone", args![value, "contiguous_format"])?;
        shape[axis] = taken.into();
        shape.swap(0, axis);
        let named = [("reduce_op", "sum".into()), ("group_size", parts.into()), ("group_name", (*group).into())];
        value = collective(builder, step, value, named.into_iter().skip(usize::from(gathers)), shape)?;
        if after[axis] != taken as i64 {
            value = builder.call("aten.slice.Tensor", args![value, 0, 0, &after[axis]])?;
        }
        Ok(swap(builder, value)?)
    }
}

fn collective(
    builder: &mut Builder,
    step: Redistribution,
    value: NodeId,
    named: impl IntoIterator<Item = (&'static str, depute_ir::Arg)>,
    shape: Vec<Dim>,
) -> Result<NodeId> {
    let operand =
        builder.node(value).tensor().ok_or_else(|| Error::Impossible("a collective takes a tensor".into()))?;
    let result = TensorType::new(operand.dtype, shape).with_grad(operand.requires_grad);
    let (names, args): (Vec<_>, _) = [("input", value.into())].into_iter().chain(named).unzip();
    let op = Op::opaque(&format!("_c10d_functional.{}.default", step.collective().unwrap_or_default()), names, None);
    let started = builder.call_as(&op, args, result.clone().into(), Vec::new());
    Ok(builder.call_as(
        &Op::opaque("_c10d_functional.wait_tensor.default", ["tensor"], None),
        args![started],
        result.into(),
        Vec::new(),
    ))
}
