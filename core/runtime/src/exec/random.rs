//! Random ops. They have PyTorch's distributions, and draw from the session's generator, whose stream is not PyTorch's.

use depute_ir::ops::Args;
use depute_ir::{Arg, DType, Error, Op, Result, TensorMut, TensorRef};
use rand::Rng;
use rand::seq::SliceRandom;
use rand_distr::{Binomial, Cauchy, Distribution, Exp1, Gamma, Poisson, StandardNormal};

pub(crate) type Generator = rand::rngs::SmallRng;

/// Takes a call's operands in order, and fills its results.
pub(crate) type Sampler = Box<dyn FnMut(&mut Generator, &[TensorRef<'_>], &mut [TensorMut<'_>]) -> Result<()> + Send>;

type Prepare = fn(&Call<'_>) -> Result<Sampler>;

/// `-scale * alpha` of SELU, which alpha dropout gives to the elements that it drops.
const SELU_FLOOR: f64 = -1.758_099_340_847_376_6;

/// A call whose sizes are known.
pub(crate) struct Call<'a> {
    pub args: Args<'a>,
    /// Of the first result.
    pub shape: &'a [usize],
    pub dtype: DType,
}

/// Whether a session runs this op by drawing from its generator.
pub fn is_random(op: &Op) -> bool {
    sampler_for(op).is_some()
}

/// How to prepare a call of this op, if it is a random one.
pub(crate) fn sampler_for(op: &Op) -> Option<Prepare> {
    Some(match op.family().strip_prefix("aten.").filter(|_| op.is_opaque())? {
        "rand" | "rand_like" | "uniform" => uniform,
        "randn" | "randn_like" | "normal" | "normal_functional" => {
            |call| call.each([("mean", 0.0), ("std", 1.0)], |generator, [mean, std]| normal(generator, mean, std))
        }
        "log_normal" => |call| {
            call.each([("mean", 1.0), ("std", 2.0)], |generator, [mean, std]| Some(normal(generator, mean, std)?.exp()))
        },
        "exponential" => {
            |call| call.each([("lambd", 1.0)], |generator, [rate]| (rate > 0.0).then(|| exponential(generator) / rate))
        }
        "geometric" => |call| {
            let trials = |generator: &mut Generator, p: f64| (exponential(generator) / -(-p).ln_1p()).floor() + 1.0;
            call.each([("p", 0.5)], move |generator, [p]| (p > 0.0 && p < 1.0).then(|| trials(generator, p)))
        },
        "cauchy" => |call| {
            let parameters = [("median", 0.0), ("sigma", 1.0)];
            call.each(parameters, |generator, [median, scale]| Some(Cauchy::new(median, scale).ok()?.sample(generator)))
        },
        "poisson" => |call| {
            call.each([("self", 0.0)], |generator, [rate]| match rate {
                0.0 => Some(0.0),
                _ => Some(Poisson::new(rate).ok()?.sample(generator)),
            })
        },
        "binomial" => |call| {
            let parameters = [("count", 0.0), ("prob", 0.0)];
            call.each(parameters, |generator, [count, p]| {
                Some(Binomial::new(count as u64, p).ok()?.sample(generator) as f64)
            })
        },
        "_standard_gamma" => |call| call.each([("self", 1.0)], |generator, [shape]| gamma(generator, shape)),
        "_sample_dirichlet" => dirichlet,
        "bernoulli" => bernoulli,
        "randint" | "randint_like" | "random" => integers,
        "randperm" => permutation,
        "multinomial" => multinomial,
        "dropout" | "native_dropout" | "feature_dropout" | "alpha_dropout" | "feature_alpha_dropout" => dropout,
        "rrelu" => |call| {
            let parameters = [("self", 0.0), ("lower", 0.125), ("upper", 1.0 / 3.0)];
            call.each(parameters, |generator, [x, lower, upper]| {
                Some(if x > 0.0 { x } else { x * (lower + (upper - lower) * generator.random::<f64>()) })
            })
        },
        _ => return None,
    })
}

/// A parameter of a distribution.
enum Parameter {
    Fixed(f64),
    /// An operand, with the size and stride of each of the result's dims from the last one on.
    Operand(usize, Vec<(usize, usize)>),
}

impl Parameter {
    fn at(&self, inputs: &[TensorRef<'_>], mut element: usize) -> f64 {
        let (operand, dims) = match self {
            Parameter::Fixed(value) => return *value,
            Parameter::Operand(operand, dims) => (*operand, dims),
        };
        let mut position = 0;
        for (size, stride) in dims {
            position += element % size * stride;
            element /= size;
        }
        inputs[operand].get(position)
    }
}

impl Call<'_> {
    fn count(&self) -> usize {
        self.shape.iter().product()
    }

    fn parameter(&self, name: &str, default: f64) -> Result<Parameter> {
        let Some(operand) = self.args.get(name).as_operand() else {
            return Ok(Parameter::Fixed(self.args.get(name).as_f64().unwrap_or(default)));
        };
        let mut stride = 1;
        let mut dims = Vec::new();
        for (own, size) in self.args.shape(name)?.into_iter().rev().zip(self.shape.iter().rev()) {
            if own != 1 && own != *size {
                return Err(Error::Invalid(format!("`{name}` does not broadcast to the result")));
            }
            dims.push((*size, if own == 1 { 0 } else { stride }));
            stride *= own;
        }
        Ok(Parameter::Operand(operand.index(), dims))
    }

    /// Draws each element by itself. `draw` gives `None` for parameters that no distribution has.
    fn each<const N: usize>(
        &self,
        named: [(&str, f64); N],
        draw: impl Fn(&mut Generator, [f64; N]) -> Option<f64> + Send + 'static,
    ) -> Result<Sampler> {
        let parameters =
            named.iter().map(|(name, default)| self.parameter(name, *default)).collect::<Result<Vec<_>>>()?;
        let count = self.count();
        Ok(Box::new(move |generator, inputs, outputs| {
            for element in 0..count {
                let values = std::array::from_fn(|index| parameters[index].at(inputs, element));
                outputs[0].set(element, draw(generator, values).ok_or_else(|| no_distribution(&values))?);
            }
            Ok(())
        }))
    }
}

fn no_distribution(parameters: &[f64]) -> Error {
    Error::Invalid(format!("no such distribution has the parameters {parameters:?}"))
}

/// The bits of precision of a float dtype, or those of the greatest value of any other.
fn digits(dtype: DType) -> u32 {
    match dtype {
        DType::Bool => 1,
        DType::BF16 => 8,
        DType::F16 => 11,
        DType::F32 => 24,
        DType::F64 => 53,
        DType::U8 | DType::U16 | DType::U32 => dtype.size() as u32 * 8,
        _ => dtype.size() as u32 * 8 - 1,
    }
}

/// With no more bits than the dtype holds, so that rounding cannot give one.
fn uniform(call: &Call<'_>) -> Result<Sampler> {
    let digits = digits(call.dtype);
    call.each([("from", 0.0), ("to", 1.0)], move |generator, [from, to]| {
        let fraction = (generator.random::<u64>() >> (64 - digits)) as f64 / (1u64 << digits) as f64;
        (from <= to).then_some(from + (to - from) * fraction)
    })
}

fn normal(generator: &mut Generator, mean: f64, std: f64) -> Option<f64> {
    (std >= 0.0).then(|| mean + std * generator.sample::<f64, _>(StandardNormal))
}

fn exponential(generator: &mut Generator) -> f64 {
    generator.sample::<f64, _>(Exp1).max(f32::MIN_POSITIVE.into())
}

fn gamma(generator: &mut Generator, shape: f64) -> Option<f64> {
    Some(Gamma::new(shape, 1.0).ok()?.sample(generator).max(f32::MIN_POSITIVE.into()))
}

fn bernoulli(call: &Call<'_>) -> Result<Sampler> {
    let chance = if call.args.op().is("aten.bernoulli.default") { "self" } else { "p" };
    call.each([(chance, 0.5)], |generator, [p]| (0.0..=1.0).contains(&p).then(|| f64::from(generator.random_bool(p))))
}

fn dirichlet(call: &Call<'_>) -> Result<Sampler> {
    let count = call.count();
    let mut row = vec![0.0; call.shape.last().copied().unwrap_or(1).max(1)];
    Ok(Box::new(move |generator, inputs, outputs| {
        for start in (0..count).step_by(row.len()) {
            for (column, draw) in row.iter_mut().enumerate() {
                let concentration = inputs[0].get(start + column);
                *draw = gamma(generator, concentration).ok_or_else(|| no_distribution(&[concentration]))?;
            }
            let total: f64 = row.iter().sum();
            row.iter().enumerate().for_each(|(column, draw)| outputs[0].set(start + column, draw / total));
        }
        Ok(())
    }))
}

fn integers(call: &Call<'_>) -> Result<Sampler> {
    let bound =
        |names: [&str; 2]| names.map(|name| call.args.get(name)).into_iter().find(|arg| !arg.is_none()).cloned();
    let [low, high] = [bound(["low", "from"]), bound(["high", "to"])];
    let greatest = ((1u64 << digits(call.dtype)) - u64::from(!call.dtype.is_float())) as i64;
    let count = call.count();
    Ok(Box::new(move |generator, inputs, outputs| {
        let value = |bound: &Option<Arg>| match bound.as_ref()? {
            Arg::Int(size) => size.as_const(),
            other => Some(inputs[other.as_operand()?.index()].get::<i64>(0)),
        };
        let range = value(&low).unwrap_or(0)..=value(&high).map_or(greatest, |high| high.saturating_sub(1));
        if range.is_empty() {
            return Err(Error::Invalid(format!("there is no integer in {range:?}")));
        }
        (0..count).for_each(|element| outputs[0].set(element, generator.random_range(range.clone())));
        Ok(())
    }))
}

fn permutation(call: &Call<'_>) -> Result<Sampler> {
    let mut order = vec![0; call.count()];
    Ok(Box::new(move |generator, _, outputs| {
        order.iter_mut().zip(0i64..).for_each(|(slot, number)| *slot = number);
        order.shuffle(generator);
        order.iter().enumerate().for_each(|(element, number)| outputs[0].set(element, *number));
        Ok(())
    }))
}

fn multinomial(call: &Call<'_>) -> Result<Sampler> {
    let shape = call.args.shape("self")?;
    let classes = shape.last().copied().unwrap_or(1);
    let samples = call.shape.last().copied().unwrap_or(1);
    let rows = call.count().checked_div(samples).unwrap_or(0);
    let replaces = call.args.flag("replacement")? || samples == 1;
    let mut keys: Vec<(f64, usize)> = vec![(0.0, 0); classes];
    Ok(Box::new(move |generator, inputs, outputs| {
        for row in 0..rows {
            let mut total = 0.0;
            for (class, key) in keys.iter_mut().enumerate() {
                let weight: f64 = inputs[0].get(row * classes + class);
                total += if weight >= 0.0 { weight } else { f64::NAN };
                // Without replacement, the classes race, each at the rate of its weight.
                *key = (if replaces { total } else { exponential(generator) / weight.abs() }, class);
            }
            if !total.is_normal() || !replaces && samples > classes {
                return Err(Error::Invalid("the weights must be finite, not negative, and enough to draw from".into()));
            }
            if !replaces {
                keys.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
            }
            for sample in 0..samples {
                let mark = generator.random_range(0.0..total);
                let place = if replaces { keys.partition_point(|(sum, _)| *sum <= mark) } else { sample };
                outputs[0].set(row * samples + sample, keys[place].1 as i64);
            }
        }
        Ok(())
    }))
}

fn dropout(call: &Call<'_>) -> Result<Sampler> {
    let family = call.args.op().family();
    let is_training = !call.args.has("train") || call.args.flag("train")?;
    let p = if is_training { call.args.float("p")? } else { 0.0 };
    if !(0.0..=1.0).contains(&p) {
        return Err(no_distribution(&[p]));
    }
    // How many neighbours are dropped together.
    let run = if family.contains("feature") { call.shape.iter().skip(2).product() } else { 1 };
    let (scale, shift, dropped) = match family.contains("alpha") {
        _ if p == 1.0 => (0.0, 0.0, 0.0),
        true => {
            let scale = ((SELU_FLOOR * SELU_FLOOR * p + 1.0) * (1.0 - p)).sqrt().recip();
            (scale, -scale * SELU_FLOOR * p, scale * SELU_FLOOR)
        }
        false => ((1.0 - p).recip(), 0.0, 0.0),
    };
    let count = call.count();
    Ok(Box::new(move |generator, inputs, outputs| {
        let mut is_kept = true;
        for element in 0..count {
            if element % run == 0 {
                is_kept = !generator.random_bool(p);
            }
            let x: f64 = inputs[0].get(element);
            outputs[0].set(element, if is_kept { x * scale } else { x * 0.0 + dropped } + shift);
            outputs[1..].iter_mut().for_each(|mask| mask.set(element, i64::from(is_kept)));
        }
        Ok(())
    }))
}
