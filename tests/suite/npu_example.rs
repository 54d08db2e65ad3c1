//! The NPU example on PyTorch's answers.

use depute::lower::Mode;
use depute::verify;
use depute_tests::{quantized, quantized_case, reloaded};

use crate::plugins::route;

#[test]
fn it_gives_pytorchs_answers_for_what_it_takes_of_every_quantized_case() {
    let backends = depute_npu::backends();
    let mut taken = Vec::new();
    for case in quantized() {
        let (program, reports) = route(&case.program(), &backends, &["npu", "cpu"], Mode::default()).unwrap();
        case.check_on(backends.runtime(), 1, &reloaded(&program));
        taken.extend((!reports[0].regions.is_empty()).then_some(&*case.name));
    }
    for name in ["tiny-conv", "tiny-conv-odd", "tiny-depthwise", "tiny-linear", "tiny-add", "tiny-pools"] {
        assert!(taken.contains(&name), "{name} is not among {taken:?}");
    }
}

#[test]
fn verify_names_a_faulty_layer_and_a_profile_names_every_layers_line() {
    let backends = depute_npu::backends();
    let case = quantized_case("tiny-conv");
    let inputs = case.inputs(&case.program()).remove(0);
    let inputs = [inputs[0].as_ref().unwrap()];
    let (planned, reports) = route(&case.program(), &backends, &["npu:option=fault=conv2d_1"], Mode::DRY_RUN).unwrap();
    let mismatch = verify::delegates(&planned, &reports, &backends, &inputs).unwrap().remove(0).mismatch.unwrap();
    assert!(
        mismatch.starts_with("node `conv2d_1` (aten.conv2d.default) at ") && mismatch.contains(".py:"),
        "{mismatch}"
    );

    let (program, _) = route(&case.program(), &backends, &["npu"], Mode::default()).unwrap();
    let mut session = backends.runtime().load(&program).unwrap().session().unwrap();
    session.start_profile();
    session.run(&inputs).unwrap();
    let events = session.finish_profile();
    let inner: Vec<_> = events.iter().filter(|event| event.is_inner).collect();
    assert!(inner.len() >= 2 && inner.iter().all(|event| event.name == "aten.conv2d.default"), "{inner:?}");
    assert!(inner.iter().all(|event| event.origin.as_ref().unwrap().source_line().is_some()));
}
