"""Horovod's API for MXNet."""

from horovod.common import _basics
from horovod.common._basics import *  # noqa: F403
from horovod.common._objects import allgather_object, broadcast_object
from horovod.mxnet import mpi_ops
from horovod.mxnet._training import DistributedOptimizer, DistributedTrainer, broadcast_parameters
from horovod.mxnet.compression import Compression
from horovod.mxnet.mpi_ops import *  # noqa: F403

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "DistributedTrainer",
    "allgather_object",
    "broadcast_object",
    "broadcast_parameters",
]
__all__ += _basics.__all__
__all__ += mpi_ops.__all__
