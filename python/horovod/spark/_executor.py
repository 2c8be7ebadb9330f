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
from horovod.spark._seat import SEATS, own_seat


def _machine() -> str:
    """The same for tasks that can share memory, and that YARN limits together."""
    namespaces = sorted(os.readlink(link) for link in Path("/proc/self/ns").iterdir())
    facts = [socket.gethostname(), os.environ.get("CONTAINER_ID", ""), *namespaces]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


def _serve_host(ticket: tunnel.Ticket, order: tunnel.Message) -> None:
    variables = order["seats"][0]["variables"]
    python = order["executable"] or shutil.which(order["drivers_python"]) or sys.executable
    if not shutil.which(python, path=variables.get("PATH")):
        raise FileNotFoundError(f"the executable {python!r} is not a program on this host")
    # It has no name, so a task that is killed leaves nobody's variables on the disk.
    with tempfile.TemporaryFile("w") as seats:
        json.dump(order["seats"], seats)
        seats.flush()
        place = {SEATS: f"/proc/{os.getpid()}/fd/{seats.fileno()}"}
        tunnel.run_agent(ticket, order["host"], python, {**variables, **place})


def occupy(ticket: tunnel.Ticket, _partition: Iterable[object]) -> list[None]:
    from pyspark import TaskContext

    context = TaskContext.get()
    assert context is not None
    gpus = context.resources().get("gpu")
    with tunnel.call(
        ticket,
        index=context.partitionId(),
        id=context.taskAttemptId(),
        hostname=socket.gethostname(),
        machine=_machine(),
        seat=own_seat([str(address) for address in gpus.addresses] if gpus else []),
    ) as driver:
        while (order := driver.receive()) is not None:
            if "done" in order:
                return []
            try:
                _serve_host(ticket, order)
            except Exception:
                # Spark would only run the task again. The driver hangs up once it has read this.
                driver.send(error=traceback.format_exc())
                driver.receive()
                raise
            if order["elastic"]:
                return _after_agent(driver)
    raise ConnectionError("this task has lost its connection to the driver")


def _after_agent(driver: tunnel.Channel) -> list[None]:
    """If the job goes on without this task, failing makes Spark offer it a new one."""
    driver.socket.settimeout(5)
    if "done" not in (driver.receive() or ()):
        raise RuntimeError("the elastic job has given up this task; the driver's output says why")
    return []
