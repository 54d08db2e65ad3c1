//! Complex numbers, spectra, detection, linear algebra, recurrences and vmap, from `corpus/families.py`.

use depute::cpu::{CpuLoader, InstructionSet};
use depute::ir::DType;
use depute::runtime::Runtime;
use depute::{Program, Tensor};
use depute_tests::{families, lower, reloaded, run, session};

#[test]
fn undelegated() {
    assert!(families().len() > 40);
    families().iter().for_each(|case| case.check(&reloaded(&case.program())));
}

#[test]
fn whole_on_every_instruction_set() {
    for case in families() {
        let program = reloaded(&lower(&case.program(), &["cpu"]));
        for set in InstructionSet::available() {
            case.check_on(&Runtime::new().with_backend(CpuLoader::with_instructions(set)), 2, &program);
        }
    }
}

#[test]
fn cut_at_every_product() {
    for case in families() {
        case.check(&lower(&case.program(), &["cpu:except_op=aten.mul,aten.mm,aten.bmm"]));
    }
}

#[test]
fn a_matrix_that_cannot_be_factorized_gives_pytorchs_error() {
    let singular = Tensor::from_values(DType::F32, &[2, 2], &[1.0, 2.0, 2.0, 4.0]).unwrap();
    for (call, complaint) in [
        ("linalg_inv.default(%a)", "the input matrix is singular"),
        ("linalg_solve.default(%a, %a)", "the input matrix is singular"),
        ("linalg_cholesky.default(%a)", "not positive-definite, since its leading minor of order 2"),
    ] {
        let program: Program = format!("%a = input : f32[2, 2]  %b = aten.{call}  return (%b)").parse().unwrap();
        for program in [lower(&program, &["cpu"]), program] {
            let error = run(&mut session(&program), std::slice::from_ref(&singular)).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
