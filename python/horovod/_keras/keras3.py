"""Keras 3. Every way to train, on every back end, ends in the optimizer's apply()."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Callable

import keras
import numpy as np
from keras.src import api_export
from keras.src.backend import Variable
from keras.src.saving import object_registration
from keras.src.trainers.data_adapters import data_adapter_utils

from horovod._keras import backends
from horovod._keras.synchronizer import CallableList, Distributed, synchronizers
from horovod._keras.versions import Keras, inner, slots_by_position

_ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
if TYPE_CHECKING:
    _Optimizer = keras.optimizers.Optimizer
else:
    _Optimizer = object


class _Distributed(Distributed, _Optimizer):  # type: ignore[misc, valid-type]
    built: bool

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the plain optimizer. Keras would name a method of this class in it."""
        restore, *rest = super().__reduce__()
        if getattr(restore, "__self__", None) is type(self):
            restore = getattr(type(self).__bases__[1], restore.__name__)
        return restore, *rest

    def build(self, *args: Any, **kwargs: Any) -> None:
        super().build(*args, **kwargs)  # Its parameter has different names in different optimizers.
        self._horovod.build(self, self._trainable_variables)

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Any] | None = None) -> Any:
        synchronizer, apply = self._horovod, super().apply
        synchronizer.has_reached_apply = True
        if len(grads) == 0 or (trainable_variables is None and not self.built):
            return apply(grads, trainable_variables)  # Does nothing, or raises.
        variables = list(
            self._trainable_variables if trainable_variables is None else trainable_variables
        )
        synchronizer.count_step(grads, variables)
        if not synchronizer.accumulates:
            return apply(synchronizer.reduce(grads, variables), variables)
        if not self.built:
            with keras.name_scope(self.name):
                self.build(variables)
            self.built = True
        self._check_variables_are_known(variables)
        synchronizer.accumulate(self, grads, variables, lambda sums: apply(sums, variables))
        return None

    def apply_gradients(self, *args: Any, **kwargs: Any) -> Any:
        return self._through_apply(super().apply_gradients, args, kwargs)

    def stateless_apply(self, *args: Any, **kwargs: Any) -> Any:
        return self._through_apply(super().stateless_apply, args, kwargs)

    def _through_apply(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._horovod.has_reached_apply = False
        result = method(*args, **kwargs)
        if not self._horovod.has_reached_apply:
            raise TypeError(
                f"{method.__qualname__}() did not call self.apply(), so its gradients were not "
                "reduced; override apply() or update_step() instead"
            )
        return result

    @property
    def variables(self) -> list[Any]:
        variables: list[Any] = super().variables
        if self._horovod.is_saving:
            hidden = {id(each) for each in (self._horovod.passes, *self._horovod.sums.values())}
            variables = [each for each in variables if id(each) not in hidden]
        # JAX would take a subclass of list for one leaf, and no old script uses JAX.
        return CallableList(variables) if _ON_TENSORFLOW else variables

    def save_own_variables(self, store: Any) -> None:
        with _without_accumulation(self):
            super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        with _without_accumulation(self):
            super().load_own_variables(store)


@contextlib.contextmanager
def _without_accumulation(optimizer: Any) -> Iterator[None]:
    """A file holds only the variables of the plain optimizer, so that Keras can read it."""
    for synchronizer in synchronizers(optimizer):
        synchronizer.is_saving = True
    try:
        yield
    finally:
        for synchronizer in synchronizers(optimizer):
            synchronizer.is_saving = False


def _extend(kind: type, name: str, extension: Callable[..., Any]) -> None:
    """Replaces a method of Keras's by `extension`, for objects with a distributed optimizer."""
    original = getattr(kind, name)

    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, self, *args, **kwargs)
        return extension(self, call) if synchronizers(getattr(self, "optimizer", self)) else call()

    setattr(kind, name, method)


def _check_finite_on_all_ranks(optimizer: Any, check_finite: Callable[[], Any]) -> Any:
    """A rank that skipped a step alone would miss the collective within it."""
    finite = check_finite()
    for synchronizer in synchronizers(optimizer):
        finite = synchronizer.is_finite_on_all_ranks(keras.ops.cast(finite, "int32"))
    return finite


def _plain_variables(optimizer: Any, save_or_load: Callable[[], None]) -> None:
    with _without_accumulation(optimizer):
        save_or_load()


def _extend_keras() -> None:
    # compile() makes these decisions, and this wrapper, without asking the optimizer.
    scaler = keras.optimizers.LossScaleOptimizer
    _extend(scaler, "check_finite", _check_finite_on_all_ranks)
    _extend(scaler, "save_own_variables", _plain_variables)
    _extend(scaler, "load_own_variables", _plain_variables)
    if _ON_TENSORFLOW:  # "auto" means XLA if there is a GPU, and XLA cannot compile a collective.
        _extend(keras.Model, "_resolve_auto_jit_compile", lambda model, resolve: False)
    if keras.backend.backend() == "torch":
        from horovod._keras import torch_fit

        torch_fit.extend_keras()
    if keras.backend.backend() == "jax":
        from horovod._keras import jax_fit

        jax_fit.extend_keras()


class Version(Keras):
    def __init__(self, module: Any) -> None:
        self.module = module
        self.backend = backends.load(keras.backend.backend())
        native = (self.backend.math.Variable,) if _ON_TENSORFLOW else ()
        # In early releases, keras.Variable is a subclass of the class that layers use.
        self.variable_types = (Variable, *native)
        self.optimizer_types = (keras.optimizers.Optimizer,)
        _extend_keras()

    def mixin(self, base: type) -> type:
        return _Distributed

    def saved_names(self, base: type) -> tuple[dict[type, str], str | None]:
        if not base.__module__.startswith("keras."):
            names = object_registration.GLOBAL_CUSTOM_NAMES
            return names, names.get(base)
        # On PyTorch, an optimizer belongs to a private subclass of the public class.
        names = api_export.REGISTERED_OBJS_TO_NAMES
        public = getattr(keras.optimizers, base.__name__, base)
        return names, names.get(public if issubclass(base, public) else base)

    def build(self, optimizer: Any, variables: Sequence[Any]) -> None:
        if not optimizer.built:
            optimizer.build(list(variables))

    def is_built(self, optimizer: Any) -> bool:
        return bool(optimizer.built)

    def copy_state(self, optimizer: Any, copy: Any) -> None:
        for old, new in ((optimizer, copy), (inner(optimizer), inner(copy))):
            if old.built and old._trainable_variables:
                self.build(new, old._trainable_variables)
        with _without_accumulation(optimizer):
            state = list(optimizer.variables)
        if [each.shape for each in state] != [each.shape for each in copy.variables]:
            raise ValueError(
                f"{type(optimizer).__name__} has variables that its build() does not make, so its "
                "state cannot be kept; wrap it before its first step"
            )
        for old, new in zip(state, copy.variables):
            self.write([new], self.read([old]))

    def trained_variables(self, optimizer: Any) -> list[Any]:
        return list(optimizer._trainable_variables)

    def add_zeros(self, optimizer: Any, shape: Any, dtype: Any, name: str) -> Any:
        # On JAX a step can change only what is in `optimizer.variables`.
        return optimizer.add_variable(tuple(shape), dtype=dtype, name=name)

    def state(self, optimizer: Any, weights: Sequence[Any]) -> list[Any]:
        return list(optimizer.variables)

    def slots(self, optimizer: Any, variable: Any) -> list[Any]:
        return [
            slot
            for part in getattr(inner(optimizer), "optimizers", [inner(optimizer)])
            for slot in slots_by_position(part, part._trainable_variables_indices, variable)
        ]

    def tensor(self, value: Any) -> Any:
        return keras.ops.convert_to_tensor(value)

    def read(self, variables: Sequence[Any]) -> list[Any]:
        return [np.array(keras.ops.convert_to_numpy(variable)) for variable in variables]

    def write(self, variables: Sequence[Any], arrays: Sequence[Any]) -> None:
        for variable, array in zip(variables, arrays):
            variable.assign(np.array(array))  # JAX may adopt the memory that it is given.

    def skip_batches(self, fit: dict[str, Any], count: int) -> bool:
        epochs: Any = fit.get("epoch_iterator")
        if not hasattr(epochs, "_enumerate_iterator"):
            return False
        length = epochs.steps_per_execution
        # Recent releases give JAX all batches of an execution as one item.
        on_jax = keras.backend.backend() == "jax"
        items = 1 if on_jax and hasattr(data_adapter_utils, "PartialBatchList") else length

        def remaining_executions() -> Iterator[Any]:
            del epochs._enumerate_iterator
            for first, *rest in epochs._enumerate_iterator():
                if first + length > count:
                    yield first, *rest
                else:
                    list(itertools.islice(rest[-1], items))

        epochs._enumerate_iterator = remaining_executions
        return True

    def avoid_xla(self, model: Any) -> None:
        if _ON_TENSORFLOW:  # A file holds the value to which "auto" was resolved.
            model.jit_compile = False
