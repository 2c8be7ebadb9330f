"""Gradient tapes whose gradients are reduced."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from horovod.common._operation import Average
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.tensorflow._reduction import GradientReducer
from horovod.tensorflow.compression import Compression
from horovod.tensorflow.util import no_autograph, without

Pairs = list[tuple[Any, Any]]


class _DistributedTape:
    # Not in __dict__, which is that of the wrapped tape: so the two record as one.
    __slots__ = ("_local_tape", "_reducer")
    _local_tape: Any
    _reducer: GradientReducer

    def register_local_source(self, source: Any) -> None:
        """Marks a variable as this rank's own, so that its gradient is not reduced."""
        self._reducer.register_local(source)

    @no_autograph
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        unconnected_gradients: Any = tf.UnconnectedGradients.NONE,
    ) -> Any:
        """Returns the reduced gradients, in the structure of `sources`."""
        flat = tf.nest.flatten(sources)
        local = self._local_tape.gradient(
            target, flat, output_gradients, unconnected_gradients=unconnected_gradients
        )
        with self._reducer.count_step(local, flat):
            reduced = self._reducer.reduce(local, flat, use_generic_names, from_tape=True)
        # As in Horovod, a flat sequence of any type gives a list.
        if isinstance(sources, (list, tuple)) and not any(map(tf.nest.is_nested, sources)):
            return reduced
        return tf.nest.pack_sequence_as(sources, reduced)

    @no_autograph
    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[Pairs, Pairs]:
        """Returns (variable, gradient) pairs: those of the local variables, and the others."""
        flat = tf.nest.flatten(sources)
        local: Pairs = []
        shared: Pairs = []
        for pair in zip(flat, self.gradient(target, flat, output_gradients, use_generic_names)):
            (local if self._reducer.is_local(pair[0]) else shared).append(pair)
        return local, shared

    # The base class would call gradient() for each element, and vectorise that.

    @no_autograph
    def jacobian(self, *args: Any, **kwargs: Any) -> Any:
        """This rank's own: it is not reduced."""
        return self._local_tape.jacobian(*args, **kwargs)

    @no_autograph
    def batch_jacobian(self, *args: Any, **kwargs: Any) -> Any:
        """This rank's own: it is not reduced."""
        return self._local_tape.batch_jacobian(*args, **kwargs)


@functools.cache
def _distributed_class(base: type) -> type:
    if issubclass(base, _DistributedTape):
        return base
    return type(base.__name__, (_DistributedTape, base), {})


@no_autograph
def DistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
) -> Any:
    """Returns a tape that shares the recording of `gradtape`, and reduces its gradients.

    It reduces in `gradient`, and Jacobians stay local. Gradients travel in buckets of up to 8 MiB,
    each as soon as it is complete. Ranks must agree on which gradients are `None`. In a job of one,
    and on ranks outside `process_set`, gradients pass through.

    - `sparse_as_dense`: makes `IndexedSlices` dense, where they would be gathered.
    - `gradient_predivide_factor`: divides by this before the sum and multiplies after it, to keep
      float16 in range.
    - `groups`: a number of runs, or lists of variables, in place of the buckets.
    - `scale_local_gradients`: the tape's `register_local_source(variable)` exempts a variable from
      the reduction. Its gradient is then divided by the size, unless this is False.

    A Keras optimizer does not reduce again what a distributed tape or `allreduce` has reduced. If
    the gradients were clipped or scaled in between, ranks compare fingerprints of them to find out.
    That costs a pass over them on the CPU, so wrap only one of the two if you can.

    **Equal replicas.** Every 200 steps the ranks compare a checksum of the variables that a
    distributed tape or optimizer trains, [as in PyTorch](horovod.torch.md#distributedoptimizer),
    and fail if those differ. The first check is at step 10 for variables that were broadcast, and
    at step 210 for others. Local variables and those of other process sets are left out. In a
    `tf.function` the error is an `UnknownError`. A v1 graph compares 4,096 evenly spaced elements
    of each variable that one reduction trains, and tolerates differences of rounding without
    removing them. Counting costs a traced step about 12 µs, and under 1 µs for each variable.
    """
    options = without(locals(), "gradtape")
    if not isinstance(gradtape, tf.GradientTape):
        raise ValueError(f"gradtape must be a tf.GradientTape, not {type(gradtape).__name__}")
    base: type = type(gradtape)
    tape: Any = object.__new__(_distributed_class(base))
    tape.__dict__ = gradtape.__dict__
    tape._local_tape = gradtape
    tape._reducer = GradientReducer("DistributedGradientTape", **options)
    return tape


@no_autograph
def PartialDistributedGradientTape(
    gradtape: Any,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = Compression.none,
    sparse_as_dense: bool = False,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Any]] | None = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """DistributedGradientTape, but the weights of `local_layers` are each rank's own."""
    options = without(locals(), "local_layers")
    layers = [] if local_layers is None else local_layers
    is_one = hasattr(layers, "trainable_weights") or not isinstance(layers, Iterable)
    layers = [layers] if is_one else list(layers)
    if not all(hasattr(layer, "trainable_weights") for layer in layers):
        raise ValueError(f"local_layers must be one or more Keras layers, not {local_layers!r}")
    tape = DistributedGradientTape(**options)
    for layer in layers:
        for weight in layer.trainable_weights:
            tape.register_local_source(weight)
    return tape
