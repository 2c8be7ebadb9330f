"""After a join(), gives the ranks that joined early what changed in the steps that they missed."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

import horovod.numpy as hvd
from horovod._variables import registry
from horovod.common import _job
from horovod.common.exceptions import HorovodMismatchError


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Leaves out keys with several values, which could not be matched between ranks."""
    listed = list({(key, id(value)): (key, value) for key, value in pairs}.values())
    uses = Counter(key for key, _ in listed)
    return {key: value for key, value in listed if uses[key] == 1}


def missed_groups() -> list[tuple[registry.VariableGroup, int]]:
    """Collective: the groups in which a rank has missed steps, each with a rank that has not."""
    own = sorted((each.label, each.steps) for each in registry.all_groups() if each.steps)
    try:
        is_even = all(theirs == own for theirs in hvd.allgather_object(own, "join.counts"))
        return [] if is_even else _find_missed_groups()
    finally:
        registry.restart_counts()


def _find_missed_groups() -> list[tuple[registry.VariableGroup, int]]:
    gc.collect()  # Models that the script has dropped must be gone on all ranks alike.
    own: dict[tuple[str, int], registry.VariableGroup] = {}
    uses: Counter[str] = Counter()
    for each in reversed(registry.all_groups()):
        own[each.label, uses[each.label]] = each
        uses[each.label] += 1
    counts = hvd.allgather_object({key: each.steps for key, each in own.items()}, "join.steps")
    found = []
    for key in sorted(set().union(*counts)):
        steps = [theirs.get(key, 0) for theirs in counts]
        if min(steps) == max(steps):
            continue
        if unknown_to := [rank for rank, theirs in enumerate(counts) if key not in theirs]:
            raise HorovodMismatchError(
                f"rank {unknown_to[0]} joined before its first step, so join() cannot find its "
                "variables, which are now out of date; give every rank at least one batch"
            )
        found.append((own[key], steps.index(max(steps))))
    return found


def catch_up() -> None:
    """Collective: copies each group with missed steps from a rank that has missed none."""
    for each, root in missed_groups():
        own = {f"trained.{i}": v for i, v in enumerate(each.variables) if not registry.is_exempt(v)}
        own.update(each.dependent_state())
        for key in sorted(set(own).intersection(*hvd.allgather_object(list(own), "join.keys"))):
            value = hvd.broadcast(np.array(own[key].numpy()), root, f"join.{key}")
            if hvd.rank() != root:
                own[key].assign(value)


_job.after_join.append(catch_up)
