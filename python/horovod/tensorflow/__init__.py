"""Horovod's API for TensorFlow."""

from __future__ import annotations

import importlib as _importlib
import typing as _typing

from horovod.common.util import gpu_available
from horovod.tensorflow import elastic
from horovod.tensorflow._hook import BroadcastGlobalVariablesHook
from horovod.tensorflow._optimizer import DistributedOptimizer
from horovod.tensorflow._tape import DistributedGradientTape, PartialDistributedGradientTape
from horovod.tensorflow.compression import Compression
from horovod.tensorflow.functions import *  # noqa: F403
from horovod.tensorflow.functions import __all__ as _function_names
from horovod.tensorflow.mpi_ops import *  # noqa: F403
from horovod.tensorflow.mpi_ops import __all__ as _operation_names

if _typing.TYPE_CHECKING:
    from horovod.tensorflow.sync_batch_norm import SyncBatchNormalization

__all__ = [
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "PartialDistributedGradientTape",
    "SyncBatchNormalization",
    "elastic",
    "gpu_available",
]
__all__ += _function_names
__all__ += _operation_names


def __getattr__(name: str) -> _typing.Any:
    """What needs Keras is imported late, since Keras fixes its back end when it is imported."""
    if name == "SyncBatchNormalization":
        return getattr(_importlib.import_module(f"{__name__}.sync_batch_norm"), name)
    if name in ("keras", "sync_batch_norm"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
