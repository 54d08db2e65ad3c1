//! The CPU's kernels for dtypes other than f32 against the reference kernels, which PyTorch's samples hold to account.
//! The sizes are ragged and long enough for every loop's body and tail.

use depute::cpu::{CpuLoader, InstructionSet};
use depute::ir::DType;
use depute::runtime::Runtime;
use depute::{Program, Tensor};
use depute_tests::{assert_close, lower, run, session};

const SHAPE: [usize; 2] = [37, 133];
const INTEGERS: [DType; 5] = [DType::I64, DType::I32, DType::I16, DType::I8, DType::U8];

/// Of both signs, and never zero. Small floats keep every function of them well conditioned.
fn operand(dtype: DType, seed: u64) -> Tensor {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut draw = || match dtype {
        DType::Bool => f64::from(random.bool()),
        DType::U8 => f64::from(random.u8(1..)),
        _ if dtype.is_float() => random.f64() * 1.9 - 0.95,
        _ => f64::from(random.i8(1..) * if random.bool() { 1 } else { -1 }),
    };
    let values: Vec<f64> = (0..SHAPE[0] * SHAPE[1]).map(|_| draw()).collect();
    Tensor::from_values(dtype, &SHAPE, &values).unwrap()
}

fn check(dtypes: &[DType], calls: &[&str]) {
    for (dtype, call) in dtypes.iter().flat_map(|dtype| calls.iter().map(move |call| (*dtype, call))) {
        let text = format!(
            "%a = input : {dtype}{SHAPE:?}  %b = input : {dtype}{SHAPE:?}
             %row = aten.select.int(%b, 0, 3)  %column = aten.slice.Tensor(%b, 1, 2, 3)
             %turned = aten.t.default(%b)  %mask = aten.gt.Tensor(%a, %b)
             %result = aten.{call}  return (%result)"
        );
        let program: Program = text.parse().unwrap_or_else(|error| panic!("{call} of {dtype}: {error}"));
        let inputs = [operand(dtype, 1), operand(dtype, 2)];
        let expected = run(&mut session(&program), &inputs).unwrap();
        let lowered = lower(&program, &["cpu"]);
        for set in InstructionSet::available() {
            let module = Runtime::new().with_backend(CpuLoader::with_instructions(set)).load(&lowered).unwrap();
            let actual = run(&mut module.session_with_threads(2).unwrap(), &inputs).unwrap();
            let context = format!("{call} of {dtype} on {}", set.name());
            assert_close(actual[0].as_ref().unwrap(), expected[0].as_ref().unwrap(), &context);
        }
    }
}

#[test]
fn arithmetic_on_integers_and_doubles() {
    let calls = [
        "add.Tensor(%a, %b, 3)",
        "sub.Tensor(%a, %row)",
        "mul.Tensor(%column, %a)",
        "maximum.default(%a, %b)",
        "le.Tensor(%a, %column)",
        "floor_divide.default(%a, %b)",
        "remainder.Tensor(%a, %b)",
        "remainder.Scalar(%a, 7)",
        "fmod.Scalar(%a, 3)",
        "div.Tensor(%a, %b)",
        "div.Scalar_mode(%a, 5, \"floor\")",
        "abs.default(%a)",
        "neg.default(%turned)",
        "sign.default(%a)",
        "pow.Tensor_Scalar(%a, 3)",
        "clamp.default(%a, 2, 50)",
        "where.self(%mask, %a, %row)",
    ];
    check(&INTEGERS, &calls);
    check(&[DType::F64], &calls);
}

#[test]
fn bits_and_truth_values() {
    let calls = ["bitwise_and.Tensor(%a, %b)", "bitwise_xor.Tensor(%a, %row)", "bitwise_not.default(%a)"];
    check(&[DType::Bool, DType::I64, DType::U8], &calls);
    check(&[DType::Bool, DType::I32], &["logical_or.default(%a, %column)", "eq.Tensor(%a, %b)", "any.dim(%mask, 0)"]);
    check(&INTEGERS, &["bitwise_left_shift.Tensor_Scalar(%a, 3)", "bitwise_right_shift.Tensor_Scalar(%a, 2)"]);
}

#[test]
fn functions_of_floats() {
    let names = "exp expm1 log log1p sin cos tan tanh sinh cosh asin acos atan asinh atanh erfc erfinv lgamma sigmoid";
    let calls: Vec<String> = names.split(' ').map(|name| format!("{name}.default(%a)")).collect();
    let mut calls: Vec<&str> = calls.iter().map(String::as_str).collect();
    calls.extend(["atan2.default(%a, %b)", "hypot.default(%a, %row)", "pow.Tensor_Tensor(%a, %b)"]);
    calls.extend(["fmod.Tensor(%a, %b)", "remainder.Tensor(%a, %b)", "copysign.Tensor(%a, %b)"]);
    check(&[DType::F32, DType::F64], &calls);
}

#[test]
fn reductions_and_products() {
    let reductions = [
        "sum.dim_IntList(%a, [0])",
        "sum.dim_IntList(%a, [1])",
        "amax.default(%a, [1])",
        "amin.default(%a, [0])",
        "argmax.default(%a, 0)",
        "argmin.default(%a, 1)",
        "argmax.default(%a)",
    ];
    check(&[DType::F32, DType::F64, DType::I64, DType::I8], &reductions);
    check(&[DType::F64, DType::I64, DType::I32], &["mm.default(%a, %turned)", "mv.default(%a, %row)"]);
}
