"""Under Ray Client this process is outside the cluster, so an actor drives the job in its place."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, TypeVar, cast

import ray
from ray.util import client

from horovod.ray._job import kill

T = TypeVar("T")


class _Driver:
    def __init__(self, make: Callable[[], Any]) -> None:
        self._workers = make()

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        return getattr(self._workers, method)(*arguments)


class _Remote:
    def __init__(self, make: Callable[[], Any]) -> None:
        # On the head node, the one that the job cannot outlive.
        driver = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})(_Driver)
        self._actor = driver.remote(make)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return ray.get(self._actor.call.remote(method, arguments))
        except KeyboardInterrupt:
            kill([self._actor])  # Its launcher, actors and placement group end with it.
            raise

    def shutdown(self) -> None:
        ray.wait([self._actor.call.remote("shutdown", ())], timeout=15)
        kill([self._actor])


def in_cluster(make: Callable[[], T]) -> T:
    """`make()`, or a proxy for it that passes its methods' calls on."""
    if not ray.is_initialized():
        raise RuntimeError("Ray is not running; call ray.init() first")
    return cast(T, _Remote(make)) if client.ray.is_connected() else make()
