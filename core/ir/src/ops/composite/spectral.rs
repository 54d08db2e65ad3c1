//! Fourier transforms in PyTorch's forms. A complex tensor is a real one with a last dim of two, which no `dim` counts.

use super::join::roll;
use super::{CompositeCall, Table, Term};
use crate::{Arg, DType, Dim, args};

const OPTIONS: &str = "*, ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None";

pub(super) fn register(table: &mut Table) {
    table.composite("aten.fft_fftshift.default(Tensor self, int[1]? dim=None) -> Tensor", |c| shift(c, 0));
    table.composite("aten.fft_ifftshift.default(Tensor self, int[1]? dim=None) -> Tensor", |c| shift(c, 1));
    table.composite(&format!("aten.fft_fftfreq.default(int n, float d=1.0, {OPTIONS}) -> Tensor"), |c| {
        let count = c.size("n");
        let numbers = c.arange(&count);
        frequencies(c, numbers.lt((&count + 1).floor_div(2)).pick(numbers, numbers - count))
    });
    table.composite(&format!("aten.fft_rfftfreq.default(int n, float d=1.0, {OPTIONS}) -> Tensor"), |c| {
        frequencies(c, c.arange(c.size("n").floor_div(2) + 1))
    });
    // PyTorch's is a view, and so this is taken again when its operand has been written to.
    table.composite("depute.conjugate.default(Tensor(a) self) -> Tensor(a)", |c| conjugate(c.input()));
    table.composite(
        "depute.fourier.default(Tensor self, str kind, SymInt[]? s, int[]? dim, str scale, bool inverse) -> Tensor",
        fourier,
    );
    table.composite(
        "depute.stft.default(Tensor self, bool is_complex, int n_fft, int? hop_length=None, int? win_length=None, Tensor? window=None, bool center=False, str pad_mode='reflect', bool normalized=False, bool? onesided=None) -> Tensor",
        short_time,
    );
    table.composite(
        "depute.istft.default(Tensor self, int n_fft, int? hop_length=None, int? win_length=None, Tensor? window=None, bool center=True, bool normalized=False, bool? onesided=None, int? length=None, bool return_complex=False) -> Tensor",
        inverse_short_time,
    );
}

fn shift(c: CompositeCall<'_>, rounding: i64) -> Term<'_> {
    let axes = if c.has("dim") { c.ints("dim") } else { c.input().all_axes() };
    axes.into_iter().fold(c.input(), |x, axis| roll(x, axis, &(x.size(axis) + rounding).floor_div(2)))
}

fn frequencies<'c>(c: CompositeCall<'c>, numbers: Term<'c>) -> Term<'c> {
    (numbers.to(DType::F64) / c.size("n") / c.float("d")).to(c.dtype().unwrap_or(DType::F32))
}

/// Cut, or followed by zeros.
fn resized<'c>(x: Term<'c>, axis: i64, size: &Dim) -> Term<'c> {
    let kept = x.slice(axis, 0, size.at_most(x.size(axis)));
    let missing = (size - x.size(axis)).at_least(0);
    if missing == 0 {
        return kept;
    }
    let whole = x.c.cat(vec![kept, x.c.full(&x.shape_with(axis, &[missing]), 0, x.dtype())], axis);
    // The sum of the two sizes need not simplify.
    whole.view(&x.shape_with(axis, std::slice::from_ref(size)))
}

fn conjugate(z: Term<'_>) -> Term<'_> {
    z * (z.c.arange(2) * -2 + 1).to(z.dtype())
}

fn as_complex(real: Term<'_>) -> Term<'_> {
    real.c.stack(vec![real, real.c.full(&real.shape(), 0, real.dtype())], -1)
}

fn from_complex<'c>(z: Term<'c>, axis: i64, length: &Dim, is_inverse: bool) -> Term<'c> {
    let rows = resized(z, axis, length).move_axis(axis, -2);
    rows.apply(if is_inverse { "depute.ifft" } else { "depute.fft" }, args![length]).move_axis(-2, axis)
}

fn from_real<'c>(x: Term<'c>, axis: i64, length: &Dim, is_inverse: bool) -> Term<'c> {
    let spectra = resized(x, axis, length).move_axis(axis, -1).apply("depute.rfft", args![length]);
    if is_inverse { conjugate(spectra) } else { spectra }.move_axis(-2, axis)
}

fn to_real<'c>(z: Term<'c>, axis: i64, length: &Dim, is_inverse: bool) -> Term<'c> {
    let rows = resized(z, axis, &(length.floor_div(2) + 1)).move_axis(axis, -2);
    if is_inverse { rows } else { conjugate(rows) }.apply("depute.irfft", args![length]).move_axis(-1, axis)
}

/// `kind` is `c2c`, `r2c` or `c2r`, which keep half of the last dim's spectrum. `scale` is `none`, `root` or `count`.
fn fourier(c: CompositeCall<'_>) -> Term<'_> {
    let kind = c.string("kind");
    let mut x = c.input();
    let rank = x.rank().saturating_sub(usize::from(kind != "r2c"));
    let given = c.sizes("s");
    let first_default = if c.has("s") { rank.saturating_sub(given.len()) } else { 0 };
    let axes = if c.has("dim") { c.ints("dim") } else { (first_default as i64..rank as i64).collect() };
    let axes: Vec<i64> = axes.into_iter().map(|axis| c.wrap(axis, rank)).collect();
    if axes.is_empty() && kind == "c2c" {
        return x;
    }
    if !c.require(rank > 0 && !axes.is_empty() && (!c.has("s") || given.len() == axes.len()), "the dims do not fit") {
        return c.failed();
    }
    let last = axes.len() - 1;
    let length_of = |(position, axis): (usize, &i64)| match given.get(position) {
        Some(length) if *length != -1 => length.clone(),
        _ if kind == "c2r" && position == last => (x.size(*axis) - 1) * 2,
        _ => x.size(*axis),
    };
    let lengths: Vec<Dim> = axes.iter().enumerate().map(length_of).collect();
    let dtype = x.dtype().or_float();
    let is_inverse = c.flag("inverse");
    x = x.to(dtype.arithmetic());
    if kind == "r2c" {
        x = from_real(x, axes[last], &lengths[last], is_inverse);
    }
    let complex_count = if kind == "c2c" { axes.len() } else { last };
    for (axis, length) in axes.iter().zip(&lengths).take(complex_count) {
        x = from_complex(x, *axis, length, is_inverse);
    }
    if kind == "c2r" {
        x = to_real(x, axes[last], &lengths[last], is_inverse);
    }
    let count = c.scalar(Dim::product(&lengths), x.dtype());
    match c.string("scale").as_str() {
        "root" => x / count.sqrt(),
        "count" => x / count,
        _ => x,
    }
    .to(dtype)
}

/// The length of a frame, the step between frames, and the window in the middle of a frame.
fn framing(c: CompositeCall<'_>) -> (i64, i64, Term<'_>) {
    let length = c.int("n_fft");
    let hop = if c.has("hop_length") { c.int("hop_length") } else { length / 4 };
    let width = if c.has("win_length") { c.int("win_length") } else { length };
    c.require(hop > 0 && (1..=length).contains(&width), "the frames, their step and the window do not fit");
    let window = c.optional("window").unwrap_or_else(|| c.full(&[width.into()], 1, c.input().dtype()));
    let before = (length - width) / 2;
    (length, hop.max(1), window.apply("constant_pad_nd", args![[before, length - width - before]]))
}

/// `[..., frequency, frame, 2]`.
fn short_time(c: CompositeCall<'_>) -> Term<'_> {
    let (length, hop, window) = framing(c);
    let is_complex = c.flag("is_complex");
    // The two parts of a complex signal are framed as a batch is.
    let mut signal = if is_complex { c.input().move_axis(-1, 0) } else { c.input() };
    if c.flag("center") {
        let padded =
            signal.unsqueeze(0).flatten(0, signal.rank()).apply("pad", args![[length / 2; 2], c.arg("pad_mode")]);
        signal = padded.view(&signal.shape_with(-1, &[padded.size(-1)]));
    }
    let frames = signal.apply("unfold", args![-1, length, hop]) * window;
    let is_onesided = if c.has("onesided") { c.flag("onesided") } else { !is_complex };
    let frames = match is_complex {
        true => frames.move_axis(0, -1),
        false if is_onesided => frames,
        false => as_complex(frames),
    };
    let scale = if c.flag("normalized") { "root" } else { "none" };
    let kind = if is_onesided { "r2c" } else { "c2c" };
    frames.apply("depute.fourier", args![kind, Arg::None, [-1], scale, false]).transpose(-3, -2)
}

fn inverse_short_time(c: CompositeCall<'_>) -> Term<'_> {
    let (length, hop, window) = framing(c);
    let spectra = c.input().transpose(-3, -2);
    let gives_complex = c.flag("return_complex");
    let scale = if c.flag("normalized") { "root" } else { "count" };
    let kind = if gives_complex { "c2c" } else { "c2r" };
    let frames = spectra.apply("depute.fourier", args![kind, [length], [-1], scale, true]);
    let frames = if gives_complex { frames.move_axis(-1, 0) } else { frames } * window;

    let total = (frames.size(-2) - 1) * hop + length;
    let places = (c.arange(frames.size(-2)).unsqueeze(1) * hop + c.arange(length)).flat();
    let overlap = |parts: Term<'_>| {
        let flat = parts.flatten(parts.rank().saturating_sub(2), parts.rank());
        c.full(&flat.shape_with(-1, std::slice::from_ref(&total)), 0, flat.dtype())
            .apply("index_add", args![-1, places, flat])
    };
    let start = if c.flag("center") { length / 2 } else { 0 };
    let wanted = if c.has("length") { c.size("length") } else { &total - 2 * start };
    let end = total.at_most(&wanted + start);
    let envelope = overlap((window * window).expand(&[frames.size(-2), length.into()])).slice(-1, start, &end);
    let is_covered = envelope.abs().ge(1e-11).apply("all", args![]);
    c.call_many("_assert_async.msg", args![is_covered, "the windows of `istft` leave a gap"]);
    let signal = resized(overlap(frames).slice(-1, start, end) / envelope, -1, &wanted);
    if gives_complex { signal.move_axis(0, -1) } else { signal }
}
