"""What starts an estimator's workers."""

from __future__ import annotations

import abc
import os
from collections.abc import Mapping, Sequence
from typing import Any, Callable

import horovod.spark

__all__ = ["Backend", "SparkBackend"]


class Backend(abc.ABC):
    """Starts an estimator's workers. A subclass can start them elsewhere, as by `horovod.run`."""

    @abc.abstractmethod
    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> list[Any]:
        """Calls `fn` on every rank of a new job, and returns the results by rank."""

    @abc.abstractmethod
    def num_processes(self) -> int:
        """How many ranks run() starts."""


class SparkBackend(Backend):
    """Runs each worker in a Spark task. `kwargs` go to `horovod.spark.run`.

    The workers get `env`, or else the driver's environment, without `CUDA_VISIBLE_DEVICES`.
    """

    def __init__(
        self, num_proc: int | None = None, env: Mapping[str, str] | None = None, **kwargs: Any
    ) -> None:
        self._num_proc, self._env, self._kwargs = num_proc, env, kwargs

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> list[Any]:
        variables = {**(os.environ if self._env is None else self._env), **(env or {})}
        variables.pop("CUDA_VISIBLE_DEVICES", None)  # The driver's GPUs are not the executors'.
        return horovod.spark.run(
            fn,
            args=args,
            kwargs=kwargs or {},
            num_proc=self.num_processes(),
            env=variables,
            **self._kwargs,
        )

    def num_processes(self) -> int:
        if self._num_proc is None:
            from pyspark import SparkContext

            context = SparkContext._active_spark_context
            if context is None:
                raise RuntimeError("SparkBackend needs an active SparkContext")
            # Kept, since the data is divided before the job starts, and executors come and go.
            self._num_proc = int(context.defaultParallelism)
        return self._num_proc
