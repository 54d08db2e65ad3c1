//! The stream of random ops. `python/test_random.py` compares their distributions with PyTorch's.

use depute::ir::DType;
use depute::runtime::Session;
use depute::{Program, Tensor};
use depute_tests::{lower, reloaded, run, session};

/// Two draws that a pass might merge, from a constant that it might fold, and then an index that may fail.
const PROGRAM: &str = r#"%index = input : i64[1]
    %zeros = aten.zeros.default([64])
    %first = opaque "aten.rand_like.default"("self" = %zeros) : f32[64]
    %second = opaque "aten.rand_like.default"("self" = %zeros) : f32[64]
    %gap = aten.sub.Tensor(%first, %second)
    %picked = aten.index_select.default(%gap, 0, %index)
    return (%gap, %picked)"#;

fn program() -> Program {
    reloaded(&lower(&PROGRAM.parse().unwrap(), &["cpu"]))
}

fn draw(session: &mut Session, index: i64) -> Option<Vec<f32>> {
    let index = Tensor::from_values(DType::I64, &[1], &[index]).unwrap();
    let outputs = run(session, &[index]).ok()?;
    Some(outputs[0].as_ref().unwrap().as_slice().to_vec())
}

#[test]
fn draws_are_neither_merged_nor_folded() {
    let mut session = session(&program());
    let first = draw(&mut session, 0).unwrap();
    assert!(first.iter().all(|gap| *gap != 0.0));
    assert_ne!(first, draw(&mut session, 0).unwrap());
}

#[test]
fn a_seed_decides_the_stream_however_the_program_is_lowered() {
    let seeded = |program: &Program, seed| {
        let mut session = session(program);
        session.set_seed(seed);
        draw(&mut session, 0).unwrap()
    };
    assert_eq!(seeded(&program(), 7), seeded(&PROGRAM.parse().unwrap(), 7));
    assert_ne!(seeded(&program(), 7), seeded(&program(), 8));
    assert_eq!(seeded(&program(), 0), draw(&mut session(&program()), 0).unwrap());
}

#[test]
fn a_failed_call_takes_nothing_from_the_stream() {
    let mut failed_once = session(&program());
    assert_eq!(draw(&mut failed_once, 64), None);
    assert_eq!(draw(&mut failed_once, 0), draw(&mut session(&program()), 0));
}
