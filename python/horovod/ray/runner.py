"""RayExecutor."""

from __future__ import annotations

import os
import secrets
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, TypeVar

from horovod._cluster.job import as_variables
from horovod._counts import positive_integer
from horovod.ray._callbacks import Callback
from horovod.ray._client import in_cluster
from horovod.ray._elastic import ElasticWorkers, Limits
from horovod.ray._job import Executable, Resources
from horovod.ray._placement import Shape
from horovod.ray._static import StaticWorkers
from horovod.ray.elastic_v2 import RayHostDiscovery
from horovod.runner.elastic.discovery import HostDiscovery

__all__ = ["MiniSettings", "RayExecutor"]

R = TypeVar("R")


@dataclass
class MiniSettings:
    """`key`, `ssh_port`, `ssh_identity_file` and `elastic` have no effect."""

    nics: Iterable[str] | None = None
    verbose: int = 1
    key: bytes = field(default_factory=secrets.token_bytes, repr=False)
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    timeout_s: float = 300
    placement_group_timeout_s: float = 100
    elastic: bool = False
    discovery: HostDiscovery | None = None


def _ignoring_executable(
    fn: Callable[..., R], args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
) -> Callable[[Any], R]:
    return lambda _executable: fn(*(args or ()), **(kwargs or {}))


def _count(name: str, value: int | None) -> int | None:
    return None if value is None else positive_integer(name, value)


class RayExecutor:
    """Runs functions on a job's workers, which are Ray actors. The functions call init().

    Choose the workers in one of three ways:

    - `num_workers`: that many, packed onto few nodes.
    - `num_hosts` and `num_workers_per_host`: that many nodes, with that many workers each.
    - `min_workers`: an elastic job, up to `max_workers`.

    With `use_gpu`, each has `gpus_per_worker` GPUs, by default one. Inside a placement group, as in
    a trial of Ray Tune, the workers use any of its bundles, unless `use_current_placement_group` is
    False.

    **A static job's** actors stay between calls, and so does their `init()`. An executor that is
    garbage-collected shuts down once its calls have ended. A node's ranks are consecutive.
    `CUDA_VISIBLE_DEVICES` lists the GPUs of all the job's workers on the node, so with one each,
    `local_rank()` is the number of a worker's own. Workers also have [the launcher's
    variables](command-line.md#the-workers-variables), with the node's id as `HOROVOD_HOSTNAME`.
    Their output takes Ray's usual way to the driver.

    - If a worker raises, the call raises Ray's `RayTaskError`, which has the worker's exception
      type and traceback. If the others are still busy 2 s later, their collectives fail too. The
      executor stays usable, but the next call must then begin with `init()`.
    - If an actor or its node dies, the call raises `RayActorError`. Call `start()` again.
    - If the driver is interrupted, or gets `hvdrun stop`, the actors end.

    **An elastic job** is one `run` or `execute`. It fills the cluster's slots, and returns the
    results of the ranks that it ends with, or raises `RuntimeError`. `elastic_timeout` is the
    seconds to wait when there are too few slots. `reset_limit` and `cooldown_range` are
    `--reset-limit` and `--blacklist-cooldown-range`. With `override_discovery=False`,
    `settings.discovery` finds the hosts.

    Each elastic worker gets an actor and an executable when it joins, so `run_remote` and
    `execute_single` raise `NotImplementedError`. `HOROVOD_HOSTNAME` is the node's address, and
    `CUDA_VISIBLE_DEVICES` lists all of the node's GPUs, with the worker's own at `local_rank()`.
    The job uses no placement group, and asks the autoscaler for no nodes: use
    `ray.autoscaler.sdk.request_resources` for that.
    """

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Iterable[str] | None = None,
    ) -> MiniSettings:
        """Returns the `settings` for an executor. `settings.verbose = 2` shows each step of the
        launch.

        - `placement_group_timeout_s`: the seconds to wait for room. The `TimeoutError` gives what
          was asked for, what each node has, and what is free.
        - `timeout_s`: the seconds for Ray to start an agent or an elastic worker, if that is more
          than the above.
        - `nics`: interface names or CIDRs for the workers' traffic. By default it uses all that
          reach the other nodes.
        - `ssh_identity_file`, `ssh_str`: a missing file is created with that text, and never used.
        """
        if ssh_str and ssh_identity_file and not os.path.exists(ssh_identity_file):
            with open(ssh_identity_file, "x", opener=partial(os.open, mode=0o600)) as file:
                file.write(ssh_str)
        return MiniSettings(
            nics=nics,
            ssh_identity_file=ssh_identity_file,
            timeout_s=timeout_s,
            placement_group_timeout_s=placement_group_timeout_s,
        )

    def __init__(
        self,
        settings: MiniSettings,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: int | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[int] | None = None,
        elastic_timeout: float = 600,
        override_discovery: bool = True,
    ) -> None:
        if max_workers is not None and not min_workers:
            raise ValueError("max_workers needs a positive min_workers")
        if min_workers is not None and num_workers is not None:
            raise ValueError("pass min_workers for an elastic job or num_workers, not both")
        min_workers = _count("min_workers", min_workers)
        max_workers = _count("max_workers", max_workers)
        self._counts = (
            _count("num_workers", num_workers),
            _count("num_hosts", num_hosts),
            _count("num_workers_per_host", num_workers_per_host) or 1,
        )
        self.settings = settings
        self.elastic = min_workers is not None
        self._resources = Resources.checked(cpus_per_worker, use_gpu, gpus_per_worker, "worker")
        self._use_current_group = use_current_placement_group
        self._limits = None
        if min_workers is not None:
            limits = min_workers, max_workers, reset_limit, cooldown_range, elastic_timeout
            self._limits = Limits(*limits)
        self._override_discovery = override_discovery
        self._workers: Any = None

    def start(
        self,
        executable_cls: Callable[..., Any] | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, object] | None = None,
    ) -> None:
        """Creates the actors, each with an `executable_cls`. An elastic job only waits for room."""
        if self._workers is not None:
            self.shutdown()
        variables = as_variables(extra_env_vars)
        workers = in_cluster(self._elastic(self._limits) if self._limits else self._static())
        workers.start(Executable(executable_cls, executable_args, executable_kwargs), variables)
        self._workers = workers
        if isinstance(workers, StaticWorkers):
            weakref.finalize(self, workers.abandon).atexit = False

    def run(
        self,
        fn: Callable[..., R],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Sequence[Callback] | None = None,
    ) -> list[R]:
        """Calls `fn(*args, **kwargs)` on every worker, and returns the results by rank."""
        return self.execute(_ignoring_executable(fn, args, kwargs), callbacks)

    def execute(
        self, fn: Callable[[Any], R], callbacks: Sequence[Callback] | None = None
    ) -> list[R]:
        """Calls `fn(executable)` on every worker, and returns the results by rank."""
        return list(self._started().execute(fn, callbacks))

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """As run(), but returns the results' ObjectRefs at once.

        The errors are then those of the ObjectRefs.
        """
        self._require_static("run_remote")
        return list(self._started().submit(_ignoring_executable(fn, args, kwargs)))

    def execute_single(self, fn: Callable[[Any], R]) -> R:
        """Calls `fn(executable)` on rank 0 alone."""
        self._require_static("execute_single")
        result: R = self._started().execute_single(fn)
        return result

    def shutdown(self) -> None:
        """Ends the actors, and frees the placement group if this executor made it."""
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.shutdown()

    def _started(self) -> Any:
        if self._workers is None:
            raise RuntimeError("the executor has no workers; call start() first")
        return self._workers

    def _require_static(self, method: str) -> None:
        if self.elastic:
            raise NotImplementedError(f"{method}() needs actors that stay; elastic jobs have none")

    def _static(self) -> Callable[[], Any]:
        workers, hosts, per_host = self._counts
        if workers is not None and hosts is not None:
            raise AssertionError("pass num_workers or num_hosts, not both")
        if hosts is not None:
            shape = Shape(hosts, per_host, True, self._resources, self._use_current_group)
        elif workers is not None:
            shape = Shape(workers, 1, False, self._resources, self._use_current_group)
        else:
            raise ValueError("pass num_workers, num_hosts or min_workers")
        return partial(StaticWorkers, self.settings, shape)

    def _elastic(self, limits: Limits) -> Callable[[], Any]:
        resources = self._resources
        if self._override_discovery:
            self.settings.discovery = RayHostDiscovery(
                bool(resources.gpus), resources.cpus, resources.gpus
            )
        elif self.settings.discovery is None:
            raise ValueError("override_discovery=False needs a HostDiscovery in settings.discovery")
        return partial(ElasticWorkers, self.settings, resources, limits, self.settings.discovery)
