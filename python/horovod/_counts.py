"""Checks an argument that counts something."""

from __future__ import annotations

from numbers import Real
from typing import Any


def positive_integer(name: str, value: Any) -> int:
    """Also takes NumPy's integers, and a whole number that a division has made a float."""
    number: Any = value if isinstance(value, Real) else 0
    if not (number >= 1 and number % 1 == 0):
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return int(number)
