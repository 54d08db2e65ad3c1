"""`torch.compile(model, backend="depute")`, for inference. `options={"targets": [...]}` chooses the targets.

What runs in PyTorch instead is logged with its reason, as a warning of the logger `depute`.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import Dim

from . import _gpu, _native
from ._layouts import Layouts
from .errors import InputError, RunError
from .lowering import to_backend
from .program import Program

log = logging.getLogger("depute")
# An export may hold for fewer sizes than the graph does, so a graph can have several.
MOST_VARIANTS = 8
# A weight that changes more often than this is passed in with each call from then on, rather than packed.
MOST_REPACKS = 3


def fingerprint(weight: torch.Tensor) -> tuple[int, int]:
    """Changes whenever the values do, also by a write through `.data`, which no version counter sees.

    The storage is marked copy-on-write once it has been hashed. Any write through torch takes that mark off.
    """
    storage = weight.untyped_storage()
    version = 0 if weight.is_inference() else weight._version
    known = getattr(storage, "_depute_digest", None)
    if known is None or known[0] != version or not torch._C._is_cow_tensor(weight):
        # Not through `.numpy()`, which would pin the storage's size for good.
        every_byte = torch.empty(0, dtype=torch.uint8, device=weight.device).set_(storage)
        known = version, _native.digest(np.from_dlpack(every_byte.cpu()))
        # One that torch did not allocate, or has lent to NumPy for good, cannot be marked. It is hashed on every call.
        if storage.resizable():
            storage._depute_digest = known
            torch._lazy_clone(weight.detach())
    return known[1], weight.storage_offset()


class WithWeights(torch.nn.Module):
    """Dynamo passes weights as inputs. This holds some of them, so that they are exported as constants."""

    def __init__(self, graph: torch.fx.GraphModule, weights: Mapping[int, torch.Tensor], count: int) -> None:
        super().__init__()
        self.inner, self.count, self.held = graph, count, set(weights)
        for position, weight in weights.items():
            self.register_buffer(f"weight_{position}", weight.detach())

    def forward(self, *others: Any) -> Any:
        rest = iter(others)
        args = [getattr(self, f"weight_{at}") if at in self.held else next(rest) for at in range(self.count)]
        # So that each op keeps the model's own source line.
        with torch.fx.traceback.preserve_node_meta():
            return torch.fx.Interpreter(self.inner).run(*args)


class Compiled:
    def __init__(self, graph: torch.fx.GraphModule, examples: Sequence[Any], targets: Sequence[Any] | None) -> None:
        self.graph, self.gpu = graph, _gpu.gpu_of(_gpu.first_on_gpu(examples))
        self.targets = targets or (["cpu"] if self.gpu is None else ["cuda", "cpu"])
        placeholders = graph.graph.find_nodes(op="placeholder")
        inputs = [node.meta.get("example_value", example) for node, example in zip(placeholders, examples)]
        outputs = [getattr(node, "meta", {}).get("example_value") for node in graph.graph.output_node().args[0]]
        self.devices = [getattr(fake, "device", None) for fake in outputs]
        self.layouts, self.dims = Layouts(inputs, outputs), [self._dims(fake) for fake in inputs]
        # An input has a `grad_fn` here if the graph writes to it what needs a gradient.
        tracked = [*outputs, *(fake for fake in inputs if getattr(fake, "grad_fn", None))]
        self.needs_gradients = any(getattr(fake, "requires_grad", False) for fake in tracked)
        switches = graph.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        self.final_grad_mode = switches[-1].args[0] if switches else None
        self.packed = [
            at for at, example in enumerate(examples) if self._is_weight(example, placeholders[at], self.dims[at])
        ]
        self.fingerprints: list[tuple[int, int]] = []
        self.repacks = 0
        self.variants: list[Program] = []
        self.failure = self.layouts.objection()
        self.logged: set[str] = set()

    @staticmethod
    def _dims(example: Any) -> Any:
        if isinstance(example, torch.Tensor):
            return {axis: Dim.AUTO for axis, size in enumerate(example.shape) if isinstance(size, torch.SymInt)} or None
        return Dim.AUTO if isinstance(example, torch.SymInt) else None

    @staticmethod
    def _is_weight(example: Any, placeholder: torch.fx.Node, dims: Any) -> bool:
        is_static = placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type") is not None
        return dims is None and (
            isinstance(example, torch.nn.Parameter) or isinstance(example, torch.Tensor) and is_static
        )

    def _objection(self, args: Sequence[Any]) -> str | None:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if self.needs_gradients and (torch.is_grad_enabled() or self.final_grad_mode is not None):
            return "it needs gradients; call it under torch.no_grad()"
        if self.final_grad_mode not in (None, torch.is_grad_enabled()):
            return "it switches gradients on or off for the code that follows"
        if any(tensor.layout != torch.strided or not (tensor.is_cpu or tensor.is_cuda) for tensor in tensors):
            return "its tensors are not all dense and on the CPU or a GPU"
        if len({tensor.device for tensor in tensors if tensor.is_cuda}) > 1:
            return "its tensors are on several GPUs"
        is_under_autocast = torch.is_autocast_enabled("cpu" if self.gpu is None else "cuda")
        return "it is called under autocast" if is_under_autocast else self.failure

    def _notice_changes(self, args: Sequence[Any]) -> None:
        now = [fingerprint(args[at]) for at in self.packed]
        if self.variants and now != self.fingerprints:
            self.variants, self.repacks = [], self.repacks + 1
            if self.repacks > MOST_REPACKS:
                steady = [(at, own) for at, own, old in zip(self.packed, now, self.fingerprints) if own == old]
                self.packed, now = [at for at, _ in steady], [own for _, own in steady]
        self.fingerprints = now

    def _others(self, args: Sequence[Any]) -> tuple[Any, ...]:
        packed = set(self.packed)
        return tuple(arg for at, arg in enumerate(args) if at not in packed)

    def _lower(self, args: Sequence[Any]) -> Program:
        module = WithWeights(self.graph, {at: args[at].clone() for at in self.packed}, len(args))
        examples = tuple(arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in self._others(args))
        exported = torch.export.export(
            module, examples, dynamic_shapes=(self._others(self.dims),) if examples else None
        )
        program = to_backend(exported, self.targets, threads=torch.get_num_threads())
        if program._native.is_random():
            raise InputError("it draws random numbers, which must come from PyTorch's generator")
        if program._native.has_state():
            # The graph writes to them, and that must reach the model's own tensors.
            written = {int(name.rpartition("_")[2]) for name in program.session(1, device=self.gpu).state()}
            self.packed = [at for at in self.packed if at not in written]
            self._notice_changes(args)
            return self._lower(args)
        program._session = program.session(device=self.gpu)
        # Only the packed weights are needed from here on.
        program._lineage = type(program._lineage)(program._native)
        return program

    def _run(self, args: Sequence[Any]) -> Any:
        self._notice_changes(args)
        for variant in self.variants:
            try:
                return variant(*self._others(args))
            except InputError:
                continue
        if len(self.variants) == MOST_VARIANTS:
            raise InputError(f"it has been exported for {MOST_VARIANTS} sets of sizes already")
        try:
            self.variants.append(self._lower(args))
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"
            raise InputError(self.failure) from error
        return self.variants[-1](*self._others(args))

    def __call__(self, *args: Any) -> Any:
        reason = self._objection(args)
        if reason is None:
            try:
                placed = zip(self._run(args), self.devices)
                results = [own if device is None or own.device == device else own.to(device) for own, device in placed]
                return self.layouts.restore(args, results)
            except (InputError, RunError) as error:
                # If the call itself is at fault, PyTorch then raises what its callers expect.
                reason = str(error)
        if reason not in self.logged and len(self.logged) < MOST_VARIANTS:
            self.logged.add(reason)
            log.warning("a graph runs in PyTorch: %s", reason)
        return self.graph(*args)


def backend(
    graph: torch.fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What the entry point names. torch.compile's `mode` makes no difference to it."""
    targets = (options or {}).get("targets")
    return Compiled(graph, examples, targets if isinstance(targets, list | tuple | None) else [targets]).__call__
