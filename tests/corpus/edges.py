#!/usr/bin/env python3
"""Small cases for ragged sizes, fusions and rare forms of export: `edges.py OUT_DIR [NAME ...]`.

Like those of shapes.py, each is written three ways.
"""

import sys

import shapes
import torch
import torch.nn.functional as F
from shapes import case, linears, thrice
from torch import nn, randn
from torch._higher_order_ops import while_loop
from torch.export import Dim

shapes.CASES.clear()


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    for tensor in (norm.weight.data, norm.bias.data, norm.running_mean):
        tensor.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


def repeating(*sizes):
    """Values that compress well, for tensors that must be large."""
    count = torch.Size(sizes).numel()
    return randn(251).repeat(count // 251 + 1)[:count].view(sizes).clone()


def large(layer):
    layer.weight.data = repeating(*layer.weight.shape) / layer.weight[0].numel() ** 0.5
    return layer


# Kernels


@case(
    calls=lambda: [(repeating(rows, 401),) for rows in (7, 1, 2, 3, 4, 5, 211)],
    parts=lambda: {"a": large(nn.Linear(401, 277)), "b": large(nn.Linear(277, 401)), "c": large(nn.Linear(401, 5))},
    dims=({0: Dim("rows")},),
)
def products_of_ragged_sizes(m, x):
    return m.c(F.relu6(m.b(F.gelu(m.a(x))) + x))


@case(calls=lambda: [(randn(3, 7, 19), randn(3, 19, 35), randn(35, 19))])
def products_of_inputs(m, a, b, c):
    return torch.tanh(a @ b), F.linear(a, c, c[:, 0]) * 2, a.transpose(1, 2) @ a, a[:, :, :0] @ b[:, :0]


@case(
    calls=lambda: [(randn(2, 3, 19, 21),)],
    parts=lambda: {
        "stem": nn.Sequential(nn.Conv2d(3, 52, 5, 2, 2), batch_norm(52), nn.ReLU(), nn.MaxPool2d(3, 1, 1)),
        "block": nn.Sequential(large(nn.Conv2d(52, 52, 3, padding=1, bias=False)), batch_norm(52)),
        "deep": nn.Sequential(nn.Conv2d(52, 52, 5, 2, 2, groups=52), batch_norm(52), nn.Hardswish()),
        "rest": nn.Sequential(nn.Conv2d(52, 12, 2, dilation=2, groups=4), nn.AvgPool2d(2, 1, 1), nn.GroupNorm(3, 12)),
    },
)
def convolution_stack(m, x):
    x = m.stem(x)
    x = m.deep(F.relu(m.block(x) + x))
    return m.rest(x * x.mean((2, 3), keepdim=True).sigmoid())


@case(
    calls=lambda: [(repeating(batch, 32, 15, 14),) for batch in (2, 1)],
    parts=lambda: {
        "a": large(nn.Conv2d(32, 80, 3, padding=1)),
        "b": large(nn.Conv2d(80, 32, 3, padding=1, bias=False)),
        "c": large(nn.Conv2d(32, 32, 3, padding=(0, 2))),
    },
    dims=({0: Dim("batch", max=4)},),
)
def wide_three_by_three_convolutions(m, x):
    return m.c(F.relu(m.b(F.silu(m.a(x))) + x))[:, ::5]


@case(
    calls=lambda: [(randn(1, 6, 11), randn(1, 4, 3, 4, 5), randn(5, 6, 3))],
    parts=lambda: {
        "line": nn.Sequential(nn.Conv1d(6, 6, 3, padding=1, groups=6), nn.ConvTranspose1d(6, 4, 5, 3, 2, 1, groups=2)),
        "cube": nn.Sequential(nn.Conv3d(4, 6, 2, padding=1), nn.ConvTranspose3d(6, 2, 3, 2, 1)),
    },
)
def convolutions_of_other_ranks(m, line, cube, weight):
    return m.line(line), m.cube(cube), F.conv1d(line, weight, weight[:, 0, 0], stride=2)


@case(
    calls=lambda: [(randn(2, 19, height, width),) for height, width in ((5, 23), (3, 3), (9, 8))],
    parts=lambda: {
        "layers": nn.ModuleList(
            nn.Conv2d(19, 19 * times, kernel, stride, padding, dilation, groups=19)
            for times, kernel, stride, padding, dilation in [
                (1, 3, 1, 1, 1),
                (1, 3, 2, 4, 1),
                (1, 5, 1, 2, 1),
                (1, (3, 5), 2, 2, (2, 1)),
                (1, 7, 1, 3, 1),
                (1, 4, 1, 3, 2),
                (3, 3, 1, 1, 1),
            ]
        )
    },
    dims=({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},),
)
def depthwise_windows(m, x):
    ends = [F.relu6, F.silu, F.hardswish, torch.relu, lambda y: y + x, F.hardtanh, torch.tanh]
    return [end(layer(x))[:, ::3] if at != 4 else end(layer(x)) for at, (end, layer) in enumerate(zip(ends, m.layers))]


@case(
    calls=lambda: [(randn(1, 4, 5, 6),)],
    parts=lambda: {
        "a": nn.ConvTranspose2d(4, 6, 3, (2, 1), 1, (1, 2), dilation=3, groups=2),
        "b": nn.ConvTranspose2d(4, 3, (2, 3), (1, 3), (2, 0), dilation=2),
    },
)
def dilated_transposed_convolutions(m, x):
    return m.a(x), m.b(x)


@case(
    calls=lambda: [(randn(1, 4, height, 6),) for height in (5, 8)],
    parts=lambda: {"a": nn.Conv2d(4, 3, 3, 2, (1, 0)), "b": nn.Conv2d(4, 4, 3, 2, groups=4)},
    dims=({2: Dim.DYNAMIC},),
)
def padding_before_convolutions(m, x):
    padded = [F.pad(x, (0, 1, 2, 5)), F.pad(x, (4, -1, 0, 1)), F.pad(x, (1, 1, 1, 1), value=2)]
    return [layer(image) for image in padded for layer in (m.a, m.b)]


def spellings(x):
    """Activations as models spell them, and then functions that are nearly those."""
    return torch.stack(
        [
            0.5 * x * (1.0 + torch.tanh(0.7978845608028654 * (x + 0.044715 * torch.pow(x, 3.0)))),
            x * 0.5 * (1.0 + torch.erf(x / 2**0.5)),
            x * F.relu6(x + 3) / 6,
            x * torch.sigmoid(1.702 * x),
            F.silu(2 * x + 1),
            x.clamp(min=1).clamp(max=-1),
            x.clamp(max=-1).clamp(min=1),
            x * F.relu6(x + 3) / -6,
            x * torch.sigmoid(x + 0.1),
            x * torch.tanh(x),
            x * (1.0 + torch.erf(x)),
            x * x * torch.sigmoid(x),
            torch.relu(x * -0.5),
            x * torch.sigmoid(x * 0),
        ]
    )


@case(
    calls=lambda: [(randn(5, 21) * 3, torch.tensor([float("nan"), float("inf"), -float("inf"), 0, 40, -40]))],
    parts=lambda: {"a": nn.Linear(21, 21)},
)
def spellings_of_activations(m, x, extremes):
    return spellings(x), spellings(extremes), m.a(x + 1) * torch.sigmoid(x), F.hardswish(m.a(x) + x)


def logarithm_inputs():
    extremes = [float("nan"), float("inf"), -float("inf"), 0, -0.0, 1, -1, -2, 1e-42, 1e-20, -1e-8, 3e38, 8, 0.999999]
    return torch.cat([torch.tensor(extremes), torch.logspace(-6, 6, 101), -torch.logspace(-6, 0, 41)])


@case(calls=lambda: [(logarithm_inputs(), torch.linspace(-limit, limit, 203)) for limit in (7, 5999, 1e9)])
def logarithms_and_angles(m, x, angles):
    # Dividing by the input makes an error near zero count.
    return x.log(), x.log2(), x.log1p(), x.log1p() / x, x.expm1() / x, x.ceil(), angles.sin(), angles.cos()


@case(calls=lambda: [(randn(2, 4, 53, 10), randn(2, 2, 37, 10), randn(2, 2, 37, 18), torch.rand(2, 1, 1, 37) > 0.3)])
def attention_forms(m, q, k, v, mask):
    attend, shared = (
        F.scaled_dot_product_attention,
        [x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v)],
    )
    return (
        attend(q, k, v, is_causal=True, enable_gqa=True)[..., :3],
        attend(q, *shared, mask, scale=0.5)[..., -3:],
        attend(q[0, 0], k[0, 0], v[0, 0], q[0, 0, :, :1] * k[0, 0, :, 0]),
    )


@case(
    calls=lambda: [(randn(5, 3, 37) * 3 + 1,)],
    parts=lambda: {"w": nn.Parameter(randn(37)), "norm": nn.LayerNorm([3, 37])},
)
def norms_and_reductions(m, x):
    spelled_out = m.w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))
    across = x.transpose(0, 2)
    return spelled_out, m.norm(x), x.softmax(1), across.softmax(0), x.sum((0, 1)), across.amax(0), x[:, :, ::2].amin(1)


@case(
    calls=lambda: [
        (torch.cat([torch.linspace(-110, 110, 301), randn(99), torch.tensor([torch.nan, torch.inf, -torch.inf])]),)
    ]
)
def vector_math_at_extremes(m, x):
    return (
        x.exp(),
        x.sigmoid(),
        x.tanh(),
        x.erf(),
        F.silu(x),
        x.clamp(-1, 2),
        torch.maximum(x, x.flip(0)),
        x.half().float(),
    )


@case(
    calls=lambda: [(randn(rows, 40).half(),) for rows in (9, 1)],
    parts=lambda: {"a": nn.Linear(40, 70).half()},
    dims=({0: Dim("rows")},),
)
def half_weights(m, x):
    return F.silu(m.a(x))


# Operators that PyTorch's samples do not reach

aten = torch.ops.aten


@case(calls=lambda: [(randn(2, 4, 7, 6), randn(6, 2, 3, 2), randn(2, 6, 4, 2), randn(4, 3, 3, 2), randn(2, 6, 14, 11))])
def convolution_gradients(m, x, weight, gradient, spread_weight, spread_gradient):
    every = [True] * 3
    direct = aten.convolution_backward(gradient, x, weight, [6], [2, 2], [1, 0], [1, 2], False, [0, 0], 2, every)
    spread = aten.convolution_backward(
        spread_gradient, x, spread_weight, [6], [2, 2], [1, 1], [1, 1], True, [1, 1], 2, every
    )
    return direct, spread


@case(calls=lambda: [(randn(2, 4, 5, 6), randn(2, 4, 5, 6), randn(4), randn(6), torch.tensor([1, 3, 1, 0]))])
def other_gradients(m, x, gradient, per_channel, per_column, indices):
    _, mean, scale = aten.native_layer_norm(x, [6], per_column, per_column, 1e-5)
    layer = aten.native_layer_norm_backward(gradient, x, [6], mean, scale, per_column, per_column, [True] * 3)
    _, mean, scale = aten.native_group_norm(x, per_channel, None, 2, 4, 30, 2, 1e-5)
    group = aten.native_group_norm_backward(gradient, x, mean, scale, per_channel, 2, 4, 30, 2, [True] * 3)
    return (
        *layer,
        *group,
        aten.avg_pool2d_backward(gradient[..., :3, :4], x, [3, 2], [2, 2], [1, 1], False, False, None),
        aten._adaptive_avg_pool2d_backward(gradient[..., :3, :4], x),
        aten.embedding_dense_backward(gradient[0, :, 0], indices, 5, 0, True),
    )


@case(calls=lambda: [(randn(1, 2, 9, 8), randn(1, 2, 3), randn(1, 2, 3, 4, 5), randn(1, 2, 2, 3, 3))])
def resampling(m, x, theta, volume, points):
    return (
        F.interpolate(x, (4, 11), mode="bilinear", antialias=True),
        F.interpolate(x, scale_factor=0.6, mode="bicubic", antialias=True),
        F.grid_sample(x, F.affine_grid(theta, (1, 2, 3, 5), align_corners=False), align_corners=False),
        F.grid_sample(volume, points, padding_mode="reflection", align_corners=True),
        F.fold(F.unfold(x, (3, 2), (1, 2), 1, 2), (9, 8), (3, 2), (1, 2), 1, 2),
    )


@case(
    calls=lambda: [(randn(2, 3, 4), torch.tensor([1, 4, 2, 2, 0]), torch.tensor([0, 2, 2]))],
    parts=lambda: {
        "projected": nn.LSTM(4, 5, 2, batch_first=True, proj_size=3),
        "plain": nn.RNN(4, 3, nonlinearity="relu", bias=False),
        "cell": nn.GRUCell(4, 2),
        "normed": nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
        "bags": nn.ModuleList(nn.EmbeddingBag(5, 3, mode=mode, padding_idx=4) for mode in ("sum", "mean", "max")),
    },
)
def rarer_layers(m, x, indices, offsets):
    return m.projected(x), m.plain(x), m.cell(x[0]), m.normed(x), [bag(indices, offsets) for bag in m.bags]


@case(
    calls=lambda: [
        (torch.randint(-9, 9, (3, 3)), torch.tensor([torch.inf, 0, 3e30, 3]), torch.tensor([torch.nan, 0, 4e30, -4]))
    ]
)
def integer_factors_and_hypotenuses(m, whole, a, b):
    return torch.addmv(whole[0], whole, whole[1], beta=2.6, alpha=0.6), torch.hypot(a, b)


# State and aliasing


def counter():
    return shapes.Model(lambda m, x: m.total.add_(m.a(x)) * 2, a=nn.Linear(8, 8), total=torch.zeros(3, 8))


def caches():
    return {"keys": torch.zeros(2, 6, 8), "log": torch.zeros(4, 8), "embed": nn.Embedding(5, 8)}


@case(calls=lambda: [(randn(2, 1, 8), torch.tensor([at]), torch.tensor([at % 5])) for at in (0, 1, 5)], parts=caches)
def cache_then_lookup(m, x, position, token):
    m.keys[:, position] = x
    m.log[1:3] = x[:, 0]
    return m.keys.sum(1) + m.log.sum(0) + m.embed(token)


@case()
def writes_through_reshapes(m, x):
    y = x + 1
    copied, viewed = y.t().reshape(-1), y.reshape(-1)
    copied.add_(5)
    viewed.mul_(2)
    y.contiguous().to(torch.float32)[0].zero_()
    y.t().contiguous().sub_(1)
    y.diagonal().fill_(7)
    y.split(3, 1)[1].neg_()
    torch.add(x[2], 1, out=y[2])
    return y, copied


@case(
    calls=lambda: [(randn(2, 3, 8),) for _ in range(3)],
    parts=lambda: {"norm": nn.InstanceNorm1d(3, track_running_stats=True)},
    train=True,
)
def instance_norm_training(m, x):
    return m.norm(x), m.norm.running_mean + m.norm.running_var


@case(calls=thrice, parts=lambda: {"total": torch.zeros(3, 8)})
def write_inside_no_grad(m, x):
    with torch.no_grad():
        m.total.add_(x)
    return m.total * 2


def exported_again():
    """The module of a decomposed program ends in copies to its buffers."""
    return torch.export.export(counter(), (randn(3, 8),)).run_decompositions().module(), thrice(), {}


shapes.CASES["exported-again"] = exported_again


# Sizes and control flow


@case(calls=lambda: [(randn(9, 8), torch.tensor(count), torch.tensor(0.25 * count)) for count in (3, 9, 0)])
def items_as_sizes_and_numbers(m, x, count, factor):
    rows = count.item()
    torch._check(rows >= 0)
    torch._check(rows <= 9)
    return x[:rows] * factor.item(), torch.ones(rows + 1).cumsum(0)


@case(calls=lambda: [(randn(5, 8), torch.tensor(cuts)) for cuts in ([1, 3], [0, 8])])
def split_at_given_places(m, x, cuts):
    return torch.tensor_split(x, cuts, 1)


@case(calls=lambda: [(randn(1, 2, length),) for length in (10, 90, 7)], dims=({2: Dim.DYNAMIC},))
def floats_from_sizes(m, x):
    return x * x.shape[2] ** -0.5, F.interpolate(x, scale_factor=1.5), F.pad(x, (0, -x.shape[2] % 4))


@case(
    calls=lambda: [(randn(rows, 8), randn(rows + 1, 8)) for rows in (4, 2, 6)],
    dims=({0: (n := Dim("n", max=9))}, {0: n + 1}),
)
def related_sizes(m, x, y):
    return x + y[1:], x.shape[0] * 2


@case(calls=lambda: [(randn(3, 8), torch.tensor(n)) for n in (3, 0, 4)], parts=linears("a"))
def cond_inside_loop(m, x, steps):
    def body(i, v):
        return i + 1, torch.cond(i % 2 == 0, lambda u: m.a(u), lambda u: u.cos(), (v,))

    return while_loop(lambda i, v: i < steps, body, (torch.tensor(0), x))[1]


@case(calls=shapes.both_signs)
def branches_of_different_sizes(m, x):
    return torch.cond(x.sum() > 0, lambda v: v[:2] * 2, lambda v: torch.cat([v, v]), (x,)) + 1


@torch.compiler.nested_compile_region
def region(layer, x):
    return layer(x).relu()


@case(parts=linears("a", "b"))
def repeated_region(m, x):
    return region(m.b, region(m.a, x))


@case(parts=linears("a"))
def autocast_enabled(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = m.a(x)
        return y.relu() @ x.t(), y * 2


if __name__ == "__main__":
    shapes.export_every_way(shapes.CASES, sys.argv)
