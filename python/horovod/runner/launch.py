"""`python -m horovod.runner.launch` is `horovodrun`."""

from __future__ import annotations

import os
import sys
from typing import NoReturn

from horovod.runner import _executable

__all__ = ["run_commandline"]


def run_commandline() -> NoReturn:
    """Replaces this process with the launcher, which gets the arguments in `sys.argv`."""
    sys.stdout.flush()
    sys.stderr.flush()
    os.execv(_executable.find(), ["horovodrun", *sys.argv[1:]])


if __name__ == "__main__":
    run_commandline()
