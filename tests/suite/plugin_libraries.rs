//! Plugins in shared libraries: the example in C, the NPU, and the CPU backend put behind the same table.

use std::path::{Path, PathBuf};
use std::process::Command;

use depute::abi::Plugin;
use depute::conformance::Conformance;
use depute::cpu::{CpuBackend, CpuLoader};
use depute::lower::{Mode, Report};
use depute::{Backends, Program, verify};
use depute_tests::{case, cases, quantized, quantized_case, reloaded, run};
use once_cell::sync::Lazy;

use crate::plugins::route;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn built(name: &str, source: &str, flags: &[&str]) -> PathBuf {
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("lib{name}.so"));
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-O1", "-std=c11", "-Wall", "-Wextra", "-Werror", "-pedantic"]).args(flags);
    compiler.arg("-I").arg(in_repository("toolchain/c/include")).arg(in_repository(source)).arg("-o").arg(&library);
    assert!(compiler.status().unwrap().success());
    library
}

fn with_library(library: &Path) -> Result<Backends, depute::Error> {
    // SAFETY: the tests build all their libraries.
    unsafe { Backends::default().with_plugin(library) }
}

static PLAIN: Lazy<Backends> = Lazy::new(|| with_library(&built("plain", "backends/example/c/plain.c", &[])).unwrap());

fn npu() -> Backends {
    with_library(&std::env::current_exe().unwrap().with_file_name(libloading::library_filename("depute_npu"))).unwrap()
}

fn decisions(reports: &[Report]) -> Vec<String> {
    let regions = reports.iter().flat_map(|report| &report.regions).map(|region| region.nodes.join(" "));
    let left = reports.iter().flat_map(|report| &report.left).map(|node| node.name.clone());
    regions.chain(left).collect()
}

#[test]
fn the_c_example_gives_pytorchs_answers_and_passes_the_kit() {
    let mut regions = 0;
    for case in cases() {
        let (program, reports) = route(&case.program(), &PLAIN, &["plain"], Mode::default()).unwrap();
        regions += reports[0].regions.len();
        case.check_on(PLAIN.runtime(), 1, &reloaded(&program));
    }
    assert!(regions > 100, "{regions}");
    let coverage = Conformance::new("plain").with_extreme_values().run(&PLAIN).unwrap();
    assert!(coverage.passed() && coverage.ops.contains("aten.linear.default"), "{coverage}");
}

#[test]
fn its_reasons_and_errors_reach_the_user_and_selectors_narrow_it() {
    let program = case("linear-sin-linear").program();
    let (_, reports) = route(&program, &PLAIN, &["plain"], Mode::DRY_RUN).unwrap();
    assert_eq!(reports[0].regions.len(), 2);
    assert_eq!(reports[0].left[0].reason.to_string(), "declined: there is no such instruction");
    let (_, reports) = route(&program, &PLAIN, &["plain:except_op=aten.linear"], Mode::DRY_RUN).unwrap();
    assert_eq!(reports[0].regions.iter().flat_map(|region| &region.nodes).collect::<Vec<_>>(), ["add"]);
    let error = route(&program, &PLAIN, &["plain:option=a=b"], Mode::DRY_RUN).unwrap_err().to_string();
    assert!(error.contains("plain") && error.contains("it has no options"), "{error}");
}

#[test]
fn an_artifact_never_loads_a_plugin() {
    let (program, _) = route(&case("linear-sin-linear").program(), &PLAIN, &["plain"], Mode::default()).unwrap();
    let error = Backends::default().runtime().load(&reloaded(&program)).err().unwrap();
    assert!(matches!(error, depute::runtime::Error::MissingBackend { .. }), "{error}");
}

#[test]
fn the_npu_decides_and_computes_the_same_from_its_library() {
    let [linked, loaded] = [depute_npu::backends(), npu()];
    for case in quantized() {
        let [(_, expected), (program, reports)] = [&linked, &loaded]
            .map(|backends| route(&case.program(), backends, &["npu", "cpu"], Mode::default()).unwrap());
        assert_eq!(decisions(&reports), decisions(&expected), "{}", case.name);
        // Either way of loading it runs what either compiled.
        [&linked, &loaded].iter().for_each(|backends| case.check_on(backends.runtime(), 1, &reloaded(&program)));
    }
}

#[test]
fn verify_and_profiles_see_into_the_npus_library() {
    let backends = npu();
    let case = quantized_case("tiny-conv");
    let inputs = case.inputs(&case.program()).remove(0);
    let inputs = [inputs[0].as_ref().unwrap()];
    let (planned, reports) = route(&case.program(), &backends, &["npu:option=fault=conv2d_1"], Mode::DRY_RUN).unwrap();
    let mismatch = verify::delegates(&planned, &reports, &backends, &inputs).unwrap().remove(0).mismatch.unwrap();
    assert!(mismatch.starts_with("node `conv2d_1`"), "{mismatch}");

    let (program, _) = route(&case.program(), &backends, &["npu"], Mode::default()).unwrap();
    let mut session = backends.runtime().load(&program).unwrap().session().unwrap();
    session.start_profile();
    session.run(&inputs).unwrap();
    let inner = Vec::from_iter(session.finish_profile().into_iter().filter(|event| event.is_inner));
    assert!(inner.len() >= 2 && inner.iter().all(|event| event.name == "aten.conv2d.default"), "{inner:?}");
}

/// It has dynamic sizes, threads, scratch, state that is written in place and control flow.
fn cpu_behind_the_table() -> Backends {
    unsafe extern "C" fn entry(host: *const depute::abi::types::DeputeHost) -> *const depute::abi::types::DeputePlugin {
        // SAFETY: only the host calls it.
        unsafe { depute::abi::guest::enter(host, || (CpuBackend::default(), CpuLoader::default())) }
    }
    // SAFETY: the entry is the one that the macro makes.
    let plugin = unsafe { Plugin::enter(entry) }.unwrap();
    Backends::default().with(plugin.clone(), plugin)
}

#[test]
fn a_whole_compiler_works_through_the_table() {
    let backends = cpu_behind_the_table();
    for case in cases().iter().chain(quantized()) {
        let (program, reports) = route(&case.program(), &backends, &["cpu"], Mode::default()).unwrap();
        let (_, expected) = route(&case.program(), &Backends::default(), &["cpu"], Mode::DRY_RUN).unwrap();
        assert_eq!(reports[0].regions.len(), expected[0].regions.len(), "{}", case.name);
        case.check_on(backends.runtime(), 2, &reloaded(&program));
    }
}

#[test]
fn a_failed_call_through_the_table_leaves_the_state_as_it_was() {
    let backends = cpu_behind_the_table();
    let case = case("cache-then-lookup");
    let (program, _) = route(&case.program(), &backends, &["cpu:except_op=aten.embedding"], Mode::default()).unwrap();
    assert!(program.graph().delegates().iter().any(|delegate| !delegate.compiled.overwrites.is_empty()));
    let mut session = backends.runtime().load(&program).unwrap().session().unwrap();
    let state = |session: &mut depute::runtime::Session| {
        Vec::from_iter(session.state().unwrap().iter().map(|(_, value)| value.bytes.to_vec()))
    };
    let before = state(&mut session);
    let mut inputs = case.inputs(&program).remove(0);
    inputs[2] = depute::Tensor::from_values(depute::ir::DType::I64, &[1], &[5]).unwrap();
    assert!(run(&mut session, &inputs).unwrap_err().to_string().contains("index 5 is out of range"));
    assert_eq!(state(&mut session), before);
}

#[test]
fn the_accessors_describe_a_quantized_model() {
    let backends = with_library(&built("reader", "tests/c/reader.c", &[])).unwrap();
    let describe = |program: &Program| {
        let (_, reports) = route(program, &backends, &["reader"], Mode::DRY_RUN).unwrap();
        let reasons = reports[0].left.iter().map(|node| format!("{}: {}\n", node.name, node.reason));
        String::from_iter(reasons.filter(|line| !line.contains("does not claim")))
    };
    let texts = ["tiny-conv", "tiny-8da4w"].map(|name| describe(&quantized_case(name).program()));
    crate::snapshot("c_accessors", texts.join("\n"));
}

#[test]
fn what_is_no_plugin_of_this_version_is_refused_by_name() {
    let refusal = |library: &Path| with_library(library).err().unwrap().to_string();
    let later = refusal(&built("later", "tests/c/reader.c", &["-DVERSION=2"]));
    assert!(later.contains("liblater.so: it has interface version 2, and this depute has version 1"), "{later}");
    let unnamed = refusal(&built("unnamed", "tests/c/reader.c", &["-Ddepute_plugin_entry=other"]));
    assert!(unnamed.contains("libunnamed.so: it has no function `depute_plugin_entry`"), "{unnamed}");
    assert!(refusal(&in_repository("README.md")).contains("README.md"));
    // The system would find this one on its search path.
    assert!(refusal(Path::new("libm.so.6")).contains("No such file"));
}
