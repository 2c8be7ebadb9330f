"""What differs between Keras 2 and Keras 3."""

from __future__ import annotations

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from horovod._keras.backends import Backend


class Keras(ABC):
    """One installed Keras. A process can hold two: `keras`, and `tf_keras` for Keras 2."""

    module: Any
    backend: Backend
    variable_types: tuple[type, ...]
    optimizer_types: tuple[type, ...]

    def __deepcopy__(self, memo: Any) -> Keras:
        return self

    @abstractmethod
    def mixin(self, base: type) -> type:
        """The subclass of `Distributed` that goes before this optimizer class."""

    @abstractmethod
    def saved_names(self, base: type) -> tuple[dict[type, str], str | None]:
        """The table in which saving looks up a class's name, and what it should find for `base`."""

    @abstractmethod
    def build(self, optimizer: Any, variables: Sequence[Any]) -> None:
        """Makes the variables that the optimizer would make in its first step."""

    @abstractmethod
    def is_built(self, optimizer: Any) -> bool: ...

    @abstractmethod
    def copy_state(self, optimizer: Any, copy: Any) -> None:
        """Gives a plain optimizer, made from the config of another, the state of that one."""

    @abstractmethod
    def trained_variables(self, optimizer: Any) -> list[Any]:
        """The variables that the optimizer was built for, if accumulation must know in advance."""

    @abstractmethod
    def add_zeros(self, optimizer: Any, shape: Any, dtype: Any, name: str) -> Any:
        """Makes a variable that a step of the optimizer can change."""

    @abstractmethod
    def state(self, optimizer: Any, weights: Sequence[Any]) -> list[Any]:
        """All variables of an optimizer for `weights`, in an order that all ranks share."""

    @abstractmethod
    def slots(self, optimizer: Any, variable: Any) -> list[Any]:
        """The optimizer's variables that belong to this one of the model."""

    @abstractmethod
    def tensor(self, value: Any) -> Any: ...

    @abstractmethod
    def read(self, variables: Sequence[Any]) -> list[Any]:
        """Copies the values into NumPy arrays."""

    @abstractmethod
    def write(self, variables: Sequence[Any], arrays: Sequence[Any]) -> None: ...

    @abstractmethod
    def skip_batches(self, fit: dict[str, Any], count: int) -> bool:
        """Makes the epoch that is beginning drop its first batches, in whole executions.

        `fit` has the local variables of fit(). False if that is a loop which cannot skip.
        """

    def schedule(self, optimizer: Any) -> Any:
        """The schedule or function that gives the learning rate, or None if that is a number."""
        rate = getattr(optimizer, "_learning_rate", None)
        return rate if callable(rate) else None

    def replace_schedule(self, optimizer: Any, schedule: Any) -> None:
        """Replaces an existing schedule and changes nothing else, so it can be undone."""
        vars(optimizer)["_learning_rate"] = schedule

    def adopt_schedule(self, optimizer: Any, schedule: Any) -> None:
        """Replaces the schedule for good, as if the optimizer had been made with this one."""
        self.replace_schedule(optimizer, schedule)

    def avoid_xla(self, model: Any) -> None:  # noqa: B027
        """Undoes a choice of XLA, made for a plain optimizer, if it cannot compile collectives."""


def inner(optimizer: Any) -> Any:
    """The optimizer within a LossScaleOptimizer, or any other optimizer itself."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def slots_by_position(optimizer: Any, positions: dict[Any, int], variable: Any) -> list[Any]:
    """Optimizers keep each kind of slot in a list with one entry for each variable they train."""
    position = positions.get(optimizer._var_key(variable))
    if position is None:
        return []
    own = {id(each) for each in optimizer.variables}
    return [
        value[position]
        for name, value in vars(optimizer).items()
        if name != "_variables" and isinstance(value, list) and len(value) == len(positions)
        if id(value[position]) in own
    ]


def keras_of(kind: type) -> Keras | None:
    """The Keras from which a class derives."""
    for base in kind.__mro__:
        package = base.__module__.partition(".")[0]
        if package in ("keras", "tf_keras"):
            return load(package)
    return None


@functools.cache
def load(package: str) -> Keras:
    module = importlib.import_module(package)
    major = 3 if hasattr(module, "StatelessScope") else 2
    keras: Keras = importlib.import_module(f"horovod._keras.keras{major}").Version(module)
    return keras
