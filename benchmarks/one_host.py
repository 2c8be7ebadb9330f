"""Times collectives on one host, from C, beside Open MPI, MPICH, Intel MPI and Gloo.

Collectives that make two copies are bound by the rate at which one core reads another's cache. A
large allreduce passes half of its tensor each way, unless that is in shared memory. A small send
and its receive take about 2,300 instructions, and their bytes and their count cross between the
cores in separate cache lines.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from pathlib import Path

from contenders import Contender, Placement, bytes_in, ratios, row, run_section, take_turns
from tables import figure, print_table

SEED = 1


def cases_of(kind: str, sizes: Sequence[str]) -> list[str]:
    return [f"{kind}:{bytes_in(size)}" for size in sizes]


def allreduce(scratch: Path) -> None:
    sizes = ["4 B", "4 KiB", "256 KiB", "4 MiB", "64 MiB"]
    place = Placement(scratch, 2)
    ours, mpis = place.hvdrun(), place.mpis()
    entries = [(contender, cases_of("allreduce", sizes)) for contender in (ours, *mpis)]
    entries.append((ours, cases_of("shared", sizes)))
    entries += [(ours, cases_of(kind, sizes[2:])) for kind in ("float16", "bfloat16")]
    plain, *theirs, shared, float16, bfloat16 = take_turns(entries, 5)
    print_table(
        ["Microseconds", *sizes],
        [
            row("hvdrun", plain),
            row("hvdrun, in shared memory", shared),
            *(row(mpi.title, times) for mpi, times in zip(mpis, theirs)),
            ratios("hvdrun ÷ the fastest MPI", plain, *theirs),
        ],
    )
    print_table(
        ["Bytes per second, against float32", *sizes[2:]],
        [
            [title, *(f"{wide / narrow:.0%}" for wide, narrow in zip(plain[2:], times))]
            for title, times in (("float16", float16), ("bfloat16", bfloat16))
        ],
    )


def compare_by_case(
    heading: str, cases: dict[str, str], contenders: Sequence[Contender], turns: int
) -> None:
    """A row for each of `cases`, which maps titles to cases. The first contender is hvdrun."""
    times = take_turns([(contender, list(cases.values())) for contender in contenders], turns)
    print_table(
        [heading, *(contender.title for contender in contenders), "hvdrun ÷ the fastest"],
        [
            [*row(title, [ours, *theirs]), figure(ours / min(theirs), 2)]
            for title, ours, *theirs in zip(cases, *times)
        ],
    )


def collectives(scratch: Path) -> None:
    cases = {
        f"{kind}, {size}": f"{kind}:{bytes_in(size)}"
        for kind in ("broadcast", "allgather", "reducescatter", "alltoall")
        for size in ("256 KiB", "4 MiB", "32 MiB")
    }
    for size in ("4 B", "4 KiB", "256 KiB", "4 MiB"):
        cases[f"send and receive, there and back, {size}"] = f"pingpong:{bytes_in(size)}"
    cases["400 asynchronous allreduces of 1 KiB"] = f"many:{400 << 10}"
    place = Placement(scratch, 2)
    compare_by_case("Microseconds", cases, [place.hvdrun(), *place.mpis()], 9)


def random_sizes(scratch: Path) -> None:
    # One from each span of three binary orders of magnitude, up to 8 MiB.
    draw = random.Random(SEED)
    sizes = [4 * int(2 ** draw.uniform(order, order + 3)) for order in range(0, 21, 3)]
    cases = {f"{size:,} B": f"allreduce:{size}" for size in sizes}
    two = Placement(scratch, 2)
    compare_by_case("Microseconds, 2 ranks", cases, [two.hvdrun(), *two.mpis()], 3)
    for place in (Placement(scratch, 3), Placement(scratch, 4)):
        heading = f"Microseconds, {place.ranks} ranks"
        compare_by_case(heading, cases, [place.hvdrun(), place.open_mpi()], 3)


def oversubscribed(scratch: Path) -> None:
    sizes = ["4 B", "4 KiB", "256 KiB", "4 MiB", "16 MiB"]
    cases = cases_of("allreduce", sizes)
    rows = []
    for ranks in (8, 16):
        place = Placement(scratch, ranks)
        gloo = place.gloo()
        ours, theirs = place.hvdrun().measure(cases), gloo.measure(cases)
        rows += [
            row(f"{ranks} ranks: hvdrun", ours),
            row(gloo.title, theirs),
            ratios("hvdrun ÷ Gloo", ours, theirs),
        ]
    print_table(["Microseconds", *sizes], rows)


if __name__ == "__main__":
    run_section(__doc__, allreduce, collectives, random_sizes, oversubscribed)
