import contextlib
import itertools
import os
from pathlib import Path

import pytest
from support import require
from support.agents import Agent, Authority


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "credentials")


@pytest.fixture
def agent(authority):
    with Agent(authority, "--slots", 4, "--gpus", "none") as running:
        yield running


@pytest.fixture
def gpus():
    """The variables of a host with four stand-in GPUs."""
    driver = Path(os.environ.get("HVDRUN_BUILD_DIR", "")) / "tests/gpu/cuda"
    require((driver / "libcuda.so.1").exists(), "the stand-in driver that scripts/setup builds")
    return {"LD_LIBRARY_PATH": driver, "STANDIN_GPUS": 4, "CUDA_VISIBLE_DEVICES": None}


@pytest.fixture
def hold(tmp_path):
    """`hold(agent, "-np", 2)` starts a job that runs until its `release()`, which checks it.

    Each rank's only line is its process id, its agent's, and its GPUs.
    """
    script = """echo $$ $(ps -o ppid= -p $PPID) "[$CUDA_VISIBLE_DEVICES]" ready
        until [ -e "$0" ]; do sleep 0.05; done"""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def start(agent, *options, **keywords):
            gate = tmp_path / f"gate{next(numbers)}"
            job = stack.enter_context(
                agent.start_hvdrun(*options, "sh", "-c", script, gate, **keywords)
            )
            worker, session, job.gpus, _ = job.wait_for("ready").stdout.split(">:")[1].split()[:4]
            job.worker, job.session = int(worker), int(session)
            job.release = lambda: (gate.touch(), job.finish().check())
            return job

        yield start
