//! Random programs with views, writes and state give the same results uncut, cut at random, and run eagerly.

use depute::ir::{Arg, Builder, DType, Functionalizer, Invocation, NodeId, args};
use depute::{Program, Tensor, to_backend};
use depute_tests::{reloaded, run, session};
use proptest::prelude::*;
use proptest::sample::Index;

use crate::delegation::tagging;

const SIDE: usize = 4;
/// Two buffers, then two inputs.
const LEAVES: usize = 4;

/// A matrix as eager PyTorch has it: the cells of memory that it views. Values are small integers, so all is exact.
type Cells = Vec<Vec<usize>>;

/// Runs a program eagerly and traces it at the same time.
struct Eager {
    memory: Vec<f64>,
    variables: Vec<(Cells, NodeId)>,
    tracer: Functionalizer,
}

fn matrix(values: &[f64]) -> Tensor {
    Tensor::from_values(DType::F32, &[SIDE, SIDE], values).unwrap()
}

impl Eager {
    fn new(leaves: &[f64]) -> Eager {
        let mut builder = Builder::new();
        let variables = leaves.chunks(SIDE * SIDE).enumerate().map(|(leaf, values)| {
            let name = format!("leaf_{leaf}");
            let tensor = matrix(values);
            let cells =
                (0..SIDE).map(|row| (0..SIDE).map(|column| (leaf * SIDE + row) * SIDE + column).collect()).collect();
            (cells, if leaf < 2 { builder.constant(&name, tensor) } else { builder.input(&name, tensor.tensor_type()) })
        });
        Eager { memory: leaves.to_vec(), variables: variables.collect(), tracer: Functionalizer::new(builder) }
    }

    fn read(&self, cells: &Cells) -> Vec<f64> {
        cells.concat().into_iter().map(|cell| self.memory[cell]).collect()
    }

    fn trace(&mut self, cells: Cells, target: &str, names: &[&str], args: Vec<Arg>) {
        let results = self.tracer.call(Invocation::new(target, names.iter().copied().zip(args).collect())).unwrap();
        self.variables.push((cells, results[results.len() - 1]));
    }

    fn fresh(&mut self, like: &Cells, values: Vec<f64>) -> Cells {
        let cells: Vec<usize> = (self.memory.len()..).take(values.len()).collect();
        self.memory.extend(values);
        cells.chunks(like[0].len()).map(<[usize]>::to_vec).collect()
    }

    fn step(&mut self, (operation, first, second): (u8, Index, Index)) {
        let (cells, x) = first.get(&self.variables).clone();
        let alike =
            self.variables.iter().filter(|(other, _)| (other.len(), other[0].len()) == (cells.len(), cells[0].len()));
        let (other, y) = (*second.get(&alike.collect::<Vec<_>>())).clone();
        let own = self.read(&cells);
        let others = self.read(&other);
        let zipped =
            |apply: fn(f64, f64) -> f64| own.iter().zip(&others).map(|(a, b)| apply(*a, *b)).collect::<Vec<_>>();
        let (target, names, args, values): (_, &[&str], _, _) = match operation {
            0 => {
                let turned = (0..cells[0].len()).map(|column| cells.iter().map(|row| row[column]).collect()).collect();
                return self.trace(turned, "aten.t.default", &["self"], args![x]);
            }
            1 => {
                let start = second.index(cells.len());
                let rows = cells[start..].iter().step_by(2).cloned().collect();
                return self.trace(rows, "aten.slice.Tensor", &["self", "start", "step"], args![x, start, 2]);
            }
            2 => {
                let right = cells.iter().map(|row| row[(row.len() - 1) / 2 * 2..].to_vec()).collect();
                return self.trace(right, "aten.split.Tensor", &["self", "split_size", "dim"], args![x, 2, 1]);
            }
            3 => ("aten.add.Tensor", &["self", "other"], args![x, y], zipped(|a, b| a + b)),
            4 => ("aten.maximum.default", &["self", "other"], args![x, y], zipped(f64::max)),
            5 => ("aten.clone.default", &["self"], args![x], own.clone()),
            6 => ("aten.sub_.Tensor", &["self", "other"], args![x, y], zipped(|a, b| a - b)),
            7 => ("aten.copy_.default", &["self", "src"], args![x, y], others.clone()),
            8 => ("aten.relu_.default", &["self"], args![x], zipped(|a, _| a.max(0.0))),
            _ => ("aten.add_.Scalar", &["self", "other"], args![x, 1], zipped(|a, _| a + 1.0)),
        };
        let cells = if target.contains("_.") { cells } else { self.fresh(&cells, values.clone()) };
        cells.concat().into_iter().zip(values).for_each(|(cell, value)| self.memory[cell] = value);
        self.trace(cells, target, names, args);
    }

    /// The program, its outputs, and the leaves as the call has left them.
    fn finish(mut self, outputs: &[Index]) -> (Program, Vec<Vec<f64>>, Vec<f64>) {
        let chosen: Vec<(Cells, NodeId)> = outputs.iter().map(|pick| pick.get(&self.variables).clone()).collect();
        let values = chosen.iter().map(|(cells, _)| self.read(cells)).collect();
        let nodes = chosen.iter().map(|(_, variable)| self.tracer.read(*variable).unwrap()).collect();
        (Program::new(self.tracer.finish(nodes)).unwrap(), values, self.memory[..LEAVES * SIDE * SIDE].to_vec())
    }
}

/// Claims each candidate singly, in one of two groups, alone or not at all.
fn cut(program: &Program, choices: &[u8]) -> Program {
    let partitioner = tagging(|graph, tags| {
        let with = |wanted| {
            graph
                .candidates()
                .zip(choices.iter().cycle())
                .filter(move |(_, choice)| **choice == wanted)
                .map(|(node, _)| node.id())
        };
        (0..4).flat_map(with).for_each(|id| tags.claim(id));
        with(4).for_each(|id| tags.claim_alone([id]));
        [5, 6].into_iter().for_each(|group| tags.claim_together(with(group)));
    });
    to_backend(program, &partitioner).unwrap().program
}

proptest! {
    #![proptest_config(crate::seeded(1000))]

    #[test]
    fn cutting_changes_nothing(
        mut leaves in prop::collection::vec((-4..5).prop_map(f64::from), LEAVES * SIDE * SIDE),
        steps in prop::collection::vec((0..10u8, any::<Index>(), any::<Index>()), 1..24),
        outputs in prop::collection::vec(any::<Index>(), 1..5),
        cuts in prop::collection::vec(prop::collection::vec(0..10u8, 1..20), 1..4),
    ) {
        let mut sessions = Vec::new();
        for _call in 0..3 {
            let inputs: Vec<Tensor> = leaves.chunks(SIDE * SIDE).skip(2).map(matrix).collect();
            let mut eager = Eager::new(&leaves);
            steps.iter().for_each(|step| eager.step(*step));
            let (program, expected, after) = eager.finish(&outputs);
            if sessions.is_empty() {
                let pieces = cuts.iter().fold(program.clone(), |program, choices| reloaded(&cut(&program, choices)));
                sessions = vec![session(&program), session(&pieces), session(&cut(&program, &[0]))];
            }
            for session in &mut sessions {
                let outputs = run(session, &inputs).unwrap();
                let values: Vec<_> = outputs.iter().map(|output| output.to_vec::<f64>().unwrap()).collect();
                prop_assert_eq!(&values, &expected, "{}", program);
            }
            leaves = after;
        }
    }
}
