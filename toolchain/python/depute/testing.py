"""For a plugin's tests: the conformance kit, and descriptions of partitions to keep as snapshots."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from . import _native
from .lowering import FORWARD, Target, _backends_of, _default_method, _route, _targets_of
from .plugins import Backend
from .program import Explanation

__all__ = ["Coverage", "check", "describe_partition"]


@dataclass(frozen=True)
class Coverage:
    """What the conformance kit tested and found. The fields are those of `depute conformance --json`."""

    samples: int
    claimed: int
    ops: list[str]
    layers: list[str]
    quantized: list[str]
    untested_patterns: list[str]
    failures: list[str]
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text

    def assert_passed(self) -> None:
        """Fails if a sample did, or if the backend claimed none and so was never checked."""
        if self.failures or not self.claimed:
            raise AssertionError(self._text)


def check(
    backend: Backend | str,
    *,
    options: Mapping[str, str] | None = None,
    extreme_values: bool = False,
    samples: Iterable[Any] = (),
) -> Coverage:
    """Runs the conformance kit. `samples` adds exported programs, files or parsed programs of your own."""
    name = backend if isinstance(backend, str) else backend.name
    target = "".join([name, *(f":option={key}={value}" for key, value in (options or {}).items())])
    own = [] if isinstance(backend, str) else [backend]
    text, data = _native.check_backend(target, own, extreme_values, [_default_method(sample)[0] for sample in samples])
    return Coverage(**json.loads(data), _text=text)


def describe_partition(program: Any, *targets: Target, backends: Iterable[Backend] = ()) -> str:
    """A line for each call: where the targets put it, or why it is left. Nothing is compiled."""
    native, lineage = _default_method(program)
    chosen = _targets_of(FORWARD, _native.Package([(FORWARD, native)]), targets or ["cpu"])
    route, plugins = _route(chosen), (*lineage.backends, *backends, *_backends_of(chosen))
    lines = []
    for node in Explanation(native.lower(route, plugins, True, False)).data["nodes"]:
        left = ", ".join(["left", *(reason["message"] for reason in node["reasons"])])
        place = f"{node['delegate']} ({node['backend']})" if node["delegate"] else left
        lines.append(f"{node['name']} ({node['op']}): {place}\n")
    return "".join(lines)
