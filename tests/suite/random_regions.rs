//! Regions of random graphs, against brute force.

use depute::ir::{Builder, DType, NodeId, NodeKind, TensorType, args};
use depute::lower::{GraphView, Mode, PluginError, Tags, to_backends};
use depute::{Backend, Partitioner, Program};
use depute_conformance::Simulator;
use proptest::prelude::*;
use proptest::sample::Index;

#[derive(Clone, Debug)]
struct RandomCall {
    operands: [Index; 2],
    gives_tuple: bool,
    /// A backend's number, or a larger one for nobody.
    owner: usize,
    /// Zero for no group.
    group: usize,
}

/// Call `n` is named `n`. Also gives the calls that each call reads.
fn build(calls: &[RandomCall]) -> (Program, Vec<Vec<usize>>) {
    let mut builder = Builder::new();
    let mut values = vec![builder.input("x", TensorType::new(DType::F32, [2]))];
    let mut reads = Vec::new();
    for (number, call) in calls.iter().enumerate() {
        let [a, b] = call.operands.map(|pick| pick.index(values.len()));
        let node = if call.gives_tuple {
            builder.call("aten.sort", args![values[a]])
        } else {
            builder.call("aten.add.Tensor", args![values[a], values[b]])
        };
        let node = node.unwrap();
        builder.rename(node, number.to_string());
        reads.push([a, if call.gives_tuple { a } else { b }].iter().filter_map(|value| value.checked_sub(1)).collect());
        values.push(builder.elements(node).unwrap().as_slice()[0]);
    }
    (Program::new(builder.finish(values)).unwrap(), reads)
}

struct RandomOwner<'a>(usize, &'a [RandomCall], Simulator);

impl Partitioner for RandomOwner<'_> {
    fn backend(&self) -> &dyn Backend {
        &self.2
    }

    fn partition(&self, graph: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError> {
        let own = |group: usize| -> Vec<NodeId> {
            let is_own = |call: &RandomCall| (call.owner, call.group) == (self.0, group);
            graph
                .candidates()
                .filter(|node| is_own(&self.1[node.name.parse::<usize>().unwrap()]))
                .map(|node| node.id())
                .collect()
        };
        own(0).into_iter().for_each(|id| tags.claim(id));
        (1..3).for_each(|group| tags.claim_together(own(group)));
        Ok(())
    }
}

/// Whether the graph has no cycle once calls with the same label are one node.
fn is_acyclic(reads: &[Vec<usize>], labels: &[usize]) -> bool {
    let mut waiting: Vec<usize> = labels.to_vec();
    let is_ready = |label: usize, waiting: &[usize]| {
        (0..reads.len())
            .filter(|call| labels[*call] == label)
            .flat_map(|call| &reads[call])
            .all(|read| labels[*read] == label || !waiting.contains(&labels[*read]))
    };
    while let Some(ready) = waiting.iter().copied().find(|label| is_ready(*label, &waiting)) {
        waiting.retain(|label| *label != ready);
    }
    waiting.is_empty()
}

/// Tries every way to put the taken calls into one region, then two, and so on.
fn fewest_regions(calls: &[RandomCall], reads: &[Vec<usize>], taken: &[usize]) -> usize {
    let works = |count: usize, mut code: usize| {
        let mut labels: Vec<usize> = (count..count + calls.len()).collect();
        taken.iter().for_each(|call| (labels[*call], code) = (code % count, code / count));
        let together = taken.iter().all(|a| {
            taken.iter().all(|b| calls[*a].group == 0 || calls[*a].group != calls[*b].group || labels[*a] == labels[*b])
        });
        together && is_acyclic(reads, &labels)
    };
    (0..).find(|count: &usize| (0..count.pow(taken.len() as u32)).any(|code| works(*count, code))).unwrap()
}

fn calls(owners: usize, most: usize) -> impl Strategy<Value = Vec<RandomCall>> {
    let call = (any::<[Index; 2]>(), prop::bool::weighted(0.2), 0..=owners, 0..6usize);
    prop::collection::vec(
        call.prop_map(|(operands, gives_tuple, owner, group)| RandomCall {
            operands,
            gives_tuple,
            owner,
            group: group.saturating_sub(3),
        }),
        1..most,
    )
}

/// Checks what must hold for any number of backends, and gives each region's calls.
fn checked_regions(calls: &[RandomCall], owners: usize) -> Vec<Vec<usize>> {
    let (program, reads) = build(calls);
    let partitioners: Vec<RandomOwner<'_>> =
        (0..owners).map(|owner| RandomOwner(owner, calls, Simulator::new(&format!("sim{owner}")))).collect();
    let (lowered, reports) =
        to_backends(&program, &partitioners.iter().map(|owner| owner as _).collect::<Vec<_>>(), Mode::DRY_RUN).unwrap();
    let mut labels: Vec<usize> = (0..calls.len()).collect();
    let mut regions: Vec<Vec<usize>> = Vec::new();
    for (owner, report) in reports.iter().enumerate() {
        for region in &report.regions {
            let members: Vec<usize> = region.nodes.iter().map(|name| name.parse().unwrap()).collect();
            for member in &members {
                let is_mate = |other: &usize| {
                    calls[*member].group > 0
                        && (calls[*other].owner, calls[*other].group) == (owner, calls[*member].group)
                };
                assert!(
                    calls[*member].owner == owner
                        && (0..calls.len()).filter(is_mate).all(|mate| members.contains(&mate))
                );
                labels[*member] = members[0];
            }
            // Every sort has two getitems, which must have moved with it.
            let getitems = region.program.graph().nodes().filter(|node| matches!(node.kind, NodeKind::GetItem { .. }));
            assert_eq!(getitems.count(), 2 * members.iter().filter(|member| calls[**member].gives_tuple).count());
            regions.push(members);
        }
        assert_eq!(report.left.len() + regions.concat().len(), calls.len());
        for node in &report.left {
            let was_claimed = calls[node.name.parse::<usize>().unwrap()].owner == owner;
            assert!(
                node.reason.to_string().starts_with(if was_claimed { "would close a cycle" } else { "not selected" }),
                "{}",
                node.reason
            );
        }
    }
    assert!(is_acyclic(&reads, &labels) && lowered.graph().delegates().len() == regions.len());
    regions
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn three_backends_make_no_cycle_and_give_a_reason_for_every_node(calls in calls(3, 25)) {
        checked_regions(&calls, 3);
    }

    #[test]
    fn one_backend_gets_the_fewest_regions(calls in calls(1, 12)) {
        let regions = checked_regions(&calls, 1);
        prop_assert_eq!(regions.len(), fewest_regions(&calls, &build(&calls).1, &regions.concat()));
    }
}
