//! Files for ExecuTorch, as far as they can be judged without its runtime. `test_pte.py` runs them.

use depute::ir::{Compiled, NodeView, Options, Storage};
use depute::lower::{Declined, Mode, PluginError};
use depute::partitioners::CapabilityPartitioner;
use depute::pte::{Payload, Pte};
use depute::{Backend, Backends, Program};
use depute_tests::{case, cases, corners, lower, quantized, reloaded};

use crate::plugins::route;

fn written(methods: &[(&str, &Program)]) -> Result<Vec<u8>, depute::pte::Error> {
    let file = Pte::new(methods.iter().copied())?;
    let mut bytes = Vec::new();
    file.write(&mut bytes)?;
    assert_eq!(file.size(), bytes.len() as u64);
    Ok(bytes)
}

fn refusal(program: &Program) -> String {
    written(&[("forward", program)]).unwrap_err().to_string()
}

fn count(bytes: &[u8], part: &[u8]) -> usize {
    memchr::memmem::find_iter(bytes, part).count()
}

#[test]
fn the_tables_are_those_that_were_compared_with_the_schemas() {
    crate::snapshot("pte_program_tables", depute::pte::declarations());
    crate::snapshot("pte_xnnpack_tables", depute::xnnpack::declarations());
}

#[test]
fn what_xnnpack_claims_compiles_and_gives_the_same_file_from_an_artifact() {
    for case in cases().iter().chain(corners()).chain(quantized()) {
        let program = lower(&case.program(), &["xnnpack"]);
        let [direct, stored] = [&program, &reloaded(&program)].map(|own| written(&[("forward", own)]).ok());
        assert!(direct == stored, "{}", case.name);
    }
    for sample in depute::conformance::samples() {
        let compiled = route(&sample, &Backends::default(), &["xnnpack"], Mode::default());
        assert!(compiled.is_ok(), "{}, in\n{sample}", compiled.unwrap_err());
    }
}

#[test]
fn a_refusal_names_its_cause_and_the_way_out() {
    let foreign = refusal(&lower(&case("linear-sin-linear").program(), &["cpu"]));
    assert!(foreign.contains("lowered_module_0 is for the backend `cpu`") && foreign.contains("xnnpack"), "{foreign}");
    let unbounded = refusal(&case("dynamic-without-bound").program());
    assert!(unbounded.contains("args_0") && unbounded.contains("max=N"), "{unbounded}");
    let lacking = refusal(&case("rarer-layers").program());
    assert!(
        lacking.contains("aten.scatter_reduce.two, at shapes.py:") && lacking.contains("searchsorted"),
        "{lacking}"
    );
    let error = Backends::default().runtime().load(&lower(&case("linear-sin-linear").program(), &["xnnpack"]));
    assert!(error.err().unwrap().to_string().contains("only in ExecuTorch's runtime"));
}

#[test]
fn a_weight_is_stored_once_for_kernels_delegates_and_methods() {
    let source = case("tied-weights").program();
    let largest =
        source.graph().nodes().filter_map(|node| node.node().as_constant()).max_by_key(|own| own.layout().numel());
    let weight = largest.unwrap().to_storage().unwrap();
    let lowered = lower(&source, &["xnnpack"]);
    let bytes = written(&[("first", &lowered), ("second", &lowered), ("third", &source)]).unwrap();
    assert_eq!(count(&bytes, weight.bytes().unwrap()), 1);
}

#[test]
fn a_constant_that_repeats_itself_is_not_stored_whole() {
    let text = "%x = input : f32[512, 512]  %a = aten.full.default([512, 512], 2.0)  %b = aten.add.Tensor(%x, %a)
        %c = aten.atan2.default(%b, %a)  return (%c)";
    assert!(written(&[("forward", &lower(&text.parse().unwrap(), &["xnnpack"]))]).unwrap().len() < 10_000);
}

struct Vendor;

impl Backend for Vendor {
    fn name(&self) -> &str {
        "vendor"
    }

    fn supports(&self, _: NodeView<'_>) -> Result<(), Declined> {
        Ok(())
    }

    fn compile(&self, _: &Program, _: &Options) -> Result<Compiled, PluginError> {
        let mut payload = Payload::new("VendorBackend", b"its firmware".to_vec());
        payload.compile_specs.push(("its clock".into(), b"900 MHz".to_vec()));
        payload.named_data.push(("its key".into(), Storage::new(b"its table".to_vec())));
        Ok(payload.to_compiled())
    }
}

#[test]
fn any_backend_can_write_a_delegate() {
    let partitioner = CapabilityPartitioner::new(std::sync::Arc::new(Vendor));
    let lowered = depute::to_backend(&case("linear-sin-linear").program(), &partitioner).unwrap();
    let bytes = written(&[("forward", &lowered.program)]).unwrap();
    for part in ["VendorBackend", "its firmware", "its clock", "900 MHz", "its key", "its table"] {
        assert_eq!(count(&bytes, part.as_bytes()), 1, "{part}");
    }
}
