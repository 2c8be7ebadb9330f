"""Reserves room for a static job, and creates its actors there."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from horovod.ray._job import Resources, amounts, describe_cluster, kill


@dataclass
class Shape:
    bundles: int
    per_bundle: int
    one_host_each: bool
    resources: Resources
    use_current_group: bool

    @property
    def size(self) -> int:
        return self.bundles * self.per_bundle

    def __str__(self) -> str:
        hosts = f"{self.bundles} hosts of {self.per_bundle}" if self.one_host_each else self.size
        return f"{hosts} workers with {self.resources} each"


@dataclass
class Worker:
    actor: Any
    node: str
    gpus: list[str]
    pid: int


def _locate(_executable: object) -> tuple[str, list[str], int]:
    gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
    return ray.get_runtime_context().get_node_id(), gpus, os.getpid()


class Reservation:
    def __init__(self, shape: Shape, timeout: float) -> None:
        self._actors: list[Any] = []
        self._own_group: Any = None
        try:
            workers = self._fill(shape, timeout)
        except BaseException:
            self.release()
            raise
        #: By node, in order of first appearance. The launcher numbers the ranks in that order.
        self.nodes: dict[str, list[Worker]] = {}
        for worker in workers:
            self.nodes.setdefault(worker.node, []).append(worker)
        self.workers = [worker for neighbours in self.nodes.values() for worker in neighbours]

    def release(self) -> None:
        kill(self._actors)
        with contextlib.suppress(Exception):
            if self._own_group is not None and ray.is_initialized():
                ray.util.remove_placement_group(self._own_group)

    def _fill(self, shape: Shape, timeout: float) -> list[Worker]:
        borrowed = ray.util.get_current_placement_group() if shape.use_current_group else None
        group = borrowed or self._reserve(shape, timeout)
        for index in range(shape.size):
            bundle = -1 if borrowed else index // shape.per_bundle
            strategy = PlacementGroupSchedulingStrategy(group, bundle)
            self._actors.append(
                shape.resources.actor(index, shape.size, scheduling_strategy=strategy)
            )
        answers = [actor.execute.remote(_locate) for actor in self._actors]
        while waiting := ray.wait(answers, num_returns=shape.size, timeout=timeout)[1]:
            late = f"the job needs {shape}, but {len(waiting)} have not started in {timeout:g} s"
            if borrowed:
                raise TimeoutError(
                    f"{late} in the current placement group, whose bundles have "
                    f"{', '.join(amounts(bundle) for bundle in group.bundle_specs)}. Enlarge it, "
                    "or pass use_current_placement_group=False"
                )
            # While the room is there, Ray is installing a runtime_env, under a limit of its own.
            if ray.util.placement_group_table(group)["state"] != "CREATED":
                raise TimeoutError(f"{late}, since their room was lost: {describe_cluster()}")
        return [Worker(actor, *answer) for actor, answer in zip(self._actors, ray.get(answers))]

    def _reserve(self, shape: Shape, timeout: float) -> Any:
        amount = {"CPU": shape.resources.cpus, "GPU": shape.resources.gpus}
        bundle = {name: each * shape.per_bundle for name, each in amount.items() if each}
        strategy = "STRICT_SPREAD" if shape.one_host_each else "PACK"
        # Ray refuses an empty bundle.
        group = ray.util.placement_group([bundle or {"memory": 1}] * shape.bundles, strategy)
        self._own_group = group
        if not group.wait(timeout):
            raise TimeoutError(
                f"the job needs {shape}, and Ray has not found room in {timeout:g} s: "
                f"{describe_cluster()}. Ask for less, add nodes, or allow more time with "
                "placement_group_timeout_s"
            )
        return group
