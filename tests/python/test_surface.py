"""A line that is changed or removed in surface.txt breaks programs that were written against a release."""

import importlib
import inspect
import re
from dataclasses import is_dataclass
from pathlib import Path


def signature(function):
    return re.sub(
        r"\b(collections\.abc|typing|os|depute\.\w+|numpy|torch(\.\w+)*)\.", "", str(inspect.signature(function))
    )


def lines(module):
    for name in sorted(module.__all__):
        own = getattr(module, name)
        if not own.__module__.startswith("depute"):
            continue
        if not inspect.isclass(own):
            yield f"{module.__name__}.{name}{signature(own)}"
            continue
        yield f"{module.__name__}.{name}({', '.join(base.__name__ for base in own.__bases__)})"
        yield from (f"    {field}" for field in inspect.get_annotations(own) if not field.startswith("_"))
        for member, value in vars(own).items():
            # Users are given these, and never make them.
            is_given = name in ("Explanation", "Pattern", "Program", "Session", "Sizes")
            is_made = member == "__init__" and not is_given and (name == "Tolerance" or not is_dataclass(own))
            value = getattr(value, "__func__", getattr(value, "fget", value))
            if inspect.isfunction(value) and (is_made or member == "__call__" or not member.startswith("_")):
                yield f"    {member}{signature(value)}"


def test_the_python_surface_is_as_promised():
    modules = [
        "depute",
        "depute.distributed",
        "depute.executorch",
        "depute.fx",
        "depute.kit",
        "depute.onnxruntime",
        "depute.testing",
    ]
    listing = [line for module in modules for line in lines(importlib.import_module(module))]
    assert listing == Path(__file__).with_name("surface.txt").read_text().splitlines()
