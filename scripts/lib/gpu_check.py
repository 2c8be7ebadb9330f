"""Checks hvdrun on this machine's GPUs: results, streams, training, a killed rank, and speed."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

WORKER = Path(__file__).with_name("gpu_check_worker.py")
EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "pytorch" / "train.py"
# Warnings which mean that the numbers, however right, did not come from NCCL and our kernel.
DETOURS = re.compile(r".*(share a GPU|has no NCCL|has NCCL .* but|scaling kernel).*")


class CheckFailed(Exception):
    pass


@dataclass
class Machine:
    ranks: int
    mode: str  # "gpus", "one-gpu" or "cpu"
    timeout: float

    def run(self, *task: str, status: int = 0, env: dict[str, str] | None = None) -> list[str]:
        """Runs a task of the worker on all ranks, and returns what they printed."""
        launcher = ["hvdrun", "-np", str(self.ranks), "-H", f"localhost:{self.ranks}"]
        command = [*launcher, sys.executable, str(WORKER), self.mode, *task]
        try:
            job = subprocess.run(
                command,
                env={**os.environ, **(env or {})},
                capture_output=True,
                text=True,
                errors="replace",
                timeout=self.timeout,
            )
        except subprocess.TimeoutExpired as error:
            output = b"".join([error.stdout or b"", error.stderr or b""]).decode(errors="replace")
            raise CheckFailed(f"no end after {self.timeout:.0f} s\n{output}") from None
        if job.returncode != status:
            raise CheckFailed(f"exit status {job.returncode}\n{job.stdout}{job.stderr}")
        if detour := DETOURS.search(job.stderr):
            raise CheckFailed(detour[0])
        return re.findall(r"<stdout>:(.*)", job.stdout)


def check_operations(machine: Machine) -> list[str]:
    return machine.run("operations")


def check_example(machine: Machine) -> list[str]:
    missing = [name for name in ("sklearn", "tqdm") if importlib.util.find_spec(name) is None]
    if missing:
        return [f"NOT RUN, because the example imports {' and '.join(missing)}"]
    lines = machine.run("example", str(EXAMPLE))
    accuracy = re.search(r"accuracy: ([\d.]+)%", "\n".join(lines))
    if accuracy is None or float(accuracy[1]) < 95:
        raise CheckFailed(f"it did not learn: {lines}")
    return lines


def check_killed_rank(machine: Machine) -> list[str]:
    lines = machine.run("killed_rank", status=137)
    if sum("recovered" in line for line in lines) != machine.ranks - 1:
        raise CheckFailed(f"not every survivor recovered: {lines}")
    return lines


def check_speed(machine: Machine) -> list[str]:
    def measure(**env: str) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            return machine.run("speed", f"{folder}/store", env=env)

    lines = measure()
    if machine.mode != "cpu":
        lines += ["with NCCL_COMM_BLOCKING=1:", *measure(NCCL_COMM_BLOCKING="1")]
    if machine.mode == "one-gpu":
        lines.append("These ranks share a GPU over sockets, so the times say little.")
    return lines


CHECKS = {
    "operations": check_operations,
    "example": check_example,
    "killed-rank": check_killed_rank,
    "speed": check_speed,
}


def find_gpus() -> list[str]:
    import torch

    print(f"PyTorch {torch.__version__}, CUDA {torch.version.cuda}")
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)} (default: all)")
    parser.add_argument("--cpu", action="store_true", help="rehearse this script without a GPU")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each job")
    options = parser.parse_args()
    if unknown := set(options.checks) - set(CHECKS):
        parser.error(f"no such check: {', '.join(sorted(unknown))}")

    # A wheel puts hvdrun beside the interpreter, whether or not its environment is activated.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    gpus = [] if options.cpu else find_gpus()
    build = subprocess.check_output([sys.executable, "-m", "horovod._check_build"], text=True)
    print(build.rpartition("\n\n")[2], end="")
    if not gpus and not options.cpu:
        print("PyTorch sees no GPU. --cpu rehearses this script without one.", file=sys.stderr)
        return 2
    mode = "cpu" if options.cpu else "gpus" if len(gpus) > 1 else "one-gpu"
    machine = Machine(max(2, len(gpus)), mode, options.timeout)
    print(f"{machine.ranks} ranks on {', '.join(gpus) or 'the CPU, which says nothing about GPUs'}")

    failures = 0
    for name in options.checks or CHECKS:
        print(f"\n{name}:", flush=True)
        try:
            lines = CHECKS[name](machine)
        except CheckFailed as failure:
            lines = f"FAILED: {failure}".splitlines()
            failures += 1
        print(*(f"  {line}" for line in lines), sep="\n", flush=True)
    print(f"\n{failures} failed" if failures else "\nnothing failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
