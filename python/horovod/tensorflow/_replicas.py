"""Keeps the ranks' variables equal: it counts steps, checks now and then, and follows a join."""

from __future__ import annotations

import gc
import importlib
import secrets
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from horovod._variables import drift, joining, registry
from horovod._variables.step_counter import StepCounter
from horovod.common import _job, _replicas
from horovod.common._operation import Sum
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.tensorflow import _library, _nodes
from horovod.tensorflow.util import may_resize, no_autograph, unwrap_variable

_INTEGERS = {2: tf.int16, 4: tf.int32, 8: tf.int32, 16: tf.int32}
# A v1 graph compares this many elements of each variable, which keeps the copy from a GPU short.
_SAMPLES = 4096
# A variable of a v1 graph has this attribute: the number of reductions that train it.
_REDUCTIONS = "_horovod_reductions"


class VariableGroup(StepCounter, registry.VariableGroup):
    library = _library.library

    def __init__(self, variables: Sequence[Any]) -> None:
        super().__init__(variables)
        # The key is random, so that a graph that another process has saved counts nothing here.
        self.key, self.steps = secrets.randbits(31), 0
        weakref.finalize(self, self.library.hvd_set_step_count, self.key, -1)

    def checksums(self, variables: Sequence[Any]) -> list[int]:
        sums = []
        for variable in variables:
            with tf.device(variable.device):
                bits = tf.bitcast(variable, _INTEGERS[variable.dtype.size])
                # TensorFlow would move int32 from a GPU to the host before it adds them up.
                sums.append(
                    tf.reduce_sum(bits if "CPU" in variable.device else tf.cast(bits, tf.int64))
                )
        return [int(each) % (1 << 8 * min(v.dtype.size, 4)) for each, v in zip(sums, variables)]

    def dependent_state(self) -> dict[str, Any]:
        found = joining.unique(_v1_optimizer_state(self.variables))
        if "keras" in sys.modules or "tf_keras" in sys.modules:
            found.update(importlib.import_module("horovod._keras.dependent_state").find(self))
        return found


def _v1_optimizer_state(variables: list[Any]) -> Iterator[tuple[str, Any]]:
    for each in gc.get_objects():
        if issubclass(type(each), tf.compat.v1.train.Optimizer):
            slots = [
                (f"{index}.{name}", slot)
                for name in each.get_slot_names()
                for index, variable in enumerate(variables)
                if (slot := each.get_slot(variable, name)) is not None
                and not registry.is_exempt(variable)
            ]
            others = [(name, slot) for (name, _), slot in each._non_slot_dict.items() if slots]
            yield from ((f"{each.get_name()}.{key}", slot) for key, slot in slots + others)


@no_autograph
def count_step(sources: Sequence[Any], process_set: ProcessSet) -> list[Any]:
    """Collective. Returns the operations that a v1 graph has to run in each step."""
    variables = [each for each in map(unwrap_variable, sources) if isinstance(each, tf.Variable)]
    if process_set is not global_process_set:
        registry.mark_in_process_set(variables)
        return []
    if not variables or not (may_resize() or _job.require().size > 1) or _nodes.is_under_xla():
        return []
    group = VariableGroup.of(variables)
    if tf.executing_eagerly():
        group.count_step()
        return []
    steps = _library.ops.horovod_count_step(counter=group.key)
    steps.set_shape([])
    with tf.name_scope("check_replicas"):
        is_v1 = not tf.compat.v1.executing_eagerly_outside_functions()
        check = _session_check(group) if is_v1 else lambda: _function_check(group)
        is_due = tf.equal(steps % _replicas.PERIOD, _replicas.FIRST_STEP)
        checked = tf.cond(is_due, check, lambda: tf.constant(False))
    return [checked] if is_v1 else []


def _function_check(group: VariableGroup) -> Any:
    # TensorFlow orders a branch that reads the variables between their assignments.
    reads = [tf.raw_ops.VariableShape(input=each.handle) for each in group.variables]
    with tf.control_dependencies(reads):
        tf.py_function(no_autograph(lambda: group.check_if_due()), [], [])
    return tf.constant(True)


def _session_check(group: VariableGroup) -> Callable[[], Any]:
    """The reduction waits for the check, so its update cannot change a variable meanwhile.

    That of a second reduction in the same run could, so a variable with two is left out.
    """
    variables = group.variables
    for each in variables:
        setattr(each, _REDUCTIONS, getattr(each, _REDUCTIONS, 0) + 1)
    # A branch cannot take a reference variable.
    values = [each if hasattr(each, "handle") else each.value() for each in variables]

    def compare(*samples: Any) -> Any:
        if group.is_check_due():
            compared = [
                sample if group.must_be_equal(each) and getattr(each, _REDUCTIONS) == 1 else None
                for each, sample in zip(variables, samples)
            ]
            names = list(map(registry.name_of, variables))
            drift.compare_samples(group.label, names, compared, group.steps)
        return np.True_

    def check() -> Any:
        strides = [drift.sample_stride(each.shape.num_elements() or 0, _SAMPLES) for each in values]
        samples = [tf.reshape(each, [-1])[::stride] for each, stride in zip(values, strides)]
        return tf.reshape(tf.numpy_function(compare, samples, tf.bool), [])

    return check


def after_join(last: Any) -> Any:
    """Returns the result of a join, once the ranks have caught up."""

    @no_autograph
    def catch_up() -> None:
        _job.sync_epoch += 1
        for callback in _job.after_join:
            callback()

    if tf.executing_eagerly():
        catch_up()
        return last
    with tf.control_dependencies([last]):
        if tf.compat.v1.executing_eagerly_outside_functions():
            done = tf.py_function(catch_up, [], [])
        else:
            done = _catch_up_in_session()
    with tf.control_dependencies([done]):
        return tf.identity(last)


def _catch_up_in_session() -> Any:
    """Only the graph can assign its variables, and only an allreduce can have a variable root."""
    graph = tf.compat.v1.get_default_graph()

    def in_graph(group: registry.VariableGroup) -> bool:
        return all(_graph_of(variable) is graph for variable in group.variables)

    groups = list(filter(in_graph, registry.all_groups()))

    def find_root() -> Any:
        roots = {group: root for group, root in joining.missed_groups() if in_graph(group)}
        if not set(roots).issubset(groups):
            raise HorovodMismatchError(
                "this join was created before the training op, so it cannot update the ranks that "
                "missed steps; call hvd.join() after minimize() or apply_gradients()"
            )
        return np.int32(next(iter(roots.values()), -1))

    root = tf.numpy_function(find_root, [], tf.int32)
    root.set_shape([])
    if not groups:
        return root
    variables = _shared_globals({id(v) for each in groups for v in each.variables})

    def copy() -> Any:
        is_root = tf.equal(_nodes.query("HorovodRank"), root)
        values = [tf.convert_to_tensor(each) for each in variables]
        parts = [tf.where(is_root, each, tf.zeros_like(each)) for each in values]
        totals = _nodes.collective("HorovodGroupedAllreduce", parts, "join", (), reduce_op=Sum)
        with tf.control_dependencies([v.assign(total) for v, total in zip(variables, totals)]):
            return tf.identity(root)

    # Only v1's branches can assign reference variables.
    had_v2 = tf.compat.v1.control_flow_v2_enabled()
    tf.compat.v1.disable_control_flow_v2()
    try:
        return tf.cond(root >= 0, copy, lambda: tf.identity(root)) if variables else root
    finally:
        if had_v2:
            tf.compat.v1.enable_control_flow_v2()


def _graph_of(variable: Any) -> Any:
    is_in_graph = isinstance(variable, tf.Variable) and getattr(variable, "_in_graph_mode", True)
    return variable.graph if is_in_graph else None


def _shared_globals(reduced: set[int]) -> list[Any]:
    """All but the variables that each rank trains alone, and their slots."""
    own = tuple(
        f"{each.op.name}/"
        for each in tf.compat.v1.trainable_variables()
        if id(each) not in reduced or registry.is_exempt(each)
    )
    return [
        each
        for each in tf.compat.v1.global_variables()
        if not f"{each.op.name}/".startswith(own)
        and (each.dtype.is_floating or each.dtype.is_integer or each.dtype.is_complex)
    ]
