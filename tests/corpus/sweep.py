#!/usr/bin/env python3
"""Sweeps the architectures of transformers, timm and torchvision, tiny and with random weights.

    sweep.py export DIR [PATTERN ...]     a case for each that PyTorch exports, reloads and runs; needs requirements.txt
    sweep.py check DIR --binary DEPUTE    the verdicts, and the refusals by how many models each stops

transformers gives each base model whose default configuration can be shrunk by the names of its sizes. timm and
torchvision give the smallest model of each family. DIR/skipped.txt says why the others are missing.
"""

import argparse
import copy
import inspect
import logging
import multiprocessing
import re
import shutil
import subprocess
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import check
import timm
import torch
import torchvision
import transformers as hf
from casefile import require_eagers_answers, write_case
from torch.utils._pytree import tree_leaves

MOST_PARAMETERS, MOST_SECONDS = 30_000_000, 90
# The longest that each size in a configuration may be, by a pattern for its name.
SIZES = {
    r"(num|n)_.*(key_value|kv)_heads|.*(attention|num|n)_heads?|num_heads_.*": 2,
    r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth": 2,
    r"(\w+_)?hidden_size|d_model|n_embd|(\w+_)?embed(ding)?_(dim|size)|(hidden_|emb_|projection_)?dim|d_embed": 32,
    r"head_dim|d_kv|d_head|kv_channels|\w+_lora_rank|v_head_dim": 16,
    r"qk_(nope|rope)_head_dim|rotary_dim": 8,
    r"(\w+_)?intermediate_size\w*|(\w+_)?ffn_(dim|hidden_size)|d_ff|n_inner|d_inner|mlp_dim": 48,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|n_group": 2,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"topk_group|first_k_dense_replace": 1,
    r"(\w+_)?vocab_size\w*": 128,
}
Example = tuple[torch.nn.Module, dict[str, torch.Tensor]]


class Flat(torch.nn.Module):
    """Takes tensors in order, and gives tensors alone. Each float result is scaled to a size of about one, since a
    random network's may be so small that anything would pass."""

    def __init__(self, model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.model, self.names = model, list(inputs)
        self.fixed = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
        sizes = [float(result.double().square().mean().sqrt()) for result in self.results(*inputs.values())]
        self.scales = [1 / size if 1e-20 < size < 1e20 else 1.0 for size in sizes]

    def results(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        if isinstance(self.model, hf.PreTrainedModel):
            results = self.model(**dict(zip(self.names, inputs)), **self.fixed)
        else:
            results = self.model(*inputs)
        return [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        pairs = zip(self.results(*inputs), self.scales, strict=True)
        return [result * scale if result.is_floating_point() else result for result, scale in pairs]


def shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    """The entries of a configuration that have to change."""
    changes: dict[str, Any] = {}
    for name, value in settings.items():
        most = next((most for pattern, most in SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, dict) and name.endswith("config"):
            changes[name] = value | shrunk(value)
        elif type(value) is int and most is not None:
            changes[name] = min(value, most)
        elif name.endswith(("token_id", "token_index", "pad_index")) and value is not None:
            changes[name] = 1 if name.startswith(("pad", "bos", "eos", "decoder")) else 127
        elif name.endswith("layer_types") and value:
            changes[name] = [value[0], next((other for other in value if other != value[0]), value[0])]
        elif name == "depths" and isinstance(value, list | tuple):
            changes[name] = [min(depth, 2) if type(depth) is int else depth for depth in value]
    return changes


def inputs_for(model: Any) -> dict[str, torch.Tensor]:
    config, parameters = model.config, inspect.signature(model.forward).parameters
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", None) or 64
    sides = [size, size] if isinstance(size, int) else list(size)[-2:]
    frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
    mel_shape = getattr(config, "num_mel_bins", 80), 2 * getattr(config, "max_source_positions", 50)
    makers: dict[str, Callable[[], torch.Tensor]] = {
        "input_ids": lambda: torch.randint(3, 90, (1, 12)),
        "decoder_input_ids": lambda: torch.randint(3, 90, (1, 5)),
        "pixel_values": lambda: torch.randn(1, *frames, getattr(vision, "num_channels", 3), *sides),
        "input_values": lambda: torch.randn(1, 2000),
        "input_features": lambda: torch.randn(1, *mel_shape),
    }
    required = [name for name in makers if name in parameters and parameters[name].default is inspect.Parameter.empty]
    pairs_two_towers = hasattr(model, "text_model") and hasattr(model, "vision_model")
    names = [model.main_input_name, *required, *(["input_ids", "pixel_values"] if pairs_two_towers else [])]
    names += ["decoder_input_ids"] if "decoder_input_ids" in parameters else []
    return {name: makers[name]() for name in names}


def require_small(build: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in build().parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it has {count} parameters")
    return build()


def of_transformers(kind: str) -> Example:
    default = hf.AutoConfig.for_model(kind)
    config = hf.AutoConfig.for_model(kind, **shrunk(default.to_dict()))
    model = require_small(lambda: hf.AutoModel.from_config(copy.deepcopy(config), dtype=torch.float32))
    return model, inputs_for(model)


def smallest(names: list[str], build: Callable[[str], torch.nn.Module]) -> str:
    """Only some are built, since that takes long: those whose names say that they are small, or else the first."""
    said_small = re.compile(r"atto|femto|pico|nano|tiny|xx?s|_ti|small|mini|[_bsfa]0|_t$|_s$|18|11")
    counts = {}
    for name in sorted(names, key=lambda name: not said_small.search(name))[:4]:
        with torch.device("meta"):
            counts[name] = sum(parameter.numel() for parameter in build(name).parameters())
    return min(counts, key=lambda name: counts[name])


def of_timm(family: str) -> Example:
    name = smallest(timm.list_models(module=family), timm.create_model)
    model: Any = require_small(lambda: timm.create_model(name))
    return model, {"image": torch.randn(1, *model.pretrained_cfg["input_size"])}


def of_torchvision(names: list[str]) -> Example:
    def build(name: str) -> torch.nn.Module:
        has_backbone = "weights_backbone" in inspect.signature(torchvision.models.get_model_builder(name)).parameters
        return torchvision.models.get_model(name, **{"weights_backbone": None} if has_backbone else {})

    model = require_small(partial(build, smallest(names, build)))
    if "optical_flow" in type(model).__module__:
        return model, {"first": torch.rand(1, 3, 128, 128), "second": torch.rand(1, 3, 128, 128)}
    frames = [16] if "video" in type(model).__module__ else []
    return model, {"image": torch.rand(1, 3, *frames, 224, 224)}


def architectures() -> Iterator[tuple[str, Callable[[], Example]]]:
    for kind in hf.models.auto.modeling_auto.MODEL_MAPPING_NAMES:
        yield f"transformers-{kind}", partial(of_transformers, kind)
    for family in timm.list_modules():
        yield f"timm-{family}", partial(of_timm, family)
    families = defaultdict(list)
    for name in torchvision.models.list_models():
        families[torchvision.models.get_model_builder(name).__module__.split(".", 2)[2]].append(name)
    for family, names in families.items():
        if not family.startswith("quantization"):
            yield f"torchvision-{family}", partial(of_torchvision, names)


def export_one(case: Path, build: Callable[[], Example]) -> None:
    try:
        torch.manual_seed(0)
        model, inputs = build()
        with torch.no_grad():
            # Many start at zero or one, where they would hide a mistake.
            for parameter in model.parameters():
                if parameter.is_floating_point() and (parameter.dim() < 2 or not parameter.any()):
                    parameter.add_(torch.randn_like(parameter) * 0.05)
            flat = Flat(model.eval(), inputs)
        calls = [tuple(inputs.values())]
        write_case(case, flat, calls)
        require_eagers_answers(case, calls)
    except Exception as error:
        with (case.parent / "skipped.txt").open("a") as skipped:
            print(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}", file=skipped)
        raise SystemExit(1) from None


def export_all(folder: Path, patterns: list[str]) -> None:
    """Each in a process of its own, since some hang or change PyTorch's settings."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    # This loads what every export needs, once for all the processes.
    with tempfile.TemporaryDirectory() as scratch:
        export_one(Path(scratch, "first"), partial(of_transformers, "bert"))
    (folder / "skipped.txt").touch()
    tried = {line.partition(":")[0] for line in (folder / "skipped.txt").read_text().splitlines()}
    tried |= {case.name for case in folder.iterdir()}
    for name, build in architectures():
        if any(fnmatch(name, pattern) for pattern in patterns) and name not in tried:
            process = multiprocessing.get_context("fork").Process(target=export_one, args=(folder / name, build))
            process.start()
            process.join(MOST_SECONDS)
            if process.exitcode != 0:
                process.kill()
                shutil.rmtree(folder / name, ignore_errors=True)


def causes_of_refusal(binary: Path, case: Path, reason: str) -> set[str]:
    lowering = [str(binary), "lower", str(case / "model.pt2"), "-o", "/dev/null"]
    message = subprocess.run(lowering, capture_output=True, text=True).stderr or reason
    return set(re.findall(r"^  (\S+), at", message, re.MULTILINE)) or {message.strip().rpartition(": ")[2][:150]}


def check_all(folder: Path, patterns: list[str], binary: Path) -> None:
    verdicts: Counter[str] = Counter()
    stopped = defaultdict(list)
    for case in sorted({model.parent for pattern in patterns for model in folder.glob(f"{pattern}/model.pt2")}):
        try:
            check.check(binary, case)
            verdicts["ok"] += 1
        except check.Failure as failure:
            verdict, reason = failure.args
            verdicts[verdict] += 1
            causes = causes_of_refusal(binary, case, reason) if verdict == "refused" else {f"{verdict}: {reason}"}
            for cause in causes:
                stopped[cause].append(case.name)
    for cause, names in sorted(stopped.items(), key=lambda entry: -len(entry[1])):
        print(f"{len(names):4} {cause}: {', '.join(names)}")
    print(f"{verdicts.total()} architectures:", ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["export", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'timm-*'")
    parser.add_argument("--binary", type=Path, default="depute")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    if options.job == "export":
        export_all(options.folder, options.patterns)
    else:
        check_all(options.folder, options.patterns, options.binary)


if __name__ == "__main__":
    main()
