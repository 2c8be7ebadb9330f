"""What every check is given, whatever its framework."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_check import records

# Operations are launched ahead of the ranks' agreement only after some repetitions.
WARM_UP_STEPS = 12


class Skip(Exception):
    """The check does not apply to this machine."""


@dataclass(frozen=True)
class Context:
    folder: Path  # All ranks of the job share it.
    on_gpu: bool
    small: bool
    shares_gpus: bool


def require(condition: object, problem: str) -> None:
    """Unlike `assert`, it also holds under PYTHONOPTIMIZE."""
    if not condition:
        raise AssertionError(problem)


def note(text: str, **figures: Any) -> None:
    """Adds rank 0's line to the report, and its figures to the summary."""
    if os.environ["HOROVOD_RANK"] == "0":
        records.write("note", text, **figures)


def target(is_met: bool, otherwise: str) -> None:
    """A missed target for speed is reported, but is no failure, since the results are right."""
    if os.environ["HOROVOD_RANK"] == "0" and not is_met:
        records.write("missed", otherwise)
