#!/usr/bin/env python3
"""Small models whose graph shapes trip up partitioners and runtimes: `shapes.py OUT_DIR [NAME ...]`.

Each is written three ways: NAME (torch.export's default), NAME.core (after run_decompositions())
and NAME.strict (strict=True). A way that PyTorch itself cannot save is left out, with a message.
"""

import shutil
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from casefile import require_eagers_answers, write_case
from torch import nn, randn
from torch._higher_order_ops import map as map_op
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

CASES = {}
WAYS = {"": {}, ".core": {"decompose": True}, ".strict": {"strict": True}}


class Model(nn.Module):
    """A module made of a forward function and named parts; plain tensors become buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            is_buffer = torch.is_tensor(part) and not isinstance(part, (nn.Parameter, nn.Buffer))
            setattr(self, name, nn.Buffer(part) if is_buffer else part)

    def forward(self, *args):
        return self.function(self, *args)


def case(calls=lambda: [(randn(3, 8),)], parts=dict, dims=None, train=False):
    """Registers the decorated forward function. `dims` holds one dynamic-shape entry per argument."""

    def register(function):
        options = {"dynamic_shapes": (dims,)} if dims else {}
        CASES[function.__name__.replace("_", "-")] = lambda: (Model(function, **parts()).train(train), calls(), options)

    return register


def linears(*names):
    return lambda: {name: nn.Linear(8, 8) for name in names}


def thrice():
    return [(randn(3, 8),) for _ in range(3)]


def both_signs():
    return [(randn(3, 8).abs(),), (-randn(3, 8).abs(),)]


def batches():
    return [(randn(rows, 8),) for rows in (4, 2, 37)]


# Regions


@case(parts=linears("a", "b"))
def linear_sin_linear(m, x):
    return m.b(torch.sin(m.a(x))) + x


@case(parts=linears("a"))
def cycle_through_foreign_node(m, x):
    y = m.a(x)
    return y + torch.sin(y)


@case(calls=lambda: [(randn(3, 8), randn(3, 8))])
def regions_that_need_each_other(m, x, y):
    left, right = x + 1, y + 2
    return left + torch.sin(right), right + torch.sin(left)


@case(parts=linears("q", "k", "v"))
def parallel_branches(m, x):
    return torch.sin(m.q(x)) * torch.sin(m.k(x)) * torch.sin(m.v(x))


@case(parts=linears("a"))
def module_called_twice(m, x):
    return m.a(torch.sin(m.a(x)))


@case()
def multiple_results_partly_used(m, x):
    first, _, third = x.split([2, 3, 3], dim=1)
    return torch.max(x, 1).indices, first.sum() + third, torch.topk(x, 2).values


@case(parts=lambda: {"w": nn.Parameter(randn(8))})
def region_without_inputs(m, x):
    return torch.sin(x) * (torch.arange(8) + m.w * 2)


@case(calls=lambda: [(randn(3, 8), randn(2))], parts=lambda: {"w": nn.Parameter(randn(2))})
def outputs_that_compute_nothing(m, x, unused):
    y = x + x
    return x, y, y, m.w, torch.ones(2)


@case()
def identity(m, x):
    return x


@case()
def only_views_between_foreign_nodes(m, x):
    return torch.sin(torch.sin(x).clone().t().reshape(-1))


@case(calls=lambda: [(randn(1, 2, 6, 6),)], parts=lambda: {"a": nn.Conv2d(2, 2, 3), "b": nn.Conv2d(2, 2, 3)})
def reflect_pad_before_each_convolution(m, x):
    for conv in (m.a, m.b):
        x = conv(F.pad(x, (1, 1, 1, 1), mode="reflect"))
    return x


# Weights


def tied():
    embed, head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
    head.weight = embed.weight
    return {"embed": embed, "head": head}


@case(calls=lambda: [(torch.randint(0, 11, (2, 5)),)], parts=tied)
def tied_weights(m, ids):
    return m.head(torch.sin(m.embed(ids)))


def views():
    storage = randn(10, 16)
    return {"whole": nn.Parameter(storage), "part": nn.Parameter(storage[2:, 4:12].t())}


@case(parts=views)
def weights_that_are_views(m, x):
    return x @ m.part + m.whole[0, :8]


@case(parts=lambda: {"kept": randn(8)})
def constants_of_every_kind(m, x):
    return x * m.kept + torch.tensor([1.0, 2.0, 3.0])[:, None] + torch.tensor(0.5)


@case(
    calls=lambda: [(randn(2, 3, 9, 9),)],
    parts=lambda: {"conv": nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)},
)
def channels_last(m, x):
    return m.conv(x.contiguous(memory_format=torch.channels_last)).flatten(1)


# State and aliasing


@case(calls=thrice, parts=lambda: {"a": nn.Linear(8, 8), "total": torch.ones(3, 8)})
def buffer_read_before_and_after_write(m, x):
    before = torch.sin(m.total)
    m.total.add_(m.a(x))
    return before + m.total


@case(calls=thrice, parts=lambda: {"total": torch.zeros(3, 8)})
def buffer_written_never_returned(m, x):
    stale = m.total * 2
    m.total.copy_(x)
    return stale


@case(calls=thrice, parts=lambda: {"left": randn(3, 8), "right": randn(3, 8)})
def buffers_swapped(m, x):
    kept = m.left.clone()
    m.left.copy_(m.right)
    m.right.copy_(kept)
    return x + m.left


@case(calls=thrice, parts=lambda: {"norm": nn.BatchNorm1d(8)})
def batch_norm_eval(m, x):
    return m.norm(x)


@case(calls=thrice, parts=lambda: {"norm": nn.BatchNorm1d(8)}, train=True)
def batch_norm_training(m, x):
    return m.norm(x), m.norm.running_var + m.norm.num_batches_tracked


@case(calls=lambda: [(randn(1, 8), torch.tensor([at])) for at in range(3)], parts=lambda: {"cache": torch.zeros(4, 8)})
def key_value_cache(m, x, position):
    m.cache.index_copy_(0, position, x)
    return torch.softmax(x @ m.cache.t(), -1) @ m.cache


@case()
def write_through_views(m, x):
    y = x * 2
    column, flat = y[:, 1], y.view(-1)
    column.add_(10)
    y.t()[2:4].mul_(-1)
    y[y > 11] = 0
    return flat + 0, column * 1


@case()
def input_written(m, x):
    before = x + 1
    x.relu_()
    return before, x * 2


def unsaved_window():
    return {"window": nn.Buffer(torch.zeros(5, 8), persistent=False)}


@case(calls=thrice, parts=unsaved_window)
def rolling_window_not_in_state_dict(m, x):
    m.window.copy_(torch.cat([m.window[3:], x]))
    return m.window.sum(0)


# Control flow


@case(calls=both_signs, parts=linears("a", "b", "c"))
def cond(m, x):
    return m.c(torch.cond(x.sum() > 0, lambda v: m.a(v), lambda v: torch.sin(m.b(v)), (x,)))


@case(calls=both_signs, parts=linears("a", "b"))
def cond_nested(m, x):
    def inner(v):
        return torch.cond(v.mean() < 5, lambda u: m.a(u), lambda u: u * 2, (v,))

    return torch.cond(x.sum() > 0, inner, lambda v: m.b(v), (x,))


@case(calls=lambda: [(randn(3, 8), torch.tensor(n)) for n in (3, 0, 6)], parts=linears("a"))
def while_loop_counted(m, x, steps):
    return while_loop(lambda i, v: i < steps, lambda i, v: (i + 1, torch.tanh(m.a(v))), (torch.tensor(0), x))


@case(parts=linears("a"))
def map_rows(m, x):
    return map_op(lambda row: torch.sin(m.a(row)), x)


@case()
def scan_rows(m, x):
    return scan(lambda carry, row: (torch.tanh(carry + row), carry * row), torch.zeros(8), x)


@case(parts=linears("a", "b"))
def no_grad_and_autocast_blocks(m, x):
    with torch.no_grad():
        y = m.a(x)
    with torch.autocast("cpu", enabled=False):
        return m.b(y) + 1


# Sizes


@case(calls=batches, parts=linears("a", "b"), dims=({0: Dim("rows", min=2, max=64)},))
def dynamic_batch(m, x):
    return m.b(torch.sin(m.a(x)).reshape(x.shape[0] * 2, 4).repeat(1, 2)) / x.shape[0]


@case(calls=lambda: [(randn(8 * blocks),) for blocks in (3, 2, 9)], dims=({0: 8 * Dim("blocks", min=2, max=9)},))
def length_is_a_multiple_of_eight(m, x):
    return torch.sin(x * 2).view(-1, 8).sum(0)


@case(calls=batches, dims=({0: Dim.DYNAMIC},))
def dynamic_without_bound(m, x):
    rows = x.shape[0]
    return torch.cat([x, x, x])[rows // 2 :] + torch.arange(3 * rows - rows // 2)[:, None]


@case(
    calls=lambda: [(randn(1, 3, height, width),) for height, width in ((16, 20), (9, 31))],
    parts=lambda: {"conv": nn.Conv2d(3, 4, 3, stride=2, padding=1)},
    dims=({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},),
)
def dynamic_image(m, x):
    return F.interpolate(F.max_pool2d(m.conv(x), 2), scale_factor=2.0, mode="bilinear")


@case(calls=lambda: [*thrice(), (-torch.ones(3, 8),)])
def size_depends_on_data(m, x):
    return x[x > 0] * 2, torch.nonzero(x > 0) + 1


@case(calls=lambda: [(randn(0, 8), torch.tensor(2.0))], parts=linears("a"))
def empty_and_scalar_tensors(m, x, scalar):
    return m.a(x), x.sum(0) + scalar, scalar * scalar


@case(calls=lambda: [({"left": randn(3, 8), "more": [randn(8), randn(3, 1)]}, 3, None, True)])
def nested_and_constant_arguments(m, tensors, times, nothing, flag):
    return {"sum": tensors["left"] * times + tensors["more"][0], "rest": [tensors["more"][1] + flag]}


# Types


@case()
def type_promotion(m, x):
    whole = (x * 10).to(torch.int32)
    return whole / 4, whole // 3, whole % -3, whole + 0.5, (x > 0) + whole.to(torch.int8), x.double() * x


@case(calls=lambda: [(randn(3, 8).half(),)], parts=lambda: {"a": nn.Linear(8, 8).half()})
def float16(m, x):
    return torch.softmax(m.a(x), -1)


@case(calls=lambda: [(randn(3, 8).bfloat16(),)], parts=lambda: {"a": nn.Linear(8, 8).bfloat16()})
def bfloat16(m, x):
    return F.layer_norm(m.a(x), (8,))


@case()
def infinities_and_nan(m, x):
    masked = x.masked_fill(x < 0, float("-inf"))
    return masked, torch.relu(torch.log(x)), torch.log(x).amax(1), x.clamp(max=float("inf")), torch.exp(x * 200)


@case(calls=lambda: [(randn(1, 2, 3, 8), torch.tensor([[True, False, True], [False] * 3, [True] * 3]))])
def attention_with_a_row_fully_masked(m, x, mask):
    return F.scaled_dot_product_attention(x, x, x, attn_mask=mask)


# Stock layers


@case(
    calls=lambda: [(randn(2, 5, 8),)], parts=lambda: {"lstm": nn.LSTM(8, 8, bidirectional=True), "gru": nn.GRU(16, 4)}
)
def lstm_and_gru(m, x):
    return m.gru(m.lstm(x)[0])


@case(
    calls=lambda: [(randn(2, 5, 8), randn(2, 3, 8))],
    parts=lambda: {"net": nn.Transformer(8, 2, 1, 1, 16, batch_first=True)},
)
def transformer(m, source, target):
    return m.net(source, target)


@case(
    calls=lambda: [(randn(1, 4, 7, 7),)],
    parts=lambda: {
        "net": nn.Sequential(
            nn.Conv2d(4, 8, 3, padding="same", dilation=2, groups=2), nn.GroupNorm(2, 8), nn.PReLU(),
            nn.Conv2d(8, 8, 3, padding=1, groups=8, padding_mode="reflect"), nn.AvgPool2d(2, ceil_mode=True),
            nn.ConvTranspose2d(8, 4, 3, stride=2, output_padding=1), nn.InstanceNorm2d(4), nn.PixelShuffle(2),
        )
    },
)  # fmt: skip
def convolutions(m, x):
    return m.net(x)


def export_every_way(cases, argv, must_agree=False):
    """With `must_agree`, a way is also left out if PyTorch itself changes the model's answers by it."""
    if len(argv) < 2 or not set(argv[2:]) <= set(cases):
        sys.exit(f"usage: {argv[0]} OUT_DIR [NAME ...]\nnames: {' '.join(cases)}")
    for name in argv[2:] or cases:
        for suffix, way in WAYS.items():
            torch.manual_seed(0)
            module, calls, options = cases[name]()
            folder = Path(argv[1], name + suffix)
            try:
                write_case(folder, module, calls, **options, **way)
                if must_agree and way:
                    require_eagers_answers(folder, calls)
            except Exception as error:
                shutil.rmtree(folder, ignore_errors=True)
                print(f"left out {folder.name}: {type(error).__name__} {str(error)[:150]!r}", flush=True)


if __name__ == "__main__":
    export_every_way(CASES, sys.argv)
