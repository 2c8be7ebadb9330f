"""Compares the ranks' variables. See horovod.common._replicas."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np

import horovod.numpy as hvd
from horovod.common import _replicas

_BFLOAT16_EPSILON = 2.0**-7


def checksum_on_host(array: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def sample_stride(size: int, count: int) -> int:
    """Picks about `count` of `size` elements. It is odd, so it seldom stays in one column."""
    return -(-size // count) | 1


def compare(
    label: str,
    names: Sequence[str],
    checksums: Sequence[int | None],
    read: Callable[[int], Any],
    write: Callable[[int, Any], Any],
    periods: int = 1,
) -> None:
    """Collective: removes differences of rounding, and raises for any other.

    `read` and `write` take an index, and are called only where the checksums differ. Rounding has
    been adding up for `periods` checks.
    """
    for index in _replicas.differing(checksums, label):
        own = np.array(read(index), order="C")
        values = own.reshape(-1).view(own.real.dtype)
        wide: Any = values.astype(np.float64 if values.itemsize > 4 else np.float32)
        extremes = hvd.allreduce(np.stack([wide, -wide]), name=f"{label}.extremes", op=hvd.Max)
        spread, magnitude = float(extremes.sum(0).max()), float(np.abs(extremes).max())
        is_standard = values.dtype in (np.float16, np.float32, np.float64)
        epsilon = float(np.finfo(values.dtype).eps) if is_standard else _BFLOAT16_EPSILON
        if not _replicas.is_rounding(spread, magnitude, epsilon * periods):
            raise _replicas.drift(names[index], checksum_on_host(own), spread, label)
        values[:] = extremes[0]
        write(index, own)


def compare_samples(label: str, names: Sequence[str], samples: Sequence[Any], steps: int) -> None:
    """Collective: compare() for parameters that cannot be assigned. None leaves one out."""
    checksums = [None if sample is None else checksum_on_host(sample) for sample in samples]
    periods = 1 + steps // _replicas.PERIOD
    compare(label, names, checksums, samples.__getitem__, lambda *_: None, periods)
