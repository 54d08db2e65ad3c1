//! Sharded programs, with a thread for each rank and collectives that go through channels.

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};

use depute::ir::{DType, Strided, TensorMut, TensorRef};
use depute::lower::{DeviceProfile, Link};
use depute::runtime::{BackendError, Runtime};
use depute::sharding::{Placed, Request, plan};
use depute::{Program, Tensor, verify};
use depute_tests::{assert_close, cases, run, session};

/// Arithmetic is so slow, and links so fast, that whatever can be sharded is.
fn eager_to_shard(mesh: &str) -> Request {
    let mut request = Request::new(mesh.parse().unwrap(), DeviceProfile::new("cpu", 1e-6, 1e-6, 1e-3));
    request.links.fill(Link { gbps: 1e3, latency_us: 1e-3 });
    request
}

fn coordinates(mesh: &[usize], rank: usize) -> Vec<usize> {
    (0..mesh.len()).map(|dim| rank / mesh[dim + 1..].iter().product::<usize>() % mesh[dim]).collect()
}

fn part(whole: &Tensor, placed: &Placed, mesh: &[usize], rank: usize) -> Tensor {
    let mut layout: Strided = whole.layout().clone();
    for ((placement, parts), index) in placed.placements.iter().zip(mesh).zip(coordinates(mesh, rank)) {
        if let Some(axis) = placement.strip_prefix('S').map(|axis| axis.parse::<usize>().unwrap()) {
            let each = layout.shape[axis].div_ceil(*parts);
            layout.offset += index * each * layout.strides[axis];
            layout.shape[axis] = each.min(layout.shape[axis] - index * each);
        }
    }
    whole.with_layout(layout).unwrap().contiguous().unwrap()
}

/// One rank's ends of the channels to and from every rank.
struct Ends {
    mesh: Vec<usize>,
    rank: usize,
    to: Vec<Sender<Vec<f64>>>,
    from: Mutex<Vec<Receiver<Vec<f64>>>>,
}

impl Ends {
    fn collective(
        &self,
        op: &str,
        group: &str,
        input: TensorRef<'_>,
        output: &mut TensorMut<'_>,
    ) -> Result<(), BackendError> {
        let dim: usize = group.trim_start_matches("mesh_dim_").parse()?;
        let own = coordinates(&self.mesh, self.rank);
        let is_peer = |rank: &usize| {
            coordinates(&self.mesh, *rank).iter().enumerate().all(|(other, index)| other == dim || *index == own[other])
        };
        let peers: Vec<usize> = (0..self.to.len()).filter(is_peer).collect();
        peers.iter().try_for_each(|peer| self.to[*peer].send(input.to_vec()))?;
        let parts = peers.iter().map(|peer| self.from.lock().unwrap()[*peer].recv()).collect::<Result<Vec<_>, _>>()?;
        let count = output.numel();
        let start = if op == "reduce_scatter_tensor" { own[dim] * output.numel() } else { 0 };
        let gathered = parts.concat();
        for at in 0..count {
            output.set(
                at,
                if op == "all_gather_into_tensor" {
                    gathered[at]
                } else {
                    parts.iter().map(|part| part[start + at]).sum()
                },
            );
        }
        Ok(())
    }

    fn runtime(self) -> Runtime {
        let ends = std::sync::Arc::new(self);
        let waiting = Runtime::new().with_kernel("_c10d_functional.wait_tensor", |_, inputs, outputs| {
            outputs[0].bytes.copy_from_slice(inputs[0].bytes);
            Ok(())
        });
        ["all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"].into_iter().fold(waiting, |runtime, op| {
            let ends = ends.clone();
            runtime.with_kernel(&format!("_c10d_functional.{op}"), move |args, inputs, outputs| {
                ends.collective(op, args.string("group_name").unwrap(), inputs[0], &mut outputs[0])
            })
        })
    }
}

/// Checks every rank's outputs for some calls, and says whether the plan has any collective.
fn check(name: &str, program: &Program, mesh: &str, calls: &[Vec<Tensor>], expected: &[Vec<Tensor>]) -> bool {
    let context = format!("{name} on {mesh}");
    let plan = plan(program, &eager_to_shard(mesh)).unwrap_or_else(|error| panic!("{context}: {error}"));
    let summary = plan.summary();
    let ranks = 0..mesh.parse::<depute::sharding::Mesh>().unwrap().ranks();
    let end = |rank| Ends { mesh: summary.mesh.clone(), rank, to: Vec::new(), from: Mutex::default() };
    let mut all: Vec<Ends> = ranks.clone().map(end).collect();
    for (sender, receiver) in ranks.clone().flat_map(|sender| ranks.clone().map(move |receiver| (sender, receiver))) {
        let (to, from) = channel();
        all[sender].to.push(to);
        all[receiver].from.get_mut().unwrap().push(from);
    }
    std::thread::scope(|scope| {
        for ends in all {
            let rank = ends.rank;
            let summary = &summary;
            let context = &context;
            let own = plan.program_of(rank).unwrap_or_else(|error| panic!("{context}: {error}"));
            scope.spawn(move || {
                let mut session = ends.runtime().load(&own).unwrap().session().unwrap();
                for (inputs, expected) in calls.iter().zip(expected) {
                    let parts: Vec<_> = inputs
                        .iter()
                        .zip(&summary.inputs)
                        .map(|(whole, placed)| part(whole, placed, &summary.mesh, rank))
                        .collect();
                    let outputs = run(&mut session, &parts).unwrap_or_else(|error| panic!("{context}: {error}"));
                    assert_eq!(outputs.len(), expected.len());
                    outputs
                        .iter()
                        .zip(expected)
                        .for_each(|(own, right)| assert_close(own.as_ref().unwrap(), right.as_ref().unwrap(), context));
                }
            });
        }
    });
    !summary.collectives.is_empty()
}

#[test]
fn every_case_gives_pytorchs_answers_on_every_rank() {
    let mut sharded = 0;
    for (case, mesh) in cases().iter().zip(["2", "3", "2x2", "2x3"].iter().cycle()) {
        let program = case.program();
        sharded += usize::from(check(&case.name, &program, mesh, &case.inputs(&program), &case.expected()));
    }
    assert!(sharded > cases().len() / 2, "{sharded}");
}

#[test]
fn each_op_gives_in_parts_what_it_gives_whole() {
    let mut sharded = 0;
    for (sample, mesh) in depute_conformance::samples().iter().zip(["2", "3", "2x2"].iter().cycle()) {
        // Partial sums in 16 bits are rounded more often than the whole is.
        if sample
            .graph()
            .nodes()
            .any(|node| node.tensor().is_some_and(|own| matches!(own.dtype, DType::F16 | DType::BF16)))
        {
            continue;
        }
        let inputs = verify::generated_inputs(sample).unwrap();
        if let Ok(whole) = run(&mut session(sample), &inputs) {
            sharded += usize::from(check(&sample.to_string(), sample, mesh, &[inputs], &[whole]));
        }
    }
    assert!(sharded > 500, "{sharded}");
}
