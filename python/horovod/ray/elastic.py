"""The older interface to elastic jobs, which says "slot" where RayExecutor says "worker"."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Callable, TypeVar

from horovod.ray import elastic_v2
from horovod.ray._callbacks import Callback
from horovod.ray._job import Resources
from horovod.ray.runner import MiniSettings, RayExecutor
from horovod.runner._options import renamed

__all__ = ["ElasticRayExecutor", "RayHostDiscovery", "TestDiscovery"]

R = TypeVar("R")


class RayHostDiscovery(elastic_v2.RayHostDiscovery):
    def __init__(
        self, use_gpu: bool = False, cpus_per_slot: float = 1, gpus_per_slot: float | None = 1
    ) -> None:
        super().__init__(use_gpu, cpus_per_slot, gpus_per_slot)


class TestDiscovery(elastic_v2.TestDiscovery):
    def __init__(
        self,
        min_hosts: int,
        max_hosts: int,
        change_frequency_s: float,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: float | None = 1,
        verbose: bool = True,
        _graceful: bool = True,
    ) -> None:
        super().__init__(
            min_hosts, max_hosts, change_frequency_s, use_gpu, cpus_per_slot, gpus_per_slot, verbose
        )


class ElasticRayExecutor:
    """A RayExecutor with `min_workers`, whose limits are in its settings.

    This is the older interface. Its module, `horovod.ray.elastic`, also has the two discovery
    classes, with `cpus_per_slot` and `gpus_per_slot`.
    """

    @staticmethod
    def create_settings(
        min_num_proc: int = 1,
        max_num_proc: int | None = None,
        reset_limit: int | None = None,
        elastic_timeout: float = 600,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        nics: Iterable[str] | None = None,
        min_np: int | None = None,
        max_np: int | None = None,
        **kwargs: Any,
    ) -> Any:
        """`kwargs` become further settings, such as `verbose`, `discovery` or `cooldown_range`."""
        identity = ssh_identity_file or os.path.expanduser("~/ray_bootstrap_key.pem")
        common = MiniSettings(nics, ssh_identity_file=identity, timeout_s=timeout_s, elastic=True)
        return SimpleNamespace(
            min_num_proc=renamed("min_num_proc", min_num_proc, "min_np", min_np),
            max_num_proc=renamed("max_num_proc", max_num_proc, "max_np", max_np),
            reset_limit=reset_limit,
            elastic_timeout=elastic_timeout,
            **{**vars(common), "key": None, "cooldown_range": None, **kwargs},
        )

    def __init__(
        self,
        settings: Any,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: int | None = None,
        env_vars: Mapping[str, object] | None = None,
        override_discovery: bool = True,
    ) -> None:
        Resources.checked(cpus_per_slot, use_gpu, gpus_per_slot, "slot")
        self.settings = settings
        self.use_gpu = use_gpu
        self.cpus_per_slot = cpus_per_slot
        self.gpus_per_slot = gpus_per_slot
        self.env_vars = env_vars or {}
        self._override_discovery = override_discovery
        self._executor: RayExecutor | None = None

    def start(self) -> None:
        """Waits until there are `min_num_proc` slots."""
        settings = self.settings
        self._executor = RayExecutor(
            settings,
            cpus_per_worker=self.cpus_per_slot,
            use_gpu=self.use_gpu,
            gpus_per_worker=self.gpus_per_slot,
            min_workers=settings.min_num_proc,
            max_workers=settings.max_num_proc,
            reset_limit=settings.reset_limit,
            cooldown_range=settings.cooldown_range,
            elastic_timeout=settings.elastic_timeout,
            override_discovery=self._override_discovery,
        )
        self._executor.start(extra_env_vars=self.env_vars)

    def run(
        self, worker_fn: Callable[[], R], callbacks: Sequence[Callback] | None = None
    ) -> list[R]:
        """Runs the job to its end, and returns the results of the ranks that it ends with."""
        if self._executor is None:
            raise RuntimeError("the executor has not started; call start() first")
        return self._executor.run(worker_fn, callbacks=callbacks)
