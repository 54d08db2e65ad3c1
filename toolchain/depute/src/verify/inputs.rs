use depute_ir::{DType, Program, Sizes, Tensor, Val};

use crate::{Error, Result};

/// Numbers between 0 and 1, the same every time.
pub(super) struct Uniform(u64);

impl Uniform {
    pub fn new() -> Uniform {
        Uniform(0x9E37_79B9_7F4A_7C15)
    }

    pub fn next(&mut self) -> f64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 40) as f64 / f64::from(1 << 24)
    }
}

/// Inputs that a program accepts, the same every time: floats between -2 and 2, and integers that are 0 or 1, which
/// are valid as indices and as masks. Sizes are the smallest, from 3 up, that the guards allow.
pub fn generated_inputs(program: &Program) -> Result<Vec<Tensor>> {
    let candidate = |wanted: i64| {
        let mut sizes = Sizes::new();
        for symbol in program.graph().free_symbols() {
            sizes.bind(symbol, wanted.max(*symbol.range().start()).min(*symbol.range().end()));
        }
        program
            .interface()
            .guards
            .iter()
            .all(|guard| sizes.eval(&guard.condition).is_ok_and(|holds| holds != 0))
            .then_some(sizes)
    };
    let sizes = (3..=4096)
        .find_map(candidate)
        .ok_or_else(|| Error::Check("no sizes were found that the model accepts; give inputs".into()))?;
    let mut uniform = Uniform::new();
    let generate = |input: depute_ir::NodeView<'_>| match &input.val {
        Val::Tensor(tensor) => Tensor::filled(tensor.dtype, &sizes.shape(&tensor.shape)?, |mut values| {
            (0..values.numel()).for_each(|at| {
                values
                    .set(at, if tensor.dtype.is_float() { 4.0 * uniform.next() - 2.0 } else { uniform.next().round() })
            });
            Ok(())
        }),
        Val::Size(size) => Tensor::from_values(DType::I64, &[], &[sizes.eval(size)?]),
        other => Err(depute_ir::Error::Invalid(format!("an input cannot be {other}"))),
    };
    Ok(program.graph().inputs().map(generate).collect::<Result<_, _>>()?)
}
