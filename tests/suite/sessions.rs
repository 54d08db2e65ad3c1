use depute::ir::{DType, Delegate, Sizes, TensorMut, TensorRef};
use depute::runtime::{BackendError, Context, Executable, Loader, Prepared, Runtime};
use depute::{Backends, Program, Tensor};
use depute_tests::{case, every_export, lower, reloaded, run, session};

use crate::meter::alone;

fn ones(shape: &[usize]) -> Tensor {
    Tensor::from_values(DType::F32, shape, &vec![1.0; shape.iter().product()]).unwrap()
}

fn values(tensors: &[Tensor]) -> Vec<Vec<f64>> {
    tensors.iter().map(|tensor| tensor.to_vec().unwrap()).collect()
}

#[test]
fn a_refusal_names_the_input_the_dim_and_the_rule() {
    let long = Tensor::from_values(DType::I64, &[3, 8], &[0; 24]).unwrap();
    let refusals = [
        ("identity", vec![long], "input `args_0` has the dtype int64, but must be float32"),
        ("identity", vec![ones(&[24])], "input `args_0` has the shape [24], but must have 2 dims: [3, 8]"),
        ("identity", vec![ones(&[3, 9])], "dim 1 of input `args_0` is 9, but must be 8, the size it was exported with"),
        ("dynamic-batch", vec![ones(&[65, 8])], "dim 0 of input `args_0` is 65, but must be at most 64"),
        (
            "length-is-a-multiple-of-eight",
            vec![ones(&[12])],
            "dim 0 of input `args_0` is 12, but must be a multiple of 8",
        ),
        ("length-is-a-multiple-of-eight", vec![ones(&[8])], "the export requires args_0.size(0) >= 16"),
        ("related-sizes", vec![ones(&[3, 8]), ones(&[3, 8])], "dim 0 of input `args_1` is 3, but must be 4"),
    ];
    for (name, inputs, message) in refusals {
        for case in every_export(name) {
            let error =
                run(&mut session(&reloaded(&lower(&case.program(), &["cpu"]))), &inputs).unwrap_err().to_string();
            assert!(error.starts_with(message), "{}: {error}", case.name);
        }
    }
}

#[test]
fn state_belongs_to_a_session_and_can_be_reset() {
    let program = lower(&case("write-inside-no-grad").program(), &["cpu"]);
    let module = Backends::default().runtime().load(&program).unwrap();
    let mut first = module.session().unwrap();
    let mut second = module.session().unwrap();
    let total = |session: &mut _| values(&run(session, &[ones(&[3, 8])]).unwrap())[0][0];
    assert_eq!([total(&mut first), total(&mut first), total(&mut second)], [2.0, 4.0, 2.0]);
    first.reset().unwrap();
    assert_eq!(total(&mut first), 2.0);
}

#[test]
fn a_failed_call_leaves_state_as_it_was_even_when_a_cache_was_updated_in_place() {
    let case = case("cache-then-lookup");
    for targets in [&[][..], &["cpu"], &["cpu:except_op=aten.embedding"]] {
        let program = lower(&case.program(), targets);
        let mut session = session(&program);
        let calls = case.inputs(&program);
        run(&mut session, &calls[0]).unwrap();
        let state = |session: &mut depute::runtime::Session| {
            session.state().unwrap().into_iter().map(|(_, tensor)| tensor.to_vec::<f64>()).collect::<Vec<_>>()
        };
        let before = state(&mut session);
        let mut inputs = calls[1].clone();
        inputs[2] = Tensor::from_values(DType::I64, &[1], &[5]).unwrap();
        let error = run(&mut session, &inputs).unwrap_err().to_string();
        assert!(error.contains("index 5 is out of range") && error.contains("shapes.py:"), "{error}");
        assert_eq!(state(&mut session), before);
    }
}

#[test]
fn a_failed_call_is_undone_however_many_places_it_wrote() {
    for count in [3, 2000] {
        let positions: Vec<i64> = (0..count).map(|step| step * 2).collect();
        let positions = Tensor::from_values(DType::I64, &[positions.len()], &positions).unwrap();
        let mut builder = depute::ir::Builder::new();
        let cache = builder.constant("cache", ones(&[4096]));
        let places = builder.input("places", positions.tensor_type());
        let lookup = builder.input("lookup", depute::ir::TensorType::new(DType::I64, [1]));
        let news = builder.call("aten._to_copy", depute::ir::args![places, DType::F32]).unwrap();
        let updated = builder.call("aten.index_copy", depute::ir::args![cache, 0, places, news]).unwrap();
        let found = builder.call("aten.index_select", depute::ir::args![updated, 0, lookup]).unwrap();
        builder.write_back(cache, updated);
        let program = lower(&Program::new(builder.finish(vec![found])).unwrap(), &["cpu"]);
        assert_eq!(program.graph().delegates()[0].compiled.overwrites.len(), 1);

        let mut session = session(&program);
        let past_the_end = Tensor::from_values(DType::I64, &[1], &[4096]).unwrap();
        let error = run(&mut session, &[positions, past_the_end]).unwrap_err().to_string();
        assert!(error.contains("index 4096 is out of range"), "{error}");
        assert_eq!(session.state().unwrap()[0].1.to_vec::<f64>(), [1.0; 4096], "{count} places");
    }
}

/// A cache of 64 MB shows any copy of it in the memory that a call needs.
#[test]
fn a_decode_step_copies_no_cache() {
    alone(|meter| {
        for case in every_export("key-value-cache") {
            assert_eq!(
                lower(&case.program(), &["cpu"]).graph().delegates()[0].compiled.overwrites.len(),
                1,
                "{}",
                case.name
            );
        }
        let mut builder = depute::ir::Builder::new();
        let cache = builder.constant("cache", Tensor::filled(DType::F32, &[1 << 20, 16], |_| Ok(())).unwrap());
        let row = builder.input("row", ones(&[1, 16]).tensor_type());
        let position = builder.input("position", depute::ir::TensorType::new(DType::I64, [1]));
        let updated = builder.call("aten.index_copy", depute::ir::args![cache, 0, position, row]).unwrap();
        let total = builder.call("aten.sum", depute::ir::args![updated]).unwrap();
        builder.write_back(cache, updated);
        let mut session = session(&lower(&Program::new(builder.finish(vec![total])).unwrap(), &["cpu"]));
        let address = |session: &mut depute::runtime::Session| session.state().unwrap()[0].1.bytes.as_ptr();
        let before = address(&mut session);
        for step in 1..=3 {
            let inputs = [ones(&[1, 16]), Tensor::from_values(DType::I64, &[1], &[step]).unwrap()];
            let (outputs, allocated) = meter.counting(|| run(&mut session, &inputs).unwrap());
            assert_eq!(values(&outputs), [[16.0 * step as f64]]);
            assert!(allocated < 1 << 20 && address(&mut session) == before, "{allocated} bytes");
        }
    });
}

#[test]
fn a_written_input_is_reported_and_the_callers_memory_is_not_touched() {
    let program = lower(&case("input-written").program(), &["cpu"]);
    let mut session = session(&program);
    let input = Tensor::from_values(DType::F32, &[3, 8], &[-1.0; 24]).unwrap();
    let inputs = [input.as_ref().unwrap()];
    let written: Vec<_> = session
        .run(&inputs)
        .unwrap()
        .written_inputs()
        .map(|(position, value)| (position, value.to_vec::<f64>()))
        .collect();
    assert_eq!((written, input.to_vec::<f64>().unwrap()), (vec![(0, vec![0.0; 24])], vec![-1.0; 24]));
}

const UNKNOWN_OPS: &str = r#"
    %x = input : f32[2]
    %a = opaque "mine.scale.default"("x" = %x, "by" = 3.0) : f32[2]
        trace("File \"net.py\", line 7, in forward\n    y = scale(x)")
    %b = aten.neg.default(%a)
    %c = opaque "mine.shift.default"("x" = %b, "by" = 1.0) : f32[2]
    return (%c)"#;

#[test]
fn unknown_ops_are_listed_together_until_kernels_are_registered() {
    let program = reloaded(&lower(&UNKNOWN_OPS.parse().unwrap(), &["cpu"]));
    crate::snapshot("unknown-ops", Runtime::new().load(&program).err().unwrap());

    let with = |runtime: Runtime, op, apply: fn(f64, f64) -> f64| {
        runtime.with_kernel(op, move |args, inputs, outputs| {
            let by = args.float("by")?;
            (0..inputs[0].numel()).for_each(|at| outputs[0].set(at, apply(inputs[0].get(at), by)));
            Ok(())
        })
    };
    let runtime = with(
        with(Backends::default().runtime().clone(), "mine::scale", |x, by| x * by),
        "mine.shift.default",
        |x, by| x + by,
    );
    assert_eq!(
        values(&run(&mut runtime.load(&program).unwrap().session().unwrap(), &[ones(&[2])]).unwrap()),
        [[-2.0, -2.0]]
    );
}

/// Stands in for the CPU's loader, and panics at one stage. Its first run goes well.
#[derive(Clone, Copy)]
struct Panicking(&'static str, usize);

impl Loader for Panicking {
    fn name(&self) -> &str {
        "cpu"
    }

    fn load(&self, _: &Delegate) -> Result<Box<dyn Executable>, BackendError> {
        assert!(self.0 != "load", "no load");
        Ok(Box::new(*self))
    }
}

impl Executable for Panicking {
    fn prepare(&self, _: &Sizes, _: usize) -> Result<Box<dyn Prepared>, BackendError> {
        assert!(self.0 != "prepare", "no prepare");
        Ok(Box::new(*self))
    }
}

impl Prepared for Panicking {
    fn run(&mut self, _: &[TensorRef<'_>], _: &mut [TensorMut<'_>], _: Context<'_>) -> Result<(), BackendError> {
        self.1 += 1;
        assert!(self.1 != 2, "no run");
        Ok(())
    }
}

#[test]
fn a_backends_panic_names_its_delegate_and_leaves_the_session_usable() {
    let text = r#"%count = state buffer "count" [0.0] : f32[]  %x = input : f32[2]
        %next = aten.add.Tensor(%count, 1)  %y = aten.sin.default(%x)  write %count <- %next  return (%next, %y)"#;
    let program = lower(&text.parse().unwrap(), &["cpu:op=sin"]);
    let start = |stage| Runtime::new().with_backend(Panicking(stage, 0)).load(&program)?.session();
    let count = |session: &mut _| run(session, &[ones(&[2])]).map(|outputs| values(&outputs)[0][0]);
    let mut session = start("run").unwrap();
    assert_eq!(count(&mut session).unwrap(), 1.0);
    let errors = [start("load").map(|_| 0.0), count(&mut start("prepare").unwrap()), count(&mut session)];
    for (error, stage) in errors.into_iter().zip(["load", "prepare", "run"]) {
        let message = error.unwrap_err().to_string();
        assert!(
            ["lowered_module_0", "cpu", &format!("panicked: no {stage}")].iter().all(|part| message.contains(part)),
            "{message}"
        );
    }
    assert_eq!(count(&mut session).unwrap(), 2.0);
}

#[test]
fn threads_share_a_module() {
    let case = case("products-of-ragged-sizes");
    let program = lower(&case.program(), &["cpu"]);
    let module = Backends::default().runtime().load(&program).unwrap();
    let calls = case.inputs(&program);
    let answers = || {
        let mut session = module.session_with_threads(2).unwrap();
        calls.iter().map(|inputs| values(&run(&mut session, inputs).unwrap())).collect::<Vec<_>>()
    };
    let alone = answers();
    std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(answers)).into_iter().for_each(|thread| assert_eq!(thread.join().unwrap(), alone))
    });
}

#[test]
fn buffers_that_share_memory_are_refused_rather_than_misread() {
    let error = depute::load(depute_tests::fixture("overlapping-buffers.pt2")).unwrap_err().to_string();
    assert!(error.contains("writes to `row`, which shares memory with `whole`"), "{error}");
}
