"""Nested arguments and results, from PyTorch's serialization of a tree. The built-in containers need no torch."""

import json
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from .errors import InputError

SEQUENCES = {"builtins.tuple": tuple, "builtins.list": list}
MAPPINGS = {"builtins.dict": dict, "collections.OrderedDict": OrderedDict}


class Tree:
    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec, self.kind = spec, spec["type"]
        self.children = [Tree(child) for child in spec["children_spec"]]
        self.is_flat = all(child.kind is None for child in self.children)
        self.keys = self._keys()
        self._registered: Any = None

    @staticmethod
    def parse(text: str) -> "Tree":
        return Tree(json.loads(text)[1])

    @staticmethod
    def container(kind: str, children: list[dict[str, Any]]) -> dict[str, Any]:
        return {"type": kind, "context": "[]" if kind in MAPPINGS else "null", "children_spec": children}

    @staticmethod
    def leaves(count: int) -> dict[str, Any]:
        return Tree.container("builtins.tuple", [{"type": None, "context": None, "children_spec": []}] * count)

    def _keys(self) -> list[Any] | None:
        try:
            context = json.loads(self.spec["context"])
        except (TypeError, ValueError):
            return None
        # A dataclass lists the fields that it has, and then those that are None.
        keys = context[0] if isinstance(context, list) and context and isinstance(context[0], list) else context
        return keys if isinstance(keys, list) and len(keys) == len(self.children) else None

    def _class(self) -> Any:
        """torch's description of this level alone, if torch is there and knows the class."""
        if self._registered is None and "torch" in sys.modules:
            from torch.utils._pytree import treespec_loads

            level = self.spec | {"children_spec": Tree.leaves(len(self.children))["children_spec"]}
            try:
                self._registered = treespec_loads(json.dumps([1, level]))
            except (NotImplementedError, KeyError, ValueError):
                self._registered = False
        return self._registered

    def _parts(self, value: Any, path: str) -> list[Any]:
        if self.keys is not None and isinstance(value, Mapping):
            if value.keys() != set(self.keys):
                raise InputError(f"{path} must have the keys {self.keys}, not {list(value)}")
            return [value[key] for key in self.keys]
        if self.kind not in MAPPINGS and isinstance(value, tuple | list):
            if len(value) != len(self.children):
                raise InputError(f"{path} must hold {len(self.children)} items, not {len(value)}")
            return list(value)
        if registered := self._class():
            try:
                return list(registered.flatten_up_to(value))
            except ValueError:
                pass
        raise InputError(f"{path} must be a {self.kind}, not {type(value).__name__}")

    def flatten(self, value: Any, path: str, leaves: list[Any]) -> None:
        if self.kind is None:
            leaves.append(value)
            return
        for key, child, part in zip(self.keys or range(len(self.children)), self.children, self._parts(value, path)):
            child.flatten(part, f"{path}[{key!r}]", leaves)

    def build(self, leaves: Iterator[Any]) -> Any:
        """A class that cannot be made comes as a dict of its fields, or else as a tuple."""
        if self.kind is None:
            return next(leaves)
        parts = [child.build(leaves) for child in self.children]
        if self.kind in SEQUENCES:
            return SEQUENCES[self.kind](parts)
        if self.kind not in MAPPINGS and (registered := self._class()):
            return registered.unflatten(parts)
        return tuple(parts) if self.keys is None else MAPPINGS.get(self.kind, dict)(zip(self.keys, parts))


class Signature:
    """How a model is called. An argument may be given by position or by keyword, however it was at export."""

    def __init__(self, tree: Tree, names: list[str]) -> None:
        positional, keywords = tree.children
        self.trees = positional.children + keywords.children
        count = len(positional.children)
        known = names if len(names) == len(self.trees) else [f"argument {at}" for at in range(count)]
        self.names = known[:count] + (keywords.keys or [])
        # The order of keywords at export need not be that of the model's parameters.
        self.most_positional = count + (len(keywords.children) == 1 and count == 0)
        self.is_flat = positional.is_flat and not keywords.children

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        if self.is_flat and not kwargs and len(args) == len(self.trees):
            return list(args)
        given = dict(zip(self.names, args)) | kwargs
        if len(args) > self.most_positional or len(given) != len(args) + len(kwargs) or given.keys() != set(self.names):
            raise InputError(
                f"the model takes {self.names}, at most {self.most_positional} of them by position, "
                f"but was given {len(args)} by position and {list(kwargs)} by keyword"
            )
        leaves: list[Any] = []
        for name, tree in zip(self.names, self.trees):
            tree.flatten(given[name], name, leaves)
        return leaves
