"""Runs an example that takes --save, and compares what it learns on one rank and on two."""

import re
import sys

import numpy as np

from support import ROOT, Launch

EXAMPLES = ROOT / "examples"


def train(framework, folder, *launcher, wrapper=()):
    """Returns the weights and the output of a run that has learnt the digits."""
    file = folder / "weights.npz"
    command = [*launcher, sys.executable, *wrapper, EXAMPLES / framework / "train.py"]
    with Launch([*command, "--save", file], cwd=folder) as launch:
        result = launch.finish(timeout=240).check()
    [percent] = re.findall(r"held-out accuracy: ([\d.]+)%", result.stdout)
    assert float(percent) >= 96
    with np.load(file) as weights:
        return dict(weights), result


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for name, weight in expected.items():
        np.testing.assert_allclose(actual[name], weight, atol=1e-4, err_msg=name)
