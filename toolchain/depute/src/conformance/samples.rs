//! One-op programs, drawn from the ops' schemas alone. A draw is kept if the reference kernels run it.

use std::ops::RangeInclusive;

use depute_ir::ops::Parameter;
use depute_ir::{Arg, Builder, DType, NodeView, Op, Result, TensorType};
use depute_runtime::Runtime;

use crate::{Program, Tensor, verify};

/// How many samples to keep of each dtype.
const DTYPES: [(DType, usize); 4] = [(DType::F32, 4), (DType::F16, 1), (DType::I64, 1), (DType::Bool, 1)];
const DRAWS: usize = 120;
pub const SHAPES: [&[usize]; 10] =
    [&[3, 19], &[4, 4], &[2, 3, 5], &[3, 3, 3], &[2, 2, 5, 4], &[3, 3, 3, 3], &[2, 2, 2, 3, 3], &[6], &[], &[0, 3]];

pub fn all() -> Vec<Program> {
    let mut samples = Vec::new();
    for (op, (dtype, count)) in
        Op::all().iter().filter(|op| op.control().is_none()).flat_map(|op| DTYPES.map(|dtype| (op, dtype)))
    {
        let mut dice = Dice::seeded_by(&[op.name(), dtype.name()]);
        let draws = (0..DRAWS).filter_map(|_| program(op, dtype, &mut dice));
        samples.extend(draws.filter(runs).take(count));
    }
    samples
}

/// The op table does not mind lists that are too long, or a `conv2d` of another rank, but PyTorch exports neither.
fn has_usual_windows(node: NodeView<'_>) -> bool {
    let Some(args) = node.args().filter(|args| args.has("stride") && (args.has("weight") || args.has("kernel_size")))
    else {
        return true;
    };
    let named = (1..=3).find(|dims| args.op().name().contains(&format!("{dims}d")));
    let of_weight = args.tensor("weight").ok().map(|weight| weight.rank().saturating_sub(2));
    let Some(dims) = of_weight.or(named) else { return true };
    let lists = ["kernel_size", "stride", "padding", "output_padding", "dilation"].map(|name| args.list(name).len());
    named.is_none_or(|named| named == dims) && lists.iter().all(|length| [0, 1, dims].contains(length))
}

/// Whether PyTorch could have exported it, and the reference kernels run it.
pub fn runs(program: &Program) -> bool {
    let attempt = || {
        let inputs = verify::generated_inputs(program).ok()?;
        let borrowed = inputs.iter().map(Tensor::as_ref).collect::<Result<Vec<_>, _>>().ok()?;
        Runtime::new().load(program).ok()?.session().ok()?.run(&borrowed).ok().map(drop)
    };
    program.graph().nodes().all(has_usual_windows) && attempt().is_some()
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

    pub fn floats(&mut self, dtype: DType, shape: &[usize], range: RangeInclusive<f64>) -> Result<Tensor> {
        let (least, greatest) = range.into_inner();
        let choices = Vec::from_iter((0..=100).map(|percent| least + (greatest - least) * f64::from(percent) / 100.0));
        let values: Vec<f64> = (0..shape.iter().product()).map(|_| self.pick(&choices)).collect();
        Tensor::from_values(dtype, shape, &values)
    }
}

fn program(op: &Op, dtype: DType, dice: &mut Dice) -> Option<Program> {
    let mut builder = Builder::new();
    let shape = dice.pick(&SHAPES);
    let mut draw = Draw { dice, builder: &mut builder, dtype, shape };
    let args = op.schema().parameters().iter().map(|parameter| draw.arg(parameter)).collect::<Option<_>>()?;
    let call = builder.call_op(op, args).ok()?;
    let results = builder.elements(call).ok()?.as_slice().to_vec();
    Program::new(builder.finish(results)).ok()
}

/// Draws the arguments of one call.
pub struct Draw<'a> {
    pub dice: &'a mut Dice,
    pub builder: &'a mut Builder,
    pub dtype: DType,
    /// The first tensor's shape, to which the other arguments are made to relate.
    pub shape: &'a [usize],
}

impl Draw<'_> {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        self.dice.pick(choices)
    }

    pub fn arg(&mut self, parameter: &Parameter) -> Option<Arg> {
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
