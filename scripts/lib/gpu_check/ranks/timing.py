"""Times several ways to do one thing, in turns."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Callable

from gpu_check.ranks.context import WARM_UP_STEPS, Context

_MIN_ROUNDS, _MAX_ROUNDS, _ENOUGH_SECONDS = 3, 25, 1.5


@dataclass(frozen=True)
class Times:
    """The medians over the rounds, in milliseconds for one call."""

    host: float  # Until the call has returned.
    total: float  # Until the device has finished too.


def time_in_turns(
    context: Context,
    actions: Mapping[str, Callable[[], object]],
    calls: int,
    wait_for_device: Callable[[], object],
    on_any_rank: Callable[[bool], bool],
) -> dict[str, Times]:
    """`on_any_rank` is a collective, which also starts each turn on all ranks together.

    The turns never overlap on the device, as two users of NCCL must not.
    """

    def turn(action: Callable[[], object], count: int) -> Times:
        on_any_rank(False)
        started = time.perf_counter()
        for _ in range(count):
            action()
        returned = time.perf_counter()
        wait_for_device()
        finished = time.perf_counter()
        return Times((returned - started) / count * 1e3, (finished - started) / count * 1e3)

    wait_for_device()
    for action in actions.values():
        turn(action, WARM_UP_STEPS)
    samples: dict[str, list[Times]] = {name: [] for name in actions}
    enough = time.monotonic() + (0 if context.small else _ENOUGH_SECONDS)
    for rounds in range(1, _MAX_ROUNDS + 1):
        for name, action in actions.items():
            samples[name].append(turn(action, 1 if context.small else calls))
        if on_any_rank(rounds >= _MIN_ROUNDS and time.monotonic() > enough):
            break
    return {
        name: Times(statistics.median(t.host for t in all), statistics.median(t.total for t in all))
        for name, all in samples.items()
    }


def describe(times: Mapping[str, Times]) -> str:
    return ", ".join(f"{name} {t.total:.3f} ms (host {t.host:.3f})" for name, t in times.items())


def figures(times: Mapping[str, Times]) -> dict[str, dict[str, float]]:
    return {name: {"host_ms": t.host, "total_ms": t.total} for name, t in times.items()}
