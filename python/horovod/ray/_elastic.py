"""Elastic jobs: the launcher decides which workers there are, and each gets an actor for life."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Callable

import ray

from horovod._cluster.tunnel import Channel, Message
from horovod.ray._callbacks import Callback, reports_to
from horovod.ray._discovery import Host, HostNames, addresses_by_name, on_live_nodes
from horovod.ray._job import (
    Executable,
    RayJob,
    Resources,
    describe_cluster,
    kill,
    leave_job,
    live_nodes,
    start_timeout,
)
from horovod.runner._options import elastic_flags
from horovod.runner.elastic.discovery import HostDiscovery

_POLL_SECONDS = 1
_log = logging.getLogger(__name__)


@dataclass
class Limits:
    minimum: int
    maximum: int | None
    reset_limit: int | None
    cooldown_range: Sequence[int] | None
    timeout: float

    def __post_init__(self) -> None:
        if self.maximum is not None and self.maximum < self.minimum:
            raise ValueError(f"at most {self.maximum} workers cannot be at least {self.minimum}")
        self.options()  # It checks the rest.

    def options(self) -> list[str]:
        return elastic_flags(
            self.minimum, self.maximum, self.reset_limit, self.cooldown_range, self.timeout
        )


@dataclass
class _ActorTask:
    """The one call that an elastic job makes on an actor."""

    work: Callable[[Any], Any]
    executable: Executable

    def __call__(self, _executable: object) -> tuple[bool, Any]:
        """True and the result, or False and the status that it has asked to exit with."""
        cls, args, kwargs = self.executable
        try:
            return True, self.work(cls(*(args or ()), **(kwargs or {})) if cls else None)
        except SystemExit as request:  # As when it is dismissed. Ray would report a crash.
            status = request.code or 0
            return False, status if isinstance(status, int) else str(status)
        finally:
            leave_job()


def visible_gpus(own: list[str], all_of_node: list[str], local_rank: int) -> str:
    """The node's GPUs, ordered so that `local_rank` indexes the one that Ray has reserved."""
    others = [gpu for gpu in all_of_node if gpu not in own]
    return ",".join(others[:local_rank] + own + others[local_rank:])


def _slots_of(hosts: dict[str, Host]) -> dict[str, int]:
    return {name: host.slots for name, host in hosts.items()}


class _Run:
    """One job, from its first worker to its results."""

    def __init__(self, workers: ElasticWorkers, task: _ActorTask, reports: Any) -> None:
        self._workers, self._task, self._reports = workers, ray.put(task), reports
        self._actors: dict[Channel, Any] = {}
        self._starting: dict[Channel, float] = {}  # Since when.
        self._results: list[Any] = []
        self._names = HostNames()
        self._hosts: dict[str, Host] = {}  # All that were ever offered.
        self._over = threading.Event()
        self._job = RayJob(self)

    def run(self, slots: dict[str, int]) -> list[Any]:
        workers, limits = self._workers, self._workers.limits
        try:
            self._hosts = self._names.assign(slots)
            slots = _slots_of(self._hosts)
            self._job.launch_proxies(workers.settings, slots, limits.minimum, limits.options())
            threading.Thread(target=self._discover, name="hvdrun-discovery", daemon=True).start()
            while not self._job.run_until(self._job.over, _POLL_SECONDS / 2):
                self._give_up_on_late_actors()
                if workers.stopping.is_set():
                    self._job.fail(RuntimeError("the job was stopped by shutdown()"))
            return [self._results[index] for index in self._job.results()]
        finally:
            self._over.set()
            try:
                self._job.close()
            finally:
                kill(self._actors.values())

    def agent_requested(self, host: str) -> None:
        self._job.start_agent(host, self._hosts[host].node)

    def connected(self, channel: Channel, hello: Message) -> None:
        variables = hello["variables"]
        address = variables["HOROVOD_HOSTNAME"] = self._hosts[variables["HOROVOD_HOSTNAME"]].address
        # Any node at that address will do, and the driver's placement group has no say.
        there = {"resources": {f"node:{address}": 0.001}, "scheduling_strategy": "DEFAULT"}
        actor = self._actors[channel] = self._workers.resources.actor(0, 1, **there)
        self._starting[channel] = time.monotonic()
        self._then(actor.get_gpu_ids.remote(), channel, self._begin, hello)

    def disconnected(self, channel: Channel, last_message: Message | None) -> None:
        self._starting.pop(channel, None)
        kill([self._actors.pop(channel)])

    def _then(self, call: Any, channel: Channel, step: Callable[..., None], *more: Any) -> None:
        def proceed(future: Future[Any]) -> None:
            if channel not in self._actors:
                return
            if future.exception() is not None:
                return channel.send(error=str(future.exception()))
            step(channel, future.result(), *more)

        call.future().add_done_callback(lambda future: self._job.post(proceed, future))

    def _begin(self, channel: Channel, gpus: list[Any], hello: Message) -> None:
        if self._starting.pop(channel, None) is None:
            return
        actor, variables = self._actors[channel], hello["variables"]
        if gpus:
            host, listed = variables["HOROVOD_HOSTNAME"], hello["gpus"]
            nodes = [node for node in live_nodes() if node["NodeManagerAddress"] == host]
            count = int(max((node["Resources"].get("GPU", 0) for node in nodes), default=0))
            variables["CUDA_VISIBLE_DEVICES"] = visible_gpus(
                [str(gpu) for gpu in gpus],
                listed.split(",") if listed else [str(gpu) for gpu in range(count)],
                int(variables["HOROVOD_LOCAL_RANK"]),
            )
        actor.update_env_vars.remote({**variables, **self._workers.variables})
        actor.set_queue.remote(self._reports)
        self._then(actor.execute.remote(self._task), channel, self._finish)

    def _finish(self, channel: Channel, outcome: tuple[bool, Any]) -> None:
        returned, value = outcome
        if not returned:
            return channel.send(status=value)
        # The launcher knows which rank this worker ends as, so its index travels by that way.
        channel.send(result=len(self._results))
        self._results.append(value)

    def _give_up_on_late_actors(self) -> None:
        seconds = start_timeout(self._workers.settings)
        for channel, since in list(self._starting.items()):
            if time.monotonic() - since > seconds:
                del self._starting[channel]
                channel.send(
                    error=f"Ray has not started an actor with {self._workers.resources} on this "
                    f"node in {seconds:g} s: {describe_cluster()}"
                )

    def _discover(self) -> None:
        last_error = None
        while not self._over.wait(_POLL_SECONDS) and ray.is_initialized():
            try:
                hosts = self._names.assign(on_live_nodes(self._workers.discovery))
                self._job.post(self._update_hosts, hosts)
                last_error = None
            except Exception as error:
                if last_error != repr(error):
                    _log.warning("host discovery failed, so the hosts stay", exc_info=True)
                last_error = repr(error)

    def _update_hosts(self, hosts: dict[str, Host]) -> None:
        self._hosts.update(hosts)
        self._job.set_hosts(_slots_of(hosts))


@dataclass(eq=False)
class ElasticWorkers:
    settings: Any
    resources: Resources
    limits: Limits
    discovery: HostDiscovery
    variables: dict[str, str] = field(default_factory=dict)
    stopping: threading.Event = field(default_factory=threading.Event)
    _executable: Executable | None = None

    def start(self, executable: Executable, variables: dict[str, str]) -> None:
        self.stopping.clear()
        self._await_slots()
        self._executable, self.variables = executable, variables

    def execute(
        self, work: Callable[[Any], Any], callbacks: Sequence[Callback] | None = None
    ) -> list[Any]:
        if self._executable is None:
            raise RuntimeError("the executor has not started; call start() first")
        task, slots = _ActorTask(work, self._executable), self._await_slots()
        with reports_to(callbacks) as reports:
            return _Run(self, task, reports).run(slots)

    def shutdown(self) -> None:
        """Actors live only during a call, which another thread may be making."""
        self._executable = None
        self.stopping.set()

    def _await_slots(self) -> dict[str, int]:
        began, told = time.monotonic(), False
        while sum((slots := on_live_nodes(self.discovery)).values()) < self.limits.minimum:
            waited = time.monotonic() - began
            if waited >= self.limits.timeout:
                raise TimeoutError(f"after {self.limits.timeout:g} s, {self._describe_capacity()}")
            if waited >= 10 and not told:
                _log.warning(
                    "waiting up to %g s: %s", self.limits.timeout, self._describe_capacity()
                )
                told = True
            if self.stopping.wait(_POLL_SECONDS):
                raise RuntimeError("the job was stopped by shutdown()")
        return slots

    def _describe_capacity(self) -> str:
        found, known = self.discovery.find_available_hosts_and_slots(), addresses_by_name()
        unknown = ", ".join(str(host) for host in found if host not in known)
        return (
            f"the job needs at least {self.limits.minimum} workers with {self.resources} each, but "
            f"the discovered slots are {found}"
            + (f" (no live node is called {unknown})" if unknown else "")
            + f", and {describe_cluster()}"
        )
