"""Runs the benchmarks, and prints their tables or puts them into docs/reference/performance.md."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs/reference/performance.md"
PLOT = HERE.parent / "docs/images/allreduce.svg"
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(HERE.parent)}

# Each checks its results, and prints only Markdown tables.
SCRIPTS = {
    "allreduce": "one_host.py allreduce",
    "collectives": "one_host.py collectives",
    "random-sizes": "one_host.py random-sizes",
    "oversubscribed": "one_host.py oversubscribed",
    "between-hosts": "between_hosts.py speed",
    "slow-links": "between_hosts.py slow-links",
    "traffic": "between_hosts.py traffic",
    "footprint": "between_hosts.py footprint",
    "launch": "launch.py",
    "recovery": "recovery.py",
    "commits": "commits.py",
    "watching": "watching.py",
    "jax": "step_jax.py",
    "torch-allreduce": "allreduce_torch.py",
    "torch-training": "training_torch.py --layouts 2 3",
    "torch-slow-links": "training_torch.py --layouts 1gbit",
    "torch-divided": "training_torch.py --layouts fsdp pipeline",
    "tensorflow": "training_tensorflow.py",
}


def run(section: str, options: list[str]) -> str | None:
    """The section's tables, or None if it failed."""
    script, *arguments = SCRIPTS[section].split()
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as records:
        done = subprocess.run(
            [sys.executable, str(HERE / script), *arguments, *options],
            env={**ENVIRONMENT, "HVDRUN_STATE_DIR": records},
            stdout=subprocess.PIPE,
            text=True,
        )
    outcome = "took" if done.returncode == 0 else "FAILED after"
    print(f"==> {section} {outcome} {time.monotonic() - began:.0f} s", file=sys.stderr)
    return done.stdout.strip() if done.returncode == 0 else None


def place_of(section: str, page: str) -> tuple[int, int]:
    found = re.search(rf"<!-- bench: {re.escape(section)} -->\n(.*?)<!-- end -->", page, re.DOTALL)
    if not found:
        sys.exit(f"{PAGE} has no '<!-- bench: {section} -->' followed by '<!-- end -->'")
    return found.span(1)


def write(section: str, tables: str) -> None:
    page = PAGE.read_text()
    begin, end = place_of(section, page)
    PAGE.write_text(f"{page[:begin]}\n{tables}\n\n{page[end:]}")
    if section == "allreduce":
        plot = [sys.executable, str(HERE / "plot.py"), str(PLOT)]
        subprocess.run(plot, input=tables, text=True, env=ENVIRONMENT, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog="What follows -- goes to the section: try 'scripts/bench recovery -- --help'.",
    )
    parser.add_argument("sections", nargs="*", help=f"by default all: {', '.join(SCRIPTS)}")
    parser.add_argument("--write", action="store_true", help="also update the page and its plot")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options, passed_on = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]
    sections = options.sections or list(SCRIPTS)
    if passed_on and (len(sections) > 1 or options.write):
        parser.error("options after -- need exactly one section, and no --write")
    for section in sections:
        if section not in SCRIPTS:
            parser.error(f"there is no section '{section}'; choose from {', '.join(SCRIPTS)}")
        if options.write:
            place_of(section, PAGE.read_text())

    failed = []
    for section in sections:
        tables = run(section, passed_on)
        if tables is None:
            failed.append(section)
            continue
        print(tables, end="\n\n", flush=True)
        if options.write:
            write(section, tables)
    if failed:
        sys.exit(f"these sections failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
