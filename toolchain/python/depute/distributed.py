"""Runs what `depute shard` wrote, on torch.distributed:

    torchrun --nproc-per-node 4 -m depute.distributed DIR -i IN -o OUT

Whole inputs go in and whole outputs come out. The compute between collectives is delegated. If a target is `cuda`,
each rank takes a GPU, tensors stay there, and the collectives are NCCL's.
"""

import argparse
import json
import math
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from . import _gpu, _native
from ._arrays import Array, to_array, to_tensor
from .errors import DeputeError, FormatError, InputError, UsageError
from .lowering import to_backend
from .program import FilePath

__all__ = ["Rank"]


def read_plan(folder: FilePath, processes: int) -> dict[str, Any]:
    try:
        plan = json.loads(Path(folder, "plan.json").read_bytes())
        ranks, mesh = math.prod(plan["mesh"]), "x".join(map(str, plan["mesh"]))
        for placed in (*plan["inputs"], *plan["outputs"]):
            written = ",".join(placed["placements"])
            if len(placed["placements"]) != len(plan["mesh"]) or not re.fullmatch(r"((R|S\d+),?)+", written):
                raise ValueError(f"`{placed['name']}` cannot be {written} on the mesh {mesh}")
    except (ValueError, KeyError, TypeError) as error:
        raise FormatError(f"{Path(folder, 'plan.json')} is no plan: {error}") from error
    if ranks != processes:
        raise UsageError(f"the plan is for the mesh {mesh}, which needs {ranks} processes, not {processes}")
    return plan


def collectives(mesh: DeviceMesh) -> dict[str, Callable[..., Any]]:
    groups = {f"mesh_dim_{dim}": mesh.get_group(dim) for dim in range(mesh.ndim)}

    def all_reduce(input: Any, reduce_op: str, group_name: str) -> torch.Tensor:
        total = to_tensor(input).clone()
        dist.all_reduce(total, group=groups[group_name])
        return total

    def all_gather_into_tensor(input: Any, group_size: int, group_name: str) -> torch.Tensor:
        # As bytes, since gloo lacks some dtypes.
        own = to_tensor(input)
        part = own.reshape(-1).view(torch.uint8)
        parts = [torch.empty_like(part) for _ in range(group_size)]
        dist.all_gather(parts, part, group=groups[group_name])
        shape = group_size * len(own), *own.shape[1:]
        return torch.cat(parts).view(own.dtype).reshape(shape) if own.numel() else own.new_empty(shape)

    def reduce_scatter_tensor(input: Any, reduce_op: str, group_size: int, group_name: str) -> torch.Tensor:
        whole = to_tensor(input)
        part = whole.new_empty(len(whole) // group_size, *whole.shape[1:])
        dist.reduce_scatter_tensor(part, whole, group=groups[group_name])
        return part

    def wait_tensor(tensor: Any) -> Any:
        return tensor

    functions: list[Callable[..., Any]] = [all_reduce, all_gather_into_tensor, reduce_scatter_tensor, wait_tensor]
    is_on_gpus = mesh.device_type == "cuda"
    return {f"_c10d_functional.{own.__name__}": _gpu.GpuKernel(own) if is_on_gpus else own for own in functions}


def wants_gpu(targets: Sequence[Any]) -> bool:
    return any(str(target).partition(":")[0].strip().lower() == "cuda" for target in targets)


class Rank:
    """This process's part of a sharded program. The default process group must exist.

    If that has NCCL and a target is `cuda`, the rank runs on torch's current GPU. Otherwise it must take CPU tensors.
    """

    def __init__(self, folder: FilePath, targets: Sequence[str] = ("cpu",), threads: int = 1) -> None:
        self._plan = read_plan(folder, dist.get_world_size())
        is_on_gpus = wants_gpu(targets) and "nccl" in dist.get_backend_config()
        self._mesh = init_device_mesh("cuda" if is_on_gpus else "cpu", tuple(self._plan["mesh"]))
        path = Path(folder, f"rank-{dist.get_rank()}.pt2")
        self.program = to_backend(path, list(targets), kernels=collectives(self._mesh))
        if self.program._native.rank() != dist.get_rank():
            raise FormatError(f"{path} is not the program of rank {dist.get_rank()}")
        self._session = self.program.session(threads, device=torch.cuda.current_device() if is_on_gpus else None)

    def _part(self, whole: Array, placed: Mapping[str, Any]) -> Array:
        fits = all(not size.isdigit() or int(size) == own for size, own in zip(placed["shape"], whole.shape))
        if whole.ndim != len(placed["shape"]) or not fits:
            raise InputError(
                f"input `{placed['name']}` has the shape {list(whole.shape)}, not [{', '.join(placed['shape'])}]"
            )
        for dim, placement in enumerate(placed["placements"]):
            if placement != "R":
                axis, index = int(placement[1:]), self._mesh.get_local_rank(dim)
                length = -(-whole.shape[axis] // self._mesh.size(dim))
                whole = whole[(slice(None),) * axis + (slice(index * length, (index + 1) * length),)]
        return to_array(whole)

    def _whole(self, part: Array, placed: Mapping[str, Any]) -> Array:
        for dim, placement in reversed(list(enumerate(placed["placements"]))):
            if placement != "R":
                parts: list[Any] = [None] * self._mesh.size(dim)
                dist.all_gather_object(parts, part, group=self._mesh.get_group(dim))
                part = np.concatenate(parts, int(placement[1:]))
        return part

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Every rank gives the whole inputs by name, and gets the whole outputs by number."""
        if inputs.keys() != (names := {placed["name"] for placed in self._plan["inputs"]}):
            raise InputError(f"the model takes {sorted(names)}, not {sorted(inputs)}")
        parts = [self._part(to_array(inputs[placed["name"]]), placed) for placed in self._plan["inputs"]]
        outputs, _ = self._session._native.run(parts)
        return {placed["name"]: self._whole(part, placed) for part, placed in zip(outputs, self._plan["outputs"])}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("-i", "--input", action="append", required=True, help="the inputs of one call")
    parser.add_argument("-o", "--output", action="append", required=True, help="where that call's outputs go")
    parser.add_argument("--to", action="append", metavar="TARGET", help="as for `depute lower`")
    parser.add_argument("--threads", type=int, default=1, help="for each rank")
    parser.add_argument("--timeout", type=float, default=600, help="the seconds to wait for another rank")
    options = parser.parse_args()
    if len(options.input) != len(options.output) or "RANK" not in os.environ:
        parser.error("start it with torchrun, and give each -i its -o")
    try:
        read_plan(options.folder, int(os.environ["WORLD_SIZE"]))
        # NCCL needs a GPU for each rank.
        has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        is_on_gpus = wants_gpu(options.to or []) and has_gpus
        if is_on_gpus:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if is_on_gpus else "gloo", timeout=timedelta(seconds=options.timeout)
        )
        rank = Rank(options.folder, options.to or ["cpu"], options.threads)
        results = [rank(_native.read_tensors(path)) for path in options.input]
        if dist.get_rank() == 0:
            for path, outputs in zip(options.output, results):
                _native.write_tensors(path, {name: to_array(array) for name, array in outputs.items()})
        dist.barrier()
        dist.destroy_process_group()
    except (DeputeError, OSError, RuntimeError) as error:
        print(f"error: rank {os.environ['RANK']}: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
