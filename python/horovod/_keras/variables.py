"""Finds the variables that ranks share, and broadcasts them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import horovod.numpy as hvd
from horovod._keras.synchronizer import synchronizers
from horovod._keras.versions import Keras
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.process_sets import ProcessSet, global_process_set

# Variables pass through host memory, which need not hold all of them.
_VARIABLES_AT_ONCE = 32


def assignable(weights: Iterable[Any]) -> list[Any]:
    """Leaves out the lookup tables that Keras 2 lists among a model's weights."""
    return [each for each in weights if hasattr(each, "assign")]


def shared_variables(
    keras: Keras, weights: Iterable[Any], optimizer: Any, local: Iterable[Any]
) -> list[Any]:
    """A model's weights and the optimizer's state, but for what belongs to one rank.

    That is the local variables with their slots, partial sums of gradients, and random seeds.
    """
    weights = assignable(weights)
    variables, private = list(weights), list(local)
    if isinstance(optimizer, keras.optimizer_types):
        variables += keras.state(optimizer, weights)
        private += [each for part in synchronizers(optimizer) for each in part.local_variables()]
        private += [slot for variable in private for slot in keras.slots(optimizer, variable)]
        private += partial_sums(optimizer)
    excluded = set(map(keras.backend.identify, private))
    return [each for each in variables if keras.backend.identify(each) not in excluded]


def partial_sums(optimizer: Any) -> list[Any]:
    return [each for part in synchronizers(optimizer) for each in part.sums.values()]


def broadcast(
    keras: Keras,
    variables: Sequence[Any],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    keras.backend.drain()
    counts = hvd.allgather([len(variables)], "variables.count", process_set)
    if counts.min() != counts.max():
        ranks = process_set.ranks or []
        raise HorovodMismatchError(
            f"cannot broadcast variables: rank {ranks[counts.argmin()]} has {counts.min()} and "
            f"rank {ranks[counts.argmax()]} has {counts.max()}. All ranks must have built the same "
            "model and optimizer"
        )
    if process_set is global_process_set:
        keras.backend.mark_broadcast(variables)
    for start in range(0, len(variables), _VARIABLES_AT_ONCE):
        batch = variables[start : start + _VARIABLES_AT_ONCE]
        arrays = keras.read(batch)
        for index, (variable, array) in enumerate(zip(batch, arrays), start):
            # By position: Keras numbers its default names by the layers that a process has made.
            try:
                hvd.broadcast_(array, root_rank, f"variables.{index}", process_set)
            except HorovodMismatchError as error:
                name = getattr(variable, "path", variable.name)
                raise HorovodMismatchError(f"cannot broadcast {name}: {error}") from None
        if hvd.rank() != root_rank:
            keras.write(batch, arrays)
