"""Keeps torch.save from replacing a good checkpoint with the results of a step that has failed.

The host runs ahead of the GPU, and torch.save empties its file before it waits for the tensors.
PyTorch has no hook that runs earlier, so a process that uses GPU collectives gets a wrapper.
"""

from __future__ import annotations

import functools
import os
from typing import Any, Callable

import torch

from horovod import _native
from horovod.torch._wrapping import replace_everywhere

# Each waits for the GPU work that it knows of, and raises unless that was sound.
checks: list[Callable[[], None]] = [_native.check_results]
_is_guarded = False


def guard_save() -> None:
    global _is_guarded
    if _is_guarded:
        return
    _is_guarded = True
    plain_save, process = torch.save, os.getpid()

    @functools.wraps(plain_save)
    def save(*args: Any, **kwargs: Any) -> Any:
        if os.getpid() == process:  # A forked child cannot use CUDA.
            for check in checks:
                check()
        return plain_save(*args, **kwargs)

    replace_everywhere(plain_save, save)
