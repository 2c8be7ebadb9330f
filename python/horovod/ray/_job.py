"""What static and elastic jobs share: a launcher whose agents Ray starts, and what a rank needs."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from horovod._cluster import tunnel
from horovod._cluster.acceptor import Listener
from horovod._cluster.job import Job
from horovod._cluster.proxy_worker import run_proxy
from horovod.ray.worker import BaseHorovodWorker
from horovod.runner._options import flags, interface_list


class Executable(NamedTuple):
    """The arguments of start_executable()."""

    cls: Callable[..., Any] | None = None
    args: Sequence[Any] | None = None
    kwargs: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Resources:
    """The resources of one worker."""

    cpus: float
    gpus: float

    @classmethod
    def checked(cls, cpus: float, use_gpu: bool, gpus: float | None, unit: str) -> Resources:
        if gpus and not use_gpu:
            raise ValueError(f"gpus_per_{unit} is set, so use_gpu must be True")
        if use_gpu and gpus is not None and gpus < 1:
            raise ValueError(f"gpus_per_{unit} must be at least 1, not {gpus}")
        if cpus < 0:
            raise ValueError(f"cpus_per_{unit} cannot be negative, as {cpus} is")
        return cls(cpus, (gpus or 1) if use_gpu else 0)

    def actor(self, rank: int, size: int, **options: Any) -> Any:
        worker = ray.remote(num_cpus=self.cpus, num_gpus=self.gpus)(BaseHorovodWorker)
        return worker.options(**options).remote(rank, size)

    def __str__(self) -> str:
        return amounts({"CPU": self.cpus, "GPU": self.gpus})


def amounts(resources: Mapping[str, float]) -> str:
    return f"{resources.get('CPU', 0):g} CPU and {resources.get('GPU', 0):g} GPU"


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def on_node(node: str) -> Any:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def describe_cluster() -> str:
    nodes = [f"{n['NodeManagerAddress']} has {amounts(n['Resources'])}" for n in live_nodes()]
    listed = ", ".join(nodes[:8]) + (", ..." if len(nodes) > 8 else "")
    return (
        f"the cluster has {amounts(ray.cluster_resources())} on {len(nodes)} nodes ({listed}), "
        f"of which {amounts(ray.available_resources())} are free"
    )


def leave_job(_executable: object = None) -> None:
    """In an actor, does what the end of an ordinary worker's process would."""
    basics = sys.modules.get("horovod.common._basics")
    if basics is not None:
        basics.shutdown()


def kill(actors: Iterable[Any]) -> None:
    for actor in actors:
        with contextlib.suppress(Exception):  # It went with its node, or with ray.shutdown().
            if ray.is_initialized():  # Or ray.kill() would start Ray again.
                ray.kill(actor)


def _serve_host(endpoint: tunnel.Endpoint, host: str) -> None:
    tunnel.run_agent(endpoint, host, sys.executable, os.environ)


class RayJob(Job):
    """Each agent is a Ray task that takes no CPU. Each of its workers is an actor's proxy."""

    def __init__(self, listener: Listener) -> None:
        super().__init__(ray.util.get_node_ip_address(), listener)
        self._agents: dict[str, Any] = {}

    def launch_proxies(
        self, settings: Any, slots: Mapping[str, int], size: int, limits: list[str] | None = None
    ) -> None:
        """`limits` are the options of an elastic job."""
        values = {
            "--start-timeout": start_timeout(settings),
            "--network-interfaces": interface_list(settings.nics),
        }
        options = flags(values) + ["--verbose"] * ((settings.verbose or 0) >= 2) + (limits or [])
        self.launch((run_proxy, (self.acceptor.endpoint,), {}), slots, size, options, bool(limits))

    def start_agent(self, host: str, node: str) -> None:
        serve = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=on_node(node))(
            _serve_host
        )
        task = self._agents[host] = serve.remote(self.acceptor.endpoint, host)

        def ended(error: BaseException | None) -> None:
            if error is not None and self._agents[host] is task:
                self.acceptor.refuse(host, str(getattr(error, "cause", error)))

        task.future().add_done_callback(lambda future: self.post(ended, future.exception()))

    def close(self) -> None:
        super().close()
        for task in self._agents.values():  # One may not have started yet.
            with contextlib.suppress(Exception):
                if ray.is_initialized():
                    ray.cancel(task)


def start_timeout(settings: Any) -> float:
    """Seconds for Ray to find room for a process and to start it."""
    return float(max(settings.timeout_s, settings.placement_group_timeout_s))
