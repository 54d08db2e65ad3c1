"""The `depute` command."""

import signal
import sys

from . import _native


def main() -> None:
    # Python's own handler would act only after the command has ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.command_line(["depute", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
