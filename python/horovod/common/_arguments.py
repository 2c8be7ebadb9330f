"""Checks the arguments that the reductions and optimizers of several frameworks have."""

from __future__ import annotations

import warnings
from typing import Any

from horovod.common._operation import Adasum, Average
from horovod.common.process_sets import ProcessSet


def check_adasum(op: int, process_set: ProcessSet) -> None:
    if op == Adasum and process_set.process_set_id != 0:
        raise NotImplementedError("Adasum works on the global process set only")


def check_predivide(factor: float, op: int = Average) -> None:
    if factor != 1 and op != Average:
        raise ValueError("gradient_predivide_factor works only with op=hvd.Average")
    if not factor > 0:
        raise ValueError(f"gradient_predivide_factor must be positive, not {factor}")


def choose_groups(groups: Any, num_groups: int, stacklevel: int) -> Any:
    """`stacklevel` is what the caller would give to warnings.warn()."""
    if not num_groups:
        return groups
    warnings.warn("`num_groups` is deprecated; pass `groups`", DeprecationWarning, stacklevel + 1)
    return num_groups if groups is None else groups
