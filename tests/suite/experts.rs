//! The products of a mixture of experts, on every instruction set, against the reference kernels.

use depute::ir::{Builder, DType, NodeId, args};
use depute::{Program, Tensor};
use depute_tests::layers::{checked_runs, floats, on_every_cpu};
use depute_tests::{lower, run, session};
use fastrand::Rng;

const EXPERTS: usize = 4;
const DEPTH: usize = 67;
const COLUMNS: usize = 150;

fn longs(values: &[i64]) -> Tensor {
    Tensor::from_values(DType::I64, &[values.len()], values).unwrap()
}

fn grouped(dtype: DType, rows: usize, ends: &[i64]) -> (Builder, NodeId, Vec<Tensor>) {
    let mut random = Rng::with_seed(1);
    let inputs = vec![floats(&mut random, dtype, &[rows, DEPTH]), longs(ends)];
    let mut builder = Builder::new();
    let [rows, ends] = [0, 1].map(|at| builder.input("x", inputs[at].tensor_type()));
    let weights = builder.constant("w", floats(&mut random, dtype, &[EXPERTS, COLUMNS, DEPTH]));
    let matrices = builder.call("aten.permute", args![weights, [0, 2, 1]]).unwrap();
    let output = builder.call("aten._grouped_mm", args![rows, matrices, ends]).unwrap();
    (builder, output, inputs)
}

#[test]
fn groups_may_be_empty_or_long_and_may_leave_rows_over() {
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        for (rows, ends) in [(2, [0, 1, 1, 2]), (230, [3, 3, 220, 225]), (3, [0; 4])] {
            let (builder, output, inputs) = grouped(dtype, rows, &ends);
            assert!(checked_runs(builder, vec![output], &inputs).iter().all(|run| run.count("grouped_matmul") > 0));
        }
    }
}

#[test]
fn experts_can_be_rounded_to_integers() {
    let (builder, output, inputs) = grouped(DType::F32, 9, &[1, 1, 4, 9]);
    let program = Program::new(builder.finish(vec![output])).unwrap();
    let expected = run(&mut session(&program), &inputs).unwrap()[0].to_vec::<f64>().unwrap();
    for (format, most_noise) in [("int8", 1e-4), ("int4", 2e-2)] {
        for run in on_every_cpu(&program, &format!("cpu:option=weights={format}"), &inputs) {
            let actual = run.outputs[0].to_vec::<f64>().unwrap();
            let noise: f64 = actual.iter().zip(&expected).map(|(actual, expected)| (actual - expected).powi(2)).sum();
            let share = noise / expected.iter().map(|value| value * value).sum::<f64>();
            assert!(share < most_noise && run.count("compact_grouped_matmul") > 0, "{}: {share}", run.context);
        }
    }
}

#[test]
fn ends_that_go_back_or_past_the_rows_are_an_error() {
    for ends in [[2, 1, 3, 3], [0, 0, 0, 4], [-1, 0, 0, 3]] {
        let (builder, output, inputs) = grouped(DType::F32, 3, &ends);
        let program = Program::new(builder.finish(vec![output])).unwrap();
        for targets in [&[][..], &["cpu"]] {
            let error = run(&mut session(&lower(&program, targets)), &inputs).unwrap_err().to_string();
            assert!(error.contains("a group cannot end at"), "{error}");
        }
    }
}

fn gathered(weights_first: bool, ids: &[i64]) -> (Builder, NodeId, Vec<Tensor>) {
    let mut random = Rng::with_seed(1);
    let (row, matrix) = if weights_first { ([DEPTH, 1], [COLUMNS, DEPTH]) } else { ([1, DEPTH], [DEPTH, COLUMNS]) };
    let inputs = vec![floats(&mut random, DType::F32, &[ids.len(), row[0], row[1]]), longs(ids)];
    let mut builder = Builder::new();
    let [rows, ids] = [0, 1].map(|at| builder.input("x", inputs[at].tensor_type()));
    let weights = builder.constant("w", floats(&mut random, DType::F32, &[EXPERTS, matrix[0], matrix[1]]));
    let chosen = builder.call("aten.index.Tensor", args![weights, [ids]]).unwrap();
    let output = builder.call("aten.bmm", if weights_first { args![chosen, rows] } else { args![rows, chosen] });
    (builder, output.unwrap(), inputs)
}

#[test]
fn a_weight_that_is_gathered_for_each_row_is_read_where_it_lies() {
    for weights_first in [true, false] {
        let (builder, output, inputs) = gathered(weights_first, &[3, 0, -1, 0, 2]);
        assert!(checked_runs(builder, vec![output], &inputs).iter().all(|run| run.count("grouped_matmul") > 0));

        let (builder, output, inputs) = gathered(weights_first, &[4]);
        let program = lower(&Program::new(builder.finish(vec![output])).unwrap(), &["cpu"]);
        assert!(run(&mut session(&program), &inputs).unwrap_err().to_string().contains("index 4 is out of range"));
    }
}
