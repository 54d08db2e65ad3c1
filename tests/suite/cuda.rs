//! The CUDA backend without a GPU: on the stand-in for NVIDIA's libraries.

use std::collections::BTreeSet;
use std::sync::Arc;

use depute::cuda::{CudaBackend, CudaLoader};
use depute::ir::{Builder, DType, Delegate, Draft, Storage, Strided};
use depute::runtime::{Loader, Session, artifact};
use depute::{Backends, Program, Tensor, verify};
use depute_tests::{Case, case, cases, families, lower, quantized, quantized_case, reloaded, run};
use once_cell::sync::Lazy;

use crate::standin::{StandIn, standin};

const KERNEL: &str = "\nextern \"C\" __global__ ";
const ROUTES: [&[&str]; 2] = [&["cuda"], &["cuda:source_fn=torch.nn.Linear", "cpu"]];

/// The distinct kernels of some programs, a few hundred to a source, since starting a compiler costs more than a
/// kernel.
pub fn batches(programs: impl Iterator<Item = Program>) -> Vec<String> {
    let mut prelude = String::new();
    let mut kernels = BTreeSet::new();
    for program in programs {
        for source in program.graph().delegates().into_iter().filter_map(|delegate| CudaBackend::source(delegate).ok())
        {
            let mut parts = source.split(KERNEL).map(str::to_owned);
            prelude = parts.next().unwrap();
            kernels.extend(parts);
        }
    }
    Vec::from_iter(kernels).chunks(400).map(|batch| format!("{prelude}{KERNEL}{}", batch.join(KERNEL))).collect()
}

static OF_CASES: Lazy<Vec<String>> =
    Lazy::new(|| batches(cases().iter().flat_map(|case| ROUTES.map(|targets| lower(&case.program(), targets)))));
static OF_QUANTIZED: Lazy<Vec<String>> =
    Lazy::new(|| batches(quantized().iter().flat_map(|case| ROUTES.map(|targets| lower(&case.program(), targets)))));
static OF_CORNERS: Lazy<Vec<String>> = Lazy::new(|| batches(corners().map(|case| lower(&case.program(), &["cuda"]))));
static OF_KIT: Lazy<Vec<String>> =
    Lazy::new(|| batches(depute_conformance::samples().iter().map(|sample| lower(sample, &["cuda"]))));

/// The stand-in would take minutes over the long sums.
fn corners() -> impl Iterator<Item = &'static Case> {
    crate::corners::corners_for_any_arithmetic().filter(|case| !case.name.starts_with("long"))
}

/// Loads each as a delegate that launches nothing. The stand-in then has its kernels compiled.
pub fn preload(standin: &StandIn, sources: &[String]) {
    for source in sources {
        standin.loader(&["driver", "nvrtc"]).load(&with_source(source)).map(drop).unwrap();
    }
}

fn with_source(source: &str) -> Delegate {
    let mut plan = Builder::new();
    let mut delegate = Delegate::new("all".into(), "cuda".into(), Vec::new(), Vec::new());
    plan.constant(
        "source",
        Tensor::new(DType::U8, Strided::contiguous(&[source.len()]), Storage::new(source.to_owned())).unwrap(),
    );
    delegate.compiled = artifact::embedded::write(&Program::new(plan.finish(Vec::new())).unwrap()).unwrap();
    delegate
}

pub fn session(backends: &Backends, program: &Program) -> Session {
    backends.runtime().load(program).unwrap().session().unwrap()
}

pub fn lowered(text: &str, targets: &[&str]) -> (Program, Vec<Tensor>) {
    let program: Program = text.parse().unwrap();
    (lower(&program, targets), verify::generated_inputs(&program).unwrap())
}

#[test]
fn lowering_needs_no_library_and_gives_the_same_bytes_every_time() {
    for name in ["convolution-stack", "attention-forms", "key-value-cache", "dynamic-batch"] {
        let [program, again] = [(); 2].map(|()| lower(&case(name).program(), &["cuda"]));
        assert_eq!(program.graph().delegates().len(), 1, "{name}");
        assert!(program.graph().nodes().all(|node| node.op().is_none()), "{name}");
        assert!(depute_tests::saved(&program) == depute_tests::saved(&again), "{name}");
    }
}

#[test]
fn a_missing_driver_is_a_plain_error() {
    let backends = Backends::default().with(CudaBackend::default(), CudaLoader::default().only_in(Vec::new()));
    let error = backends.runtime().load(&lower(&case("linear-sin-linear").program(), &["cuda"])).err().unwrap();
    assert!(error.to_string().contains("there is no usable NVIDIA driver"), "{error}");
}

#[test]
fn every_case_gives_pytorchs_answers() {
    let Some(standin) = standin() else { return };
    preload(standin, &OF_CASES);
    let [with_blas, without] = [standin.backends(), standin.backends_without_libraries()];
    let left = standin.counting(["live allocations"], || {
        for case in cases() {
            let [whole, linears] = ROUTES.map(|targets| reloaded(&lower(&case.program(), targets)));
            case.check_on(with_blas.runtime(), 1, &whole);
            case.check_on(with_blas.runtime(), 1, &linears);
            if !case.name.contains('.') {
                case.check_on(without.runtime(), 1, &whole);
            }
        }
    });
    assert_eq!(left, [0]);
    assert!(standin.count("cublasLtMatmul") > 200 && standin.count("cuGraphLaunch") > 10);
    assert!(standin.count("cudnnBackendExecute") > 20);
}

#[test]
fn every_quantized_case_gives_pytorchs_answers() {
    let Some(standin) = standin() else { return };
    preload(standin, &OF_QUANTIZED);
    for case in quantized() {
        for targets in ROUTES {
            let lowered = reloaded(&lower(&case.program(), targets));
            assert!(lowered.graph().nodes().all(|node| node.op().is_none()), "{}", case.name);
            case.check_on(standin.backends().runtime(), 1, &lowered);
        }
    }
}

/// The plan of a case that is one delegate.
fn plan_of(name: &str) -> Program {
    let lowered = lower(&quantized_case(name).program(), &["cuda"]);
    artifact::embedded::read(&lowered.graph().delegates()[0].compiled).unwrap()
}

#[test]
fn quantized_weights_stay_small_on_the_device() {
    for (name, bits) in [("tiny-linear", 8), ("tiny-int8-weights", 8), ("tiny-int4-weights", 4), ("tiny-8da4w-core", 4)]
    {
        let program = quantized_case(name).program();
        let weights = program.graph().nodes().filter_map(|node| node.node().as_constant());
        let largest = weights.filter(|weight| weight.dtype() == DType::I8).map(|weight| weight.layout().numel()).max();
        let plan = plan_of(name);
        let uploaded = plan.graph().nodes().filter(|node| &*node.name != "source");
        let bytes = uploaded.filter_map(|node| Some(node.as_constant()?.storage().size()));
        assert_eq!(bytes.max(), largest.map(|count| count * bits / 8), "{name}");
    }
}

#[test]
fn an_embedding_dequantizes_only_the_rows_that_it_picks() {
    let text = "%table = constant \"table\" [1, -2, 3, 100] : i8[4, 1]  %row = input : i64[1]
        %floats = quantized_decomposed.dequantize_per_tensor.default(%table, 0.5, 0, -128, 127, i8)
        %y = aten.embedding.default(%floats, %row)  return (%y)";
    let (program, _) = lowered(text, &["cuda"]);
    let plan = artifact::embedded::read(&program.graph().delegates()[0].compiled).unwrap();
    let mut floats = plan.graph().nodes().filter_map(|node| node.tensor()).filter(|tensor| tensor.dtype == DType::F32);
    assert!(floats.all(|tensor| tensor.numel() == 1), "{plan}");

    let Some(standin) = standin() else { return };
    let mut session = session(&standin.backends(), &program);
    let mut pick = |row: i64| run(&mut session, &[Tensor::from_values(DType::I64, &[1], &[row]).unwrap()]);
    assert_eq!(pick(3).unwrap()[0].to_vec::<f64>().unwrap(), [50.0]);
    assert!(pick(4).is_err());
}

#[test]
fn the_corners_of_arithmetic_give_pytorchs_answers() {
    let Some(standin) = standin() else { return };
    preload(standin, &OF_CORNERS);
    corners().for_each(|case| case.check_on(standin.backends().runtime(), 1, &lower(&case.program(), &["cuda"])));
}

#[test]
fn isin_and_searchsorted_stay_on_the_gpu_whatever_their_size() {
    let Some(standin) = standin() else { return };
    for name in ["membership", "best-of-long-rows"] {
        let case = families().iter().find(|case| case.name == name).unwrap();
        let program = lower(&case.program(), &["cuda"]);
        let has_search_left = program.graph().nodes().any(|node| node.is("aten.isin") || node.is("aten.searchsorted"));
        assert!(!has_search_left, "{program}");
        case.check_on(standin.backends().runtime(), 1, &program);
    }
}

#[test]
fn it_passes_the_conformance_kit() {
    let Some(standin) = standin() else { return };
    preload(standin, &OF_KIT);
    let outcome = depute_conformance::check(&standin.backends(), "cuda");
    outcome.assert_passed();
    assert!(outcome.ops.len() > 500, "{outcome}");
}

/// Those of the stored cases and of the kit.
pub fn sources() -> Vec<String> {
    [&OF_CASES[..], &OF_QUANTIZED, &OF_CORNERS, &OF_KIT].concat()
}

const TRAFFIC: [&str; 4] = ["bytes up", "bytes down", "bytes within", "waits"];

#[test]
fn delegates_in_a_row_make_no_transfer_and_one_wait() {
    let Some(standin) = standin() else { return };
    let case = case("linear-sin-linear");
    let traffic = [&["cuda"][..], &["cuda:source_fn=torch.nn.Linear", "cuda"], ROUTES[1]].map(|targets| {
        let program = lower(&case.program(), targets);
        let mut session = session(&standin.backends(), &program);
        (
            program.graph().delegates().len(),
            standin.counting(TRAFFIC, || drop(run(&mut session, &case.inputs(&program)[0]).unwrap())),
        )
    });
    assert_eq!(traffic, [(1, [96, 96, 0, 1]), (4, [96, 96, 0, 1]), (4, [2 * 96, 2 * 96, 0, 2])]);
}

#[test]
fn a_decode_step_moves_only_its_inputs_and_outputs_and_replays_a_graph() {
    let Some(standin) = standin() else { return };
    let case = case("key-value-cache");
    let size = |all: &[Tensor]| all.iter().map(|one| one.as_ref().unwrap().bytes.len() as i64).sum();
    let program = lower(&case.program(), &["cuda"]);
    let mut session = session(&standin.backends(), &program);
    let calls = case.inputs(&program);
    for inputs in &calls {
        let mut outputs = Vec::new();
        let traffic = standin.counting(TRAFFIC, || outputs = run(&mut session, inputs).unwrap());
        assert_eq!(traffic, [size(inputs), size(&outputs), 0, 1]);
    }
    let calls_made = ["cuGraphLaunch", "cuLaunchKernel", "cublasLtMatmul", "cuMemAlloc"];
    assert_eq!(standin.counting(calls_made, || drop(run(&mut session, &calls[0]).unwrap())), [1, 0, 0, 0]);
}

#[test]
fn weights_go_up_once_and_a_new_size_compiles_nothing() {
    let Some(standin) = standin() else { return };
    let backends = standin.backends();
    let program = lower(&case("tied-weights").program(), &["cuda:regions=per_match"]);
    let mut modules = Vec::new();
    let uploads = standin.counting(["cuMemcpyHtoDAsync"], || {
        modules.extend([(); 2].map(|()| backends.runtime().load(&program).unwrap()))
    });
    assert!(program.graph().delegates().len() > 1 && uploads == [1], "{uploads:?}");

    let program = lower(&case("dynamic-batch").program(), &["cuda"]);
    assert_eq!(
        standin.counting(["nvrtcCompileProgram"], || case("dynamic-batch").check_on(backends.runtime(), 1, &program)),
        [1]
    );
}

#[test]
fn compiled_kernels_are_cached_on_disk_and_a_damaged_file_is_replaced() {
    let Some(standin) = standin() else { return };
    let case = case("linear-sin-linear");
    let folder = tempfile::tempdir().unwrap();
    let compiles = || {
        let loader = standin.loader(&["driver", "nvrtc"]).with_cache(Some(folder.path().into()));
        let backends = Backends::default().with(CudaBackend::default(), loader);
        standin.counting(["nvrtcCompileProgram"], || {
            case.check_on(backends.runtime(), 1, &lower(&case.program(), &["cuda"]))
        })[0]
    };
    assert_eq!([compiles(), compiles()], [1, 0]);
    for file in std::fs::read_dir(folder.path().join("cuda")).unwrap().map(|file| file.unwrap().path()) {
        std::fs::write(&file, &std::fs::read(&file).unwrap()[1..]).unwrap();
    }
    assert_eq!([compiles(), compiles()], [1, 0]);
    // A GPU that is newer than NVRTC gets PTX.
    standin.set("capability", 120);
    assert_eq!(compiles(), 1);
}

#[test]
fn tf32_is_used_only_on_request() {
    let Some(standin) = standin() else { return };
    let text = "%a = input : f32[8, 64]  %b = input : f32[64, 8]  %c = aten.mm.default(%a, %b)  return (%c)";
    let [exact, plain, fast] = [&[][..], &["cuda"], &["cuda:option=tf32=true"]].map(|targets| {
        let (program, inputs) = lowered(text, targets);
        run(&mut session(&standin.backends(), &program), &inputs).unwrap()[0].to_vec::<f64>().unwrap()
    });
    let error = |values: &[f64]| values.iter().zip(&exact).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
    assert!(error(&plain) < 1e-5 && (1e-4..0.1).contains(&error(&fast)));
}

#[test]
fn a_gpu_is_chosen_by_its_index() {
    let Some(standin) = standin() else { return };
    let probe = |index| standin.loader(&["driver", "nvrtc"]).with_device(index).probe();
    assert!(probe(1).is_ok() && standin.count("device") == 1);
    assert_eq!(probe(2).unwrap_err().to_string(), "there is no GPU with the index 2");
}

#[test]
fn what_is_missing_or_too_old_is_named() {
    let Some(standin) = standin() else { return };
    let probe = |libraries: &[&str]| standin.loader(libraries).probe().unwrap_or_else(|error| error.to_string());
    assert_eq!(probe(&["driver", "nvrtc", "blas", "dnn"]), "Stand-in GPU (sm_80), NVRTC 0.0, cuBLASLt, cuDNN");
    standin.fail("nvrtcCompileProgram", 1, 7);
    assert!(probe(&["driver", "nvrtc"]).starts_with("nvrtcCompileProgram failed: status 7"));
    assert!(
        probe(&["driver", "nvrtc"]).contains("without cuBLASLt (libcublasLt.so.13 or libcublasLt.so.12 was not found)")
    );
    assert!(probe(&["driver"]).starts_with("there is no usable NVRTC"));
    standin.fail("cuInit", 1, 100);
    assert!(probe(&["driver", "nvrtc"]).contains("finds no GPU"));
    standin.set("capability", 61);
    assert!(probe(&["driver", "nvrtc"]).starts_with("the GPU is too old: its compute capability is 6.1"));
}

#[test]
fn a_failure_at_any_call_is_reported_leaks_nothing_and_leaves_state_as_it_was() {
    let Some(standin) = standin() else { return };
    let case = case("key-value-cache");
    let backends = standin.backends();
    let program = lower(&case.program(), &["cuda"]);
    let inputs = &case.inputs(&program)[0];
    let initial = state(&mut depute_tests::session(&case.program()));
    for (function, status, words) in [
        ("cuMemAlloc", 2, "out of memory"),
        ("cuLaunchKernel", 701, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"),
        ("nvrtcCompileProgram", 6, "as the test asked"),
        ("cuMemcpyHtoDAsync", 1, "cuMemcpyHtoDAsync"),
        ("cuMemcpyDtoHAsync", 1, "cuMemcpyDtoHAsync"),
        ("cuModuleLoadData", 200, "cuModuleLoadData"),
    ] {
        let attempt = || {
            let mut session = backends.runtime().load(&program)?.session()?;
            run(&mut session, inputs).inspect_err(|_| assert_eq!(state(&mut session), initial, "{function}"))
        };
        let [calls] = standin.counting([function], || drop(attempt().unwrap()));
        assert!(calls > 0, "{function}");
        for nth in 1..=calls {
            standin.fail(function, nth, status);
            let error = attempt().unwrap_err().to_string();
            assert!(error.contains(words) && standin.count("live allocations") == 0, "{function} {nth}: {error}");
        }
    }
    // These only cost speed.
    for function in ["cuGraphCreate", "cuGraphAddKernelNode", "cuGraphInstantiateWithFlags"] {
        standin.fail(function, 1, 15);
        assert!(standin.counting([function], || case.check_on(backends.runtime(), 1, &program))[0] > 0);
    }
}

fn state(session: &mut Session) -> Vec<Vec<f64>> {
    session.state().unwrap().into_iter().map(|(_, tensor)| tensor.to_vec()).collect()
}

#[test]
fn a_fault_on_the_device_names_its_line_and_undoes_the_call() {
    let Some(standin) = standin() else { return };
    let case = case("cache-then-lookup");
    for targets in [&["cuda"][..], &["cuda:except_op=aten.embedding"], &["cuda:except_op=aten.embedding", "cuda"]] {
        let program = lower(&case.program(), targets);
        let mut session = session(&standin.backends(), &program);
        let calls = case.inputs(&program);
        run(&mut session, &calls[0]).unwrap();
        let before = state(&mut session);
        let mut inputs = calls[1].clone();
        inputs[2] = Tensor::from_values(DType::I64, &[1], &[5]).unwrap();
        let error = run(&mut session, &inputs).unwrap_err().to_string();
        assert!(
            error.contains("index 5 is out of range for a dim of size 5") && error.contains("shapes.py:"),
            "{error}"
        );
        assert_eq!(state(&mut session), before);
        run(&mut session, &calls[1]).unwrap();
        assert_ne!(state(&mut session), before);
    }
    let (program, _) = lowered("%a = input : i64[1]  %b = aten.remainder.Tensor(%a, %a)  return (%b)", &["cuda"]);
    let error =
        run(&mut session(&standin.backends(), &program), &[Tensor::from_values(DType::I64, &[1], &[0]).unwrap()]);
    assert!(error.unwrap_err().to_string().contains("integer division by zero"));
}

#[test]
fn sizes_that_were_assumed_equal_are_checked() {
    let Some(standin) = standin() else { return };
    let (program, _) = lowered(
        "size n [1, 9]  size m [1, 9]  %a = input : f32[n]  %b = input : f32[m]
         %c = aten.add.Tensor(%a, %b)  return (%c)",
        &["cuda"],
    );
    let mut session = session(&standin.backends(), &program);
    let ones = |count| Tensor::from_values(DType::F32, &[count], &vec![1.0; count]).unwrap();
    assert!(run(&mut session, &[ones(3), ones(2)]).is_err());
    assert_eq!(run(&mut session, &[ones(3), ones(3)]).unwrap()[0].to_vec::<f64>().unwrap(), [2.0; 3]);
}

/// The program with its one delegate's CUDA C changed.
fn sabotaged(program: &Program, from: &str, to: &str) -> Program {
    let mut delegate = Delegate::clone(program.graph().delegates()[0]);
    let source = CudaBackend::source(&delegate).unwrap();
    let plan = artifact::embedded::read(&delegate.compiled).unwrap();
    assert!(source.contains(from));
    let text = artifact::embedded::read(&with_source(&source.replace(from, to)).compiled).unwrap();
    let plan = depute::ir::rewrite(plan.graph(), |rewriter, node| {
        let is_source = node.id().index() + 1 == plan.graph().node_count();
        let constant = text.graph().nodes().next().unwrap().as_constant().unwrap().clone();
        if is_source {
            _ = rewriter.builder().constant("source", constant)
        } else {
            _ = rewriter.keep(node)?
        }
        Ok::<_, depute::ir::Error>(())
    });
    delegate.compiled = artifact::embedded::write(&Program::new(plan.unwrap()).unwrap()).unwrap();
    let mut builder = Builder::new();
    let inputs = program.graph().inputs().map(|input| builder.input(&input.name, input.val.clone())).collect();
    let call = builder.call_delegate(Arc::new(delegate), inputs);
    let result = builder.get_item(call, 0).unwrap();
    Draft::new(builder.finish(vec![result]), program).export().unwrap()
}

#[test]
fn the_stand_in_notices_a_stray_access_and_a_missing_barrier() {
    let Some(standin) = standin() else { return };
    let (program, inputs) =
        lowered("%a = input : f32[3, 700]  %b = aten.sum.dim_IntList(%a, [1])  return (%b)", &["cuda"]);
    let outcome = |program: &Program| {
        Ok::<_, String>(
            run(&mut session(&standin.backends(), program), &inputs).map_err(|error| error.to_string())?[0]
                .to_vec::<f64>()
                .unwrap(),
        )
    };
    assert!(outcome(&program).unwrap().iter().all(|sum| sum.is_finite()));
    assert!(
        outcome(&sabotaged(&program, "at < count", "at <= count")).unwrap_err().contains("CUDA_ERROR_ILLEGAL_ADDRESS")
    );
    assert!(outcome(&sabotaged(&program, "__syncthreads();", "")).unwrap().iter().any(|sum| sum.is_nan()));
}
