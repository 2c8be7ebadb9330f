"""The outcome of each check, on the terminal and in the summary."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from gpu_check.checks import Check
from gpu_check.logs import OUTPUT, Logs

PASSED, FAILED, TIMED_OUT, SKIPPED, NOT_RUN = "passed", "failed", "timed out", "skipped", "not run"


@dataclass
class Outcome:
    status: str = NOT_RUN
    reason: str = ""
    seconds: float = 0
    notes: list[str] = field(default_factory=list)
    missed_targets: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)


class Report:
    def __init__(self, checks: list[Check], logs: Logs, settings: dict[str, Any]) -> None:
        self.outcomes = {check.name: Outcome() for check in checks}
        self._logs, self._settings = logs, settings
        self._save()

    def say(self, text: str) -> None:
        print(text, flush=True)
        self._logs.write(OUTPUT, text)

    def close(self, check: Check, status: str, reason: str = "", seconds: float = 0) -> None:
        outcome = self.outcomes[check.name]
        outcome.status, outcome.reason, outcome.seconds = status, reason, round(seconds, 1)
        lines = [*outcome.notes, *(f"MISSED: {text}" for text in outcome.missed_targets)]
        word = status.upper() if status in (FAILED, TIMED_OUT) else status
        heading = f"{check.name}: {word}" + (f" ({seconds:.0f} s)" if seconds else "")
        self.say("\n  ".join([heading, *lines, *reason.splitlines()]))
        self._save()

    def conclude(self) -> int:
        """Prints the totals, and returns the exit status."""
        counts = Counter(outcome.status for outcome in self.outcomes.values())
        self.say("\n" + ", ".join(f"{count} {status}" for status, count in counts.items()))
        failed = [name for name, o in self.outcomes.items() if o.status in (FAILED, TIMED_OUT)]
        missed = [name for name, o in self.outcomes.items() if o.missed_targets]
        for heading, names in (("did not pass", failed), ("missed a target for speed", missed)):
            if names:
                self.say(f"{heading}: {', '.join(names)}")
        return 1 if failed else 3 if counts[NOT_RUN] else 0

    def _save(self) -> None:
        checks = {name: asdict(outcome) for name, outcome in self.outcomes.items()}
        self._logs.write_summary({**self._settings, "checks": checks})
