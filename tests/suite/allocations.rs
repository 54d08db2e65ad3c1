use depute::Backends;
use depute::ir::{Buffer, DType, TensorRef};
use depute_tests::{cases, lower, session};

use crate::meter::alone;

#[test]
fn a_hundred_thousand_calls_with_changing_sizes_do_not_grow_memory() {
    alone(|meter| {
        let text = "size n [1, 64]  size m [1, 64]  %x = input : f32[n, m]  %t = aten.t.default(%x)
            %y = aten.mm.default(%x, %t)  %s = aten.sin.default(%y)  %z = aten.sum.default(%s)  return (%z)";
        let mut session = session(&lower(&text.parse().unwrap(), &["cpu:except_op=sum"]));
        let zeros = Buffer::zeroed(4096).unwrap();
        let mut held_after = |rounds: usize| {
            for call in 0..rounds * 1000 {
                let shape = [1 + call % 25, 1 + call / 25 % 40];
                let bytes = &zeros[..4 * shape[0] * shape[1]];
                session.run(&[TensorRef { dtype: DType::F32, shape: &shape, bytes }]).unwrap();
            }
            meter.held()
        };
        assert_eq!(held_after(1), held_after(100));
    });
}

#[test]
fn a_repeated_call_allocates_nothing() {
    alone(|meter| {
        for case in cases() {
            for targets in [&[][..], &["cpu"], &["cpu:except_op=aten.sin"]] {
                let program = lower(&case.program(), targets);
                let mut session = session(&program);
                let calls = case.inputs(&program);
                let inputs: Vec<_> = calls[0].iter().map(|input| input.as_ref().unwrap()).collect();
                let mut call = || meter.counting(|| session.run(&inputs).unwrap().iter().len()).1;
                call();
                assert_eq!(call(), 0, "{} with {targets:?}", case.name);
            }
        }
    });
}

/// Its values are large enough to be mapped, and its loops long enough to be shared among threads.
#[test]
fn a_repeated_large_call_allocates_nothing_on_any_thread() {
    alone(|meter| {
        let text = "%x = input : f32[4096, 128]  %w = input : f32[128, 128]  %y = aten.mm.default(%x, %w)
            %s = aten.sin.default(%y)  %z = aten._softmax.default(%s, 1, False)  return (%z)";
        let program = lower(&text.parse().unwrap(), &["cpu:except_op=sin"]);
        let mut session = Backends::default().runtime().load(&program).unwrap().session_with_threads(2).unwrap();
        let tensors = depute::verify::generated_inputs(&program).unwrap();
        let inputs: Vec<_> = tensors.iter().map(|input| input.as_ref().unwrap()).collect();
        let mut ten_calls = || meter.counting(|| (0..10).for_each(|_| drop(session.run(&inputs).unwrap().iter()))).1;
        assert!(ten_calls() >= 4 << 20);
        assert_eq!(ten_calls(), 0);
    });
}
