"""When one rank of a plain script fails and the others fail for it, the report is on the first."""

import json
import sys

import pytest
from support import hvdrun

SCRIPT = """if True:
    import atexit, sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 1:
        atexit.register(time.sleep, int(sys.argv[2]))  # So the other rank exits first.
        dist.destroy_process_group()
        if sys.argv[1] == "raises":
            raise ValueError("a bad batch")
    else:
        dist.all_reduce(torch.ones(3))
"""


@pytest.mark.parametrize("delay", [2, pytest.param(600, marks=pytest.mark.slow)])
def test_the_rank_that_raised_is_quoted_though_it_exits_last(delay):
    result = hvdrun("-np", 2, sys.executable, "-c", SCRIPT, "raises", delay)
    assert result.status != 0 and "by peer" in "".join(result.err(0)), result
    *quoted, report = result.messages
    assert "rank 1 on localhost" in report and report.endswith(", after ValueError: a bad batch")
    assert quoted[-1].endswith(" ValueError: a bad batch") and "by peer" not in "".join(quoted)


@pytest.mark.slow
def test_a_rank_that_finishes_early_is_named():
    report = hvdrun("-np", 2, sys.executable, "-c", SCRIPT, "finishes", 2).check(1).messages[-1]
    assert "rank 1 on localhost left the job early" in report and "run out of batches" in report


def test_the_error_file_of_record_is_read_and_kept(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os\n"
        "from torch.distributed.elastic.multiprocessing.errors import record\n"
        "os.dup2(os.open(os.devnull, os.O_WRONLY), 2)\n"
        "record(lambda: {}['lr'])()\n"
    )
    result = hvdrun("--standalone", "--log-dir=logs", "train.py", cwd=tmp_path).check(1)
    assert result.messages[-1].endswith("exited with status 1, after KeyError: 'lr'")
    assert 'train.py", line 4, in <lambda>' in result.stderr
    [kept] = tmp_path.glob("logs/*/attempt_0/0/error.json")
    assert json.loads(kept.read_text())["message"]["message"] == "KeyError: 'lr'"
