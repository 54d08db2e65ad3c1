//! Work and space grow no faster than the model. `benches/growth.py` times the same shapes.

use depute::ir::{Builder, DType, Functionalizer, Invocation, NodeId, TensorType, args, passes};
use depute::{Program, Tensor, verify};
use depute_tests::{assert_close, lower, reloaded, run, saved, session};

use crate::meter::alone;

const WIDTH: usize = 256;

/// Records in-place PyTorch code.
struct Tracer(Functionalizer);

impl Tracer {
    fn with_input(shape: &[usize]) -> (Tracer, NodeId) {
        let mut builder = Builder::new();
        let x = builder.input("x", TensorType::new(DType::F32, shape.iter().copied()));
        (Tracer(Functionalizer::new(builder)), x)
    }

    fn call(&mut self, target: &str, names: &[&str], args: Vec<depute::ir::Arg>) -> Vec<NodeId> {
        self.0.call(Invocation::new(target, names.iter().copied().zip(args).collect())).unwrap()
    }

    fn select(&mut self, x: NodeId, index: usize) -> NodeId {
        self.call("aten.select.int", &["self", "dim", "index"], args![x, 0, index])[0]
    }

    fn add_one(&mut self, x: NodeId) {
        self.call("aten.add_.Scalar", &["self", "other"], args![x, 1]);
    }

    fn finish(mut self, output: NodeId) -> Program {
        let value = self.0.read(output).unwrap();
        Program::new(self.0.finish(vec![value])).unwrap()
    }
}

fn chained_views(steps: usize) -> Program {
    let (mut tracer, x) = Tracer::with_input(&[16, 16]);
    let base = tracer.call("aten.sin.default", &["self"], args![x])[0];
    let mut total = base;
    let mut y = base;
    for _ in 0..steps {
        y = tracer.call("aten.t.default", &["self"], args![y])[0];
        tracer.add_one(y);
        total = tracer.call("aten.add.Tensor", &["self", "other"], args![total, base])[0];
    }
    tracer.finish(total)
}

fn unbound_rows(steps: usize) -> Program {
    let (mut tracer, x) = Tracer::with_input(&[steps, WIDTH]);
    let rows = tracer.call("aten.sin.default", &["self"], args![x])[0];
    for row in tracer.call("aten.unbind.int", &["self"], args![rows]) {
        tracer.add_one(row);
    }
    tracer.finish(rows)
}

/// `grid[0][i] += 1` for each row, starting from `x` or from zeros.
fn filled_grid(steps: usize, is_constant: bool) -> Program {
    let (mut tracer, x) = Tracer::with_input(&[2, steps, WIDTH]);
    let start = if is_constant { "aten.zeros_like.default" } else { "aten.sin.default" };
    let grid = tracer.call(start, &["self"], args![x])[0];
    for step in 0..steps {
        let plane = tracer.select(grid, 0);
        let row = tracer.select(plane, step);
        tracer.add_one(row);
    }
    tracer.finish(grid)
}

#[test]
fn reading_and_lowering_allocate_in_proportion_to_the_steps() {
    alone(|meter| {
        let shapes: [fn(usize) -> Program; 3] = [chained_views, unbound_rows, |steps| filled_grid(steps, true)];
        for (number, shape) in shapes.into_iter().enumerate() {
            let [few, many] = [40, 400].map(|steps| meter.counting(|| lower(&shape(steps), &["cpu"])).1);
            assert!(many < 15 * few, "shape {number}: {few} bytes grew to {many}");
        }
    });
}

#[test]
fn a_write_through_two_views_is_one_update_of_the_base() {
    let decomposed = passes::decompose(filled_grid(5, false).graph(), |_| false).unwrap();
    let merged = passes::merge_nested_updates(decomposed).unwrap();
    let updates: Vec<_> = merged.nodes().filter(|node| node.op().is_some_and(|op| op.is_update())).collect();
    assert_eq!(updates.len(), 5);
    assert!(updates.iter().all(|update| update.inputs().nth(1).unwrap().tensor().unwrap().numel() == WIDTH as i64));
}

/// A copy for each step would need a second and a third buffer of the whole size.
#[test]
fn a_tensor_is_filled_in_its_own_memory() {
    alone(|meter| {
        let (mut tracer, x) = Tracer::with_input(&[8, 20_000]);
        let rows = tracer.call("aten.sin.default", &["self"], args![x])[0];
        for step in 0..8 {
            let row = tracer.select(rows, step);
            tracer.add_one(row);
        }
        let program = tracer.finish(rows);
        let inputs = verify::generated_inputs(&program).unwrap();
        let whole = 8 * 20_000 * 4;
        for targets in [&[][..], &["cpu"]] {
            let mut session = session(&lower(&program, targets));
            let (_, bytes) = meter.counting(|| session.run(&[inputs[0].as_ref().unwrap()]).map(drop).unwrap());
            assert!((whole..2 * whole).contains(&bytes), "{targets:?} allocated {bytes}");
        }
    });
}

/// An embedding, a tanh, and the same table as a head and then transposed.
fn tied_model() -> (Program, usize) {
    let values: Vec<f64> = (0..512 * WIDTH).map(|at| (at % 251) as f64 / 2510.0 - 0.05).collect();
    let mut builder = Builder::new();
    let table = builder.constant("table", Tensor::from_values(DType::F32, &[512, WIDTH], &values).unwrap());
    let ids = builder.input("ids", TensorType::new(DType::I64, [3]));
    let rows = builder.call("aten.embedding", args![table, ids]).unwrap();
    let hidden = builder.call("aten.tanh", args![rows]).unwrap();
    let logits = builder.call("aten.linear", args![hidden, table]).unwrap();
    let bent = builder.call("aten.sin", args![logits]).unwrap();
    let back = builder.call("aten.matmul", args![bent, table]).unwrap();
    (Program::new(builder.finish(vec![logits, back])).unwrap(), values.len() * 4)
}

#[test]
fn a_weight_is_stored_once_wherever_the_model_is_cut() {
    let (program, weight_bytes) = tied_model();
    let inputs = verify::generated_inputs(&program).unwrap();
    let expected = run(&mut session(&program), &inputs).unwrap();
    let cuts: [&[&str]; 5] = [
        &["cpu"],
        &["cpu:except_op=aten.tanh"],
        &["cpu:except_op=aten.tanh,aten.sin"],
        &["cpu:op=aten.linear"],
        &["cpu:op=aten.embedding", "cpu:op=aten.matmul", "cpu"],
    ];
    for targets in cuts {
        let lowered = lower(&program, targets);
        assert!(saved(&lowered).len() * 100 <= weight_bytes * 105, "{targets:?}");
        for (output, expected) in run(&mut session(&reloaded(&lowered)), &inputs).unwrap().iter().zip(&expected) {
            assert_close(output.as_ref().unwrap(), expected.as_ref().unwrap(), &format!("{targets:?}"));
        }
    }
}
