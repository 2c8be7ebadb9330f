"""horovod.spark.run and run_elastic."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable, TextIO, TypeVar

import cloudpickle

from horovod._cluster.job import as_variables
from horovod._counts import positive_integer
from horovod.runner._options import check_controller, elastic_flags, flags, interface_list, renamed
from horovod.spark._job import Plan, SparkJob

__all__ = ["run", "run_elastic"]

R = TypeVar("R")


def _active_context() -> Any:
    try:
        from pyspark import SparkContext
    except ImportError as error:
        raise ImportError("horovod.spark needs PySpark: pip install 'hvdrun[spark]'") from error
    context = SparkContext._active_spark_context
    if context is None:
        raise RuntimeError(
            "Could not find an active SparkContext. Start a SparkSession first; one of Spark "
            "Connect will not do, because it has no SparkContext"
        )
    return context


def _count(name: str, value: int | None, default: int) -> int:
    return default if value is None else positive_integer(name, value)


def _seconds_to_start(given: float | None) -> float:
    name = "HOROVOD_SPARK_START_TIMEOUT" if given is None else "start_timeout"
    value = os.environ.get(name) or 600 if given is None else given
    try:
        if 0 < float(value) < 1e9:
            return float(value)
    except ValueError:
        pass
    raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")


def _common_options(
    start_timeout: float, verbose: int, nics: Iterable[str] | None, timestamps: bool
) -> list[str]:
    values = {"--start-timeout": start_timeout, "--network-interfaces": interface_list(nics)}
    switches = {"--verbose": (verbose or 0) >= 2, "--prefix-output-with-timestamp": timestamps}
    return flags(values) + [switch for switch, wanted in switches.items() if wanted]


def run(
    fn: Callable[..., R],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, str] | None = None,
    stdout: TextIO | None = None,
    stderr: TextIO | None = None,
    verbose: int = 1,
    nics: Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | None = None,
) -> list[R]:
    """Runs `fn(*args, **kwargs)` in `num_proc` Spark tasks, and returns the results by rank.

    `fn` calls init() itself. It, its arguments and its results travel by cloudpickle.

    - `num_proc`: by default `defaultParallelism`. Each rank holds one ordinary task, and all must
      run at once.
    - `start_timeout`: the seconds to wait for that, by default `$HOROVOD_SPARK_START_TIMEOUT` or
      600. There is a notice after 15 s, and then a `TimeoutError`. Both give the tasks asked for,
      those that run, and the executors' room.
    - `env`: variables to add to the executor's. The driver's are not passed on.
    - `executable`: the workers' Python. By default it is the driver's, or the task's where that
      path does not exist.
    - `stdout`, `stderr`: text streams for the workers' output, by default the driver's. Lines have
      the launcher's prefixes, and with `prefix_output_with_timestamp` the time.
    - `verbose`: from 2, shows each step of the launch.
    - `nics`: interface names or CIDRs for the workers' traffic. By default it uses all that reach
      the other hosts.
    - `extra_mpi_args`: `-x NAME=VALUE` sets a variable, and the rest is named as ignored. `use_mpi`
      and `use_gloo` have no effect.

    Tasks count as one host if they share a host name, Linux namespaces and YARN's `CONTAINER_ID`.
    The host of task 0 has the lowest ranks.

    It raises `RuntimeError` with the traceback of a worker that raises or dies, or with the name of
    a task or an executor that is lost. If Spark's job is cancelled, the workers are stopped and it
    raises that too. The job group is `horovod.spark.run.N`. If the driver is interrupted or gets
    `hvdrun stop`, the workers are stopped and Spark's job is cancelled.
    """
    check_controller(use_gloo, use_mpi)
    context = _active_context()
    size = _count("num_proc", num_proc, context.defaultParallelism)
    seconds = _seconds_to_start(start_timeout)
    options = _common_options(seconds, verbose, nics, prefix_output_with_timestamp)
    plan = Plan(
        invocation=cloudpickle.dumps((fn, args, kwargs or {})),
        size=size,
        tasks=size,
        elastic=False,
        start_timeout=seconds,
        options=options + flags({"--mpi-args": extra_mpi_args or None}),
        env=as_variables(env),
        executable=executable and os.fspath(executable),
        stdout=stdout,
        stderr=stderr,
    )
    return SparkJob(context, plan).run()


def run_elastic(
    fn: Callable[..., R],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    start_timeout: float | None = None,
    elastic_timeout: float | None = None,
    reset_limit: int | None = None,
    env: Mapping[str, str] | None = None,
    stdout: TextIO | None = None,
    stderr: TextIO | None = None,
    verbose: int = 1,
    nics: Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[R]:
    """As run(), for a job that goes on when workers, tasks or executors come and go.

    It begins once `num_proc` tasks run, and returns the results of the ranks that it ends with.

    - `num_proc`: by default `defaultParallelism`, within the next two.
    - `min_num_proc`: the fewest ranks to go on with, by default `num_proc`.
    - `max_num_proc`: the tasks to ask Spark for, by default `num_proc`. Each joins when it starts.
    - `elastic_timeout`: the seconds to wait when there are too few, by default 600.
    - `reset_limit`: the most resets.

    Each attempt at a task is a host with one slot, so `local_rank()` is 0: choose the GPU with
    `get_available_devices()`. A worker that fails is replaced within its task. When a task is lost
    or blacklisted, Spark runs it again, and the new attempt joins as a new host.
    """
    min_num_proc = renamed("min_num_proc", min_num_proc, "min_np", min_np)
    max_num_proc = renamed("max_num_proc", max_num_proc, "max_np", max_np)
    context = _active_context()
    usual = max(context.defaultParallelism, _count("min_num_proc", min_num_proc, 1))
    size = _count("num_proc", num_proc, min(usual, _count("max_num_proc", max_num_proc, usual)))
    minimum = _count("min_num_proc", min_num_proc, size)
    maximum = _count("max_num_proc", max_num_proc, size)
    if not minimum <= size <= maximum:
        raise ValueError(
            f"min_num_proc ({minimum}), num_proc ({size}) and max_num_proc ({maximum}) "
            "are out of order"
        )
    seconds = _seconds_to_start(start_timeout)
    limits = elastic_flags(minimum, maximum, reset_limit, timeout=elastic_timeout)
    options = _common_options(seconds, verbose, nics, prefix_output_with_timestamp)
    plan = Plan(
        invocation=cloudpickle.dumps((fn, args, kwargs or {})),
        size=size,
        tasks=maximum,
        elastic=True,
        start_timeout=seconds,
        options=options + limits,
        env=as_variables(env),
        executable=None,
        stdout=stdout,
        stderr=stderr,
    )
    return SparkJob(context, plan).run()
