"""The class of the actors that are a job's ranks."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any, Callable, TypeVar

import ray

from horovod.ray import ray_logger

__all__ = ["BaseHorovodWorker"]

R = TypeVar("R")


class BaseHorovodWorker:
    executable: Any = None

    def __init__(self, world_rank: int = 0, world_size: int = 1) -> None:
        variables = {"RANK": world_rank, "SIZE": world_size, "HOSTNAME": self.node_id()}
        self.update_env_vars({f"HOROVOD_{name}": value for name, value in variables.items()})

    def node_id(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def hostname(self) -> str:
        return socket.gethostname()

    def get_gpu_ids(self) -> list[Any]:
        """The GPUs that Ray has reserved for this actor."""
        return list(ray.get_gpu_ids())

    def update_env_vars(self, env_vars: Mapping[str, object]) -> None:
        os.environ.update({name: str(value) for name, value in env_vars.items()})

    def env_vars(self) -> dict[str, str]:
        return dict(os.environ)

    def start_executable(
        self,
        executable_cls: Callable[..., Any] | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Builds the object that execute() passes to its functions."""
        if executable_cls is not None:
            self.executable = executable_cls(*(executable_args or ()), **(executable_kwargs or {}))

    def execute(self, func: Callable[[Any], R]) -> R:
        return func(self.executable)

    def set_queue(self, queue: Any) -> None:
        """Sets where ray_logger.log() puts its reports."""
        ray_logger.configure(queue)
