"""The arguments of DistributedOptimizer, checked once for every version and back end."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from horovod._counts import positive_integer
from horovod._keras.call_stack import keras_frame
from horovod.common import _job, _prologue
from horovod.common._arguments import check_predivide, choose_groups
from horovod.common._compression import Compression
from horovod.common._operation import Average, Sum, set_size
from horovod.common.elastic._commits import is_newcomer
from horovod.common.process_sets import ProcessSet, global_process_set


@dataclass
class Options:
    name: str
    device_dense: str = ""
    device_sparse: str = ""
    compression: Any = Compression.none
    sparse_as_dense: bool = False
    gradient_predivide_factor: float = 1.0
    op: int = Average
    backward_passes_per_step: int = 1
    average_aggregated_gradients: bool = False
    num_groups: int = 0
    groups: Any = None
    process_set: ProcessSet = global_process_set
    local_layers: Any = None
    scale_local_gradients: bool = True

    def __post_init__(self) -> None:
        if self.op not in (Average, Sum):
            raise ValueError(f"op must be hvd.Average or hvd.Sum for Keras, not {self.op!r}")
        if self.op != Average:
            self.gradient_predivide_factor = 1.0
        check_predivide(self.gradient_predivide_factor)
        self.backward_passes_per_step = positive_integer(
            "backward_passes_per_step", self.backward_passes_per_step
        )
        self.groups = choose_groups(self.groups, self.num_groups, stacklevel=5)
        if not (self.groups is None or _is_count(self.groups) or _is_list_of_lists(self.groups)):
            raise ValueError(
                f"groups must be a positive integer or a list of lists, not {self.groups!r}"
            )
        if not isinstance(self.process_set, ProcessSet):
            raise ValueError(f"process_set must be a ProcessSet, not {self.process_set!r}")

    def communicates(self) -> bool:
        """Whether a step that is run or traced now needs its collectives."""
        size = set_size(self.process_set)
        if not self.process_set.included() or self.steps_alone():
            return False
        return size > 1 or _job.flag("HOROVOD_ELASTIC")

    def steps_alone(self) -> bool:
        """Whether this is a newcomer's step before elastic.run, whose results may not be kept.

        Scripts take that step only so that the optimizer has its variables.
        """
        is_kept = _prologue.can_replay_all() and self.process_set is global_process_set
        return _prologue.is_early() and is_newcomer() and not is_kept and not _in_own_trace()


def _in_own_trace() -> bool:
    """Whether the script is tracing a tf.function, which nothing could make it trace again."""
    tf = sys.modules.get("tensorflow")
    return tf is not None and tf.inside_function() and keras_frame("fit") is None


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) > 0


def _is_list_of_lists(value: Any) -> bool:
    sequences = (list, tuple)
    return isinstance(value, sequences) and all(isinstance(item, sequences) for item in value)


def one_or_many(value: Any, kind: Any, message: str) -> list[Any]:
    """Reads an argument that is None, an instance of `kind`, or an iterable of them."""
    if value is None:
        return []
    if isinstance(value, kind):
        return [value]
    items = list(value) if hasattr(value, "__iter__") else [value]
    if not all(isinstance(item, kind) for item in items):
        raise ValueError(f"{message} or an iterable of them, not {value!r}")
    return items
