//! What `verify` takes for the same result.

use depute::ir::{DType, Delegate, Sizes, TensorMut, TensorRef};
use depute::lower::{Mode, to_backends};
use depute::partitioners::CapabilityPartitioner;
use depute::runtime::{BackendError, Context, Executable, Loader, Prepared};
use depute::{Backends, Program, Tensor, cpu, verify};
use depute_tests::cases;

fn mismatches(program: &Program, backends: &Backends, inputs: &[Tensor]) -> Vec<String> {
    let everything = CapabilityPartitioner::new(backends.get("cpu").unwrap());
    let (planned, reports) = to_backends(program, &[&everything], Mode::DRY_RUN).unwrap();
    let inputs: Vec<_> = inputs.iter().map(|input| input.as_ref().unwrap()).collect();
    let verdicts = verify::delegates(&planned, &reports, backends, &inputs).unwrap();
    verdicts.into_iter().filter_map(|verdict| verdict.mismatch).collect()
}

fn on_generated_inputs(text: &str, backends: &Backends) -> Vec<String> {
    let program = text.parse().unwrap();
    mismatches(&program, backends, &verify::generated_inputs(&program).unwrap())
}

/// The CPU backend, but for giving zero in place of every small float.
struct Flushing<T>(T);

impl Loader for Flushing<cpu::CpuLoader> {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn load(&self, delegate: &Delegate) -> Result<Box<dyn Executable>, BackendError> {
        Ok(Box::new(Flushing(self.0.load(delegate)?)))
    }
}

impl Executable for Flushing<Box<dyn Executable>> {
    fn prepare(&self, sizes: &Sizes, threads: usize) -> Result<Box<dyn Prepared>, BackendError> {
        Ok(Box::new(Flushing(self.0.prepare(sizes, threads)?)))
    }
}

impl Prepared for Flushing<Box<dyn Prepared>> {
    fn scratch_bytes(&self) -> usize {
        self.0.scratch_bytes()
    }

    fn run(
        &mut self,
        inputs: &[TensorRef<'_>],
        outputs: &mut [TensorMut<'_>],
        context: Context<'_>,
    ) -> Result<(), BackendError> {
        self.0.run(inputs, outputs, context)?;
        for output in outputs.iter_mut().filter(|output| output.dtype.is_float()) {
            let small = if output.dtype == DType::F16 { 1e-3 } else { 1e-7 };
            let values: Vec<f64> = TensorRef { dtype: output.dtype, shape: output.shape, bytes: output.bytes }.to_vec();
            for (at, _) in values.iter().enumerate().filter(|(_, value)| value.abs() < small) {
                output.set(at, 0.0);
            }
        }
        Ok(())
    }
}

fn flushing() -> Backends {
    Backends::default().with(cpu::CpuBackend::default(), Flushing(cpu::CpuLoader::default()))
}

#[test]
fn zeros_do_not_pass_for_small_results() {
    for (dtype, factor) in [("f64", 1e-20), ("f32", 1e-8), ("f32", 1e-30), ("bf16", 1e-8), ("f16", 1e-4)] {
        for last in ["neg", "relu", "amax"] {
            let text = format!(
                "%x = input : {dtype}[8, 8]  %small = aten.mul.Tensor(%x, {factor:e})
                %y = aten.{last}.default(%small)  return (%y)"
            );
            assert_eq!(on_generated_inputs(&text, &Backends::default()), [""; 0], "{text}");
            let found = on_generated_inputs(&text, &flushing());
            assert!(found.len() == 1 && found[0].contains("aten.mul.Tensor"), "{text}: {found:?}");
        }
    }
}

#[test]
fn the_kit_fails_a_backend_that_loses_small_results() {
    let failures = depute_conformance::check(&flushing(), "cpu").failures;
    assert!(failures.iter().any(|failure| failure.contains("has 0 at element")), "{failures:?}");
}

#[test]
fn what_is_left_of_terms_that_cancel_is_no_mismatch() {
    for dtype in ["f32", "f16", "bf16"] {
        for body in [
            "%n = aten.layer_norm.default(%x, [300])  %y = aten.mean.dim(%n, [1])",
            "%m = aten.mean.dim(%x, [1], True)  %d = aten.sub.Tensor(%x, %m)  %y = aten.sum.default(%d)",
            "%s = aten.softmax.int(%x, 1)  %t = aten.sum.dim_IntList(%s, [1])  %y = aten.sub.Tensor(%t, 1)",
        ] {
            let text = format!("%x = input : {dtype}[4, 300]  {body}  return (%y)");
            assert_eq!(on_generated_inputs(&text, &Backends::default()), [""; 0], "{text}");
        }
    }
}

#[test]
fn the_cpu_backend_raises_no_alarm_on_any_case() {
    for case in cases() {
        let program = case.program();
        assert_eq!(mismatches(&program, &Backends::default(), &case.inputs(&program)[0]), [""; 0], "{}", case.name);
    }
}

#[test]
fn a_tensor_is_judged_by_its_own_scale() {
    let differs = |actual: &[f64], expected: &[f64]| {
        let [actual, expected] =
            [actual, expected].map(|values| Tensor::from_values(DType::F32, &[values.len()], values).unwrap());
        verify::difference(actual.as_ref().unwrap(), expected.as_ref().unwrap()).is_some()
    };
    assert!(differs(&[0.0, 0.0], &[1e-6, 2e-6]));
    assert!(differs(&[1.001e-6, 2e-6], &[1e-6, 2e-6]));
    assert!(differs(&[1e-9, 0.0], &[0.0, 0.0]));
    assert!(differs(&[0.0, 0.1, -1e30], &[0.1, 0.1, -1e30]), "a mask's value excuses the rest");
    assert!(!differs(&[1e-12, 0.0, 0.0, 1e-6], &[0.0, 0.0, 0.0, 1e-6]), "a sparse tensor has no scale");
    assert!(!differs(&[0.0], &[1e-42]), "a subnormal may be flushed");
}
