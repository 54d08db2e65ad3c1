//! PT2E leaves the float weights in the archive beside the quantized ones. They must cost nothing.

use depute::Program;
use depute::ir::{DType, NodeKind, Tensor};
use depute_tests::{lower, quantized, saved};

/// These delegate everything, a part and nothing.
const ROUTES: [&[&str]; 3] = [&["cpu"], &["cpu:source_fn=torch.nn.Linear,torch.nn.Conv2d"], &["cpu:op=aten.sin"]];

/// The float weights of two or more dims that nothing reads.
fn unused_floats(program: &Program) -> Vec<&Tensor> {
    let use_counts = program.graph().use_counts();
    let unused = program.graph().nodes().filter(|node| use_counts[node.id().index()] == 0);
    let tensors = unused.filter_map(|node| match &node.node().kind {
        NodeKind::Constant(weight) => Some(&weight.tensor),
        _ => None,
    });
    tensors.filter(|tensor| tensor.dtype() == DType::F32 && tensor.shape().len() > 1).collect()
}

#[test]
fn they_stay_in_the_program_and_reach_no_lowered_artifact() {
    let mut checked = 0;
    for case in quantized() {
        let program = case.program();
        let unused = unused_floats(&program);
        if unused.is_empty() {
            continue;
        }
        let is_in = |artifact: &[u8], weight: &Tensor| {
            memchr::memmem::find(artifact, weight.storage().bytes().unwrap()).is_some()
        };
        assert!(unused.iter().all(|weight| is_in(&saved(&program), weight)), "{}", case.name);
        for targets in ROUTES {
            let artifact = saved(&lower(&program, targets));
            assert!(!unused.iter().any(|weight| is_in(&artifact, weight)), "{}, {targets:?}", case.name);
        }
        checked += 1;
    }
    assert!(checked > 15, "{checked}");
}

#[cfg(target_os = "linux")]
#[test]
fn they_are_not_paged_in_by_reading_lowering_saving_or_running() {
    use depute::ir::{Builder, Storage, Strided, TensorType, args};
    use depute_tests::{run, session};

    const SIDE: usize = 4096;
    let ones = |shape: &[usize]| Tensor::from_values(DType::F32, shape, &vec![1.0; shape.iter().product()]).unwrap();
    // Transposed, so that making it contiguous would show too.
    let layout = Strided { shape: vec![SIDE, SIDE], strides: vec![1, SIDE], offset: 0 };
    let mut builder = Builder::new();
    builder.constant("unused", Tensor::new(DType::F32, layout, Storage::new(vec![1; 4 * SIDE * SIDE])).unwrap());
    let weight = builder.constant("weight", ones(&[4, 4]));
    let x = builder.input("x", TensorType::new(DType::F32, [4, 4]));
    let product = builder.call("aten.linear.default", args![x, weight]).unwrap();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    depute::pt2::write(&Program::new(builder.finish(vec![product])).unwrap(), &mut file).unwrap();

    let program = depute::from_storage(&Storage::map_file(file.path()).unwrap()).unwrap();
    run(&mut session(&program), &[ones(&[4, 4])]).unwrap();
    for targets in ROUTES {
        saved(&lower(&program, targets));
    }
    let megabytes = resident_kilobytes(file.path()) / 1024;
    assert!(megabytes < 16, "{megabytes} of 64 MB were paged in");
}

/// How much of a mapped file this process has touched.
#[cfg(target_os = "linux")]
fn resident_kilobytes(file: &std::path::Path) -> usize {
    let mappings = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let mut of_the_file = mappings.lines().skip_while(|line| !line.ends_with(file.to_str().unwrap()));
    let resident = of_the_file.find_map(|line| line.strip_prefix("Rss:")).unwrap();
    resident.trim_end_matches("kB").trim().parse().unwrap()
}
