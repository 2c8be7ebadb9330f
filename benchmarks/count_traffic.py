"""Counts what operations make a host send, by the kernel's counters for the rank's connections.

Usage: hvdrun -H a:1,b:1,... python count_traffic.py HOSTS...

Each count of hosts becomes a process set. Rank 0 prints a JSON list with an entry for each: the
most that any host sent for one operation, in messages and in multiples of the tensor.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import struct
import sys
from pathlib import Path
from typing import Any, Callable

import numpy as np

import horovod.numpy as hvd

# Of struct tcp_info: tcpi_total_retrans, tcpi_data_segs_out, tcpi_bytes_sent, tcpi_bytes_retrans.
TCP_INFO = struct.Struct("=100xI52xI40xQQ")


def sent_so_far() -> Any:
    """The segments with data and the bytes that this process has sent once."""
    total = np.zeros(2)
    sockets = [int(path.name) for path in Path("/proc/self/fd").iterdir() if path.is_socket()]
    for number in sockets:
        # Unix sockets refuse the question.
        with socket.socket(fileno=os.dup(number)) as connection, contextlib.suppress(OSError):
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size)
            repeated_segments, segments, sent, repeated = TCP_INFO.unpack(info)
            total += (segments - repeated_segments, sent - repeated)
    return total


def count(members: hvd.ProcessSet) -> dict[str, float]:
    def cost(operation: Callable[..., Any], elements: int, result: int, calls: int) -> Any:
        data = np.ones(elements, np.float32)
        hvd.barrier(members)
        before = sent_so_far()
        for _ in range(calls):
            if not (operation(data, process_set=members) == result).all():
                sys.exit("wrong result")
        hvd.barrier(members)  # By its end, all that was written has been sent.
        return (sent_so_far() - before) / (calls + 1, calls * data.nbytes)

    def add_up(data: Any, **where: Any) -> Any:
        return hvd.allreduce(data, op=hvd.Sum, **where)

    def scatter(data: Any, **where: Any) -> Any:
        return hvd.reducescatter(data, op=hvd.Sum, **where)

    def broadcast(data: Any, **where: Any) -> Any:
        return hvd.broadcast(data, 0, **where)

    hosts = members.size()
    assert hosts is not None
    mine = {
        "messages": cost(add_up, 1, hosts, 20)[0],
        "allreduce 1 MiB": cost(add_up, 1 << 18, hosts, 1)[1],
        "allreduce": cost(add_up, 1 << 20, hosts, 1)[1],
        "reducescatter": cost(scatter, 1 << 20, hosts, 1)[1],
        "broadcast": cost(broadcast, 1 << 20, 1, 1)[1],
    }
    most = hvd.allreduce(np.array(list(mine.values())), op=hvd.Max, process_set=members)
    return dict(zip(mine, most.tolist()))


def main() -> None:
    hvd.init(process_sets="dynamic")
    sets = [
        hvd.global_process_set if hosts == hvd.size() else hvd.add_process_set(list(range(hosts)))
        for hosts in map(int, sys.argv[1:])
    ]
    found = []
    for members in sets:
        if members.included():
            found.append(count(members))
        hvd.barrier()
    if hvd.rank() == 0:
        print(json.dumps(found))


if __name__ == "__main__":
    main()
