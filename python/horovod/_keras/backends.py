"""What an optimizer needs from the framework that Keras computes with."""

from __future__ import annotations

import contextlib
import importlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Callable, Protocol

from horovod._keras.options import Options
from horovod._variables import registry
from horovod.common._operation import Max, Min, set_size


class Reducer(Protocol):
    def register_local(self, variable: Any) -> None: ...

    def reduce(
        self, gradients: Sequence[Any], variables: Sequence[Any], *, may_be_summed: bool = False
    ) -> list[Any]: ...


class Backend(ABC):
    # The framework's Horovod module, and its module with `where` and `maximum`.
    hvd: Any
    math: Any
    group_type: type[registry.VariableGroup]

    def reducer(self, options: Options) -> Reducer:
        return DenseReducer(self, options)

    @abstractmethod
    def allreduce(self, tensors: list[Any], **options: Any) -> list[Any]:
        """One collective for all the tensors. It can be traced."""

    def allreduce_gradients(
        self, gradients: list[Any], variables: list[Any], **options: Any
    ) -> list[Any]:
        """Like allreduce(), for a list that may hold None."""
        return self.allreduce(gradients, **options)

    @abstractmethod
    def cond(
        self, condition: Any, then: Callable[[], Any], other: Callable[[], Any], changing: list[Any]
    ) -> Any:
        """Runs one of two functions, which may assign to the variables in `changing`."""

    def variable_group(self, variables: Sequence[Any]) -> registry.VariableGroup:
        """The group that counts the steps of these variables, and compares them between ranks."""
        return self.group_type.of(list(map(self.unwrap, variables)))

    @abstractmethod
    def count_step(self, variables: Sequence[Any]) -> list[Any]:
        """Collective, and it can be traced. Returns the operations that a v1 graph has to run."""

    def stepped_variables(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """The variables that count as trained by this step. All ranks find the same."""
        return list(variables)

    def unwrap(self, variable: Any) -> Any:
        """The object by which horovod._variables knows this variable."""
        return variable

    def mark_broadcast(self, variables: Sequence[Any]) -> None:
        registry.mark_broadcast(map(self.unwrap, variables))

    def is_local(self, variable: Any) -> bool:
        return registry.is_local(self.unwrap(variable))

    @abstractmethod
    def dense(self, gradient: Any, sparse_as_dense: bool) -> Any:
        """The gradient in a form that can be added to a variable."""

    def identify(self, variable: Any) -> Any:
        """A key that is the same for every object that stands for this variable."""
        return id(variable)

    def builds_v1_graph(self) -> bool:
        return False

    def after(self, operations: list[Any]) -> Any:
        """A context whose operations a v1 graph runs after these."""
        if self.builds_v1_graph():
            return self.math.control_dependencies(operations)
        return contextlib.nullcontext()

    def clear_traces(self, model: Any) -> None:
        """Makes fit() trace its step again."""
        model.train_function = None

    def update_fit_state(self, model: Any) -> None:  # noqa: B027
        """Makes a running fit() keep the values that a callback has assigned to the variables."""

    def drain(self) -> None:  # noqa: B027
        """Waits for the steps that were dispatched, and raises if a collective in them failed."""


class DenseReducer:
    """Reduces all of a step's gradients in one collective, so `groups` has nothing to decide."""

    def __init__(self, backend: Backend, options: Options) -> None:
        self._backend = backend
        self._options = options
        self._local: dict[int, Any] = {}

    def register_local(self, variable: Any) -> None:
        self._local[id(variable)] = variable
        registry.mark_local(variable)

    def reduce(
        self, gradients: Sequence[Any], variables: Sequence[Any], *, may_be_summed: bool = False
    ) -> list[Any]:
        options, results = self._options, list(gradients)
        if not options.communicates():
            return results
        shared = []
        for index, variable in enumerate(variables):
            if id(variable) not in self._local:
                shared.append(index)
            elif options.scale_local_gradients and results[index] is not None:
                results[index] = results[index] / set_size(options.process_set)
        if not shared:
            return results
        own, weights = [results[i] for i in shared], [variables[i] for i in shared]
        reduced = self._reduce_shared(own, weights)
        if may_be_summed:
            reduced = self._unless_equal(own, reduced, weights)
        for index, gradient in zip(shared, reduced):
            results[index] = gradient
        return results

    def _unless_equal(self, own: list[Any], sums: list[Any], variables: list[Any]) -> list[Any]:
        """Collective: the sums, or the rank's own gradients if all ranks have the same."""
        backend, math = self._backend, self._backend.math
        where = {"name": f"{self._options.name}.equal", "process_set": self._options.process_set}
        own = [
            total
            if total is None
            else math.zeros_like(total)
            if each is None
            else backend.dense(each, True)
            for each, total in zip(own, sums)
        ]
        largest = backend.allreduce_gradients(own, variables, op=Max, **where)
        equal = [(each == most).all() for each, most in zip(own, largest) if each is not None]
        if not equal:
            return sums
        [is_equal] = backend.allreduce([math.where(math.stack(equal).all(), 1, 0)], op=Min, **where)
        return [
            total if total is None else math.where(is_equal > 0, each, total)
            for each, total in zip(own, sums)
        ]

    def _reduce_shared(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        options, factor = self._options, self._options.gradient_predivide_factor
        return self._backend.allreduce_gradients(
            gradients,
            variables,
            name=f"{options.name}.gradients",
            compression=options.compression,
            op=options.op,
            prescale_factor=1 / factor,
            postscale_factor=factor,
            process_set=options.process_set,
        )


def load(name: str) -> Backend:
    if name not in ("tensorflow", "torch", "jax"):
        raise ImportError(
            f"Keras cannot train on its {name!r} back end; set KERAS_BACKEND to tensorflow, torch "
            "or jax"
        )
    backend: Backend = importlib.import_module(f"horovod._keras.on_{name}").backend
    return backend
