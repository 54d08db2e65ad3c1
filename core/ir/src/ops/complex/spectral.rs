//! PyTorch's spellings of Fourier transforms, as calls of the three that the table has.

use super::{ComplexCall, Value};
use crate::{Arg, args};

/// For each stem after `fft_`: what the transform takes and gives, and whether it is an inverse one.
const STEMS: [(&str, &str, bool); 6] = [
    ("fft", "c2c", false),
    ("ifft", "c2c", true),
    ("rfft", "r2c", false),
    ("ihfft", "r2c", true),
    ("hfft", "c2r", false),
    ("irfft", "c2r", true),
];

fn stem_of(name: &str) -> Option<(&'static str, bool)> {
    let stem = name.strip_prefix("fft_")?.trim_end_matches(['2', 'n']);
    STEMS.iter().find(|(known, ..)| *known == stem).map(|(_, kind, is_inverse)| (*kind, *is_inverse))
}

/// Whether the op works with complex numbers even if its operands and results are real.
pub(crate) fn is_spectral(op: &str) -> bool {
    let name = op.strip_prefix("aten.").and_then(|rest| rest.split('.').next());
    name.is_some_and(|name| name == "stft" || stem_of(name).is_some())
}

pub(super) fn transform(call: ComplexCall<'_>) -> Option<Value<'_>> {
    let transformed = match call.name() {
        "stft" | "istft" => return Some(short_time(call)),
        "_fft_c2c" | "_fft_r2c" | "_fft_c2r" => decomposed(call),
        name => public(call, stem_of(name)?),
    };
    Some(transformed)
}

fn fourier<'c>(call: ComplexCall<'c>, kind: &str, sizes: Arg, dims: Arg, scale: &str, is_inverse: bool) -> Value<'c> {
    let signal = call.input().to(call.result.dtype);
    let signal = if kind == "r2c" { signal.real() } else { signal.pairs() };
    let result = signal.apply("depute.fourier", args![kind, sizes, dims, scale, is_inverse]);
    if kind == "c2r" { Value::Real(result) } else { Value::Pairs(result) }
}

fn public<'c>(call: ComplexCall<'c>, (kind, is_inverse): (&str, bool)) -> Value<'c> {
    let c = call.c;
    let (sizes, dims) = match call.name().chars().last() {
        Some('n') => (c.arg("s"), c.arg("dim")),
        Some('2') => (c.arg("s"), c.arg_or("dim", [-2, -1])),
        _ => (c.has("n").then(|| [c.arg("n")]).into(), [c.arg_or("dim", -1)].into()),
    };
    let scale = match c.string("norm").as_str() {
        "ortho" => "root",
        norm if (norm == "forward") != is_inverse => "count",
        _ => "none",
    };
    fourier(call, kind, sizes, dims, scale, is_inverse)
}

fn decomposed(call: ComplexCall<'_>) -> Value<'_> {
    let c = call.c;
    let scale = match c.int("normalization") {
        0 => "none",
        1 => "root",
        _ => "count",
    };
    let (kind, sizes, is_inverse) = match call.name() {
        "_fft_c2c" => ("c2c", Arg::None, !c.flag("forward")),
        "_fft_r2c" => (if c.flag("onesided") { "r2c" } else { "c2c" }, Arg::None, false),
        _ => {
            let mut sizes = vec![Arg::from(-1); c.ints("dim").len().saturating_sub(1)];
            sizes.push(c.arg("last_dim_size"));
            ("c2r", sizes.into(), true)
        }
    };
    fourier(call, kind, sizes, c.arg("dim"), scale, is_inverse)
}

fn short_time(call: ComplexCall<'_>) -> Value<'_> {
    let c = call.c;
    if c.optional("window").is_some_and(|window| call.value_of(window).is_complex()) {
        return Value::Real(c.unsupported("a complex window"));
    }
    if c.flag("align_to_window") {
        return Value::Real(c.unsupported("`align_to_window`"));
    }
    let result = if call.name() == "istft" {
        c.forward("depute.istft", Vec::new())[0]
    } else {
        let is_centred = if c.has("center") { c.flag("center") } else { c.op().is("aten.stft.center") };
        let changes = vec![("is_complex", call.input().is_complex().into()), ("center", is_centred.into())];
        c.forward("depute.stft", changes)[0]
    };
    // A spectrum that is asked for as real numbers is the pairs themselves.
    if call.result.is_complex { Value::Pairs(result) } else { Value::Real(result) }
}
