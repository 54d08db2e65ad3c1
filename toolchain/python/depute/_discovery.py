"""The backends that installed packages register. None is imported until it is used."""

from functools import cache, cached_property
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from .plugins import Backend

GROUP = "depute.backends"


class Installed:
    """Stands in for the backend that an entry point names: an object, or a class or a function that makes one."""

    def __init__(self, entry_point: EntryPoint) -> None:
        self.name = entry_point.name
        self._entry_point = entry_point

    @cached_property
    def _backend(self) -> Backend:
        try:
            found = self._entry_point.load()
            backend = found if isinstance(found, Backend) else found()
        except Exception as error:
            raise ImportError(f"{self._entry_point.value} could not be loaded: {error}") from error
        if not isinstance(backend, Backend):
            raise ImportError(f"{self._entry_point.value} gives no depute.Backend")
        return backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


@cache
def installed() -> list[Installed]:
    return [Installed(entry_point) for entry_point in sorted(entry_points(group=GROUP), key=lambda own: own.name)]
