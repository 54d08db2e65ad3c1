//! The kit on the NPU, as it is and with a fault planted.

use depute_conformance::check;
use depute_npu::backends;

#[test]
fn what_it_claims_is_right() {
    let outcome = check(&backends(), "npu");
    outcome.assert_passed();
    for kind in
        ["static linear", "depthwise convolution", "strided stem and its pool", "bottleneck block", "classifier"]
    {
        assert!(outcome.quantized.contains(kind), "{outcome}");
    }
}

#[test]
fn the_kit_finds_a_fault_in_the_second_layer_of_a_block() {
    let failures = check(&backends(), "npu:option=fault=conv2d_1").failures;
    assert!(
        !failures.is_empty() && failures.iter().all(|failure| failure.starts_with("node `conv2d_1`")),
        "{failures:?}"
    );
}
