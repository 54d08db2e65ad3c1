//! Every kernel through NVIDIA's real compilers, each from its own wheel alone. `tests/cuda/install_nvrtc` gets them.

use std::path::{Path, PathBuf};

use depute::Backends;
use depute::cuda::{CudaBackend, CudaLoader};
use depute_tests::{case, lower};
use once_cell::sync::Lazy;

use crate::cuda::{batches, lowered};
use crate::standin::{say_skipped, standin};

/// The warps that every kernel can keep on a multiprocessor, of its 64.
const FEWEST_RESIDENT_WARPS: usize = 12;

/// Those of the tests, of stored artifacts, and of the cases in the folder `DEPUTE_ZOO` if it is set.
static SOURCES: Lazy<Vec<String>> = Lazy::new(|| {
    let zoo = std::env::var_os("DEPUTE_ZOO").into_iter().flat_map(|folder| std::fs::read_dir(folder).unwrap());
    let zoo = batches(zoo.map(|case| lower(&depute::load(case.unwrap().path().join("model.pt2")).unwrap(), &["cuda"])));
    [crate::cuda::sources(), crate::cuda_kernels::sources(), zoo].concat()
});

fn wheel(name: &str) -> Option<PathBuf> {
    let folder = std::env::var_os("DEPUTE_NVRTC_WHEELS");
    if folder.is_none() {
        say_skipped("DEPUTE_NVRTC_WHEELS");
    }
    Some(Path::new(&folder?).join(name))
}

fn loader(folders: Vec<PathBuf>) -> CudaLoader {
    CudaLoader::default().with_cache(Some(Path::new(env!("CARGO_TARGET_TMPDIR")).join("nvrtc"))).only_in(folders)
}

fn compiles_everything(name: &str, capability: u32) {
    let Some(wheel) = wheel(name) else { return };
    let stored = batches(crate::stored_formats::stored("cuda.dpt").into_iter().map(|(_, program)| program));
    for source in SOURCES.iter().chain(&stored) {
        assert!(loader(vec![wheel.clone()]).precompile(source, capability).unwrap().starts_with(b"\x7fELF"));
    }
}

#[test]
fn the_oldest_compiles_every_kernel() {
    compiles_everything("oldest", 75);
}

#[test]
fn release_12_8_compiles_every_kernel() {
    compiles_everything("12.8", 80);
}

#[test]
fn release_13_0_compiles_every_kernel() {
    compiles_everything("13.0", 90);
}

/// The number before these words in one kernel's part of a report.
fn figure(report: &str, words: &str) -> Option<usize> {
    report.split_once(words)?.0.rsplit(' ').nth(1)?.parse().ok()
}

fn holds_to_the_report(capability: u32, shared_kilobytes: usize) {
    let Some(wheel) = wheel("newest") else { return };
    let mut complaints = Vec::new();
    for source in SOURCES.iter() {
        let report = loader(vec![wheel.clone()]).report(source, capability).unwrap();
        let kernels: Vec<&str> = report.split("Compiling entry function '").skip(1).collect();
        assert_eq!(kernels.len(), source.matches("__global__").count(), "{report}");
        for kernel in kernels {
            let name = kernel.split('\'').next().unwrap();
            let (before, text) = source.split_once(&format!(") {name}(")).unwrap();
            let warps = before.rsplit('(').next().unwrap().parse::<usize>().unwrap().div_ceil(32);
            // Each quarter of a multiprocessor has 16,384 registers, which a warp takes in 256s.
            let by_registers = 16384 / (figure(kernel, "registers").unwrap() * 32).next_multiple_of(256) * 4 / warps;
            let by_memory = (shared_kilobytes << 10) / (figure(kernel, "bytes smem").unwrap_or(0) + 1024);
            let resident = by_registers.min(by_memory).min(32) * warps;
            if resident < FEWEST_RESIDENT_WARPS || figure(kernel, "bytes spill stores") != Some(0) {
                complaints.push(format!("{resident} warps: {kernel}{}", text.split("\n}\n").next().unwrap()));
            }
        }
    }
    assert!(complaints.is_empty(), "{} kernels:\n{}", complaints.len(), complaints.join("\n\n"));
}

#[test]
fn no_kernel_spills_or_leaves_an_a100_idle() {
    holds_to_the_report(80, 164);
}

#[test]
fn no_kernel_spills_or_leaves_an_h100_idle() {
    holds_to_the_report(90, 228);
}

#[test]
fn a_loop_rounds_twice_and_a_product_once() {
    let Some(wheel) = wheel("12.8") else { return };
    let ptx = |calls: &str| {
        let (program, _) = lowered(&format!("%x = input : f32[64, 64]  {calls}  return (%y)"), &["cuda"]);
        let source = CudaBackend::source(program.graph().delegates()[0]).unwrap();
        String::from_utf8(loader(vec![wheel.clone()]).precompile(&source, 999).unwrap()).unwrap()
    };
    let of_loop = ptx("%a = aten.mul.Tensor(%x, 10)  %y = aten.sub.Tensor(%a, 6)");
    assert!(of_loop.contains("mul.rn.f32") && !of_loop.contains("fma."), "{of_loop}");
    assert!(ptx("%y = aten.mm.default(%x, %x)").contains("fma.rn.f32"));
}

#[test]
fn a_gpu_that_the_first_compiler_does_not_know_gets_the_next() {
    let Some(both) = ["13.0", "12.8"].map(wheel).into_iter().collect::<Option<Vec<_>>>() else { return };
    let source = "extern \"C\" __global__ void nothing() {}";
    assert!(loader(both[..1].into()).precompile(source, 70).unwrap_err().to_string().contains("too old"));
    assert!(loader(both).precompile(source, 70).unwrap().starts_with(b"\x7fELF"));
}

#[test]
fn a_real_compilers_cubin_reaches_the_driver() {
    let Some(standin) = standin() else { return };
    let zoo =
        std::env::var_os("DEPUTE_ZOO").map(|zoo| depute::load(Path::new(&zoo).join("llama-8/model.pt2")).unwrap());
    let program = lower(&zoo.unwrap_or_else(|| case("attention-forms").program()), &["cuda"]);
    for wheel in ["12.8", "13.0"].into_iter().filter_map(wheel) {
        let backends =
            Backends::default().with(CudaBackend::default(), loader(vec![standin.folder.join("driver"), wheel]));
        // The stand-in cannot run one, and says so of nothing else.
        let error = backends.runtime().load(&program).err().unwrap().to_string();
        assert!(error.contains("cuModuleLoadData") && error.contains("CUDA_ERROR_NO_BINARY_FOR_GPU"), "{error}");
    }
}
