"""The examples that use torch.distributed learn, and go on after a worker is killed."""

import importlib.util
import os
import re
import signal

import pytest
from support import ROOT, hvdrun, require, start_hvdrun

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"
CPU = {"CUDA_VISIBLE_DEVICES": ""}


def last_lines(output):
    """The last loss, and the accuracy."""
    *_, loss, accuracy = output.splitlines()
    assert float(re.search(r"held-out accuracy: ([\d.]+)% .* 2 ranks", accuracy)[1]) >= 96
    return loss, accuracy


@pytest.mark.parametrize(
    ("script", "flag", "progress"),
    [("train_ddp.py", "--checkpoint", "epoch 3:"), ("train_fsdp.py", "--snapshots", "step 20:")],
)
def test_a_killed_worker_changes_nothing(script, flag, progress, tmp_path):
    command = ["--nproc-per-node", 2, "--max-restarts", 1, EXAMPLES / "pytorch" / script, flag]
    undisturbed = hvdrun(*command, tmp_path / "undisturbed", env=CPU).check()
    with start_hvdrun(*command, tmp_path / "killed", env=CPU) as job:
        pid = re.search(r"process (\d+) is rank 1", job.wait_for(progress).stdout)[1]
        os.kill(int(pid), signal.SIGKILL)
        result = job.finish().check()
    first, second = re.findall(r"is rank 0 of 2 from \w+ (\d+)", result.stdout)
    assert int(first) == 0 < int(second)
    assert last_lines(result.stdout) == last_lines(undisturbed.stdout)


def test_a_pretrained_model_is_fine_tuned_and_resumes(tmp_path):
    found = all(map(importlib.util.find_spec, ("accelerate", "transformers")))
    require(found, "Accelerate and Transformers, which scripts/test --all installs")

    def losses(steps):
        command = ["-np", 2, EXAMPLES / "transformers/finetune.py", "--steps", steps]
        result = hvdrun(*command, cwd=tmp_path, env=CPU, timeout=140).check()
        found = re.search(r"held-out loss: ([\d.]+) -> ([\d.]+) \(2 ranks\)", result.stdout)
        return float(found[1]), float(found[2])

    before, after = losses(5)
    assert after < 0.8 * before
    # One step from the start could not get this far.
    (tmp_path / "finetuned/checkpoint-99").mkdir()
    assert losses(6)[1] <= after
