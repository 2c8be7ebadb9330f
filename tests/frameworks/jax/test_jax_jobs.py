"""Whole JAX jobs: the example, ranks that die, and ranks that exit with work outstanding."""

import re
import sys

import pytest
from support import hvdrun
from support.digits_example import assert_same_weights, train

# Runs the example. One rank dies after the third commit, so the other is inside a jitted step.
KILLER = """
import os, pathlib, runpy, sys
import horovod.jax as hvd

victim, commit = int(sys.argv[1]), hvd.elastic.JaxState.commit

def commit_and_die(state):
    commit(state)
    if hvd.rank() == victim and state.epoch == 3 and not os.path.exists("killed"):
        pathlib.Path("killed").touch()
        os.kill(os.getpid(), 9)

hvd.elastic.JaxState.commit = commit_and_die
del sys.argv[:2]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return train("jax", tmp_path_factory.mktemp("alone"))[0]


@pytest.mark.slow
def test_two_ranks_match_one_process(one_process, tmp_path):
    weights, result = train("jax", tmp_path, "hvdrun", "-np", 2)
    assert result.stdout.count("2 ranks") == 20
    assert_same_weights(weights, one_process)


@pytest.mark.parametrize(
    ("victim", "fewest"), [(0, 1), pytest.param(1, 2, marks=pytest.mark.slow)], ids=["0", "1"]
)
def test_the_example_survives_a_killed_rank(one_process, tmp_path, victim, fewest):
    launcher = "hvdrun", "-np", 2, "--min-np", fewest, "-H", "localhost:2"
    weights, _ = train("jax", tmp_path, *launcher, wrapper=("-c", KILLER, victim))
    assert (tmp_path / "killed").exists()
    assert_same_weights(weights, one_process)


RESIZING = """
import contextlib, os, time, jax, numpy as np
import horovod.jax as hvd

hvd.init()

@jax.jit
def step(x):
    return hvd.allreduce(x + hvd.rank()), hvd.allgather(x).size, hvd.reducescatter(np.ones(6)).size

ahead_of_time = jax.jit(hvd.reducescatter).lower(np.ones(6)).compile()

@hvd.elastic.run
def train(state):
    if hvd.size() == 1:
        try:
            ahead_of_time(np.ones(6)).block_until_ready()
        except Exception as error:
            print("refused:", error)
        with contextlib.suppress(Exception):
            hvd.barrier()
    while len(state.sizes) < 3:
        size = hvd.size()
        mean, gathered, share = step(np.zeros(1))
        assert (mean, gathered, share) == ((size - 1) / 2, size, 6 // size)
        if size not in state.sizes[-1:]:
            state.sizes.append(size)
        if state.sizes == [2] and hvd.rank() == 1:
            os.kill(os.getpid(), 9)
        time.sleep(0.02)
        state.commit()
    print(state.sizes)

train(hvd.elastic.JaxState(sizes=[2]))
"""


@pytest.mark.slow
def test_a_jitted_function_follows_the_job_as_it_shrinks_and_grows():
    elastic = "-np", 2, "--min-np", 1, "-H", "localhost:2"
    result = hvdrun(*elastic, sys.executable, "-c", RESIZING).check()
    assert result.stdout.count("[2, 1, 2]") == 2
    assert re.search("refused: .*(compiled for rank 0 of 2|6 rows instead of 3)", result.stdout)


EXITING = """
import jax, numpy as np
import horovod.jax as hvd

hvd.init()
side = 1500 if hvd.rank() else 1
result = jax.jit(lambda m: hvd.allreduce((m @ m)[0].max(), op=hvd.Sum))(np.ones((side, side)))
if hvd.rank() == 0:
    print(result)
"""


@pytest.mark.slow
def test_a_rank_that_exits_first_finishes_what_it_has_dispatched():
    assert hvdrun("-np", 2, sys.executable, "-c", EXITING).check().out(0) == ["1501.0"]
