"""Counts a rank's steps, checkpoints and waiting, in `Progress` of proto/flight_recorder.h.

That is shared memory, so the agent has the last values of a rank that was killed.
"""

from __future__ import annotations

import contextlib
import functools
import io
import mmap
import sys
import time
from typing import Any

import _hvdrun

_STEPS, _FIRST_STEP_AT, _LAST_STEP_AT, _SAVED_AT, _BLOCKED = range(5)
# Another optimizer's steps count once it has taken this many without the one that counts so far.
_MAX_OTHER_STEPS = 32

# A rank writes to these until it has begun to train, or if it cannot map the agent's.
_values: Any = [0] * 5
_counted_optimizer = 0
_other_steps = 0
_is_compiling: Any = None


def connect() -> None:
    global _values
    with open(_hvdrun.variables["HVDRUN_RING"], "r+b") as file:
        _values = memoryview(mmap.mmap(file.fileno(), 8 * len(_values))).cast("q")


def add_blocked(seconds: float) -> None:
    _values[_BLOCKED] += int(seconds * 1e9)


def count_optimizer_steps() -> None:
    """PyTorch has this hook from 2.0 on."""
    global _is_compiling
    torch = sys.modules["torch"]
    with contextlib.suppress(KeyError, AttributeError):
        has_public_name = hasattr(getattr(torch, "compiler", None), "is_compiling")
        _is_compiling = (torch.compiler if has_public_name else torch._utils).is_compiling
        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(_on_step)


def _on_step(optimizer: Any, _arguments: Any, _keywords: Any) -> None:
    global _counted_optimizer, _other_steps
    # The compiler would break its graph at what follows, or compile it again for each count.
    if _is_compiling():
        return
    if _counted_optimizer not in (0, id(optimizer)) and _other_steps < _MAX_OTHER_STEPS:
        _other_steps += 1
        return
    _counted_optimizer, _other_steps = id(optimizer), 0
    _values[_LAST_STEP_AT] = now = time.monotonic_ns()
    _values[_FIRST_STEP_AT] = _values[_FIRST_STEP_AT] or now
    _values[_STEPS] += 1


def patch(module: Any) -> None:
    """Makes the module's function that ends a checkpoint note the time."""
    *owners, name = _hvdrun.CHECKPOINT_FUNCTIONS[module.__name__].split(".")
    with contextlib.suppress(AttributeError):
        owner = functools.reduce(getattr, owners, module)
        plain = getattr(owner, name)

        @functools.wraps(plain)
        def save(*arguments: Any, **keywords: Any) -> Any:
            result = plain(*arguments, **keywords)
            # PyTorch also pickles a tensor by saving it to memory.
            files = (*arguments, *keywords.values())
            is_in_memory = any(type(each) is io.BytesIO for each in files)
            # A manager returns nothing for a step that it leaves out.
            if not is_in_memory and (result or owners != ["CheckpointManager"]):
                _values[_SAVED_AT] = time.monotonic_ns()
            return result

        setattr(owner, name, save)
