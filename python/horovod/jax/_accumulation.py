"""The state of an optimizer that accumulates gradients, and what an elastic job does with it."""

from __future__ import annotations

import weakref
from typing import Any, Callable, NamedTuple

import jax
import numpy as np

from horovod._variables import partial_sums
from horovod.common._operation import Adasum
from horovod.common.process_sets import ProcessSet
from horovod.jax._primitive import sharding_of


class AccumulationState(NamedTuple):
    """The state with backward_passes_per_step > 1. Checkpoints hold these fields' names."""

    passes: Any
    gradients: Any
    inner_state: Any


class Reduction:
    """How one optimizer reduces. Its states have no room for that, so it keeps their structures."""

    def __init__(self, op: int, process_set: ProcessSet) -> None:
        self.op, self.process_set = op, process_set
        self.structures: set[Any] = set()
        _reductions.add(self)

    def register(self, state: AccumulationState) -> AccumulationState:
        self.structures.add(_structure(state))
        return state


_reductions: weakref.WeakSet[Reduction] = weakref.WeakSet()


def _structure(state: AccumulationState) -> Any:
    leaves, structure = jax.tree_util.tree_flatten(state)
    return structure, tuple(map(np.shape, leaves))


def _reduction_of(state: AccumulationState) -> Reduction | None:
    structure = _structure(state)
    found = {
        (each.op, id(each.process_set)): each
        for each in _reductions
        if structure in each.structures
    }
    if len(found) > 1 or any(op == Adasum for op, _ in found):
        raise ValueError(
            "the ranks' partly accumulated gradients cannot be combined, with op=Adasum or when "
            "optimizers with states of one shape differ in op or process_set; commit after a pass "
            "that steps"
        )
    return next(iter(found.values()), None)


def _is_state(node: Any) -> bool:
    return isinstance(node, AccumulationState)


def is_unfinished(tree: Any) -> bool:
    nodes = jax.tree_util.tree_leaves(tree, _is_state) if _reductions else []
    return any(_is_state(node) and node.passes > 0 for node in nodes)


def _map_sums(tree: Any, change: Callable[[list[Any], Reduction], list[Any]]) -> Any:
    def visit(state: Any) -> Any:
        reduction = _reduction_of(state) if _is_state(state) and state.passes > 0 else None
        if reduction is None:
            return state
        structure: Any
        old, structure = jax.tree_util.tree_flatten(state.gradients)
        new = change([np.asarray(each) for each in old], reduction)
        placed = [jax.device_put(a.astype(b.dtype), sharding_of(b)) for a, b in zip(new, old)]
        return state._replace(gradients=structure.unflatten(placed))

    return jax.tree_util.tree_map(visit, tree, is_leaf=_is_state)


def combined(tree: Any) -> Any:
    """Collective: see horovod._variables.partial_sums."""

    def mean(sums: list[Any], reduction: Reduction) -> list[Any]:
        process_set = reduction.process_set
        return partial_sums.mean(sums, process_set) if process_set.included() else sums

    return _map_sums(tree, mean)


def resized(tree: Any, old_size: int) -> Any:
    def scale(sums: list[Any], reduction: Reduction) -> list[Any]:
        factor = partial_sums.factor_after_reset(reduction.op, reduction.process_set, old_size)
        return [np.asarray(each * factor) for each in sums]

    return _map_sums(tree, scale)
