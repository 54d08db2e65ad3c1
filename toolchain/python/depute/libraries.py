"""Backends in shared libraries."""

import os

from . import _native
from .plugins import Backend


class Library(Backend):
    """The backend in a shared library, as a target or among `backends`. Making one runs the library's code."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        self.name = _native.library_name(self.path)
