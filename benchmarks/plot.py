"""Draws a table of microseconds by size as bytes per second.

Usage: plot.py SVG_FILE <TABLES
"""

from __future__ import annotations

import sys
from pathlib import Path

import matplotlib
from contenders import bytes_in
from matplotlib.figure import Figure


def draw(tables: str, path: Path) -> None:
    """Plots the rows of the first Markdown table, but for its ratios."""
    lines = tables.split("\n\n")[0].splitlines()
    heading, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    sizes = [bytes_in(label) for label in heading[1:]]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for title, *times in (row for row in rows if "÷" not in row[0]):
        rates = [size / float(microseconds) / 1e3 for size, microseconds in zip(sizes, times)]
        style = "o-" if title.startswith("hvdrun") else "s--"
        axes.semilogx(sizes, rates, style, label=title, markersize=4)
    axes.set_xticks(sizes, heading[1:])
    axes.minorticks_off()
    axes.set(title="Allreduce of two ranks on one host", ylabel="GB/s (higher is better)")
    axes.grid(alpha=0.3)
    axes.legend()
    # The same figures then give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hvdrun"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(sys.stdin.read(), Path(sys.argv[1]))
