"""Locks that a forked child does not inherit: their holder may have stayed behind in the parent."""

import os
import threading
import weakref


class ProcessLock:
    """Use it as `with own.lock:`. Ctrl-C ends a wait for it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _ALL.add(self)


_ALL: weakref.WeakSet[ProcessLock] = weakref.WeakSet()


def _renew_all() -> None:
    for own in _ALL:
        own.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
