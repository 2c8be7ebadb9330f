"""Starts workers on the stand-ins."""

import os
import sys
import tempfile
from pathlib import Path

from support import hvdrun

HERE = Path(__file__).parent
BUILD = Path(os.environ.get("HVDRUN_BUILD_DIR", "set HVDRUN_BUILD_DIR with scripts/setup"))
STANDINS = BUILD / "tests" / "gpu"
RUNTIME = BUILD / "runtime" / "libhvd.so"
VERSIONS = (2803, 21803, 21903, 22501, 22809)
OLDEST, MIDDLE, NEWEST = VERSIONS[::2]


def nccl_library(version):
    return STANDINS / f"nccl-{version}" / "libnccl.so.2"


def standin_environment(nccl=NEWEST):
    folders = [STANDINS / name for name in ("cuda", f"nccl-{nccl}")]
    assert all(folder.is_dir() for folder in folders), f"{STANDINS} has not been built"
    return {
        "LD_LIBRARY_PATH": ":".join(map(str, folders)),
        "HVD_LIBRARY": RUNTIME,
        "CUDA_VISIBLE_DEVICES": None,
        "OMP_NUM_THREADS": 1,
        "OPENBLAS_NUM_THREADS": 1,
    }


def run_on_standins(ranks, *command, nccl=NEWEST, hosts=None, timeout=120, **env):
    """Runs the command under hvdrun. The other keywords are environment variables.

    With `hosts`, the last rank is on a second host.
    """
    launch, placement = (
        (hosts.hvdrun, ["-H", f"host1:{ranks - 1},host2:1"]) if hosts else (hvdrun, [])
    )
    with tempfile.TemporaryDirectory(prefix="nccl") as folder:
        env = {**standin_environment(nccl), "STANDIN_DIR": folder, **env}
        return launch("-np", ranks, *placement, *command, env=env, timeout=timeout)


def run_scenario(script, ranks, *arguments, **options):
    return run_on_standins(ranks, sys.executable, HERE / script, *arguments, **options)


def passes(result, ranks):
    """Checks that every rank got to its end, and returns the result."""
    result.check()
    assert [result.out(rank)[-1:] for rank in range(ranks)] == [["done"]] * ranks, result
    return result


def warnings_of(result):
    """The reasons that were given for going through the host."""
    mark = "go through host memory, which is slower: "
    return sorted(line.partition(mark)[2] for line in result.stderr.splitlines() if mark in line)
