"""Runs the checks within the budget, and starts a new job for those that follow a failure."""

from __future__ import annotations

import importlib.util
import itertools
import re
import shlex
import signal
import time
from collections import Counter, deque

from gpu_check import budget, records
from gpu_check.checks import Check
from gpu_check.launch import CLEANUP_SECONDS, Launch, Machine
from gpu_check.logs import NCCL, OUTPUT, STACKS, Logs
from gpu_check.report import FAILED, NOT_RUN, PASSED, SKIPPED, TIMED_OUT, Report

_RANK = re.compile(r"\[(\d+)\]<std")
_NCCL_LINE = re.compile(r" NCCL (INFO|WARN|TRACE) ")
_THROUGH_HOST = re.compile(r"GPU operations like .* go through host memory.*")
# No job gets anywhere in less.
_MIN_SECONDS = 4


class Runner:
    def __init__(self, machine: Machine, report: Report, logs: Logs, end: float) -> None:
        self.machine, self.report, self.logs, self._end = machine, report, logs, end

    def share(self, waiting: list[Check], job_has_started: bool) -> float:
        seconds_left = self._end - CLEANUP_SECONDS - time.monotonic()
        return budget.share(seconds_left, budget.needs(waiting, job_has_started))

    def run_next_job(self, waiting: list[Check]) -> None:
        """Removes from `waiting` the checks that have got an outcome, which are at least one."""
        job = waiting[0].job
        if missing := [name for name in job.modules if importlib.util.find_spec(name) is None]:
            return self.report.close(waiting.pop(0), SKIPPED, f"{missing[0]} is not installed")
        if self.share(waiting, False) < _MIN_SECONDS:
            return self.report.close(waiting.pop(0), NOT_RUN, "the budget is spent")
        checks = list(itertools.takewhile(lambda check: check.job == job, waiting))
        try:
            launch = Launch(self.machine, checks)
        except OSError as error:
            return self.report.close(waiting.pop(0), FAILED, f"cannot start hvdrun: {error}")
        try:
            self.logs.write(OUTPUT, f"$ {shlex.join(launch.command)}")
            self.logs.write(NCCL, f"== {' '.join(check.name for check in checks)}")
            _Watch(self, launch, checks).follow(waiting)
        finally:
            launch.stop()


class _Watch:
    """Reads the output of one job, and gives each of its checks an outcome."""

    def __init__(self, runner: Runner, launch: Launch, checks: list[Check]) -> None:
        self._runner, self._launch, self._checks = runner, launch, checks
        self._job = checks[0].job
        self._done: Counter[str] = Counter()  # How many checks each rank has finished.
        # A new worker of an elastic job may have the number of another, so ranks are not counted.
        self._finishers: Counter[Check] = Counter()
        self._failures: dict[Check, str] = {}
        self._skips: dict[Check, str] = {}
        self._last_lines: deque[str] = deque(maxlen=20)

    def follow(self, waiting: list[Check]) -> None:
        for index, check in enumerate(self._checks):
            seconds, started = self._runner.share(waiting, index > 0), time.monotonic()
            if seconds < _MIN_SECONDS and index > 0:
                return
            del waiting[0]
            try:
                goes_on = self._await(index, started + seconds)
                status, reason = self._judge(index)
            except TimeoutError:
                goes_on, status, reason = False, TIMED_OUT, self._describe_hang(check, seconds)
            self._runner.report.close(check, status, reason, time.monotonic() - started)
            # The runtime warns once for each reason, so later checks need new processes.
            if not goes_on or status == FAILED:
                return

    def _is_finished(self, index: int) -> bool:
        return self._finishers[self._checks[index]] >= self._launch.ranks - self._job.loses_a_rank

    def _await(self, index: int, deadline: float) -> bool:
        """Says whether the job still runs. The last check also covers the exit of the ranks."""
        while index + 1 == len(self._checks) or not self._is_finished(index):
            line = self._launch.next_line(deadline)
            if line is None:
                return False
            self._take(line)
        return True

    def _take(self, line: str) -> None:
        if _NCCL_LINE.search(line):
            self._runner.logs.write(NCCL, line)
            if " NCCL WARN " not in line:
                return
        self._runner.logs.write(OUTPUT, line)
        prefix, record = _RANK.match(line), records.read(line)
        if record is None:
            self._last_lines.append(line)
        if prefix is None:
            return
        rank = prefix[1]
        check = self._checks[min(self._done[rank], len(self._checks) - 1)]
        if record is None:
            if (warning := _THROUGH_HOST.search(line)) and not self._job.may_use_host:
                self._failures.setdefault(check, warning[0])
        elif record["kind"] == "done":
            self._done[rank] += 1
            self._finishers[check] += 1
        elif record["kind"] == "failed":
            self._failures.setdefault(check, f"rank {rank}: {record['text']}")
        elif record["kind"] == "skipped":
            self._skips[check] = record["text"]
        else:
            outcome = self._runner.report.outcomes[check.name]
            texts = outcome.missed_targets if record["kind"] == "missed" else outcome.notes
            texts.append(record["text"])
            outcome.figures.update(record["figures"])

    def _judge(self, index: int) -> tuple[str, str]:
        check, status = self._checks[index], self._launch.status
        if check in self._failures:
            return FAILED, self._failures[check]
        expected = 128 + signal.SIGKILL if self._job.loses_a_rank else 0
        if status not in (None, expected) or not self._is_finished(index):
            return FAILED, "\n".join([f"hvdrun exited with {status}:", *self._last_lines])
        return (SKIPPED, self._skips[check]) if check in self._skips else (PASSED, "")

    def _describe_hang(self, check: Check, seconds: float) -> str:
        stacks = self._launch.stacks()
        self._runner.logs.write(STACKS, f"== {check.name}\n{stacks}")
        lines = [f"it had not ended after its share of {seconds:.0f} s", self._failures.get(check)]
        return "\n".join(filter(None, [*lines, *self._last_lines, *stacks.splitlines()[:40]]))
