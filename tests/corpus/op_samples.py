#!/usr/bin/env python3
"""Turns PyTorch's own operator samples into cases of one kind: `op_samples.py OUT_DIR KIND [OP ...]`.

    float16, bfloat16   the samples in that dtype
    autocast            f32 and bf16 samples inside a CPU autocast block
    writes              each result is overwritten, and the operands are returned, which shows what shares memory

A case bundles several samples of one operator. The samples are PyTorch's test data, so keep OUT_DIR out of git.
"""

import argparse
import logging
import random
import shutil
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from casefile import write_case
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

# These give random or uninitialized values, or are not exported.
SKIPPED = ("empty", "rand", "resize", "jiterator", "sparse", "rrelu", "fractional", "fft.", "stft")
MOST_ELEMENTS = 4000
MOST_SAMPLES = 8

Operator = Callable[..., Any]


def plainly(op: Operator, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


def under_autocast(op: Operator, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cpu", torch.bfloat16):
        return op(*args, **kwargs)


def overwriting_results(op: Operator, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    for result in tree_leaves(op(*args, **kwargs)):
        result.fill_(1)
    return [operand for operand in tree_leaves((args, kwargs)) if torch.is_tensor(operand)]


@dataclass
class Kind:
    dtypes: Sequence[torch.dtype]
    call: Callable[..., Any]


KINDS = {
    "float16": Kind([torch.float16], plainly),
    "bfloat16": Kind([torch.bfloat16], plainly),
    "autocast": Kind([torch.float32, torch.bfloat16], under_autocast),
    "writes": Kind([torch.float32], overwriting_results),
}


class Bundle(torch.nn.Module):
    """Applies one operator to several samples, whose tensors arrive as one flat argument list."""

    def __init__(self, op: Operator, kind: Kind, samples: Sequence[Any]) -> None:
        super().__init__()
        self.op = op
        self.kind = kind
        self.leaves, self.tree = tree_flatten([((sample.input, *sample.args), sample.kwargs) for sample in samples])

    def tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(leaf.detach().contiguous().clone() for leaf in self.leaves if torch.is_tensor(leaf))

    def forward(self, *tensors: torch.Tensor) -> list[Any]:
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        calls = tree_unflatten(leaves, self.tree)
        return tree_leaves([self.kind.call(self.op, *args, **kwargs) for args, kwargs in calls])


def is_plain(value: Any) -> bool:
    is_real_tensor = torch.is_tensor(value) and value.layout == torch.strided and not value.is_complex()
    return is_real_tensor and value.numel() <= MOST_ELEMENTS


def is_usable(bundle: Bundle) -> bool:
    """Whether it gives the same real tensors twice and leaves its inputs alone."""
    try:
        given = bundle.tensors()
        first = bundle(*given)
        second = bundle(*bundle.tensors())
        torch.testing.assert_close([first, given], [second, bundle.tensors()], rtol=0, atol=0, equal_nan=True)
    except Exception:
        return False
    return bool(given and first) and all(map(is_plain, [*given, *first]))


def shares_memory(op: Operator, sample: Any) -> bool:
    operands = [leaf for leaf in tree_leaves((sample.input, sample.args)) if torch.is_tensor(leaf)]
    addresses = {operand.untyped_storage().data_ptr() for operand in operands if operand.numel()}
    results = tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
    return any(torch.is_tensor(result) and result.untyped_storage().data_ptr() in addresses for result in results)


def choose_samples(op: Any, kind: Kind) -> list[Any]:
    chosen: list[Any] = []
    for dtype in kind.dtypes:
        if dtype not in op.supported_dtypes("cpu"):
            continue
        samples = list(islice(op.sample_inputs("cpu", dtype), 100))
        random.Random(op.name).shuffle(samples)
        usable = [sample for sample in samples if is_usable(Bundle(op, kind, [sample]))]
        # Some operators return their operand only for rare arguments, so those samples go first.
        usable.sort(key=lambda sample: not shares_memory(op, sample))
        chosen += usable[: MOST_SAMPLES // len(kind.dtypes)]
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("ops", nargs="*")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    kind = KINDS[options.kind]
    for op in op_db:
        name = ".".join(filter(None, [op.name, op.variant_test_name]))
        if any(word in name for word in SKIPPED) or options.ops and name not in options.ops:
            continue
        torch.manual_seed(0)
        folder = options.out / options.kind / name
        try:
            if samples := choose_samples(op, kind):
                bundle = Bundle(op, kind, samples)
                write_case(folder, bundle, [bundle.tensors()])
        except Exception as error:
            shutil.rmtree(folder, ignore_errors=True)
            print(f"left out {name}: {type(error).__name__} {str(error)[:80]!r}", flush=True)


if __name__ == "__main__":
    main()
