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
    """Returns a new optimizer like this one, which reduces its gradients over the ranks.

    It has the settings and the state of the given one, such as its moments and its place in a
    schedule. Pass the other arguments by keyword, since `horovod.tensorflow.keras` orders them
    differently.

    - `name`: starts the names of its operations, as in stall reports.
    - `op`: `Average` or `Sum`.
    - `compression`: `Compression.none`, `.fp16` or `.bf16`.
    - `gradient_predivide_factor`: with `Average`, divides by this before the sum, and by the rest
      of the size after it.
    - `backward_passes_per_step`: sums this many gradients on each rank, and then reduces and
      applies them. `iterations` and a learning-rate schedule count every pass, as in Horovod.
      Adam's bias correction and `use_ema` count the updates. Keras's own
      `gradient_accumulation_steps` works too, but communicates in every pass.
    - `average_aggregated_gradients`: divides that sum by the number of passes.
    - `process_set`: the ranks that train together. Any other rank trains alone.
    - `scale_local_gradients`: divides the gradients of local variables by the size of the set. A
      local variable keeps each rank's own gradient, and the broadcast callback and an elastic sync
      leave it alone. Mark one with the optimizer's `register_local_var(variable)`.
    - `sparse_as_dense`: on TensorFlow, makes `IndexedSlices` dense, which accumulation requires.
      PyTorch and JAX always do.
    - `groups`, `device_dense`, `device_sparse`: on TensorFlow, as for its tape. PyTorch and JAX
      choose their own buckets.

    **Custom loops.** `apply`, `apply_gradients` and `stateless_apply` reduce the gradients, the
    last also under `jax.jit`. Keras 2 reduces as early as `compute_gradients` and `minimize`. On
    TensorFlow, ranks must agree on which gradients are None, and those from a
    `DistributedGradientTape` are not reduced again, even after clipping. On PyTorch, a gradient
    that is None on some ranks counts as zeros there.

    **Clipping.** Code that runs before `apply` sees the rank's own gradients, so clip with the
    optimizer's `clipnorm` or `global_clipnorm`, which act on the reduced ones. Or reduce them first
    with `allreduce`, and then change them alike on all ranks: with `op=Sum` the optimizer does not
    sum them again. It finds that out by comparing the ranks' gradients, in every step from the
    first in which the script has summed as many elements as the model has.

    **Equal replicas.** The ranks compare their weights [now and
    then](horovod.tensorflow.md#distributedgradienttape), and any module's `join()` brings a rank
    that had fewer batches up to date. A loop around `stateless_apply` keeps its arrays itself, so
    on JAX it follows [the rules for Optax](horovod.jax.md#distributedoptimizer).

    **Mixed precision.** Under a `LossScaleOptimizer`, yours or the one that `compile()` adds, an
    overflow on any rank makes all ranks skip the batch and lower the scale. That costs one more
    small allreduce in each step.

    **Overlap with the backward pass.** TensorFlow overlaps as its tape does, and JAX on GPUs. On
    both, Keras 3's `LossScaleOptimizer` checks all gradients first, so nothing overlaps under one.
    On PyTorch, gradients travel in buckets, cut at 1 to 32 MiB (16 to 32 on a GPU). From the
    second step of `fit()` or `train_on_batch()`, each leaves as soon as the pass has filled it,
    also under a `LossScaleOptimizer`. They leave after the pass in these cases:

    - On the CPUs of one host, where a reduction would take a core from the pass. All gradients then
      travel as one operation.
    - In a custom loop or `train_step`, which may change its gradients before `apply`, or run a pass
      on some ranks only.
    - With `jit_compile=True`, where the compiled pass yields all gradients at its end.
    - With `backward_passes_per_step` or a `MultiOptimizer`, where only `apply` knows what is
      reduced.

    For all this, importing the module extends methods of Keras 3's `LossScaleOptimizer` and
    `Model`. They behave as before unless the optimizer is distributed.
    """
    return _distribute(**locals())
