"""What depute raises, besides OSError for a file that cannot be read or written."""


class DeputeError(Exception):
    """The base of all the others."""


class UsageError(DeputeError, ValueError):
    """A target, an option or an assignment makes no sense."""


class FormatError(DeputeError):
    """A file is of another kind, damaged, from a later release, or was overwritten while it was loaded."""


class UnsupportedError(DeputeError):
    """The program holds something that nothing here can run."""


class InputError(DeputeError, ValueError):
    """The arguments of a call do not fit the program. The session is as it was."""


class RunError(DeputeError):
    """A call failed, for instance on an index that is out of range. The session is as it was."""


class PluginError(DeputeError):
    """A partitioner, a backend or a kernel failed. Its own exception, with its traceback, is the `__cause__`."""


class CheckError(DeputeError):
    """A check that was asked for did not hold."""


class CacheFullError(RunError):
    """A language model has no room for more tokens."""
