"""The flows that turn a float model into a quantized one: PT2E's quantizers and torchao's `quantize_`."""

from typing import Any, NamedTuple

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from torch import nn
from torchao import quantization as ao
from torchao.core.config import AOBaseConfig
from torchao.quantization.pt2e import move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import Quantizer, x86_inductor_quantizer
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer
from torchao.quantization.qat import QATConfig
from torchao.utils import unwrap_tensor_subclass

INT8_WEIGHTS = ao.Int8WeightOnlyConfig(set_inductor_config=False)
INT8_GROUPS = ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32), set_inductor_config=False)
INT8_DYNAMIC = ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
INT8_DYNAMIC_ASYMMETRIC = ao.Int8DynamicActivationInt8WeightConfig(
    act_mapping_type=ao.MappingType.ASYMMETRIC, set_inductor_config=False
)
INT8_ROWS = ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0))
INT8_DYNAMIC_ROWS = ao.Int8DynamicActivationIntxWeightConfig(torch.int8, ao.PerAxis(0))


class Model(NamedTuple):
    """What `write_case` takes."""

    module: nn.Module
    calls: list[tuple[Any, ...]]
    options: dict[str, Any]


def mapping(asymmetric: bool) -> ao.MappingType:
    return ao.MappingType.ASYMMETRIC if asymmetric else ao.MappingType.SYMMETRIC


def int4_weights(group: int = 32, *, asymmetric: bool = False) -> AOBaseConfig:
    return ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(group), mapping(asymmetric))


def int4_dynamic(group: int = 32, *, asymmetric: bool = False) -> AOBaseConfig:
    """Known as 8da4w: int8 activations, quantized for each token, and int4 weights."""
    return ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(group), mapping(asymmetric))


def pt2e(model: Model, quantizer: Quantizer, *, qat: bool = False, fold: bool = True) -> Model:
    """Calibrates on every call but the last, which may therefore saturate."""
    dynamic_shapes = model.options.get("dynamic_shapes")
    exported = torch.export.export(model.module.train(qat), model.calls[0], dynamic_shapes=dynamic_shapes)
    prepare = prepare_qat_pt2e if qat else prepare_pt2e
    observed = prepare(exported.module(), quantizer)
    with torch.no_grad():
        for args in model.calls[:-1]:
            observed(*args)
    converted = convert_pt2e(observed, fold_quantize=fold)
    if qat:
        move_exported_model_to_eval(converted)
    return model._replace(module=converted)


def xnnpack(
    model: Model, *, per_channel: bool = True, dynamic: bool = False, qat: bool = False, fold: bool = True
) -> Model:
    config = xnnpack_quantizer.get_symmetric_quantization_config(per_channel, qat, dynamic)
    return pt2e(model, xnnpack_quantizer.XNNPACKQuantizer().set_global(config), qat=qat, fold=fold)


def x86(model: Model, *, dynamic: bool = False) -> Model:
    config = x86_inductor_quantizer.get_default_x86_inductor_quantization_config(is_dynamic=dynamic)
    quantizer = x86_inductor_quantizer.X86InductorQuantizer().set_global(config)
    if not dynamic:
        quantizer.set_function_type_qconfig(torch.matmul, config)
    return pt2e(model, quantizer)


def pt2e_embedding(model: Model) -> Model:
    return pt2e(model, EmbeddingQuantizer())


def torchao(
    model: Model,
    linear: AOBaseConfig | None = None,
    embedding: AOBaseConfig | None = None,
    *,
    pickled: bool = False,
    qat: bool = False,
) -> Model:
    """With `pickled`, weights stay tensor subclasses, as they do by default, and the archive holds them as pickles."""
    if embedding:
        ao.quantize_(model.module, embedding, lambda part, _name: isinstance(part, nn.Embedding))
    if linear and qat:
        ao.quantize_(model.module, QATConfig(linear, step="prepare"))
        ao.quantize_(model.module, QATConfig(linear, step="convert"))
    elif linear:
        ao.quantize_(model.module, linear)
    if not pickled:
        unwrap_tensor_subclass(model.module)
    return model


def with_options(model: Model, **options: Any) -> Model:
    return model._replace(options=model.options | options)


def core(model: Model) -> Model:
    """Has the model saved after `run_decompositions()`."""
    return with_options(model, decompose=True)
