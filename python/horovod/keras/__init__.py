"""Horovod's API for the `keras` package, on any of its back ends."""

from __future__ import annotations

from typing import Any as _Any

from horovod._keras import distribute as _distribute
from horovod._keras.functions import Functions as _Functions
from horovod.common._basics import *  # noqa: F403
from horovod.common._basics import Average, ProcessSet, global_process_set
from horovod.common._basics import __all__ as _basic_names
from horovod.common._exports import as_function as _as_function
from horovod.common._objects import allgather_object, broadcast_object
from horovod.keras import callbacks, elastic
from horovod.keras._version import keras as _keras

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "PartialDistributedOptimizer",
    "allgather",
    "allgather_object",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "elastic",
    "load_model",
    "reducescatter",
]
__all__ += _basic_names

Compression = _keras.backend.hvd.Compression

_api = _Functions(_keras)
PartialDistributedOptimizer = _as_function(_api.PartialDistributedOptimizer, __name__)
allgather = _as_function(_api.allgather, __name__)
allreduce = _as_function(_api.allreduce, __name__)
broadcast = _as_function(_api.broadcast, __name__)
broadcast_global_variables = _as_function(_api.broadcast_global_variables, __name__)
broadcast_variables = _as_function(_api.broadcast_variables, __name__)
load_model = _as_function(_api.load_model, __name__)
reducescatter = _as_function(_api.reducescatter, __name__)


def DistributedOptimizer(
    optimizer: _Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: _Any = Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    num_groups: int = 0,
    groups: _Any = None,
    *,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> _Any:
    """Returns a new optimizer like this one, which reduces its gradients over the ranks."""
    return _distribute(**locals())
