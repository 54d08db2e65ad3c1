#!/usr/bin/env python3
"""Exports quantized models as cases: `quantized.py OUT_DIR [NAME ...]`. Needs requirements.txt.

A NAME may be a pattern: 'tiny-*' gives the stored cases, and '[!t]*' six real models, which take 2 GB.
tolerance.py says how the cases are judged.
"""

import logging
import sys
import warnings
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

import quantized_tiny
import timm
import torch
import zoo
from casefile import write_case
from quantizers import INT8_ROWS, INT8_WEIGHTS, Model, int4_dynamic, torchao, xnnpack
from sklearn.datasets import load_sample_images
from tolerance import write_tolerance
from torchvision.transforms import v2

THE_CAPITAL_OF_FRANCE = [504, 3575, 282, 4649]


def photos() -> list[tuple[torch.Tensor, ...]]:
    """Crops of scikit-learn's two sample photographs: noise would calibrate a trained network badly."""
    normalize = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    crop = v2.RandomResizedCrop(224, scale=(0.3, 1))
    images = [torch.tensor(image).permute(2, 0, 1) / 255 for image in load_sample_images().images]
    return [(normalize(crop(image))[None].contiguous(),) for image in images * 2]


def resnet() -> Model:
    module, _, options = zoo.resnet(50)
    return Model(module, photos(), options)


def mobilenet() -> Model:
    """Random weights; batch-norm statistics are settled first so that activations stay in range."""
    module = timm.create_model("mobilenetv2_100")
    calls = photos()
    torch.optim.swa_utils.update_bn([torch.cat([image for (image,) in calls])], module)
    return Model(module.eval(), calls, {})


def encoder(name: str) -> Model:
    return Model(zoo.encoder(name), [zoo.padded(1, 128) for _ in range(2)], {})


def smollm_decode() -> Model:
    module, calls, options = zoo.smollm_decode()
    # ExecuTorch cannot lower a quantized embedding that has one.
    module.model.get_input_embeddings().padding_idx = None
    calls = [(torch.tensor([[token]]), *rest) for token, (_, *rest) in zip(THE_CAPITAL_OF_FRANCE, calls)]
    return Model(module, calls, options)


# What the case of each name is quantized from. peers_quantized.py gives these to the peers' own quantizers.
FLOAT_MODELS: dict[str, Callable[[], Model]] = {
    "resnet50-int8": resnet,
    "mobilenetv2-int8": mobilenet,
    "minilm-int8": lambda: encoder("sentence-transformers/all-MiniLM-L6-v2"),
    "bert-int8": lambda: encoder("google-bert/bert-base-uncased"),
}

MODELS: dict[str, Callable[[], Model]] = quantized_tiny.MODELS | {
    "resnet50-int8": lambda: xnnpack(resnet()),
    "mobilenetv2-int8": lambda: xnnpack(mobilenet()),
    "minilm-int8": lambda: xnnpack(FLOAT_MODELS["minilm-int8"](), dynamic=True),
    "bert-int8": lambda: xnnpack(FLOAT_MODELS["bert-int8"](), dynamic=True),
    "smollm2-int8-decode": lambda: torchao(smollm_decode(), INT8_WEIGHTS),
    "smollm2-8da4w-decode": lambda: torchao(smollm_decode(), int4_dynamic(), INT8_ROWS),
}


def export(case: Path) -> None:
    torch.manual_seed(0)
    model = MODELS[case.name]()
    write_case(case, model.module, model.calls, **model.options)


def main(argv: list[str]) -> None:
    patterns = argv[2:] or ["*"]
    matches = [[name for name in MODELS if fnmatch(name, pattern)] for pattern in patterns]
    if len(argv) < 2 or not all(matches):
        sys.exit(f"usage: {argv[0]} OUT_DIR [NAME ...]\nnames: {' '.join(MODELS)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in dict.fromkeys(name for names in matches for name in names):
        case = Path(argv[1]) / name
        export(case)
        print(f"{name}: {write_tolerance(case)}", flush=True)


if __name__ == "__main__":
    main(sys.argv)
