"""Elastic training: state that survives the loss and the arrival of ranks."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, cast

import jax
import numpy as np

from horovod.common import _basics, _objects
from horovod.common._exports import F
from horovod.common._operation import BROADCAST, DTYPE_CODES
from horovod.common.elastic import ObjectState, State, run_fn
from horovod.common.elastic._commits import is_newcomer
from horovod.common.process_sets import global_process_set
from horovod.jax import _accumulation, _errors
from horovod.jax._call import Call
from horovod.jax._primitive import sharding_of

__all__ = ["JaxState", "ObjectState", "State", "run"]


def run(func: F) -> F:
    """Wraps `func(state, ...)` so that it starts again from the last commit after a failure.

    Jitted functions are traced again after each reset, so they see the new rank and size.

    `shutdown()` and `remove_process_set()` clear JAX's caches too. A function that was compiled
    ahead of time with `.lower().compile()` must be compiled again.
    """

    def finished(*args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        _errors.drain()  # The last steps may still be running, and may yet fail.
        return result

    return cast(F, run_fn(functools.update_wrapper(finished, func), unwrap=_errors.unwrap))


class JaxState(ObjectState):
    """Makes an attribute of each keyword: a pytree, or any object that can be copied and pickled.

    Commits are copies, so the current arrays may be donated to a jitted function.

    A commit waits for the dispatched steps, and copies the arrays on their device. Within
    `backward_passes_per_step` it keeps every rank's partial sums, or with `op=Adasum` is a
    `ValueError`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(_broadcast_tree, _basics.rank, **kwargs)
        self._was_reset = False
        # The size of the job whose mean the partial sums of gradients are.
        self._job_size: int | None = None
        self._saved_job_size: int | None = None

    def save(self) -> None:
        # JAX returns arrays before they are computed. None that will fail may be committed.
        _errors.drain()
        with _errors.translated():
            super().save()
            jax.block_until_ready(self._saved_state)
        self._saved_job_size = self._job_size

    def restore(self) -> None:
        super().restore()
        self._job_size = self._saved_job_size

    def on_reset(self) -> None:
        old, self._job_size = self._job_size or _basics.size(), _basics.size()
        self._was_reset = True
        self._change_sums(lambda tree: _accumulation.resized(tree, old))
        super().on_reset()

    def sync(self) -> None:
        # Without a reset, run() synchronises sums that no commit has combined.
        is_unfinished = self._in_recovery and not self._was_reset and not is_newcomer()
        is_unfinished = is_unfinished and _accumulation.is_unfinished(self._current())
        if all(_objects.allgather_object(is_unfinished, "elastic.passes")):
            self._combine_ranks()
        super().sync()
        self._was_reset, self._job_size = False, _basics.size()

    def _import(self, exported: dict[str, Any]) -> None:
        """A snapshot does not know the devices, so each array goes where the script has its own."""
        values = exported["values"]
        for name, own in self._current().items():
            structure: Callable[[Any], Any] = jax.tree_util.tree_structure
            is_placed = any(sharding_of(leaf) for leaf in jax.tree_util.tree_leaves(own))
            if is_placed and structure(own) == structure(values.get(name)):
                values[name] = jax.tree_util.tree_map(_placed_like, values[name], own)
        super()._import(exported)

    def _combine_ranks(self) -> None:
        super()._combine_ranks()
        self._job_size = _basics.size()
        self._change_sums(_accumulation.combined)

    def _change_sums(self, change: Callable[[Any], Any]) -> None:
        with _errors.translated():
            for name, value in sorted(self._current().items()):
                if _accumulation.is_unfinished(value):
                    _errors.drain()
                    setattr(self, name, change(value))


def _placed_like(leaf: Any, own: Any) -> Any:
    sharding = sharding_of(own)
    return leaf if sharding is None else jax.device_put(leaf, sharding)


class _ArraySpec(NamedTuple):
    """Stands for an array in a pickle, which would hold two more copies of it."""

    shape: tuple[int, ...]
    dtype: Any


def _is_plain_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and str(leaf.dtype) in DTYPE_CODES and not leaf.weak_type


def _is_placeholder(node: Any) -> bool:
    """Whether it may stand for an object that is restored in place, and so must stay one list."""
    return type(node) is list and len(node) == 1 and type(node[0]) is str


def _broadcast_tree(tree: Any) -> Any:
    """Returns rank 0's tree, whatever the structure of the others'."""
    own, own_structure = jax.tree_util.tree_flatten(tree, _is_placeholder)
    specs = [_ArraySpec(leaf.shape, leaf.dtype) if _is_plain_array(leaf) else leaf for leaf in own]
    leaves, structure = _objects.broadcast_object((specs, own_structure), 0, "elastic.state")
    is_root, is_alike = _basics.rank() == 0, len(leaves) == len(own)
    call = Call(BROADCAST, "elastic.array", global_process_set)
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, _ArraySpec):
            [array] = call.run_on_host([own[i] if is_root else np.empty(*leaf)])
            sharding = sharding_of(own[i]) if is_alike else None
            leaves[i] = own[i] if is_root else jax.device_put(array, sharding)
    return structure.unflatten(leaves)
