"""The PyTorch example, as it is, with its gradients going through each stand-in NCCL."""

import re
import sys

import pytest
from fake_machine import fake_machine
from gpu_jobs import NEWEST, VERSIONS, warnings_of
from support import ROOT, hvdrun

EXAMPLE = ROOT / "examples" / "pytorch" / "train.py"
STEPS = 144


@pytest.mark.parametrize(
    "nccl", [pytest.param(v, marks=[] if v == NEWEST else pytest.mark.slow) for v in VERSIONS]
)
def test_the_example_trains_through_nccl(nccl, tmp_path):
    env = fake_machine(tmp_path / "machine", gpus=2, nccl=nccl)
    result = hvdrun("-np", 2, sys.executable, EXAMPLE, env=env, timeout=280).check()
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", result.stdout)[1]) > 97
    assert f"{STEPS}/{STEPS}" in result.stderr
    calls = [int(count) for count in re.findall(r"NCCL calls: (\d+)", result.stderr)]
    assert len(calls) == 2 and min(calls) >= STEPS
    assert warnings_of(result) == []
