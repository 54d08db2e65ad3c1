#!/usr/bin/env python3
"""Families of ops, each as exported and after `run_decompositions()`: `families.py OUT_DIR [PATTERN ...]`.

A complex result is given as its pairs. Vectors whose signs are not unique are compared through what they reconstruct.
"""

import logging
import shutil
import sys
import warnings
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import torchvision.ops as vision
from casefile import require_eagers_answers, write_case
from torch import Tensor, fft, linalg, nn
from torch._higher_order_ops.associative_scan import associative_scan
from torch.export._patches import register_gru_while_loop_decomposition, register_lstm_while_loop_decomposition
from torch.utils._pytree import tree_leaves

Call = tuple[Tensor, ...]
AUTO = torch.export.Dim.AUTO
CASES: dict[str, Callable[[], tuple[nn.Module, list[Call], Any]]] = {}


class Of(nn.Module):
    """A function of a model's parts and its inputs. A part that is a tensor is a buffer."""

    def __init__(self, function: Callable[..., Any], parts: dict[str, Any]) -> None:
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.register_buffer(name, part) if isinstance(part, Tensor) else self.add_module(name, part)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        results = tree_leaves(self.function(self, *inputs))
        return [torch.view_as_real(one.resolve_conj()) if one.is_complex() else one for one in results]


def case(
    *calls: Callable[[], Call], dynamic: Any = None, **parts: Callable[[], Any]
) -> Callable[[Callable[..., Any]], None]:
    def register(function: Callable[..., Any]) -> None:
        def build() -> tuple[nn.Module, list[Call], Any]:
            model = Of(function, {name: make() for name, make in parts.items()}).eval()
            return model, [call() for call in calls], dynamic and (dynamic,)

        CASES[function.__name__.replace("_", "-")] = build

    return register


def floats(*shapes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Callable[[], Call]:
    return lambda: tuple(torch.randn(shape, dtype=dtype) for shape in shapes)


def pairs(*tensors: Tensor) -> list[Tensor]:
    return [torch.view_as_complex(tensor) for tensor in tensors]


@case(floats((3, 4, 2), (4, 2), (3, 1)))
def complex_arithmetic(_: Any, x: Tensor, y: Tensor, real: Tensor) -> Any:
    a, b = pairs(x, y)
    mixed = [a + real, real - a, a * real, real / a, a / real, 2 - a, a * (1 + 2j), real * 1j, a.add(b, alpha=2), 1 / a]
    powers = [a**2, a**0.5, a**-1.5, a**b, 2**a, a**0]
    tests = [a == b, a != a, a.isnan(), a.isfinite(), torch.where(real > 0, a, real), a.to(torch.bool)]
    return a + b, a - b, a * b, a / b, -a, mixed, powers, tests, a.to(torch.complex128) * real, a.real * a.imag


@case(
    floats((3, 4, 2)), lambda: (torch.tensor([0.0, 0, -2, 0, -2, -0.0, 0, 3, 30, 1, -30, 1]).repeat(2).view(3, 4, 2),)
)
def complex_functions(_: Any, x: Tensor) -> Any:
    (a,) = pairs(x)
    names = "abs angle conj sgn exp expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh sigmoid square"
    made = [torch.polar(x[..., 0].abs(), x[..., 1]), torch.complex(x[..., 1], x[..., 0]), x.angle()]
    return [getattr(torch, name)(a) for name in names.split()], made, (a + 5).rsqrt(), (a + 5).reciprocal()


@case(floats((7, 3, 4, 2)), floats((5, 3, 4, 2)), dynamic=({0: AUTO},))
def complex_shapes(_: Any, x: Tensor) -> Any:
    (a,) = pairs(x)
    views = [
        a.mT,
        a.mH,
        a[..., 1:3],
        a[:, -1],
        a.flatten(-2),
        a.unsqueeze(-1),
        a.diagonal(0, -1, -2),
        a.unfold(-1, 2, 1),
    ]
    joined = [
        torch.cat([a, a.real], -1),
        torch.stack([a, a], -1),
        a.chunk(2, -1),
        a.repeat(1, 2, 1),
        a.mT.reshape(a.size(0), -1, 6),
    ]
    moved = [
        a.roll(1, -1),
        a.flip(-1),
        F.pad(a, (1, 2)),
        a.tril(),
        a[:, torch.arange(2), torch.arange(2) + 2],
        a.masked_fill(a.real > 0, 2j),
    ]
    summed = [a.sum(), a.sum(-1), a.mean((1, -1)), a.cumsum(-1), linalg.vector_norm(a, dim=-1)]
    return views, joined, moved, summed, torch.ones_like(a), a.new_full((a.size(-1),), 1 - 1j)


@case(floats((2, 3, 4, 2), (4, 5, 2)), linear=lambda: nn.Linear(4, 3, dtype=torch.complex64))
def complex_products(parts: Any, x: Tensor, y: Tensor) -> Any:
    a, b = pairs(x, y)
    convolved = F.conv1d(a, b[:3, :2].expand(2, 3, 2), b[0, :2])
    return (
        a @ b,
        a @ a.mH,
        torch.einsum("bij,jk->bki", a, b),
        torch.vdot(b[0], b[1]),
        parts.linear(a),
        convolved,
        a.var(-1),
        a.std(-1),
    )


@case(floats((2, 8)), floats((2, 8)), total=lambda: torch.zeros(2, 5, dtype=torch.complex64))
def complex_writes(parts: Any, x: Tensor) -> Any:
    spectrum = fft.rfft(x)
    kept = torch.zeros(2, 5, dtype=torch.complex64)
    kept[:, :3] = spectrum[:, :3] * 1j
    kept.imag.mul_(2)
    torch.view_as_real(kept)[0] += 1
    before = kept.clone()
    kept *= spectrum
    parts.total.add_(kept)
    return fft.irfft(parts.total), before


@case(floats((3, 6, 7), (3, 6, 7, 2)), floats((3, 6, 101), (3, 6, 101, 2)), dynamic=({2: AUTO}, {2: AUTO}))
def fourier_of_one_dim(_: Any, real: Tensor, x: Tensor) -> Any:
    (a,) = pairs(x)
    forms = [
        (fft.fft, a),
        (fft.fft, real),
        (fft.ifft, a),
        (fft.rfft, real),
        (fft.irfft, a),
        (fft.hfft, a),
        (fft.ihfft, real),
    ]
    options: list[dict[str, Any]] = [{}, {"n": 9, "dim": 1, "norm": "ortho"}, {"n": 4, "dim": -2, "norm": "forward"}]
    return [function(operand, **own) for function, operand in forms for own in options], fft.fftshift(a, -2)


@case(floats((3, 4, 5), (3, 4, 5, 2), dtype=torch.float64))
def fourier_of_several_dims(_: Any, real: Tensor, x: Tensor) -> Any:
    (a,) = pairs(x)
    forms = {"fft": a, "ifft": real, "rfft": real, "irfft": a, "hfft": a, "ihfft": real}
    options: list[dict[str, Any]] = [
        {},
        {"s": (6, 3), "norm": "ortho"},
        {"s": (-1, 4), "dim": (2, 0), "norm": "forward"},
    ]
    spectra = [getattr(fft, name + end)(forms[name], **own) for name in forms for end in "2n" for own in options]
    return spectra, fft.fftfreq(5, 0.5), fft.fftfreq(4), fft.rfftfreq(7), fft.fft(real.long())


@case(floats((2, 100)), floats((2, 173)), dynamic=({1: AUTO},))
def short_time_fourier(_: Any, wave: Tensor) -> Any:
    window = torch.hann_window(16)
    return (
        torch.stft(wave, 16, 4, window=window, return_complex=True),
        torch.stft(wave[0], 20, win_length=16, window=window, center=False, normalized=True, return_complex=False),
        torch.stft(wave, 15, 7, pad_mode="constant", onesided=False, return_complex=True),
        torch.stft(wave * 1j, 16, win_length=10, return_complex=True),
    )


@case(floats((2, 9, 11, 2)))
def inverse_short_time_fourier(_: Any, x: Tensor) -> Any:
    (a,) = pairs(x)
    return (
        torch.istft(a, 16, 4, window=torch.hann_window(16)),
        torch.istft(a[0], 16, 5, 12, torch.hamming_window(12), normalized=True, length=41),
        torch.istft(a, 9, 3, center=False, onesided=False, return_complex=True, length=50),
        [torch.blackman_window(7), torch.bartlett_window(6, periodic=False), torch.kaiser_window(9, True, 5.0)],
    )


def regions(count: int) -> Tensor:
    corners = torch.rand(count, 2) * 16 - 3
    return torch.cat([torch.randint(0, 2, (count, 1)), corners, corners + torch.rand(count, 2) * 9], 1)


@case(
    lambda: (regions(40)[:, 1:], torch.rand(40)), lambda: (regions(7)[:, 1:], torch.rand(7)), dynamic=({0: AUTO},) * 2
)
def suppression(_: Any, boxes: Tensor, scores: Tensor) -> Any:
    return vision.nms(boxes, scores, 0.3), boxes[vision.nms(boxes, scores.round(), 0.1)]


@case(lambda: (torch.randn(2, 12, 9, 11), regions(12)))
def regions_of_interest(_: Any, image: Tensor, boxes: Tensor) -> Any:
    aligned = [vision.roi_align(image, boxes, (2, 3), 0.7, ratio, flag) for ratio in (-1, 2) for flag in (False, True)]
    sensitive = [vision.ps_roi_align(image, boxes, (2, 3), 0.7, ratio) for ratio in (-1, 2)]
    return aligned, sensitive, vision.roi_pool(image, boxes, (2, 3), 0.7), vision.ps_roi_pool(image, boxes, (2, 3), 0.7)


@case(floats((2, 4, 7, 6), (2, 24, 4, 4), (6, 2, 3, 2), (2, 12, 4, 4), (6,)))
def deformable_convolution(_: Any, image: Tensor, offset: Tensor, weight: Tensor, mask: Tensor, bias: Tensor) -> Any:
    geometry = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
    plain = vision.deform_conv2d(image, offset * 2, weight, **geometry)
    return plain, vision.deform_conv2d(image, offset, weight, bias, mask=mask, **geometry)


def labels(rows: int) -> Callable[[], Call]:
    return lambda: (torch.randint(0, 3, (rows, 2)), torch.rand(rows))


@case(labels(20), labels(3), dynamic=({0: AUTO},) * 2)
def unique_values(_: Any, x: Tensor, weights: Tensor) -> Any:
    both = {"return_inverse": True, "return_counts": True}
    flat = [x.unique(), x.unique(**both), weights.round().unique_consecutive(), x.unique_consecutive(**both)]
    counts = [
        x[:, 0].bincount(),
        x[:, 1].bincount(weights, minlength=5),
        x[x > 9].bincount(minlength=2),
        x[x > 9].unique(),
    ]
    return flat, x.unique(dim=0, **both), x.unique_consecutive(dim=0, **both), counts


@case(labels(9), labels(2), dynamic=({0: AUTO},) * 2)
def unique_among_few(_: Any, x: Tensor, weights: Tensor) -> Any:
    both = {"return_inverse": True, "return_counts": True}
    few = [x[x > 9], x[0, :1], x[0, 0], x * 0, x > 0, weights.half().round()]
    return [[one.unique(**both), one.unique_consecutive(**both)] for one in few], x[None, 0].unique(dim=1, **both)


def with_ties(*shape: int) -> Tensor:
    """Whole numbers that repeat, both zeros, infinities and NaN."""
    values = torch.cat([torch.arange(-40.0, 40), torch.tensor([-0.0, torch.inf, -torch.inf, torch.nan])])
    return values[torch.randint(len(values), shape)]


@case(lambda: (with_ties(7, 30), with_ties(90)), lambda: (with_ties(7, 30), with_ties(5)), dynamic=(None, {0: AUTO}))
def membership(_: Any, x: Tensor, candidates: Tensor) -> Any:
    whole, whole_candidates = (one.nan_to_num(0, 50, -50).long() for one in (x, candidates))
    alike = [torch.isin(x, candidates), torch.isin(x, x[:2], invert=True), torch.isin(x, x[0, :9])]
    mixed = [torch.isin(whole, whole_candidates), torch.isin(whole, candidates), torch.isin(x[0, 0], candidates)]
    return alike, mixed, torch.isin(x, candidates[candidates == 0.5]), torch.isin(x.bfloat16(), x[:2].bfloat16())


@case(lambda: (with_ties(5, 333), torch.randn(5, 333)))
def best_of_long_rows(_: Any, tied: Tensor, distinct: Tensor) -> Any:
    ways = [(count, largest) for count in (1, 3, 40) for largest in (True, False)]
    rising = distinct.sort().values
    places = [torch.searchsorted(rising.round(), tied.nan_to_num(), right=right) for right in (False, True)]
    best = [
        [tied.topk(count, 1, largest).values, distinct.topk(count, 1, largest), rising.topk(count, 1, largest)]
        for count, largest in ways
    ]
    return best, places


@case(lambda: (with_ties(3, 700), with_ties(3, 700), with_ties(3, 1)))
def selections(_: Any, x: Tensor, y: Tensor, per_row: Tensor) -> Any:
    comparisons = [torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge]
    chosen = [torch.where(compare(x, y), x + 1, per_row) for compare in comparisons]
    leaky = [F.leaky_relu(x, -0.3), F.leaky_relu(per_row.expand(3, 700)) + y, torch.where(x > 0, y, x * 0.3)]
    return chosen, leaky, per_row.sigmoid() * x


@case(floats((4, 5)))
def triangle_indices(_: Any, x: Tensor) -> Any:
    indices = [make(4, 5, offset) for make in (torch.tril_indices, torch.triu_indices) for offset in (-9, -1, 0, 2, 9)]
    return indices, x[tuple(indices[1])], torch.nonzero_static(x > 1, size=9), torch.nonzero_static(x, size=2)


def systems(dtype: torch.dtype) -> Callable[[], Call]:
    return lambda: (torch.randn(2, 4, 4, dtype=dtype) + torch.eye(4).roll(1, 0) * 4, torch.randn(2, 4, 3, dtype=dtype))


@case(systems(torch.float32))
def linear_systems(_: Any, a: Tensor, b: Tensor) -> Any:
    factors = linalg.lu_factor(a)
    solved = [
        linalg.solve(a, b),
        linalg.solve(a, b[..., 0]),
        linalg.solve(a[0], b.mT, left=False),
        linalg.solve_ex(a, b[0]),
    ]
    by_factors = [linalg.lu_solve(*factors, b, adjoint=True), linalg.lu_solve(*factors, b.mT, left=False), factors]
    triangular = [
        linalg.solve_triangular(a + 9, b, upper=True),
        linalg.solve_triangular(a, b.mT, upper=False, left=False, unitriangular=True),
    ]
    determinants = [
        linalg.det(a),
        linalg.slogdet(a),
        torch.logdet(a @ a.mT),
        linalg.det(a * 0),
        linalg.inv_ex(a * 0)[1],
    ]
    powers = [linalg.inv(a), linalg.matrix_power(a / 4, 5), linalg.matrix_power(a, -2), linalg.matrix_power(a, 0)]
    return solved, by_factors, triangular, determinants, powers, linalg.lu(b), linalg.lu(b.mT), linalg.matrix_exp(a / 3)


@case(systems(torch.float64))
def factorizations(_: Any, a: Tensor, b: Tensor) -> Any:
    positive = a @ a.mT
    lower = linalg.cholesky(positive)
    cholesky = [
        lower,
        linalg.cholesky(positive, upper=True),
        torch.cholesky_solve(b, lower),
        torch.cholesky_inverse(lower),
    ]
    qr = [linalg.qr(matrix, mode) for matrix in (a, b, b.mT) for mode in ("reduced", "complete", "r")]
    values, vectors = linalg.eigh(a)
    symmetric = [values, vectors * values[:, None] @ vectors.mT, vectors.abs(), linalg.eigvalsh(a, "U")]
    u, s, vh = linalg.svd(b, full_matrices=False)
    full_u, _, full_vh = linalg.svd(b.mT)
    singular = [s, u * s[:, None] @ vh, u.abs(), full_vh @ full_vh.mT, full_u.abs(), full_vh.abs(), linalg.svdvals(a)]
    deficient = b @ b.mT
    built = [linalg.pinv(b), linalg.pinv(deficient, rtol=1e-9), linalg.matrix_rank(deficient), linalg.cond(a)]
    norms = [linalg.matrix_norm(b, order) for order in (2, -2, "nuc")]
    return cholesky, qr, symmetric, singular, built, norms, linalg.cholesky_ex(-positive)[1]


@case(
    floats((2, 7, 3)),
    floats((2, 19, 3)),
    floats((2, 1, 3)),
    dynamic=({1: AUTO},),
    lstm=lambda: nn.LSTM(3, 21, 2, batch_first=True, bidirectional=True),
    gru=lambda: nn.GRU(3, 9, 2, batch_first=True, bidirectional=True),
)
def recurrent_over_any_length(parts: Any, x: Tensor) -> Any:
    return [layer(x) for layer in parts.children()]


@case(
    floats((40, 2, 3)),
    floats((40, 5, 3)),
    dynamic=({1: AUTO},),
    projected=lambda: nn.LSTM(3, 5, proj_size=2),
    tanh=lambda: nn.RNN(3, 4, bias=False, bidirectional=True),
    relu=lambda: nn.RNN(3, 4, nonlinearity="relu"),
)
def recurrent_over_many_steps(parts: Any, x: Tensor) -> Any:
    return [layer(x) for layer in parts.children()]


@case(floats((3, 4, 5), (5,)), linear=lambda: nn.Linear(5, 2))
def mapped(parts: Any, x: Tensor, y: Tensor) -> Any:
    def one(matrix: Tensor, vector: Tensor) -> Any:
        picked = matrix.gather(1, matrix.argmax(1, keepdim=True))
        pooled = F.max_pool1d(matrix[None], 2)
        return (
            parts.linear(matrix).softmax(0),
            (matrix @ vector).sum(),
            torch.cat([matrix[0], vector]),
            picked,
            pooled,
            y,
        )

    def is_attended(row: Tensor, column: Tensor) -> Tensor:
        return torch.ops.aten.index(y[None] > 0, [row * 0, column]) & (column <= row)

    table = torch.vmap(torch.vmap(is_attended, (None, 0)), (0, None))
    return torch.vmap(one, (0, None))(x, y), table(torch.arange(x.size(0)), torch.arange(5))


@case(floats((3, 4, 5), (5,)))
def mapped_along_other_dims(_: Any, x: Tensor, y: Tensor) -> Any:
    inner = torch.vmap(lambda a, b: (a.flip(0) * b).cumsum(0), (None, 0))
    return torch.vmap(inner, (1, None))(x, y), torch.vmap(torch.mul, (1, None))(x, y)


@case(floats((3, 6), (3, 6)), floats((3, 9), (3, 9)), dynamic=({1: AUTO},) * 2)
def associative(_: Any, a: Tensor, b: Tensor) -> Any:
    def compose(first: Call, second: Call) -> Call:
        return first[0] * second[0], first[1] * second[0] + second[1]

    return associative_scan(compose, (a, b), 1), associative_scan(torch.add, a, 1, reverse=True)


@case(*[lambda sign=sign: (torch.rand(3) * sign,) for sign in (1, -1, 1)], total=lambda: torch.zeros(3))
def write_in_one_branch(parts: Any, x: Tensor) -> Any:
    def add(x: Tensor) -> Tensor:
        parts.total.add_(x)
        return x * 2

    with torch.no_grad():
        return torch.cond(x.sum() > 0, add, lambda x: x - parts.total, (x,)), parts.total * 1


@case(lambda: (torch.tensor([0, 1, -1, 70_000, -(2**40), 2**33 + 5]),))
def wide_unsigned(_: Any, x: Tensor) -> Any:
    results = []
    for dtype in (torch.uint16, torch.uint32, torch.uint64):
        own = x.to(dtype)
        both = torch.cat([own, own[[2, 0]]])
        results += [both.double(), both.long(), own == own[1], (own.double() / 2).to(dtype).long(), (own * 0.5).float()]
    return results, x.view(torch.uint16).int(), x.view(torch.uint32).float()


@case(floats((3, 7)))
def rare_functions(_: Any, x: Tensor) -> Any:
    counts = (x * 2).round()
    checked = x * (x < 99)._is_all_true() * (x > 0)._is_any_true()
    special = [(x / 5).erfinv(), x.digamma(), x.i0(), torch.ldexp(x, counts), x.logcumsumexp(1), torch.isin(counts, 1)]
    return checked, special, counts.mode(1).values, torch.vander(x[0], 3)


@case(
    lambda: (torch.randn(9, 70), torch.randint(0, 9, (40,)), torch.randint(-5, 5, (40,)), torch.randn(30, 70)),
    bags=lambda: nn.EmbeddingBag(9, 19, padding_idx=2),
)
def pooled_rows(parts: Any, x: Tensor, sources: Tensor, targets: Tensor, points: Tensor) -> Any:
    messages = torch.zeros(5, 70).index_put((targets,), x.index_select(0, sources), accumulate=True)
    onto_ones = torch.ones(5, 70).index_put((targets,), x.index_select(0, sources), accumulate=True)
    return (
        messages,
        onto_ones,
        parts.bags(sources.view(8, 5)),
        torch.cdist(x, points),
        points @ x[0],
        (x * 9).exp2().log(),
    )


def export(folder: Path, name: str, decompose: bool) -> None:
    torch.manual_seed(0)
    model, calls, dynamic = CASES[name]()
    with torch.no_grad():
        if name.endswith("any-length"):
            with register_lstm_while_loop_decomposition(), register_gru_while_loop_decomposition():
                write_case(folder, model, calls, decompose=decompose, dynamic_shapes=dynamic)
        else:
            write_case(folder, model, calls, decompose=decompose, dynamic_shapes=dynamic)
    require_eagers_answers(folder, calls)


def main(folder: Path, patterns: list[str]) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    for name in (name for name in CASES if any(fnmatch(name, pattern) for pattern in patterns)):
        for suffix in ("", ".core"):
            try:
                export(folder / f"{name}{suffix}", name, decompose=bool(suffix))
            except Exception as error:
                shutil.rmtree(folder / f"{name}{suffix}", ignore_errors=True)
                print(f"PyTorch cannot do {name}{suffix}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or ["*"])
