"""Has torch.compile cut a model's graph at the size of a bucket.

One compiled graph yields all its gradients at its end, which leaves a reduction nothing to overlap
with. Dynamo cuts graphs for whatever stands where it looks for a running DistributedDataParallel.
"""

from __future__ import annotations

import weakref
from typing import Any, Protocol

import torch

_SMALLEST_CAP = 1 << 20  # Dynamo refuses less.


class Reducer(Protocol):
    def overlapping_bucket_bytes(self) -> int: ...


class _Reducers(weakref.WeakSet[Reducer]):
    """Dynamo asks for its truth and its `bucket_bytes_cap` whenever it compiles a function."""

    @property
    def bucket_bytes_cap(self) -> int:
        return max([_SMALLEST_CAP, *(reducer.overlapping_bucket_bytes() for reducer in self)])

    def __bool__(self) -> bool:
        trains = torch.is_grad_enabled() and not torch.compiler.is_exporting()
        return trains and any(reducer.overlapping_bucket_bytes() for reducer in self)


_reducers = _Reducers()


def split_for(reducer: Reducer) -> None:
    # Before PyTorch 2.7 nothing tells an export, which needs its graph whole, from a compilation.
    if not hasattr(getattr(torch, "compiler", None), "is_exporting"):
        return
    _reducers.add(reducer)
    ddp: Any = torch.nn.parallel.DistributedDataParallel
    if getattr(ddp, "_active_ddp_module", False) is None:
        ddp._active_ddp_module = _reducers
