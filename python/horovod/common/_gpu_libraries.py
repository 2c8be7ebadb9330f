"""Asks the runtime which CUDA driver and NCCL it would use. As a script it prints a version."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import sys

_RUNTIME = os.path.join(os.path.dirname(os.path.dirname(__file__)), "lib", "libhvd.so")


def load(library: str) -> tuple[int, str]:
    """Loads "cuda" or "nccl" here. Returns its version or 0, and what was found or why not."""
    description = ctypes.c_char_p()
    version = getattr(ctypes.CDLL(_RUNTIME), f"hvd_find_{library}")(ctypes.byref(description))
    return int(version), (description.value or b"").decode(errors="replace")


@functools.cache
def _version_in_another_process(library: str) -> int:
    command = [sys.executable, "-I", "-S", __file__, library]
    try:
        return int(subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=300))
    except (OSError, ValueError, subprocess.SubprocessError):
        return 0


def has_gpu() -> bool:
    # Once a process has initialised the driver, the children that it forks cannot use CUDA.
    return _version_in_another_process("cuda") != 0


def nccl_version() -> int:
    try:
        ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)
    except OSError:
        # A framework that is imported later would bind to our copy instead of its own.
        return _version_in_another_process("nccl")
    return load("nccl")[0]


if __name__ == "__main__":
    print(load(sys.argv[1])[0])
