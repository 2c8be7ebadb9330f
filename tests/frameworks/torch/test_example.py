import re

import pytest
from support import ROOT, Launch

FOLDER = ROOT / "examples" / "pytorch"


def accuracy(output):
    [percent] = re.findall(r"held-out accuracy: ([\d.]+)%", output)
    return float(percent)


@pytest.mark.slow
def test_sixteen_ranks_on_two_hosts_learn_the_digits(hosts):
    sent = hosts.bytes_sent("host2")
    command = "hvdrun -np 16 -H host1:4,host2:4 python train.py"
    result = hosts.run(command.split(), cwd=FOLDER, timeout=280).check()
    assert accuracy("\n".join(result.out(0))) >= 97
    assert "16 ranks" in result.stdout
    assert any(re.search(r"epoch 12/12: 100%.*loss=", line) for line in result.err(0))
    assert [result.out(rank) + result.err(rank) for rank in range(1, 16)] == [[]] * 15
    # 144 steps, each with the gradients of 10,026 parameters.
    assert hosts.bytes_sent("host2") - sent > 144 * 10_026 * 4 / 2


def test_plain_python_is_a_job_of_one():
    with Launch(["python", "train.py"], cwd=FOLDER, env={"OMP_NUM_THREADS": 1}) as launch:
        assert accuracy(launch.finish().check().stdout) >= 97
