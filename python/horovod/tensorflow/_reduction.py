"""Reduces gradients, for the tapes and for every optimizer."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

import tensorflow as tf

from horovod._variables import registry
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
    no_autograph,
    static_bytes,
    unwrap_variable,
)

# A bucket travels while the backward pass works on the next one.
_BUCKET_BYTES = 8 << 20

# REDUCED is lost when a program clips or scales gradients, so the sources of a tape get this.
_TAPED = "_horovod_taped"


class _Taped(NamedTuple):
    ranks: _nodes.Ranks
    is_local: bool


class _Entry(NamedTuple):
    position: int
    gradient: Any
    variable: Any


@dataclass(eq=False)
class GradientReducer:
    name: str
    device_dense: str = ""
    device_sparse: str = ""
    compression: Any = Compression.none
    sparse_as_dense: bool = False
    op: int = Average
    gradient_predivide_factor: float = 1.0
    num_groups: int = 0
    groups: int | Sequence[Sequence[Any]] | None = None
    process_set: ProcessSet = global_process_set
    scale_local_gradients: bool = True

    def __post_init__(self) -> None:
        check_predivide(self.gradient_predivide_factor, self.op)
        self._groups = _checked_groups(choose_groups(self.groups, self.num_groups, stacklevel=4))
        # The local variables, by id since they cannot be hashed. The values keep the ids unique.
        self._local: dict[int, Any] = {}

    def register_local(self, variable: Any) -> None:
        self._local[id(unwrap_variable(variable))] = unwrap_variable(variable)
        registry.mark_local(unwrap_variable(variable))

    def count_step(self, gradients: Sequence[Any], variables: Sequence[Any]) -> Any:
        """Collective. Returns a context for the operations that a v1 graph runs in this step."""
        sources = [each for gradient, each in zip(gradients, variables) if gradient is not None]
        operations = _replicas.count_step(sources, self.process_set)
        return tf.control_dependencies(operations) if operations else contextlib.nullcontext()

    def is_local(self, variable: Any) -> bool:
        return id(unwrap_variable(variable)) in self._local

    @no_autograph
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
            tf.convert_to_tensor(each) if self.sparse_as_dense and _is_sparse(each) else each
            for each in gradients
        ]
        process_set = self.process_set
        if not may_resize() and (set_size(process_set) == 1 or not process_set.included()):
            return results
        ranks = _nodes.ranks_of(process_set)
        entries = [
            _Entry(
                position,
                each if _is_sparse(each) else tf.convert_to_tensor(each),
                unwrap_variable(source),
            )
            for position, (each, source) in enumerate(zip(results, variables))
            if each is not None and getattr(each, REDUCED, None) != ranks
        ]
        if not entries:
            return results

        def communicate() -> list[Any]:
            if from_tape:
                return self._allreduce(entries, use_generic_names)
            return self._allreduce_unless_reduced(entries, ranks, may_be_summed)

        with tf.name_scope("" if use_generic_names else self.name):
            if ranks and may_resize():
                # A set that the job has become too small for counts as ours, and so fails.
                included = _nodes.query("HorovodProcessSetIncluded", process_set_ranks=ranks)
                reduced = _if(tf.not_equal(included, 0), communicate, entries)
            else:
                reduced = communicate()
        for entry, gradient in zip(entries, reduced):
            results[entry.position] = gradient
            setattr(gradient, REDUCED, ranks)
            if from_tape and isinstance(entry.variable, tf.Variable):
                setattr(entry.variable, _TAPED, _Taped(ranks, self.is_local(entry.variable)))
        return results

    def _allreduce_unless_reduced(
        self, entries: list[_Entry], ranks: _nodes.Ranks, may_be_summed: bool
    ) -> list[Any]:
        """A distributed tape or the script may have reduced some gradients this time too, or not.

        Only the values can tell: a reduced gradient is the same on all ranks.
        """
        uncertain, fresh, compared = [], [], []
        for entry in entries:
            mark = getattr(entry.variable, _TAPED, None)
            is_taped = mark is not None and mark.ranks == ranks
            if is_taped or (may_be_summed and not self.is_local(entry.variable)):
                uncertain.append(entry)
                if not (mark and is_taped and mark.is_local):
                    compared.append(entry.gradient)
            else:
                fresh.append(entry)
        results = self._allreduce(fresh)
        if compared:
            differ = _differ_between_ranks(compared, self.process_set)
            results += _if(differ, lambda: self._allreduce(uncertain), uncertain)
        else:
            results += [entry.gradient for entry in uncertain]
        by_position = {entry.position: result for entry, result in zip(fresh + uncertain, results)}
        return [by_position[entry.position] for entry in entries]

    def _allreduce(self, entries: list[_Entry], use_generic_names: bool = False) -> list[Any]:
        results = {}
        dense: list[_Entry] = []
        sparse: list[_Entry] = []
        for entry in entries:
            if not self.is_local(entry.variable):
                (sparse if _is_sparse(entry.gradient) else dense).append(entry)
            elif self.scale_local_gradients:
                ranks = _nodes.ranks_of(self.process_set)
                results[entry.position] = _sparse.divide_by_size(entry.gradient, ranks)
        for bucket in filter(None, [*self._buckets(dense), sparse]):
            factor = 1.0 if bucket is sparse else self.gradient_predivide_factor
            positions = [entry.position for entry in bucket]
            reduced = grouped_allreduce(
                [entry.gradient for entry in bucket],
                device_dense=self.device_dense,
                device_sparse=self.device_sparse,
                compression=self.compression,
                op=self.op,
                prescale_factor=1 / factor,
                postscale_factor=factor,
                process_set=self.process_set,
                ignore_name_scope=use_generic_names,
                name=_bucket_name(positions),
            )
            results.update(zip(positions, reduced))
        return [results.get(entry.position, entry.gradient) for entry in entries]

    def _buckets(self, entries: list[_Entry]) -> list[list[_Entry]]:
        if isinstance(self._groups, int):
            length, longer = divmod(len(entries), self._groups)
            starts = [run * length + min(run, longer) for run in range(self._groups + 1)]
            return [entries[start:end] for start, end in zip(starts, starts[1:])]
        group_of = {id(each): index for index, group in enumerate(self._groups) for each in group}
        listed: list[list[_Entry]] = [[] for _ in self._groups]
        sizes = []
        for index, entry in enumerate(entries):
            if id(entry.variable) in group_of:
                listed[group_of[id(entry.variable)]].append(entry)
            else:
                # A gradient's static shape depends on how a rank traced it. A variable's does not.
                is_variable = isinstance(entry.variable, tf.Variable)
                sizes.append((index, static_bytes(entry.variable) if is_variable else 0))
        return listed + [[entries[i] for i in run] for run in cut_by_size(sizes, _BUCKET_BYTES)]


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
    result = [[unwrap_variable(variable) for variable in group] for group in groups]
    members = list(itertools.chain(*result))
    if not all(map(tf.is_tensor, members)) or len(set(map(id, members))) < len(members):
        raise ValueError("groups must hold variables, and each of them once")
    return result


def _bucket_name(positions: list[int]) -> str:
    """Such as "grad_0-2.5", for 0 to 2 and from 5 on. Ranks that have None in different places
    then never add up unrelated gradients. Those that differ only at the end get a mismatch."""
    gaps = [f"-{last}.{first}" for last, first in zip(positions, positions[1:]) if first > last + 1]
    return f"grad_{positions[0]}{''.join(gaps)}"


def _if(condition: Any, communicate: Callable[[], list[Any]], entries: list[_Entry]) -> list[Any]:
    return list(tf.cond(condition, communicate, lambda: [entry.gradient for entry in entries]))


def _differ_between_ranks(gradients: list[Any], process_set: ProcessSet) -> Any:
    parts = []
    for gradient in gradients:
        parts += [gradient.values, gradient.indices] if _is_sparse(gradient) else [gradient]
    with tf.device("/cpu:0"):
        fingerprints = tf.concat([tf.fingerprint(tf.reshape(part, [1, -1])) for part in parts], 1)
        own = tf.bitcast(tf.fingerprint(fingerprints), tf.int64)
        # This is an allreduce, since ranks that have joined take part in nothing else.
        both = tf.concat([own, tf.bitwise.invert(own)], 0)
        extremes = allreduce(both, op=Max, name="fingerprint", process_set=process_set)
        return tf.not_equal(extremes[0], tf.bitwise.invert(extremes[1]))
