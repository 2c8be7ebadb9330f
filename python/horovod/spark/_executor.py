"""What each Spark task of a job does: it holds a slot, and starts its host's agent if asked to."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import socket
import sys
import tempfile
import traceback
from collections.abc import Iterable
from pathlib import Path

from horovod._cluster import tunnel
from horovod.spark._task_environment import ENVIRONMENTS, current_environment


def _machine() -> str:
    """The same for tasks that can share memory, and that YARN limits together."""
    namespaces = sorted(os.readlink(link) for link in Path("/proc/self/ns").iterdir())
    facts = [socket.gethostname(), os.environ.get("CONTAINER_ID", ""), *namespaces]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


def _serve_host(endpoint: tunnel.Endpoint, command: tunnel.Message) -> None:
    variables = command["environments"][0]["variables"]
    python = command["executable"] or shutil.which(command["drivers_python"]) or sys.executable
    if not shutil.which(python, path=variables.get("PATH")):
        raise FileNotFoundError(f"the executable {python!r} is not a program on this host")
    # It has no name, so a task that is killed leaves nobody's variables on the disk.
    with tempfile.TemporaryFile("w") as environments:
        json.dump(command["environments"], environments)
        environments.flush()
        listing = {ENVIRONMENTS: f"/proc/{os.getpid()}/fd/{environments.fileno()}"}
        tunnel.run_agent(endpoint, command["host"], python, {**variables, **listing})


def run_task(endpoint: tunnel.Endpoint, _partition: Iterable[object]) -> list[None]:
    from pyspark import TaskContext

    context = TaskContext.get()
    assert context is not None
    gpus = context.resources().get("gpu")
    with tunnel.connect(
        endpoint,
        index=context.partitionId(),
        id=context.taskAttemptId(),
        hostname=socket.gethostname(),
        machine=_machine(),
        environment=current_environment(
            [str(address) for address in gpus.addresses] if gpus else []
        ),
    ) as driver:
        while (command := driver.receive()) is not None:
            if "done" in command:
                return []
            try:
                _serve_host(endpoint, command)
            except Exception:
                # Spark would only run the task again. The driver disconnects once it has read this.
                driver.send(error=traceback.format_exc())
                driver.receive()
                raise
            if command["elastic"]:
                return _after_agent(driver)
    raise ConnectionError("this task has lost its connection to the driver")


def _after_agent(driver: tunnel.Channel) -> list[None]:
    """If the job goes on without this task, failing makes Spark offer it a new one."""
    driver.socket.settimeout(5)
    if "done" not in (driver.receive() or ()):
        raise RuntimeError("the elastic job has given up this task; the driver's output says why")
    return []
