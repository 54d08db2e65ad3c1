//! The two tests that every plugin should have.

use depute_example::{Toy, backends};

#[test]
fn what_it_claims_is_right() {
    depute_conformance::check(&backends(), "toy").assert_passed();
}

#[test]
fn it_takes_runs_of_its_own_ops() {
    let program: depute::Program = "
        %x = input : f32[3, 8]
        %square = aten.mul.Tensor(%x, %x)
        %sum = aten.add.Tensor(%square, %x)
        %wave = aten.sin.default(%sum)
        %positive = aten.relu.default(%wave)
        return (%positive)"
        .parse()
        .unwrap();
    depute_conformance::assert_partition!(program, Toy, @"
    square (aten.mul.Tensor): lowered_module_0
    sum (aten.add.Tensor): lowered_module_0
    wave (aten.sin.default): left, declined: only add, mul and relu exist
    positive (aten.relu.default): left, region vetoed: one op is not worth the transfer
    ");
}
