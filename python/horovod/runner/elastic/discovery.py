"""Sources of an elastic job's hosts, for the `discovery` of horovod.ray's settings."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Mapping

__all__ = ["FixedHosts", "HostDiscovery", "HostDiscoveryScript"]

_LINE = re.compile(r"(?:\[(?P<ipv6>[^\]\s]+)\]|(?P<name>[^\s:]+))(?::(?P<slots>[0-9]+))?")


class HostDiscovery:
    """A subclass is asked once a second, on a thread of its own.

    A host is a Ray node's address, host name or id, and any other is left out. If the method raises
    while a job runs, the last answer stands.
    """

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """Every host that the job may use now, with the most workers that it may have."""
        raise NotImplementedError(f"{type(self).__name__} needs find_available_hosts_and_slots()")


class FixedHosts(HostDiscovery):
    """Hosts that change only through set()."""

    def __init__(self, host_slots: Mapping[str, int]) -> None:
        self.set(host_slots)

    def set(self, host_slots: Mapping[str, int]) -> None:
        self._host_slots = host_slots

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        return dict(self._host_slots)


class HostDiscoveryScript(HostDiscovery):
    """A shell command that prints `host:slots` lines. A bare host gets `slots`."""

    def __init__(self, discovery_script: str, slots: int | None) -> None:
        self._script, self._slots = discovery_script, slots

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        run = subprocess.run(
            ["/bin/sh", "-c", "--", self._script],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if run.returncode != 0:
            raise RuntimeError(
                f"the discovery script {self._script!r} ended with status {run.returncode}: "
                f"{run.stderr.strip()[-2000:]}"
            )
        lines = run.stdout.lstrip("\ufeff").splitlines()
        return dict(self._parse(line.strip()) for line in lines if line.strip())

    def _parse(self, line: str) -> tuple[str, int]:
        printed = f"the discovery script {self._script!r} printed {line!r}"
        match = _LINE.fullmatch(line)
        if match is None:
            raise ValueError(f"{printed}, which is not HOST or HOST:SLOTS")
        slots = int(match["slots"]) if match["slots"] else self._slots
        if slots is None:
            raise ValueError(f"{printed} without a number of slots, and `slots` is None")
        return match["ipv6"] or match["name"], slots
