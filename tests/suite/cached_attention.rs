//! Attention over a partly filled cache, on every instruction set, against the reference kernels.

use depute::ir::{Builder, DType, NodeId, args};
use depute::{Program, Tensor};
use depute_tests::layers::{checked_runs, floats, on_every_cpu};
use fastrand::Rng;

const CAPACITY: usize = 300;

struct Step {
    dtype: DType,
    /// Those of the queries, and those of the cache.
    heads: [usize; 2],
    depth: usize,
    /// One for each query.
    positions: Vec<i64>,
    comparison: &'static str,
}

impl Step {
    fn at(positions: &[i64]) -> Step {
        Step { dtype: DType::F32, heads: [6, 2], depth: 16, positions: positions.to_vec(), comparison: "le" }
    }

    /// The graph with its output, and the query, the keys, the values and the positions.
    fn build(&self) -> (Builder, NodeId, Vec<Tensor>) {
        let mut random = Rng::with_seed(1);
        let count = self.positions.len();
        let cache = [1, self.heads[1], CAPACITY, self.depth];
        let inputs = vec![
            floats(&mut random, self.dtype, &[1, self.heads[0], count, self.depth]),
            floats(&mut random, self.dtype, &cache),
            floats(&mut random, self.dtype, &cache),
            Tensor::from_values(DType::I64, &[count, 1], &self.positions).unwrap(),
        ];
        let mut builder = Builder::new();
        let [query, keys, values, positions] = [0, 1, 2, 3].map(|at| builder.input("x", inputs[at].tensor_type()));
        let numbers = builder.call("aten.arange", args![CAPACITY]).unwrap();
        let sides =
            if self.comparison.starts_with('l') { args![numbers, positions] } else { args![positions, numbers] };
        let mask = builder.call(&format!("aten.{}.Tensor", self.comparison), sides).unwrap();
        let arguments = args![query, keys, values, mask, 0.0, false, None::<f64>, true];
        let output = builder.call("aten.scaled_dot_product_attention", arguments).unwrap();
        (builder, output, inputs)
    }

    fn check(&self) {
        let (builder, output, inputs) = self.build();
        for run in checked_runs(builder, vec![output], &inputs) {
            assert!(run.count("prefix_attention") > 0, "{}: {:?}", run.context, run.kernels);
        }
    }
}

#[test]
fn a_step_is_right_at_the_edges_of_chunks_and_of_the_cache() {
    for positions in [&[0][..], &[126], &[127, 128], &[256, 3, -1], &[299], &[i64::MAX], &[i64::MIN]] {
        Step::at(positions).check();
    }
}

#[test]
fn steps_and_prompts_are_right_for_every_dtype_grouping_and_depth() {
    let prompt: Vec<i64> = (100..153).collect();
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for (heads, depth) in [([2, 2], 80), ([8, 1], 32), ([5, 1], 16), ([4, 2], 12)] {
            Step { dtype, heads, depth, ..Step::at(&[140]) }.check();
            Step { dtype, heads, depth, ..Step::at(&prompt) }.check();
        }
    }
}

#[test]
fn every_spelling_of_the_comparison_needs_no_mask() {
    for comparison in ["lt", "ge", "gt"] {
        Step { comparison, ..Step::at(&[0, 129]) }.check();
    }
}

#[test]
fn the_unfilled_part_of_a_cache_is_not_read() {
    for positions in [vec![130], (100..=130).collect()] {
        let (builder, output, mut inputs) = Step { heads: [3, 1], ..Step::at(&positions) }.build();
        let program = Program::new(builder.finish(vec![output])).unwrap();
        let clean = on_every_cpu(&program, "cpu", &inputs);
        for cache in &mut inputs[1..3] {
            let mut values = cache.to_vec::<f64>().unwrap();
            values[131 * 16..].fill(f64::NAN);
            *cache = Tensor::from_values(DType::F32, cache.shape(), &values).unwrap();
        }
        for (poisoned, clean) in on_every_cpu(&program, "cpu", &inputs).iter().zip(clean) {
            assert_eq!(poisoned.outputs[0].to_vec::<f64>().unwrap(), clean.outputs[0].to_vec::<f64>().unwrap());
        }
    }
}
