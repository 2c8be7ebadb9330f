"""Decides which plain values of a state a survivor keeps in a reset, instead of taking rank 0's.

A value that the survivor has itself changed while training, such as a sum over its own batches or
its random key, stays what it would have been without the reset. For counters that is rank 0's value
anyway. What only rank 0 changes, and what reset callbacks change, comes from rank 0.
"""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import cloudpickle

Checksums = dict[str, int]


class _Checksum:
    """A file that keeps only the CRC of what is written to it."""

    value = 0

    def write(self, data: Any) -> None:
        self.value = zlib.crc32(data if isinstance(data, bytes) else bytes(data), self.value)


class _ContentPickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Its output is the same for a value and a copy of it, and is never loaded."""

    in_place: Collection[int] = ()

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.in_place:
            return int, (id(value),)
        # The pickle of a PyTorch tensor holds its address.
        if hasattr(type(value), "is_cuda") and hasattr(value, "detach") and not value.is_sparse:
            dense = value.detach().cpu().contiguous()
            size = dense.numel() * dense.element_size()
            return int, (zlib.crc32((ctypes.c_char * size).from_address(dense.data_ptr())),)
        return super().reducer_override(value)


def checksums(values: Mapping[str, Any], in_place: Collection[int]) -> Checksums:
    """`in_place` has the ids of the objects inside the values that handlers synchronise."""
    result = {}
    for name, value in values.items():
        pickler = _ContentPickler(checksum := _Checksum())
        pickler.in_place = in_place
        try:
            pickler.dump(value)
        except Exception:  # A state's own `bcast_object` may send what cannot be pickled.
            checksum.value = 0
        result[name] = checksum.value
    return result


def own_names(synced: Checksums, before_callbacks: Checksums, now: Checksums) -> set[str]:
    """The values that have changed since they came from rank 0, but not in the reset callbacks."""
    return {name for name in synced if synced[name] != now.get(name) == before_callbacks.get(name)}
