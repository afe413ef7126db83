"""The `ccl` command."""

import signal
import sys

from . import _native


def main() -> int:
    # The command is a program of its own, which expects the dispositions that Python has changed.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command([sys.executable, "-m", "ccl_rs"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
