"""Reduces gradients, for the tapes and for every optimizer."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import tensorflow as tf

from horovod._variables import trained
from horovod.common._arguments import check_predivide, choose_groups
from horovod.common._operation import Average, Max, set_size
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.tensorflow import _nodes, _replicas, _sparse
from horovod.tensorflow.compression import Compression
from horovod.tensorflow.mpi_ops import allreduce, grouped_allreduce
from horovod.tensorflow.util import (
    REDUCED,
    cut_by_size,
    may_resize,
    native,
    static_bytes,
    unconverted,
)

# A bucket travels while the backward pass works on the next one.
_BUCKET_BYTES = 8 << 20

# REDUCED is lost when a program clips or scales gradients, so the sources of a tape get this.
_TAPED = "_horovod_taped"


class _Taped(NamedTuple):
    ranks: _nodes.Ranks
    is_local: bool


class _Item(NamedTuple):
    position: int
    gradient: Any
    variable: Any


class GradientReducer:
    def __init__(
        self,
        name: str,
        *,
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
    ) -> None:
        check_predivide(gradient_predivide_factor, op)
        self._name = name
        self._device_dense, self._device_sparse = device_dense, device_sparse
        self._compression = compression
        self._sparse_as_dense = sparse_as_dense
        self.op = op
        self._predivide = gradient_predivide_factor
        self._groups = _checked_groups(choose_groups(groups, num_groups, stacklevel=3))
        self.process_set = process_set
        self._scale_local_gradients = scale_local_gradients
        # By id, since variables cannot be hashed. The values keep the ids in use.
        self._local: dict[int, Any] = {}

    def register_local(self, variable: Any) -> None:
        self._local[id(native(variable))] = native(variable)
        trained.mark_local(native(variable))

    def count_step(self, gradients: Sequence[Any], variables: Sequence[Any]) -> Any:
        """Collective. Returns a context for the operations that a v1 graph runs in this step."""
        sources = [each for gradient, each in zip(gradients, variables) if gradient is not None]
        operations = _replicas.count_step(sources, self.process_set)
        return tf.control_dependencies(operations) if operations else contextlib.nullcontext()

    def is_local(self, variable: Any) -> bool:
        return id(native(variable)) in self._local

    @unconverted
    def reduce(
        self,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        use_generic_names: bool = False,
        from_tape: bool = False,
        may_be_summed: bool = False,
    ) -> list[Any]:
        """Returns the gradients, all reduced once.

        `from_tape` says that they were just computed, and `may_be_summed` that the script may have
        summed them and then changed them.
        """
        results = [
            tf.convert_to_tensor(each) if self._sparse_as_dense and _is_sparse(each) else each
            for each in gradients
        ]
        process_set = self.process_set
        if not may_resize() and (set_size(process_set) == 1 or not process_set.included()):
            return results
        ranks = _nodes.ranks_of(process_set)
        items = [
            _Item(
                position, each if _is_sparse(each) else tf.convert_to_tensor(each), native(source)
            )
            for position, (each, source) in enumerate(zip(results, variables))
            if each is not None and getattr(each, REDUCED, None) != ranks
        ]
        if not items:
            return results

        def exchange() -> list[Any]:
            if from_tape:
                return self._exchange(items, use_generic_names)
            return self._exchange_unless_reduced(items, ranks, may_be_summed)

        with tf.name_scope("" if use_generic_names else self._name):
            if ranks and may_resize():
                # A set that the job has become too small for counts as ours, and so fails.
                included = _nodes.query("HorovodProcessSetIncluded", process_set_ranks=ranks)
                reduced = _if(tf.not_equal(included, 0), exchange, items)
            else:
                reduced = exchange()
        for item, gradient in zip(items, reduced):
            results[item.position] = gradient
            setattr(gradient, REDUCED, ranks)
            if from_tape and isinstance(item.variable, tf.Variable):
                setattr(item.variable, _TAPED, _Taped(ranks, self.is_local(item.variable)))
        return results

    def _exchange_unless_reduced(
        self, items: list[_Item], ranks: _nodes.Ranks, may_be_summed: bool
    ) -> list[Any]:
        """A variable's gradient may stem from a distributed tape this time too, or from a plain
        one. Only the values can tell: a reduced gradient is the same on all ranks."""
        taped, fresh, witnesses = [], [], []
        for item in items:
            mark = getattr(item.variable, _TAPED, None)
            is_taped = mark is not None and mark.ranks == ranks
            if is_taped or (may_be_summed and not self.is_local(item.variable)):
                taped.append(item)
                if not (mark and is_taped and mark.is_local):
                    witnesses.append(item.gradient)
            else:
                fresh.append(item)
        results = self._exchange(fresh)
        if witnesses:
            differ = _differ_between_ranks(witnesses, self.process_set)
            results += _if(differ, lambda: self._exchange(taped), taped)
        else:
            results += [item.gradient for item in taped]
        by_position = {item.position: result for item, result in zip(fresh + taped, results)}
        return [by_position[item.position] for item in items]

    def _exchange(self, items: list[_Item], use_generic_names: bool = False) -> list[Any]:
        results = {}
        dense: list[_Item] = []
        sparse: list[_Item] = []
        for item in items:
            if not self.is_local(item.variable):
                (sparse if _is_sparse(item.gradient) else dense).append(item)
            elif self._scale_local_gradients:
                ranks = _nodes.ranks_of(self.process_set)
                results[item.position] = _sparse.divide_by_size(item.gradient, ranks)
        for bucket in filter(None, [*self._buckets(dense), sparse]):
            factor = 1.0 if bucket is sparse else self._predivide
            positions = [item.position for item in bucket]
            reduced = grouped_allreduce(
                [item.gradient for item in bucket],
                device_dense=self._device_dense,
                device_sparse=self._device_sparse,
                compression=self._compression,
                op=self.op,
                prescale_factor=1 / factor,
                postscale_factor=factor,
                process_set=self.process_set,
                ignore_name_scope=use_generic_names,
                name=_bucket_name(positions),
            )
            results.update(zip(positions, reduced))
        return [results.get(item.position, item.gradient) for item in items]

    def _buckets(self, items: list[_Item]) -> list[list[_Item]]:
        if isinstance(self._groups, int):
            length, longer = divmod(len(items), self._groups)
            starts = [run * length + min(run, longer) for run in range(self._groups + 1)]
            return [items[start:end] for start, end in zip(starts, starts[1:])]
        group_of = {id(each): index for index, group in enumerate(self._groups) for each in group}
        listed: list[list[_Item]] = [[] for _ in self._groups]
        sizes = []
        for index, item in enumerate(items):
            if id(item.variable) in group_of:
                listed[group_of[id(item.variable)]].append(item)
            else:
                # A gradient's static shape depends on how a rank traced it. A variable's does not.
                is_variable = isinstance(item.variable, tf.Variable)
                sizes.append((index, static_bytes(item.variable) if is_variable else 0))
        return listed + [[items[i] for i in run] for run in cut_by_size(sizes, _BUCKET_BYTES)]


def _is_sparse(gradient: Any) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def _checked_groups(groups: Any) -> int | list[list[Any]]:
    if groups is None:
        return []
    if isinstance(groups, int) and groups > 0:
        return groups
    lists = (list, tuple)
    if not isinstance(groups, lists) or not all(isinstance(group, lists) for group in groups):
        raise ValueError(
            f"groups must be a positive integer or a list of lists of variables, not {groups!r}"
        )
    result = [[native(variable) for variable in group] for group in groups]
    members = list(itertools.chain(*result))
    if not all(map(tf.is_tensor, members)) or len(set(map(id, members))) < len(members):
        raise ValueError("groups must hold variables, and each of them once")
    return result


def _bucket_name(positions: list[int]) -> str:
    """Such as "grad_0-2.5", for 0 to 2 and from 5 on. Ranks that have None in different places
    then never add up unrelated gradients. Those that differ only at the end get a mismatch."""
    gaps = [f"-{last}.{first}" for last, first in zip(positions, positions[1:]) if first > last + 1]
    return f"grad_{positions[0]}{''.join(gaps)}"


def _if(condition: Any, exchange: Callable[[], list[Any]], items: list[_Item]) -> list[Any]:
    return list(tf.cond(condition, exchange, lambda: [item.gradient for item in items]))


def _differ_between_ranks(gradients: list[Any], process_set: ProcessSet) -> Any:
    parts = []
    for gradient in gradients:
        parts += [gradient.values, gradient.indices] if _is_sparse(gradient) else [gradient]
    with tf.device("/cpu:0"):
        prints = tf.concat([tf.fingerprint(tf.reshape(part, [1, -1])) for part in parts], 1)
        own = tf.bitcast(tf.fingerprint(prints), tf.int64)
        # An allreduce, since ranks that have joined take part in nothing else.
        both = tf.concat([own, tf.bitwise.invert(own)], 0)
        extremes = allreduce(both, op=Max, name="fingerprint", process_set=process_set)
        return tf.not_equal(extremes[0], tf.bitwise.invert(extremes[1]))
