//! `auto` against taking all that is supported, on a simulated accelerator whose transfers take real time:
//! `cargo bench --bench placement`.

use depute::ir::{Builder, DType, TensorType, args};
use depute::lower::{DeviceProfile, Link, Mode, to_backends};
use depute::{Backends, Program, Target, Tensor, verify};
use depute_conformance::Simulator;
use divan::Bencher;

/// The accelerator has `relu` and lacks `sin`, and the two take turns.
#[divan::bench(args = ["auto:backend=sim", "sim cpu"], max_time = 1)]
fn alternating_ops(bencher: Bencher<'_, '_>, targets: &str) {
    let mut builder = Builder::new();
    let x = builder.input("x", TensorType::new(DType::F32, [8, 64]));
    let result = ["aten.relu", "aten.sin"].repeat(20).into_iter().fold(x, |x, op| builder.call(op, args![x]).unwrap());
    let program = Program::new(builder.finish(vec![result])).unwrap();

    let mut profile = DeviceProfile::new("sim", 2000.0, 500.0, 0.0);
    profile.host_link = Some(Link { gbps: 10.0, latency_us: 10.0 });
    let simulator = Simulator::new("sim").supporting(&["aten.relu"]).with_profile(profile);
    let backends = Backends::default().with(simulator.clone(), simulator);
    let partitioners: Vec<_> =
        targets.split(' ').flat_map(|text| Target::parse(text).unwrap().partitioners(&backends).unwrap()).collect();
    let (lowered, _) =
        to_backends(&program, &partitioners.iter().map(|boxed| &**boxed).collect::<Vec<_>>(), Mode::default()).unwrap();
    let mut session = backends.runtime().load(&lowered).unwrap().session().unwrap();
    let inputs = verify::generated_inputs(&program).unwrap();
    let inputs: Vec<_> = inputs.iter().map(Tensor::as_ref).collect::<Result<_, _>>().unwrap();
    bencher.bench_local(|| session.run(&inputs).map(drop).unwrap());
}

fn main() {
    divan::main();
}
