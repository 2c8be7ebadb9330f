"""Finds an elastic job's hosts among Ray's nodes."""

from __future__ import annotations

import logging
import operator
import random
import time
from collections import Counter
from typing import NamedTuple

from horovod.ray._job import Resources, live_nodes
from horovod.runner.elastic.discovery import HostDiscovery


def slots_by_address(resources: Resources) -> dict[str, int]:
    """Nodes that share an address are one machine, so their slots add up."""
    slots: Counter[str] = Counter()
    for node in live_nodes():
        wanted = {"CPU": resources.cpus, "GPU": resources.gpus}
        room = [node["Resources"].get(name, 0) // each for name, each in wanted.items() if each]
        if not room:
            raise ValueError("a worker that needs no CPU and no GPU gives no number of slots")
        slots[node["NodeManagerAddress"]] += int(min(room))
    return dict(+slots)


def addresses_by_name() -> dict[str, str]:
    names = ("NodeID", "NodeManagerHostname", "NodeManagerAddress")
    return {node[name]: node["NodeManagerAddress"] for node in live_nodes() for name in names}


def on_live_nodes(discovery: HostDiscovery) -> dict[str, int]:
    """What `discovery` finds, by address, less the hosts on which Ray cannot start anything."""
    found = discovery.find_available_hosts_and_slots()
    address = addresses_by_name()
    try:
        slots = {host: operator.index(count) for host, count in found.items()}
    except (AttributeError, TypeError):
        raise TypeError(
            f"{type(discovery).__name__} must find a dict of hosts and their slots, not {found!r}"
        ) from None
    return {address[host]: count for host, count in slots.items() if host in address and count > 0}


class Host(NamedTuple):
    address: str
    node: str  # The id of the one that runs the agent.
    slots: int


class HostNames:
    """The launcher avoids a host that it has lost, so a new node at its address is renamed."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # By node id.

    def assign(self, slots: dict[str, int]) -> dict[str, Host]:
        hosts: dict[str, Host] = {}
        left = dict(slots)
        for node in sorted(live_nodes(), key=lambda node: node["NodeID"] not in self._names):
            address, node_id = node["NodeManagerAddress"], node["NodeID"]
            if address not in left:
                continue
            if node_id not in self._names:
                taken = address in self._names.values()
                self._names[node_id] = f"node-{node_id[:12]}" if taken else address
            hosts[self._names[node_id]] = Host(address, node_id, left.pop(address))
        return hosts


class Churn:
    """Hides or restores one random host in each period."""

    def __init__(self, minimum: int, maximum: int, period: float, verbose: bool) -> None:
        if not 0 <= minimum <= maximum:
            raise ValueError(f"min_hosts ({minimum}) must be from 0 to max_hosts ({maximum})")
        self._minimum, self._maximum, self._period, self._verbose = (
            minimum,
            maximum,
            period,
            verbose,
        )
        self._hidden: set[str] = set()
        self._changed = time.monotonic()

    def apply(self, slots: dict[str, int]) -> dict[str, int]:
        self._hidden &= slots.keys()
        while len(slots) - len(self._hidden) > self._maximum:
            self._toggle(slots.keys() - self._hidden)
        while len(slots) - len(self._hidden) < self._minimum and self._hidden:
            self._toggle(self._hidden)
        if time.monotonic() - self._changed >= self._period:
            self._changed = time.monotonic()
            shown = slots.keys() - self._hidden
            may_go = shown if len(shown) > self._minimum else set()
            self._toggle(may_go | (self._hidden if len(shown) < self._maximum else set()))
        return {host: count for host, count in slots.items() if host not in self._hidden}

    def _toggle(self, candidates: set[str]) -> None:
        if not candidates:
            return
        # Not the shared generator, whose sequence the user's seed may have fixed.
        host = random.SystemRandom().choice(sorted(candidates))
        self._hidden ^= {host}
        if self._verbose:
            verb = "hides" if host in self._hidden else "restores"
            logging.getLogger(__name__).warning("TestDiscovery %s %s", verb, host)
