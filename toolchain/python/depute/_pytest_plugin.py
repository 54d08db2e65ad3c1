"""The fixture `assert_partition`, which pytest finds once depute is installed."""

import difflib
import itertools
import re
from collections.abc import Callable
from typing import Any

import pytest

from .testing import describe_partition


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--update-partitions", action="store_true", help="accept the partitions that depute makes now")


@pytest.fixture
def assert_partition(request: pytest.FixtureRequest) -> Callable[..., None]:
    """Takes what `depute.testing.describe_partition` does, and compares that with a file in `snapshots/`."""
    test = re.sub(r"[^\w.-]+", "-", request.node.nodeid.partition("::")[2]).strip("-")
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))

    def compare(*args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        path = request.path.parent / "snapshots" / f"{request.path.stem}.{test}{next(suffixes)}.txt"
        actual = describe_partition(*args, **kwargs)
        if request.config.getoption("update_partitions"):
            path.parent.mkdir(exist_ok=True)
            path.write_text(actual, encoding="utf-8")
        stored = path.read_text(encoding="utf-8-sig") if path.exists() else None
        if stored != actual:
            changes = difflib.unified_diff(
                (stored or "").splitlines(), actual.splitlines(), str(path), "now", lineterm=""
            )
            problem = "has no snapshot" if stored is None else "differs from its snapshot"
            pytest.fail("\n".join([f"the partition {problem}; --update-partitions accepts it", *changes]))

    return compare
