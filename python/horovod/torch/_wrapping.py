"""Puts a check before one of PyTorch's functions, where PyTorch has no hook for that."""

from __future__ import annotations

import sys
import types
from typing import Any, Callable


def _names_of(module: types.ModuleType) -> dict[str, Any]:
    """vars() would make a lazy module load."""
    names: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return names


def replace_everywhere(plain: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
    """Also in the modules that have imported the function by its name."""
    for module in list(sys.modules.values()):
        if (
            issubclass(type(module), types.ModuleType)
            and _names_of(module).get(plain.__name__) is plain
        ):
            setattr(module, plain.__name__, wrapper)
