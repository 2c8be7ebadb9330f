"""The Keras example, on each back end: two ranks that lose one give the model of one process."""

import re
import sys

import keras
import pytest
from keras_reference import BACKENDS, assert_close
from support import ROOT, Launch, hvdrun

EXAMPLE = ROOT / "examples" / "keras" / "train_elastic.py"
# Hides the frameworks that the back end can do without, takes a step before the state is made as
# Horovod's users do, and kills one rank in the third epoch.
WRAPPER = """
import os, runpy, signal, sys
from importlib.machinery import PathFinder

class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name in os.environ["ABSENT"].split() else super().find_spec(name, *rest)

sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
import numpy as np
import horovod.keras as hvd

def state_after_a_step(model, make=hvd.elastic.KerasState, **values):
    model.fit(np.zeros((60, 64), "float32"), np.arange(60) % 10, 60, verbose=0)
    return make(model, **values)

def die(self, batch, logs=None):
    if (self.state.epoch, batch, hvd.rank()) == (2, 5, int(os.environ["VICTIM"])):
        if not os.path.exists("killed"):
            open("killed", "x").close()
            os.kill(os.getpid(), signal.SIGKILL)

hvd.elastic.KerasState = state_after_a_step
hvd.elastic.UpdateEpochStateCallback.on_batch_end = die
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def example(path):
    return [sys.executable, "-c", WRAPPER, EXAMPLE, "--epochs", 6, "--save", path]


def environment(backend, victim):
    absent = " ".join({"tensorflow", "torch", "jax"} - {backend})
    return {"KERAS_BACKEND": backend, "ABSENT": absent, "VICTIM": victim, "OMP_NUM_THREADS": 1}


def weights(path):
    return keras.models.load_model(path).get_weights()


# JAX is the quickest to start, and has the most to mend after a failure.
@pytest.fixture(
    scope="module",
    params=[
        each if each == "jax" else pytest.param(each, marks=pytest.mark.slow) for each in BACKENDS
    ],
)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def alone(backend, tmp_path_factory):
    """The weights that one process arrives at."""
    path = tmp_path_factory.mktemp(backend) / "alone.keras"
    with Launch(example(path), env=environment(backend, -1)) as launch:
        launch.finish(240).check()
    return weights(path)


def check(result, path, alone):
    [percent] = re.findall(r"held-out accuracy: ([\d.]+)%", result.check().stdout)
    assert float(percent) >= 95
    assert_close(weights(path), alone, 1e-3)


@pytest.mark.slow
def test_two_ranks_match_one_process(backend, alone, tmp_path):
    path = tmp_path / "model.keras"
    result = hvdrun("-np", 2, *example(path), env=environment(backend, -1), timeout=240)
    check(result, path, alone)
    assert "2 ranks" in result.stdout


@pytest.mark.parametrize(
    ("victim", "ranks"), [(0, 2), pytest.param(1, 1, marks=pytest.mark.slow)], ids=["0of2", "1of1"]
)
def test_a_killed_rank_changes_nothing(backend, alone, victim, ranks, tmp_path):
    """With two ranks as the minimum, the job waits for the replacement."""
    path = tmp_path / "model.keras"
    result = hvdrun(
        *("-np", 2, "--min-np", ranks, "-H", "localhost:2", *example(path)),
        env=environment(backend, victim),
        cwd=tmp_path,
        timeout=240,
    )
    check(result, path, alone)
    assert (tmp_path / "killed").exists()
    assert re.findall(r"Epoch (\d)/6", result.stdout) == list("1233456")


@pytest.mark.slow
def test_the_static_example_learns_the_digits(backend):
    command = [sys.executable, EXAMPLE.with_name("train.py")]
    result = hvdrun("-np", 2, *command, env={"KERAS_BACKEND": backend}, timeout=240).check()
    [percent] = re.findall(r"held-out accuracy: ([\d.]+)% \(\d+ images, 2 ranks", result.stdout)
    assert float(percent) >= 95
