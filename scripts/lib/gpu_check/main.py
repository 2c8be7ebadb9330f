"""Checks hvdrun on this machine's GPUs: results, training, failures, and speed beside DDP."""

from __future__ import annotations

import argparse
import atexit
import shutil
import signal
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from gpu_check import installation
from gpu_check.checks import CHECKS, MACHINE, Check, select
from gpu_check.launch import Machine
from gpu_check.logs import Logs
from gpu_check.report import Report
from gpu_check.runner import Runner


def _parser() -> argparse.ArgumentParser:
    names = f"The checks, in order: {', '.join(check.name for check in CHECKS)}."
    parser = argparse.ArgumentParser(
        prog="gpu-check",
        description=__doc__,
        epilog=textwrap.fill(names, break_on_hyphens=False),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("checks", nargs="*", help="run only the checks whose names start with one of these")
    add("--budget", type=float, default=540, metavar="SECONDS", help="for the whole run (540)")
    add("--logs", type=Path, metavar="DIR", help="write the output, stacks and a summary there")
    add("--small", action="store_true", help="use small tensors and few repetitions")
    add("--cpu", action="store_true", help="rehearse without a GPU; implies --small")
    return parser


def _run(runner: Runner, waiting: list[Check]) -> int:
    machine, report = runner.machine, runner.report
    runner.run_next_job(waiting)
    gpus = report.outcomes[MACHINE.name].figures.get("gpus")
    if gpus == [] and not machine.cpu:
        print("PyTorch sees no GPU. --cpu rehearses this script without one.", file=sys.stderr)
        return 2
    machine.gpus = len(gpus) if gpus else 1
    while waiting:
        runner.run_next_job(waiting)
    return report.conclude()


def main() -> int:
    started, parser = time.monotonic(), _parser()
    options = parser.parse_args()
    if not 0 < options.budget < 1e6:
        parser.error("--budget must be a positive number of seconds, below a million")
    # Exiting by an exception stops the running job.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    scratch = Path(tempfile.mkdtemp(prefix="gpu-check-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)  # A dying rank may still write.
    try:
        checks = select(options.checks)
        logs = Logs(options.logs or scratch / "logs")
        hvdrun = installation.prepare(scratch)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    machine = Machine(hvdrun, scratch, options.cpu, options.small or options.cpu)
    settings = {"budget": options.budget, "cpu": machine.cpu, "small": machine.small}
    report = Report(checks, logs, settings)
    return _run(Runner(machine, report, logs, started + options.budget), checks)
