"""The process that the launcher takes for its worker, where the real one is an actor of Ray's.

It gives the driver what the actor needs to join the job with its rank, and ends as the actor's work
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


def run_proxy(endpoint: tunnel.Endpoint) -> object:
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
    with tunnel.connect(endpoint, variables=variables, gpus=gpus) as driver:
        while True:
            if not select.select([driver.socket], [], [], 0.5)[0]:
                if watched is not None and not _is_running(watched):
                    raise ActorFailed(f"the actor's process {watched} has ended")
                continue
            command = driver.receive() or {"error": "the connection to the driver is lost"}
            if "result" in command:
                return command["result"]
            if "error" in command:
                raise ActorFailed(command["error"])
            if "status" in command:
                sys.exit(command["status"])
            watched = command["watch"]
