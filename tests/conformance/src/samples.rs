//! One-op programs, drawn from the ops' schemas alone. A draw is kept if the reference kernels run it.

use depute::ir::ops::Parameter;
use depute::ir::{Arg, Builder, DType, Op, TensorType};
use depute::runtime::Runtime;
use depute::{Program, Tensor, verify};

/// How many samples to keep of each dtype.
const DTYPES: [(DType, usize); 4] = [(DType::F32, 4), (DType::F16, 1), (DType::I64, 1), (DType::Bool, 1)];
const DRAWS: usize = 120;
const SHAPES: [&[usize]; 10] =
    [&[3, 19], &[4, 4], &[2, 3, 5], &[3, 3, 3], &[2, 2, 5, 4], &[3, 3, 3, 3], &[2, 2, 2, 3, 3], &[6], &[], &[0, 3]];

pub fn all() -> Vec<Program> {
    let mut samples = Vec::new();
    for (op, (dtype, count)) in
        Op::all().iter().filter(|op| op.control().is_none()).flat_map(|op| DTYPES.map(|dtype| (op, dtype)))
    {
        let mut dice = Dice::seeded_by(&[op.name(), dtype.name()]);
        let draws =
            (0..DRAWS).filter_map(|_| Draw { dice: &mut dice, builder: Builder::new(), dtype, shape: &[] }.program(op));
        samples.extend(draws.filter(runs).take(count));
    }
    samples
}

fn runs(program: &Program) -> bool {
    let attempt = || {
        let inputs = verify::generated_inputs(program).ok()?;
        let borrowed = inputs.iter().map(Tensor::as_ref).collect::<Result<Vec<_>, _>>().ok()?;
        Runtime::new().load(program).ok()?.session().ok()?.run(&borrowed).ok().map(drop)
    };
    attempt().is_some()
}

/// Makes the same choices on every run.
pub struct Dice(u64);

impl Dice {
    /// Seeded by name, so that a new sample changes no other.
    pub fn seeded_by(names: &[&str]) -> Dice {
        let bytes = names.iter().flat_map(|name| name.bytes());
        Dice(bytes.fold(1, |hash, byte| hash.wrapping_mul(131).wrapping_add(byte.into())))
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        choices[(self.0 >> 33) as usize % choices.len()].clone()
    }
}

struct Draw<'a> {
    dice: &'a mut Dice,
    builder: Builder,
    dtype: DType,
    /// The first tensor's shape, to which the other arguments are made to relate.
    shape: &'static [usize],
}

impl Draw<'_> {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        self.dice.pick(choices)
    }

    fn program(mut self, op: &Op) -> Option<Program> {
        self.shape = self.pick(&SHAPES);
        let args = op.schema().parameters().iter().map(|parameter| self.arg(parameter)).collect::<Option<_>>()?;
        let call = self.builder.call_op(op, args).ok()?;
        let results = self.builder.elements(call).ok()?.as_slice().to_vec();
        Program::new(self.builder.finish(results)).ok()
    }

    fn arg(&mut self, parameter: &Parameter) -> Option<Arg> {
        let kind = parameter.kind();
        let name = parameter.name();
        let usual = parameter.default().cloned().or(kind.ends_with('?').then_some(Arg::None));
        let base = kind.split(['(', '[', '?']).next()?;
        if usual.is_some()
            && (self.pick(&[true, false]) || !["Tensor", "int", "SymInt", "bool", "Scalar"].contains(&base))
        {
            return usual;
        }
        let is_list = kind.contains('[');
        let last = self.shape.last().copied().unwrap_or(1);
        Some(match base {
            "Tensor" if is_list => {
                Arg::List((0..self.pick(&[1, 2])).map(|_| self.tensor(name)).collect::<Option<_>>()?)
            }
            "Tensor" => self.tensor(name)?,
            "int" | "SymInt" if is_list => {
                let each = self.pick(&[0, 1, 1, 2]);
                let spatial = self.shape.len().saturating_sub(2).max(1);
                let length = kind.split(['[', ']']).nth(1)?.parse().unwrap_or(self.pick(&[1, 2, spatial]));
                let reversed = (0..self.shape.len()).rev().collect();
                self.pick(&[
                    vec![each; length],
                    vec![each; length],
                    vec![each; length],
                    self.shape.to_vec(),
                    reversed,
                    vec![last],
                ])
                .into()
            }
            "int" | "SymInt" => self.pick(&[0, 1, 1, 2, -1]).into(),
            "bool" if is_list => [true; 3].into(),
            "bool" => self.pick(&[false, true]).into(),
            "Scalar" if !self.dtype.is_float() => self.pick(&[1, 2]).into(),
            "Scalar" | "float" if !is_list => self.pick(&[0.5, 1.0, 2.0]).into(),
            "ScalarType" => self.pick(&[DType::F32, DType::I64, DType::Bool]).into(),
            "str" => self.pick(&["sum", "amax", "ij", "same", "ab,cb->ac"]).into(),
            _ => return None,
        })
    }

    /// Later tensors are sometimes weights, since backends treat those apart.
    fn tensor(&mut self, name: &str) -> Option<Arg> {
        let shape = self.shape.to_vec();
        let count = self.builder.node_count();
        let dtype = match name {
            "index" | "indices" | "offsets" => DType::I64,
            "mask" | "condition" => DType::Bool,
            _ => self.dtype,
        };
        let along = |axis: Option<&usize>| Vec::from_iter(axis.copied());
        let related = [
            shape.clone(),
            shape.clone(),
            along(shape.last()),
            along(shape.get(1)),
            shape.iter().rev().copied().collect(),
        ];
        let shape = if count == 0 { shape } else { self.pick(&related) };
        if count == 0 || !dtype.is_float() || self.pick(&[true, false]) {
            return Some(self.builder.input(&format!("{name}_{count}"), TensorType::new(dtype, shape)).into());
        }
        let values: Vec<f64> =
            (0..shape.iter().product()).map(|_| self.pick(&[-1.5, -0.25, 0.125, 0.75, 1.25, 2.0])).collect();
        Some(
            self.builder.constant(&format!("{name}_{count}"), Tensor::from_values(dtype, &shape, &values).ok()?).into(),
        )
    }
}
