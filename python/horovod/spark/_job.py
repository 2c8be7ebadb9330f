"""The driver's side of a job on Spark: one task for each rank, and a launcher over them."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from horovod._cluster.job import Job
from horovod._cluster.tunnel import Channel, Message
from horovod.spark import _executor
from horovod.spark._task_environment import TaskEnvironment, call_in_task_environment

_numbers = itertools.count()
# Until the driver says whom it is waiting for.
_QUIET_SECONDS = 15


@dataclass
class Plan:
    invocation: bytes
    size: int  # The ranks to begin with.
    tasks: int
    elastic: bool
    start_timeout: float
    options: list[str]
    env: Mapping[str, str]
    executable: str | None
    stdout: Any
    stderr: Any


@dataclass
class _Task:
    channel: Channel
    index: int
    id: int  # Spark's TID, which differs between attempts.
    hostname: str
    machine: str
    environment: TaskEnvironment


class SparkJob:
    def __init__(self, context: Any, plan: Plan) -> None:
        self._context, self._plan = context, plan
        self._group = f"horovod.spark.run.{next(_numbers)}"
        self._tasks: dict[Channel, _Task] = {}
        self._hosts: dict[str, list[_Task]] = {}
        address = context.getConf().get("spark.driver.host")
        self._job = Job(address, self, plan.stdout, plan.stderr)

    def run(self) -> list[Any]:
        from pyspark import InheritableThread

        # It takes over this thread's scheduler pool and tags, and keeps its job group to itself.
        spark = InheritableThread(self._run_tasks, name=self._group, daemon=True)
        try:
            spark.start()
            self._await_tasks()
            self._launch()
            results = self._job.results()
            for channel in self._tasks:
                channel.send(done=True)
            if len(self._running()) == self._plan.tasks:
                spark.join(10)  # So that Spark shows the job as a success.
            return results
        finally:
            try:
                self._job.stop()
                # Again and again, since Spark forgets a cancellation that comes before the job.
                for _ in range(30):
                    if spark.is_alive() and self._context._jsc is not None:
                        self._context.cancelJobGroup(self._group)
                        spark.join(1)
            finally:
                self._job.close()

    def connected(self, channel: Channel, hello: Message) -> None:
        task = self._tasks[channel] = _Task(channel, **hello)
        task.environment["variables"].update(self._plan.env)
        self._update_hosts()

    def disconnected(self, channel: Channel, last_message: Message | None) -> None:
        task = self._tasks.pop(channel)
        if not self._plan.elastic and any(task in tasks for tasks in self._hosts.values()):
            which = f"Spark task {task.index} (TID {task.id}) on {task.hostname}"
            why = (
                last_message["error"]
                if last_message
                else "it was killed, or its executor has ended"
            )
            self._job.fail(RuntimeError(f"lost {which}: {why}"))
        self._update_hosts()

    def agent_requested(self, host: str) -> None:
        tasks = self._hosts.get(host)
        if tasks is None:
            return self._job.acceptor.refuse(host, "its Spark task has ended")
        tasks[0].channel.send(
            host=host,
            environments=[task.environment for task in tasks],
            executable=self._plan.executable,
            drivers_python=sys.executable,
            elastic=self._plan.elastic,
        )

    def _run_tasks(self) -> None:
        count = self._plan.tasks
        try:
            self._context.setJobGroup(self._group, "Horovod Spark Run", interruptOnCancel=True)
            run_task = partial(_executor.run_task, self._job.acceptor.endpoint)
            self._context.parallelize(range(count), count).mapPartitions(run_task).collect()
        except Exception as error:
            # Without the frames of the JVM and of PySpark, it is the reason and a task's traceback.
            reason = re.sub(r"\n\s+(at \S+\(.*\)|\.\.\. \d+ more)", "", str(error)).strip()
            failure = RuntimeError(f"Spark has ended the job {self._group}: {reason}")
            self._job.post(self._job.fail, failure)

    def _running(self) -> list[_Task]:
        """By index. A second attempt at a task that still runs is speculation, and stays idle."""
        first = {task.index: task for task in reversed(self._tasks.values())}
        return [first[index] for index in sorted(first)]

    def _await_tasks(self) -> None:
        timeout = self._plan.start_timeout

        def enough() -> bool:
            return len(self._running()) >= self._plan.size

        if self._job.run_until(enough, min(timeout, _QUIET_SECONDS)):
            return
        if timeout > _QUIET_SECONDS:
            notice = f"hvdrun: waiting for Spark, up to {timeout:g} s: {self._describe_capacity()}"
            print(notice, file=self._plan.stderr or sys.stderr, flush=True)
            if self._job.run_until(enough, timeout - _QUIET_SECONDS):
                return
        raise TimeoutError(
            f"after {timeout:g} s, {self._describe_capacity()}. Lower num_proc, add executors, "
            "or allow more time with start_timeout or HOROVOD_SPARK_START_TIMEOUT"
        )

    def _describe_capacity(self) -> str:
        text = (
            f"{self._plan.size} Spark tasks must run at once, "
            f"and {len(self._running())} have started"
        )
        try:  # PySpark has no public way to ask.
            scala = self._context._jsc.sc()
            profile = scala.resourceProfileManager().defaultResourceProfile()
            return f"{text}; the executors have room for {scala.maxNumConcurrentTasks(profile)}"
        except Exception:
            return f"{text}; Spark's default parallelism is {self._context.defaultParallelism}"

    def _group_by_host(self) -> dict[str, int]:
        """Returns the slots. No name is a plain host name, or the launcher might skip Spark."""
        self._hosts = {}
        for task in self._running():
            name = re.sub(r"[^\w.-]", "_", task.hostname, flags=re.ASCII).lstrip("-")
            suffix = f"tid{task.id}" if self._plan.elastic else task.machine
            self._hosts.setdefault(f"{name}-{suffix}", []).append(task)
        return {host: len(tasks) for host, tasks in self._hosts.items()}

    def _update_hosts(self) -> None:
        if self._plan.elastic and self._job.launched:
            before = self._hosts
            self._job.set_hosts(self._group_by_host())
            for host in before.keys() - self._hosts.keys():
                self._job.acceptor.refuse(host, "its Spark task has ended")

    def _launch(self) -> None:
        plan = self._plan
        invocation = (call_in_task_environment, (plan.invocation,), dict[str, Any]())
        self._job.launch(invocation, self._group_by_host(), plan.size, plan.options, plan.elastic)
