import contextlib
import itertools

import pytest
from support.agents import Agent, Authority


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "credentials")


@pytest.fixture
def agent(authority):
    with Agent(authority, "--slots", 4, "--gpus", "none") as running:
        yield running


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
