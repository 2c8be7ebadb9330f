"""Takes a distributed optimizer's gradients through accumulation and reduction to an update."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import horovod.numpy as hvd
from horovod._keras.options import Options, one_or_many
from horovod._variables import partial_sums, registry, summed
from horovod.common import _job, _replicas
from horovod.common._operation import Max, Min, Sum
from horovod.common.elastic._commits import is_newcomer
from horovod.common.process_sets import global_process_set

if TYPE_CHECKING:
    from horovod._keras.versions import Keras


def is_overwritten(variable: Any) -> bool:
    """Whether the variable's "gradient" is its next value, as for the scales of float8 training.

    Those follow the largest magnitude seen, so they combine by their maximum.
    """
    return bool(getattr(variable, "overwrite_with_gradient", False))


def sync_jax_state(model: Any) -> None:
    """On JAX, fit() keeps the values of the variables to itself until it is asked."""
    for name in ("state_sync", "jax_state_sync"):
        getattr(model, name, lambda: None)()


class ComputedGradients(NamedTuple):
    """For Keras 2: the gradients that compute_gradients() last reduced while it was traced."""

    graph: Any
    variable_ids: set[int]


class Synchronizer:
    """The distributed part of one optimizer. Keras does not track it, so no checkpoint holds it."""

    def __init__(self, keras: Keras, options: Options) -> None:
        self.options = options
        self._keras = keras
        self._backend = keras.backend
        self.reducer = self._backend.reducer(options)
        self._local: dict[Any, Any] = {}
        self.accumulates = options.backward_passes_per_step > 1
        # Since the last update: the number of passes, which is the same on all ranks, this rank's
        # sum for each variable, and the variables that have had a gradient.
        self.passes: Any = None
        self.sums: dict[Any, Any] = {}
        self._touched: set[Any] = set()
        self._maxima: set[Any] = set()  # The keys of the sums that are maxima instead.
        # The size of the job at the last commit, which made the sums the mean of its ranks'.
        self.job_size: int | None = None
        # The groups that count this optimizer's steps, and the one that JAX's fit() last traced.
        self.variable_groups: weakref.WeakSet[registry.VariableGroup] = weakref.WeakSet()
        self._fit_group: registry.VariableGroup | None = None
        # The script's summed elements at the last step, and whether they ever covered a step's.
        self._summed = summed.elements[options.process_set.process_set_id]
        self._script_sums = False
        # For Keras 3: whether apply() has been reached, and whether variables are being saved.
        self.has_reached_apply = False
        self.is_saving = False
        # For Keras 3: whether the gradients were reduced before a LossScaleOptimizer got them.
        self.is_reduced = False
        self.computed: ComputedGradients | None = None

    def register_local(self, variable: Any) -> None:
        message = "register_local_var() takes a variable"
        for each in one_or_many(variable, self._keras.variable_types, message):
            self._local[self._backend.identify(each)] = each
            self.reducer.register_local(each)

    def local_variables(self) -> list[Any]:
        # The layers are read on each call, because a layer has no weights until it is built.
        for layer in self.options.local_layers:
            self.register_local(layer.trainable_weights)
        return list(self._local.values())

    def reduce(self, gradients: Sequence[Any], variables: Sequence[Any], **flags: Any) -> list[Any]:
        if len(gradients) != len(variables):
            raise ValueError(f"there are {len(gradients)} gradients for {len(variables)} variables")
        results = list(gradients)
        if self.is_reduced or self.options.steps_alone():
            return results
        self.local_variables()
        ordinary = [i for i, variable in enumerate(variables) if not is_overwritten(variable)]
        reduced = self._reduce_once(
            [gradients[i] for i in ordinary], [variables[i] for i in ordinary], **flags
        )
        maximal = [
            i
            for i, variable in enumerate(variables)
            if is_overwritten(variable)
            and gradients[i] is not None
            and self._backend.identify(variable) not in self._local
        ]
        if maximal and self.options.communicates():
            reduced += self._combine([gradients[i] for i in maximal], Max, "scales")
        for i, result in zip(ordinary + maximal, reduced):
            results[i] = result
        return results

    def _reduce_once(self, gradients: list[Any], variables: list[Any], **flags: Any) -> list[Any]:
        """An average of averages is right, but a sum of sums is not: see _variables/summed.py."""
        if self.options.op != Sum:
            return self.reducer.reduce(gradients, variables, **flags)
        backend, set_id = self._backend, self.options.process_set.process_set_id
        since_last_step = summed.elements[set_id] - self._summed
        self._summed += since_last_step
        if since_last_step > 0 and not self._script_sums:
            stepped = backend.stepped_variables(gradients, variables)
            needed = sum(math.prod(each.shape) for each in stepped if not backend.is_local(each))
            self._script_sums = since_last_step >= needed
        with summed.uncounted(set_id):
            return self.reducer.reduce(
                gradients, variables, may_be_summed=self._script_sums, **flags
            )

    def count_step(self, gradients: Sequence[Any], variables: Sequence[Any]) -> Any:
        """Collective. Returns a context for the operations that a v1 graph runs in this step."""
        backend, operations = self._backend, []
        stepped = backend.stepped_variables(gradients, variables)
        if self.options.process_set is not global_process_set:
            registry.mark_in_process_set(map(backend.unwrap, stepped))
        elif stepped and self.options.communicates():
            self.local_variables()
            self._fit_group = backend.variable_group(stepped)
            self.variable_groups.add(self._fit_group)
            operations = backend.count_step(stepped)
        return backend.after(operations)

    def count_batch(self, model: Any) -> None:
        """Collective: counts a step that JAX has compiled."""
        if self._fit_group is not None and self.options.communicates():
            if _replicas.is_due(self._fit_group.steps + 1):
                sync_jax_state(model)
            self._fit_group.count_step()

    def is_finite_on_all_ranks(self, finite: Any) -> Any:
        """Whether the int32 scalar `finite` is 1 on all ranks, which can then branch together."""
        if self.options.communicates():
            [finite] = self._combine([finite], Min, "finite")
        return finite > 0

    def _combine(self, tensors: list[Any], op: int, what: str) -> list[Any]:
        name = f"{self.options.name}.{what}"
        return self._backend.allreduce(
            tensors, name=name, op=op, process_set=self.options.process_set
        )

    def build(self, optimizer: Any, variables: Sequence[Any]) -> None:
        """Makes the variables that accumulation lacks."""
        if not self.accumulates:
            return
        if self.passes is None:
            self.passes = self._keras.add_zeros(optimizer, (), "int32", "backward_passes")
            # A TensorFlowState is given the optimizer's variables, but not the optimizer.
            self._backend.unwrap(self.passes)._horovod_synchronizer = weakref.ref(self)
        for variable in variables:
            key = self._backend.identify(variable)
            if key not in self.sums:
                name = f"gradient_sum_{len(self.sums)}"
                self.sums[key] = self._keras.add_zeros(
                    optimizer, variable.shape, variable.dtype, name
                )
                if is_overwritten(variable):
                    self._maxima.add(key)

    def accumulate(
        self,
        optimizer: Any,
        gradients: Sequence[Any],
        variables: Sequence[Any],
        apply: Callable[[list[Any]], Any],
    ) -> list[Any]:
        """Adds a pass, and after the last one gives `apply` the reduced sums.

        Returns the operations that a v1 graph has to run.
        """
        backend, count = self._backend, self.options.backward_passes_per_step
        keys = [backend.identify(variable) for variable in variables]
        totals = [self._total(*entry) for entry in zip(keys, gradients, variables)]
        passes = self.passes + 1
        is_last = passes >= count
        operations = [self.passes.assign(passes % count)]
        for key, total in zip(keys, totals):
            if total is not None:
                kept = backend.math.where(is_last, backend.math.zeros_like(total), total)
                operations.append(self.sums[key].assign(kept))

        def update() -> Any:
            self._touched.difference_update(keys)
            reduced = self.reduce(totals, variables)
            if self.options.average_aggregated_gradients:
                reduced = [
                    total if total is None or is_overwritten(variable) else total / count
                    for total, variable in zip(reduced, variables)
                ]
            return self._apply_as_update(optimizer, lambda: apply(reduced))

        def wait() -> Any:
            return optimizer.iterations.assign_add(1)

        changing = [*variables, *optimizer.variables]
        return [*operations, backend.cond(is_last, update, wait, changing)]

    def _apply_as_update(self, optimizer: Any, apply: Callable[[], Any]) -> Any:
        """Lets the update rule see the number of updates as `iterations`, which counts passes.

        Adam's bias correction and the moving average need that. A schedule still sees the passes,
        as in Horovod and under Keras's own accumulation.
        """
        backend, iterations = self._backend, optimizer.iterations
        passes = iterations + 0
        with backend.after([iterations.assign(passes // self.options.backward_passes_per_step)]):
            with self._schedule_at(optimizer, passes):
                update = apply()
            with backend.after([update]):
                return iterations.assign(passes + 1)

    @contextlib.contextmanager
    def _schedule_at(self, optimizer: Any, step: Any) -> Iterator[None]:
        keras, schedule = self._keras, self._keras.schedule(optimizer)
        base = keras.module.optimizers.schedules.LearningRateSchedule
        if not isinstance(schedule, base):
            yield
            return
        fixed = type("Fixed", (base,), {"__call__": lambda *_: schedule(step)})
        keras.replace_schedule(optimizer, fixed())
        try:
            yield
        finally:
            keras.replace_schedule(optimizer, schedule)

    def combine_sums(self) -> None:
        """Collective: see horovod._variables.partial_sums."""
        keras, process_set = self._keras, self.options.process_set
        self.job_size = _job.require().size
        if self.passes is None or not self.options.communicates():
            return
        if keras.read([self.passes])[0]:
            sums, maxima = self._shared_sums()
            keras.write(sums, partial_sums.mean(keras.read(sums), process_set))
            for each, value in zip(maxima, keras.read(maxima)):
                largest = hvd.allreduce(value, name="elastic.max", op=Max, process_set=process_set)
                keras.write([each], [largest])

    def rescale_sums(self) -> None:
        """Adapts the sums to the size of the job after a reset."""
        size = _job.require().size
        old, self.job_size = self.job_size or size, size
        factor = partial_sums.factor_after_reset(self.options.op, self.options.process_set, old)
        if factor != 1:
            sums, _ = self._shared_sums()
            self._keras.write(sums, [each * factor for each in self._keras.read(sums)])

    def sums_to_keep(self, was_reset: bool) -> list[Any]:
        """The sums that a sync leaves alone. Only a reset follows a commit that combined them."""
        self.job_size = _job.require().size
        self.local_variables()
        takes_shared = was_reset or is_newcomer()
        return [each for key, each in self.sums.items() if key in self._local or not takes_shared]

    def _shared_sums(self) -> tuple[list[Any], list[Any]]:
        self.local_variables()
        keys = [key for key in self.sums if key not in self._local]
        sums = [self.sums[key] for key in keys if key not in self._maxima]
        return sums, [self.sums[key] for key in keys if key in self._maxima]

    def _total(self, key: Any, gradient: Any, variable: Any) -> Any:
        so_far = self._keras.tensor(self.sums[key])
        if gradient is None:
            return so_far + 0 if key in self._touched else None  # A copy: the sum will be cleared.
        self._touched.add(key)
        gradient = self._backend.dense(gradient, self.options.sparse_as_dense)
        if is_overwritten(variable):
            return self._backend.math.maximum(so_far, gradient)
        return so_far + gradient


class Distributed:
    """The first base of a distributed optimizer's class. The second is the original's class."""

    _horovod: Synchronizer

    def register_local_var(self, var: Any) -> None:
        """Makes each rank keep its own gradient for this variable."""
        self._horovod.register_local(var)


def synchronizers(optimizer: Any) -> list[Synchronizer]:
    """The optimizer's synchronizer, or those of the optimizers that it hands its gradients to."""
    if isinstance(optimizer, Distributed):
        return [optimizer._horovod]
    if hasattr(optimizer, "inner_optimizer"):
        return synchronizers(optimizer.inner_optimizer)
    parts = getattr(optimizer, "optimizers", None)  # A MultiOptimizer has these.
    if not isinstance(parts, Sequence):
        return []
    return [each for part in parts for each in synchronizers(part)]


class CallableList(list[Any]):
    """`optimizer.variables` used to be a method, and scripts use it both ways."""

    def __call__(self) -> list[Any]:
        return list(self)
