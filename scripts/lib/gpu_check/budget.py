"""Divides the time that is left among the checks that are left."""

from __future__ import annotations

from collections.abc import Sequence

from gpu_check.checks import Check

# A job takes up to this long to import its framework and to connect its ranks.
_START_SECONDS = 15


def needs(checks: Sequence[Check], job_has_started: bool) -> list[float]:
    """The estimate of each, with the start of its job if it is the first in that job."""
    before = [checks[0].job if job_has_started else None, *(check.job for check in checks)]
    starts = [check.job != job for check, job in zip(checks, before)]
    return [check.seconds + _START_SECONDS * start for check, start in zip(checks, starts)]


def share(seconds_left: float, estimates: Sequence[float]) -> float:
    """How long the first of these may take. What it does not use goes to the others.

    A small budget is better spent on finishing the first checks than on starting them all, so the
    first may exceed its proportion. It still leaves half of the time to the others.
    """
    proportion = seconds_left * estimates[0] / sum(estimates)
    return max(proportion, min(estimates[0], seconds_left / 2))
