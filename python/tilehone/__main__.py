"""The `tilehone` command."""

import signal
import sys

from . import _devices, _native
from ._tune import launcher


def main() -> None:
    # Python's own handler would only set a flag, which nothing reads until the command is over.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _devices.find_pip_libraries()
    sys.exit(_native.main(launcher(), sys.argv[1:]))


if __name__ == "__main__":
    main()
