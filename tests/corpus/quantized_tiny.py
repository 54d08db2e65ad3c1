"""Tiny models in every quantization flow, which `quantized.py` exports. Sizes are odd, so that no tile is full."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.ao.quantization.fx._decomposed  # noqa: F401 (registers the quantized_decomposed ops)
import torch.nn.functional as F
from quantizers import (
    INT8_DYNAMIC,
    INT8_DYNAMIC_ASYMMETRIC,
    INT8_DYNAMIC_ROWS,
    INT8_GROUPS,
    INT8_ROWS,
    INT8_WEIGHTS,
    Model,
    core,
    int4_dynamic,
    int4_weights,
    pt2e_embedding,
    torchao,
    with_options,
    x86,
    xnnpack,
)
from torch import Tensor, nn
from torch.export import Dim

Shape = tuple[int, ...]
Batches = list[int] | None
Tensors = tuple[Tensor, ...]

decomposed = torch.ops.quantized_decomposed
INT8 = -128, 127, torch.int8
UINT8 = 0, 255, torch.uint8
INT4 = -8, 7, torch.int8


class Net(nn.Module):
    """A forward function and its layers, whose channels get unlike scales."""

    def __init__(self, function: Callable[..., Any], *layers: nn.Module) -> None:
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)
        for part in self.modules():
            if isinstance(part, nn.Conv1d | nn.Conv2d | nn.ConvTranspose2d | nn.Linear | nn.Embedding):
                part.weight.data.transpose(0, -1).mul_(1 + 2 * torch.rand(len(part.weight)))
            if isinstance(part, nn.BatchNorm2d):
                part.running_mean.normal_(0, 0.2)
                part.running_var.uniform_(0.5, 2)

    def forward(self, x: Tensor) -> Any:
        return self.function(x, *self.layers)


def tiny(function: Callable[..., Any], shape: Shape, *layers: nn.Module, batches: Batches = None) -> Model:
    """Inputs are off centre, so that their zero point matters, and the last is the widest."""
    sizes = batches or [shape[0]] * 3
    calls = [(torch.randn(size, *shape[1:]) * width + 0.7,) for size, width in zip(sizes, (1, 1, 1.5))]
    options = {"dynamic_shapes": ({0: Dim("batch", max=64)},)} if batches else {}
    return Model(Net(function, *layers).eval(), calls, options)


def chain(shape: Shape, *layers: nn.Module, batches: Batches = None) -> Model:
    return tiny(lambda x, body: body(x), shape, nn.Sequential(*layers), batches=batches)


def bf16(model: Model) -> Model:
    calls = [(x.bfloat16() if x.is_floating_point() else x,) for (x,) in model.calls]
    return Model(model.module.bfloat16(), calls, model.options)


def conv(batches: Batches = None) -> Model:
    first = nn.Conv2d(3, 19, 3, stride=2, padding=1, bias=False)
    return chain((2, 3, 17, 13), first, nn.BatchNorm2d(19), nn.ReLU(), nn.Conv2d(19, 7, 1), batches=batches)


def odd_conv() -> Model:
    grouped = nn.Conv2d(6, 10, (3, 2), padding=(2, 1), dilation=2, groups=2)
    return chain((1, 6, 11, 9), grouped, nn.Conv2d(10, 33, (1, 5), stride=(2, 1), padding=(0, 2), bias=False))


def plain_conv() -> Model:
    """XNNPACK's dynamic flow leaves a convolution in floats if a batch norm follows it."""
    return chain((2, 5, 9, 7), nn.Conv2d(5, 19, 3, padding=1), nn.SiLU(), nn.Conv2d(19, 7, 1))


def conv1d() -> Model:
    return chain((2, 5, 23), nn.Conv1d(5, 19, 3, stride=2, padding=1), nn.ReLU(), nn.Conv1d(19, 7, 3, dilation=2))


def transposed_conv() -> Model:
    upsample = nn.ConvTranspose2d(5, 11, 3, stride=2, padding=1, output_padding=1)
    return chain((1, 5, 6, 5), upsample, nn.ReLU(), nn.ConvTranspose2d(11, 3, 2, stride=2, bias=False))


def depthwise() -> Model:
    def both(x: Tensor, small: nn.Module, large: nn.Module) -> Tensors:
        return F.hardtanh(small(x), 0.0, 6.0), large(x)

    return tiny(both, (1, 21, 12, 11), nn.Conv2d(21, 21, 3, 1, 1, groups=21), nn.Conv2d(21, 21, 5, 2, 2, groups=21))


def depthwise_multiplier() -> Model:
    return chain((1, 7, 9, 8), nn.Conv2d(7, 21, 3, padding=1, groups=7))


def hardswish() -> Model:
    return chain((1, 5, 9, 7), nn.Conv2d(5, 19, 3, padding=1), nn.Hardswish(), nn.Conv2d(19, 7, 1))


def squeeze_excite() -> Model:
    """MobileNetV3's block."""

    def block(x: Tensor, expand: nn.Module, excite: nn.Module, project: nn.Module) -> Tensor:
        wide = expand(x)
        return project(wide * excite(wide.mean((2, 3), keepdim=True))) + x

    expand = nn.Sequential(nn.Conv2d(6, 20, 1), nn.Hardswish(), nn.Conv2d(20, 20, 3, 1, 1, groups=20), nn.Hardswish())
    excite = nn.Sequential(nn.Conv2d(20, 5, 1), nn.ReLU(), nn.Conv2d(5, 20, 1), nn.Hardsigmoid())
    return tiny(block, (2, 6, 7, 7), expand, excite, nn.Conv2d(20, 6, 1))


def linear(batches: Batches = None) -> Model:
    return chain((3, 5, 37), nn.Linear(37, 53), nn.ReLU(), nn.Linear(53, 27, bias=False), batches=batches)


def linear_without_vnni() -> Model:
    """torchao then multiplies int8 by int8, as it does with AMX. With VNNI alone it makes the left side uint8."""

    def forward(x: Tensor, layer: nn.Module) -> Tensor:
        with mock.patch("torchao.kernel.intmm._cpu_is_vnni_supported", return_value=False):
            return layer(x)

    return tiny(forward, (3, 5, 37), nn.Linear(37, 53))


def linear_in_a_body() -> Model:
    """Calls one layer twice, the first time in the body that an export makes of `no_grad`."""

    def forward(x: Tensor, layer: nn.Module) -> Tensor:
        with torch.no_grad():
            hidden = layer(x)
        return layer(hidden)

    return tiny(forward, (3, 32), nn.Linear(32, 32))


def grouped_linear(batches: Batches = None) -> Model:
    return chain((3, 5, 96), nn.Linear(96, 64), nn.SiLU(), nn.Linear(64, 27, bias=False), batches=batches)


def deep_linear() -> Model:
    """Has two groups even of 128."""
    return chain((3, 256), nn.Linear(256, 19))


def one_row() -> Model:
    return chain((1, 96), nn.Linear(96, 83))


def many_rows() -> Model:
    """Has more rows and more columns than any tile. One call keeps it small, and the other calibrates."""
    model = chain((70, 32), nn.Linear(32, 67))
    return model._replace(calls=model.calls[1:])


def residual() -> Model:
    return tiny(lambda x, a: F.relu(a(x) + x), (1, 12, 9, 9), nn.Conv2d(12, 12, 3, padding=1))


def gate() -> Model:
    return tiny(lambda x, a: x * a(F.adaptive_avg_pool2d(x, 1)).sigmoid(), (2, 12, 7, 7), nn.Conv2d(12, 12, 1))


def cat() -> Model:
    layers = nn.Conv2d(4, 5, 1), nn.Conv2d(4, 9, 3, padding=1)
    return tiny(lambda x, a, b: torch.cat([a(x), F.relu(b(x)), x], 1), (2, 4, 7, 7), *layers)


def pools() -> Model:
    def three(x: Tensor, widen: nn.Module) -> Tensors:
        x = widen(x)
        return F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 1).flatten(1)

    return tiny(three, (4, 5, 9, 9), nn.Conv2d(5, 67, 1))


def attention() -> Model:
    def attend(x: Tensor, query: nn.Module, key: nn.Module, value: nn.Module) -> Tensor:
        scores = torch.matmul(query(x), key(x).transpose(1, 2)) / 8
        return torch.matmul(scores.softmax(-1), value(x))

    return tiny(attend, (2, 13, 24), *(nn.Linear(24, 18) for _ in range(3)))


def embedding() -> Model:
    module = Net(lambda x, table: table(x), nn.Embedding(50, 64))
    return Model(module, [(torch.randint(50, (2, 9)),) for _ in range(2)], {})


def tied_head() -> Model:
    """`quantize_` quantizes the two uses of the weight separately, to equal values."""
    table = nn.Embedding(50, 64)
    head = nn.Linear(64, 50, bias=False)
    module = Net(lambda x, table, head: head(table(x).tanh()), table, head)
    head.weight = table.weight
    return Model(module, [(torch.randint(50, (1, 5)),) for _ in range(2)], {})


def int_mm() -> Model:
    """The second call's sums are the largest that int8 gives."""
    weight = torch.randint(-128, 128, (67, 37), dtype=torch.int8)
    weight[0] = -128
    weight[1] = 127
    holder = nn.Module()
    holder.register_buffer("weight", weight)
    random = torch.randint(-128, 128, (19, 37), dtype=torch.int8)
    calls = [(random,), (torch.full_like(random, -128),)]
    module = Net(lambda x, holder: (torch._int_mm(x, holder.weight.t()), torch._int_mm(x, x.t())), holder)
    return Model(module, calls, {})


def rounding() -> Model:
    """Ties and saturation, with integer outputs that must match exactly."""

    def both(x: Tensor) -> Tensors:
        return decomposed.quantize_per_tensor(x, 0.5, -3, *INT8), decomposed.quantize_per_tensor(x, 0.5, 101, *UINT8)

    return Model(Net(both), [(torch.arange(-90, 90, 0.25),)], {})


def ops(function: Callable[[Tensor], Tensors]) -> Model:
    """Calls ops that no flow here writes. Rows of zeros and rows of one sign reach the corners of choosing a scale."""
    model = tiny(function, (5, 32))
    (x,) = model.calls[1]
    x[0] = 0
    x[1] = x[1].abs()
    x[2] = -x[2].abs()
    return model


def per_token(x: Tensor) -> Tensors:
    scale, zero_point = decomposed.choose_qparams_per_token(x, torch.int8)
    quantized = decomposed.quantize_per_token(x, scale, zero_point, *INT8)
    return scale, zero_point, quantized, decomposed.dequantize_per_token(quantized, scale, zero_point, *INT8, x.dtype)


def per_token_asymmetric(x: Tensor) -> Tensors:
    scale, zero_point = decomposed.choose_qparams_per_token_asymmetric(x, torch.int8)
    quantized = decomposed.quantize_per_token(x, scale, zero_point, *INT8)
    return scale, zero_point, quantized, decomposed.dequantize_per_token(quantized, scale, zero_point, *INT8, x.dtype)


def per_channel_group(x: Tensor) -> Tensors:
    scales = torch.arange(1, 11).view(5, 2) / 16
    zero_points = torch.arange(-5, 5).view(5, 2).to(torch.int8)
    quantized = decomposed.quantize_per_channel_group(x, scales, zero_points, *INT4, 16)
    shifted = decomposed.dequantize_per_channel_group(quantized, scales, zero_points, *INT4, 16, x.dtype)
    centred = decomposed.dequantize_per_channel_group(quantized, scales, None, *INT4, 16, x.dtype)
    return quantized, shifted, centred


def symmetric(x: Tensor) -> Tensors:
    scale, zero_point = decomposed.choose_qparams_symmetric.tensor(x, -127, 127, 2**-12, torch.int8)
    parameters = scale, zero_point, -127, 127, torch.int8
    quantized = decomposed.quantize_per_tensor.tensor(x, *parameters)
    return scale, zero_point, quantized, decomposed.dequantize_per_tensor.tensor(quantized, *parameters)


def range_as_tensors(x: Tensor) -> Tensors:
    parameters = torch.tensor(0.03), torch.tensor(5), torch.tensor(-100), torch.tensor(90), torch.int8
    quantized = decomposed.quantize_per_tensor.tensor2(x, *parameters)
    return quantized, decomposed.dequantize_per_tensor.tensor2(quantized, *parameters)


def fake_quantize(x: Tensor) -> Tensors:
    scales = torch.arange(1, 6) / 50
    zero_points = torch.arange(-2, 3, dtype=torch.int32)
    by_tensor = torch.fake_quantize_per_tensor_affine(x, 0.02, 100, 0, 255)
    return by_tensor, torch.fake_quantize_per_channel_affine(x, scales, zero_points, 0, -128, 127)


PT2E: dict[str, Callable[[], Model]] = {
    "conv": lambda: xnnpack(conv()),
    "conv-core": lambda: core(xnnpack(conv())),
    "conv-per-tensor": lambda: xnnpack(conv(), per_channel=False),
    "conv-batch": lambda: xnnpack(conv(batches=[2, 1, 5])),
    "conv-odd": lambda: xnnpack(odd_conv()),
    "conv-qat": lambda: xnnpack(conv(), qat=True),
    "conv-qat-core": lambda: core(xnnpack(conv(), qat=True)),
    "conv-unfolded": lambda: xnnpack(conv(), fold=False),
    "conv-dynamic": lambda: xnnpack(plain_conv(), dynamic=True),
    "conv-transposed": lambda: xnnpack(transposed_conv()),
    "conv1d": lambda: xnnpack(conv1d()),
    "depthwise": lambda: xnnpack(depthwise()),
    "depthwise-multiplier": lambda: xnnpack(depthwise_multiplier()),
    "hardswish": lambda: xnnpack(hardswish()),
    "squeeze-excite": lambda: xnnpack(squeeze_excite()),
    "linear": lambda: xnnpack(linear()),
    "linear-core": lambda: core(xnnpack(linear())),
    "linear-unfolded": lambda: xnnpack(linear(), per_channel=False, fold=False),
    "linear-one-row": lambda: xnnpack(one_row()),
    "linear-many-rows": lambda: xnnpack(many_rows()),
    "add": lambda: xnnpack(residual()),
    "mul": lambda: xnnpack(gate()),
    "cat": lambda: xnnpack(cat()),
    "pools": lambda: xnnpack(pools()),
    "dynamic-batch": lambda: xnnpack(linear(batches=[3, 1, 7]), dynamic=True),
    "dynamic-core": lambda: core(xnnpack(linear(), dynamic=True)),
    "x86-conv": lambda: x86(conv()),
    "x86-conv-core": lambda: core(x86(conv())),
    "x86-add": lambda: x86(residual()),
    "x86-matmul": lambda: x86(attention()),
    "x86-dynamic": lambda: x86(linear(), dynamic=True),
    "x86-dynamic-core": lambda: core(x86(linear(), dynamic=True)),
    "embedding-pt2e": lambda: pt2e_embedding(embedding()),
    "embedding-pt2e-core": lambda: core(pt2e_embedding(embedding())),
}

TORCHAO: dict[str, Callable[[], Model]] = {
    "embedding-int4": lambda: torchao(embedding(), embedding=int4_weights()),
    "embedding-int4-core": lambda: core(torchao(embedding(), embedding=int4_weights(), pickled=True)),
    "embedding-int4-pickled": lambda: torchao(embedding(), embedding=int4_weights(), pickled=True),
    "embedding-int8-core": lambda: core(torchao(embedding(), embedding=INT8_WEIGHTS, pickled=True)),
    "embedding-int8-pickled": lambda: torchao(embedding(), embedding=INT8_WEIGHTS, pickled=True),
    "embedding-int8-groups-bf16-pickled": lambda: torchao(bf16(embedding()), embedding=INT8_GROUPS, pickled=True),
    "tied": lambda: torchao(tied_head(), int4_dynamic(), int4_weights()),
    "tied-pickled": lambda: torchao(tied_head(), int4_dynamic(), int4_weights(), pickled=True),
    "tied-int8-pickled": lambda: torchao(tied_head(), INT8_DYNAMIC_ROWS, INT8_ROWS, pickled=True),
    "int8-weights": lambda: torchao(linear(), INT8_WEIGHTS),
    "int8-weights-core": lambda: core(torchao(linear(), INT8_WEIGHTS, pickled=True)),
    "int8-weights-pickled": lambda: torchao(linear(), INT8_WEIGHTS, pickled=True),
    "int8-weights-bf16": lambda: torchao(bf16(linear()), INT8_WEIGHTS),
    "int8-weights-bf16-pickled": lambda: torchao(bf16(linear()), INT8_WEIGHTS, pickled=True),
    "int8-weights-groups-pickled": lambda: torchao(one_row(), INT8_GROUPS, pickled=True),
    "int8-weights-one-row": lambda: torchao(one_row(), INT8_WEIGHTS),
    "int8-weights-many-rows": lambda: torchao(many_rows(), INT8_WEIGHTS),
    "int8-dynamic": lambda: torchao(linear(), INT8_DYNAMIC),
    "int8-dynamic-core": lambda: core(torchao(linear(), INT8_DYNAMIC, pickled=True)),
    "int8-dynamic-pickled": lambda: torchao(linear(), INT8_DYNAMIC, pickled=True),
    "int8-dynamic-bf16-pickled": lambda: torchao(bf16(linear()), INT8_DYNAMIC, pickled=True),
    "int8-dynamic-signed": lambda: torchao(linear_without_vnni(), INT8_DYNAMIC),
    "int8-dynamic-signed-core": lambda: core(torchao(linear_without_vnni(), INT8_DYNAMIC)),
    "int8-dynamic-asymmetric-pickled": lambda: torchao(one_row(), INT8_DYNAMIC_ASYMMETRIC, pickled=True),
    "int8-dynamic-pickled-protocol-5": lambda: with_options(
        torchao(one_row(), INT8_DYNAMIC, pickled=True), pickle_protocol=5
    ),
    "int4-weights-strict-pickled": lambda: with_options(torchao(one_row(), int4_weights(), pickled=True), strict=True),
    "int4-weights-no-grad-pickled": lambda: torchao(linear_in_a_body(), int4_weights(), pickled=True),
    "int4-weights": lambda: torchao(grouped_linear(), int4_weights(asymmetric=True)),
    "int4-weights-core": lambda: core(torchao(grouped_linear(), int4_weights(asymmetric=True), pickled=True)),
    "int4-weights-pickled": lambda: torchao(grouped_linear(), int4_weights(asymmetric=True), pickled=True),
    "int4-weights-bf16-pickled": lambda: torchao(bf16(grouped_linear()), int4_weights(), pickled=True),
    "int4-weights-group-16": lambda: torchao(deep_linear(), int4_weights(16)),
    "int4-weights-group-128": lambda: torchao(deep_linear(), int4_weights(128)),
    "int4-weights-one-row": lambda: torchao(one_row(), int4_weights()),
    "8da4w": lambda: torchao(grouped_linear(), int4_dynamic()),
    "8da4w-core": lambda: core(torchao(grouped_linear(), int4_dynamic())),
    "8da4w-pickled": lambda: torchao(grouped_linear(), int4_dynamic(), pickled=True),
    "8da4w-qat-batch": lambda: torchao(grouped_linear(batches=[3, 1, 7]), int4_dynamic(), qat=True),
    "8da4w-asymmetric": lambda: torchao(grouped_linear(), int4_dynamic(asymmetric=True)),
    "8da4w-bf16": lambda: torchao(bf16(grouped_linear()), int4_dynamic()),
    "8da4w-bf16-pickled": lambda: torchao(bf16(grouped_linear()), int4_dynamic(), pickled=True),
    "8da4w-bf16-core": lambda: core(torchao(bf16(grouped_linear()), int4_dynamic(), pickled=True)),
    "8da4w-group-16": lambda: torchao(deep_linear(), int4_dynamic(16)),
    "8da4w-group-64": lambda: torchao(deep_linear(), int4_dynamic(64)),
    "8da4w-group-128": lambda: torchao(deep_linear(), int4_dynamic(128)),
    "8da4w-one-row": lambda: torchao(one_row(), int4_dynamic()),
    "8da4w-many-rows": lambda: torchao(many_rows(), int4_dynamic(16)),
}

OPS: dict[str, Callable[[], Model]] = {
    "rounding": rounding,
    "int-mm": int_mm,
    "ops-per-token": lambda: ops(per_token),
    "ops-per-token-asymmetric": lambda: ops(per_token_asymmetric),
    "ops-per-channel-group": lambda: ops(per_channel_group),
    "ops-symmetric": lambda: ops(symmetric),
    "ops-tensor2": lambda: ops(range_as_tensors),
    "ops-fake-quantize": lambda: ops(fake_quantize),
    "ops-fake-quantize-core": lambda: core(ops(fake_quantize)),
}

MODELS = {f"tiny-{name}": make for name, make in (OPS | TORCHAO | PT2E).items()}
