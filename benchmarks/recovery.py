"""Kills workers under hvdrun, torchrun, ft_launcher and torchft, and prints what that costs.

A recovery lasts from SIGKILL until every rank has finished a step. Where the survivors go on first,
the new worker has a row of its own, and the rest of the survivors' sleep counts toward their time.
"""

from __future__ import annotations

import argparse
import contextlib
import random
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, TypeVar

from recovery_job import Job, JobError, WholeStep, end_of, running
from recovery_launchers import (
    ELASTIC,
    FT_LAUNCHER,
    HVDRUN,
    HVDRUN_COLD,
    TORCHFT,
    TORCHRUN,
    Launcher,
)
from tables import figure, print_table

HERE = Path(__file__).resolve().parent
Result = TypeVar("Result")


@dataclass(frozen=True)
class Entry:
    launcher: Launcher
    script: str  # With the arguments that follow the common two.
    note: str = ""
    survivors_go_on: bool = False

    @property
    def title(self) -> str:
        return f"{self.launcher.title}, {self.note}" if self.note else self.launcher.title


RESTARTING = [HVDRUN, HVDRUN_COLD, TORCHRUN, FT_LAUNCHER]
CASES = {
    "ddp": [
        *(Entry(launcher, "recovery_ddp.py") for launcher in RESTARTING),
        Entry(TORCHFT, "recovery_torchft.py", "script rewritten", survivors_go_on=True),
        Entry(ELASTIC, "recovery_elastic.py", "script for Horovod", survivors_go_on=True),
    ],
    "fsdp": [Entry(launcher, "recovery_fsdp.py files") for launcher in RESTARTING],
    "rate": [
        Entry(HVDRUN, "recovery_fsdp.py snapshots", "on snapshots"),
        *(Entry(each, "recovery_fsdp.py files") for each in (HVDRUN, TORCHRUN, FT_LAUNCHER)),
    ],
}


@contextlib.contextmanager
def training(entry: Entry, options: argparse.Namespace, pause: float) -> Iterator[Job]:
    """The job, once all its ranks have finished a step."""
    script, *arguments = entry.script.split()

    def commands(folder: Path) -> list[list[str]]:
        words = [str(HERE / script), str(folder), str(pause), *arguments]
        return entry.launcher.commands(options.ranks, words)

    with running(commands) as job:
        job.first_step(lambda step: len(step) == options.ranks)
        yield job


def step_after(job: Job, last: WholeStep, size: int = 1) -> WholeStep:
    """The first step of a later generation that has at least `size` ranks."""
    step = job.first_step(
        lambda each: each[0].generation > last[0].generation and len(each) >= size
    )
    if step[0].number < last[0].number:
        raise job.error(f"it went back from step {last[0].number} to step {step[0].number}")
    return step


def sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.monotonic()))


def time_recoveries(entry: Entry, options: argparse.Namespace) -> list[tuple[float, float]]:
    """The seconds from each kill to the next step, and to the next step of the whole job."""
    times, choice = [], random.Random(options.seed)
    with training(entry, options, options.pause) as job:
        for _ in range(options.kills):
            time.sleep(options.interval + choice.uniform(0, 0.2))
            killed, last = job.kill_a_worker(choice)
            first, whole = (end_of(step_after(job, last, size)) for size in (1, options.ranks))
            times.append((first - killed, whole - killed))
            print(f"  {first - killed:.3f} s", file=sys.stderr)
    return times


@dataclass
class Rates:
    undisturbed: float
    disturbed: float
    last_step: WholeStep


def rate_between(job: Job, begin: float, end: float) -> float:
    sleep_until(end)
    return (job.last_step(end)[0].number - job.last_step(begin)[0].number) / (end - begin)


def measure_rates(entry: Entry, options: argparse.Namespace) -> Rates:
    choice = random.Random(options.seed)
    with training(entry, options, options.pause) as job:
        settled = time.monotonic() + options.interval
        undisturbed = rate_between(job, settled, settled + options.period)
        begin = due = time.monotonic()
        for _ in range(options.kills):
            sleep_until(due)
            killed, last = job.kill_a_worker(choice)
            # A recovery that outlasts the period puts the next kill off.
            due = max(killed + options.period, end_of(step_after(job, last)))
        return Rates(undisturbed, rate_between(job, begin, due), job.last_step())


def measure_all(
    case: str, measure: Callable[[Entry, argparse.Namespace], Result], options: argparse.Namespace
) -> dict[Entry, Result | str]:
    """A peer that fails has the reason in place of its result. A failure of hvdrun's is fatal."""
    results: dict[Entry, Result | str] = {}
    for entry in CASES[case]:
        if entry.launcher.name not in options.launchers:
            continue
        print(f"{case}: {entry.title}", file=sys.stderr)
        try:
            results[entry] = measure(entry, options)
        except JobError as error:
            if entry.launcher.name.startswith("hvdrun"):
                sys.exit(f"{entry.title} failed: {error}")
            print(f"{entry.title} failed: {error}", file=sys.stderr)
            results[entry] = f"failed: {str(error).splitlines()[0]}"
    return results


def print_recoveries(case: str, script: str, options: argparse.Namespace) -> None:
    times: dict[str, list[float] | str] = {}
    for entry, result in measure_all(case, time_recoveries, options).items():
        if isinstance(result, str):
            times[entry.title] = result
        elif entry.survivors_go_on:
            times[f"{entry.title}: the survivors"] = [first for first, _ in result]
            times[f"{entry.title}: the new worker"] = [whole for _, whole in result]
        else:
            times[entry.title] = [whole for _, whole in result]
    baseline = times.get(TORCHRUN.title)

    def cells(taken: list[float] | str) -> list[str]:
        if isinstance(taken, str):
            return [taken, "", "", ""]
        spread = [f"{1000 * of(taken):,.0f} ms" for of in (statistics.median, min, max)]
        if not isinstance(baseline, list):
            return [*spread, ""]
        return [*spread, figure(statistics.median(taken) / statistics.median(baseline), 2)]

    heading = f"{script}: SIGKILL of one of {options.ranks} ranks to the next step"
    if times:
        print_table(
            [heading, "Median", "Fastest", "Slowest", "Over torchrun's"],
            [[title, *cells(taken)] for title, taken in times.items()],
        )


def have_undisturbed_weights(steps: list[WholeStep], options: argparse.Namespace) -> list[bool]:
    """Compares each with the same step of a job that is never killed and never saves."""

    def is_as_in(job: Job, step: WholeStep) -> bool:
        expected = job.first_step(lambda each: each[0].number == step[0].number)
        return [each.checksum for each in step] == [each.checksum for each in expected]

    with training(Entry(HVDRUN, "recovery_fsdp.py nowhere"), options, pause=0) as job:
        return [is_as_in(job, step) for step in steps]


def print_rates(options: argparse.Namespace) -> None:
    results = measure_all("rate", measure_rates, options)
    if not results:
        return
    finished = {entry: rates for entry, rates in results.items() if isinstance(rates, Rates)}
    steps = [rates.last_step for rates in finished.values()]
    same = dict(zip(finished, have_undisturbed_weights(steps, options)))
    for entry in finished:
        if entry.launcher.name.startswith("hvdrun") and not same[entry]:
            sys.exit(f"{entry.title} ended with other weights than an undisturbed job")

    def cells(entry: Entry, rates: Rates | str) -> list[str]:
        if isinstance(rates, str):
            return [rates, "", "", ""]
        share = f"{rates.disturbed / rates.undisturbed:.0%}"
        weights = "yes" if same[entry] else "no"
        return [f"{rates.undisturbed:.1f}", f"{rates.disturbed:.1f}", share, weights]

    heading = f"FSDP2: one of {options.ranks} ranks killed every {options.period:g} s"
    print_table(
        [heading, "Steps/s undisturbed", "With kills", "Share kept", "Same weights"],
        [[entry.title, *cells(entry, rates)] for entry, rates in results.items()],
    )


def parse_options() -> argparse.Namespace:
    launchers = list({entry.launcher.name: None for case in CASES.values() for entry in case})
    parser = argparse.ArgumentParser(
        prog="scripts/bench recovery --",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="a table each")
    add("--launchers", nargs="+", choices=launchers, default=launchers, help="whose rows")
    add("--ranks", type=int, default=2, help="in each job")
    add("--kills", type=int, default=3, help="in each job")
    add("--interval", type=float, default=4, help="seconds of training before a timed kill")
    add("--period", type=float, default=10, help="seconds between the kills of the case 'rate'")
    add("--pause", type=float, default=0.05, help="seconds for which the cores idle in each step")
    add("--seed", type=int, default=0, help="for the choice of workers")
    options = parser.parse_args()
    if options.ranks < 2 or options.kills < 1:
        parser.error("a recovery needs at least two ranks and one kill")
    if min(options.interval, options.pause) < 0 or options.period < options.pause + 1:
        parser.error("no time may be negative, and --period must exceed --pause by a second")
    return options


def main() -> None:
    options = parse_options()
    for case, script in {"ddp": "DDP", "fsdp": "FSDP2"}.items():
        if case in options.cases:
            print_recoveries(case, script, options)
    if "rate" in options.cases:
        print_rates(options)


if __name__ == "__main__":
    main()
