"""Collectives on JAX pytrees, eagerly and under jit, grad and vmap, and an Optax optimizer."""

from horovod.common import _basics
from horovod.common._basics import *  # noqa: F403
from horovod.common._objects import allgather_object, broadcast_object
from horovod.jax import elastic
from horovod.jax._collectives import (
    allgather,
    allreduce,
    alltoall,
    barrier,
    broadcast,
    join,
    reducescatter,
)
from horovod.jax._lifecycle import remove_process_set as remove_process_set
from horovod.jax._optimizer import DistributedOptimizer
from horovod.jax._parameters import broadcast_parameters
from horovod.jax.compression import Compression

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "barrier",
    "broadcast",
    "broadcast_object",
    "broadcast_parameters",
    "elastic",
    "join",
    "reducescatter",
]
__all__ += _basics.__all__
