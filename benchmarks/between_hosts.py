"""Measures on test hosts: speed beside the peers, traffic, and what a rank costs its host."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from contenders import (
    HERE,
    Placement,
    bytes_in,
    limit_to_a_gigabit,
    make_hosts,
    output_of,
    ratios,
    row,
    run_section,
    take_turns,
)
from tables import figure, print_table
from tests.support.hosts import Hosts


def speed(scratch: Path) -> None:
    sizes = ["4 B", "4 KiB", "256 KiB", "4 MiB", "32 MiB"]
    cases = [f"allreduce:{bytes_in(size)}" for size in sizes]
    with make_hosts(2) as hosts:
        for each in (1, 2):
            place = Placement(scratch, each, hosts)
            mpi, gloo = place.open_mpi(), place.gloo()
            plain = place.hvdrun_unencrypted()
            contenders = [place.hvdrun(), plain, mpi]
            ours, unencrypted, on_mpi = take_turns([(it, cases) for it in contenders], 5)
            on_gloo = gloo.measure(cases)
            print_table(
                [f"Microseconds, 2 hosts of {each}", *sizes],
                [
                    row("hvdrun", ours),
                    row(plain.title, unencrypted),
                    row(mpi.title, on_mpi),
                    row(gloo.title, on_gloo),
                    ratios("hvdrun ÷ Open MPI", ours, on_mpi),
                    ratios("hvdrun ÷ Gloo", ours, on_gloo),
                ],
            )


def stream_rate(hosts: Hosts, size: int) -> float:
    """The bytes per microsecond of one plain TCP stream from host1 to host2."""
    program = [sys.executable, HERE / "tcp_stream.py", hosts.address("host2")]
    with hosts.start([*program, "receive"], on="host2") as receiver:
        receiver.wait_for("listening")
        hosts.run([*program, "send", size], on="host1").check()
        return float(receiver.finish().check().stdout.split()[-1]) / 1e6


def slow_links(scratch: Path) -> None:
    size = bytes_in("32 MiB")
    with make_hosts(2) as hosts:
        limit_to_a_gigabit(hosts)
        stream = stream_rate(hosts, 8 * size)
        rates = {"A plain TCP stream, one way": stream}
        for each in (1, 2):
            (microseconds,) = (
                Placement(scratch, each, hosts).hvdrun().measure([f"allreduce:{size}"])
            )
            # Between two hosts, each sends as much as the tensor has.
            rates[f"Allreduce of 32 MiB, 2 hosts of {each}"] = size / microseconds
    print_table(
        ["At 1 Gbit/s", "Mbit/s from a host", "Of the stream's rate"],
        [[title, figure(8 * rate), f"{rate / stream:.1%}"] for title, rate in rates.items()],
    )


def report_of(hosts: Hosts, slots: list[str], worker: str, *arguments: object) -> Any:
    """Runs a worker whose rank 0 prints one line of JSON."""
    ranks = sum(int(slot.partition(":")[2]) for slot in slots)
    launcher = ["hvdrun", "-np", ranks, "-H", ",".join(slots), "--start-timeout", 600]
    text = output_of(hosts.command([*launcher, sys.executable, HERE / worker, *arguments]))
    return json.loads(text.partition("<stdout>:")[2])


def traffic(_: Path) -> None:
    counts = [2, 3, 4, 7, 8, 16, 24, 32]
    with make_hosts(max(counts)) as hosts:
        found = report_of(hosts, [f"{name}:1" for name in hosts.names], "count_traffic.py", *counts)
    titles = {
        "messages": "Messages, allreduce of 4 B",
        "allreduce 1 MiB": "Bytes ÷ the tensor's, allreduce of 1 MiB",
        "allreduce": "allreduce of 4 MiB",
        "reducescatter": "reducescatter of 4 MiB",
        "broadcast": "broadcast of 4 MiB",
    }
    print_table(
        ["The most that any host sends, by hosts", *map(str, counts)],
        [[title, *(f"{each[key]:.2f}" for each in found)] for key, title in titles.items()],
    )


def footprint(_: Path) -> None:
    layouts = {"2 ranks on 1 host": ["host1:2"], "2 hosts of 2": ["host1:2", "host2:2"]}
    with make_hosts(2) as hosts:
        for name in hosts.names:
            hosts.shell("mount -n -t tmpfs -o size=64m shm /dev/shm", on=name)
        found = [report_of(hosts, slots, "footprint.py", 3, 256) for slots in layouts.values()]
    lines = {
        "Share of a core while idle": lambda it: f"{it['idle_share']:.4%}",
        "Wake-ups in 3 idle seconds": lambda it: str(it["wake_ups"]),
        "Shared MiB in use after collectives of 32 MiB": lambda it: f"{it['shared_mib'][0]:.1f}",
        "The same after 256 MiB": lambda it: f"{it['shared_mib'][1]:.1f}",
        "Shared MiB mapped": lambda it: f"{it['mapped_mib']:.1f}",
        "Bytes used of a 64 MiB `/dev/shm`": lambda it: str(it["dev_shm_bytes"]),
    }
    print_table(
        ["The most of any rank", *layouts],
        [[title, *map(cell, found)] for title, cell in lines.items()],
    )


if __name__ == "__main__":
    run_section(__doc__, speed, slow_links, traffic, footprint)
