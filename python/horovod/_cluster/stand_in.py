"""The launcher's worker, where the real one is an actor that Ray has started.

It gives the driver what the actor needs to join the job in its place, and ends as the actor's work
does. It lives here because importing horovod.ray would import Ray.
"""

from __future__ import annotations

import os
import select
import sys
from pathlib import Path

from horovod._cluster import tunnel


class ActorFailed(Exception):
    pass


def _is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False


def stand_in(ticket: tunnel.Ticket) -> object:
    """Obeys `watch` (a process id), then `result`, `error` (text) or `status`."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("HOROVOD_", "HVDRUN_", "NCCL_SOCKET_IFNAME"))
    }
    # The actor may also have the variables of whatever launcher started its node.
    variables["HVDRUN_INNERMOST"] = "1"
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    watched = None
    with tunnel.call(ticket, variables=variables, gpus=gpus) as driver:
        while True:
            if not select.select([driver.socket], [], [], 0.5)[0]:
                if watched is not None and not _is_running(watched):
                    raise ActorFailed(f"the actor's process {watched} has ended")
                continue
            order = driver.receive() or {"error": "the connection to the driver is lost"}
            if "result" in order:
                return order["result"]
            if "error" in order:
                raise ActorFailed(order["error"])
            if "status" in order:
                sys.exit(order["status"])
            watched = order["watch"]
