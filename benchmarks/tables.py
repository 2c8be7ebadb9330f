"""The benchmarks' results, as Markdown."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tabulate import tabulate


def figure(value: float, digits: int = 3) -> str:
    return f"{value:.{max(0, digits - 1 - math.floor(math.log10(value)))}f}"


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    align = ["left", *["right"] * (len(heading) - 1)]
    table = tabulate(list(rows), heading, "pipe", disable_numparse=True, colalign=align)
    print(table, end="\n\n", flush=True)
