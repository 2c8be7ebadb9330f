"""Turns the arguments of horovod.run, and of its twins on Ray and Spark, into hvdrun's options."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def renamed(new_name: str, new: Any, old_name: str, old: Any) -> Any:
    """The value of an argument that also has a deprecated name."""
    if old is None:
        return new
    warnings.warn(
        f"`{old_name}` is deprecated; pass `{new_name}`", DeprecationWarning, stacklevel=3
    )
    return old


def check_controller(use_gloo: bool | None, use_mpi: bool | None) -> None:
    if use_gloo and use_mpi:
        raise ValueError("pass `use_gloo` or `use_mpi`, not both")


def flags(values: Mapping[str, Any]) -> list[str]:
    return [f"{flag}={value}" for flag, value in values.items() if value is not None]


def interface_list(nics: Iterable[str] | None) -> str | None:
    return (nics if isinstance(nics, str) else ",".join(sorted(nics or ()))) or None


def elastic_flags(
    minimum: int | None,
    maximum: int | None,
    reset_limit: int | None,
    cooldown_range: Sequence[int] | None = None,
    timeout: float | None = None,
) -> list[str]:
    options = flags(
        {
            "--min-np": minimum,
            "--max-np": maximum,
            "--reset-limit": reset_limit,
            "--elastic-timeout": timeout,
        }
    )
    if cooldown_range is None:
        return options
    if isinstance(cooldown_range, str) or len(cooldown_range) != 2:
        raise ValueError(f"cooldown_range must be two numbers of seconds, not {cooldown_range!r}")
    return [*options, "--blacklist-cooldown-range", *map(str, cooldown_range)]
