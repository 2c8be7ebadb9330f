"""OMP_NUM_THREADS and --bind. tests/unit has larger machines."""

import os
import sys

from support import hvdrun, require

SHOW = [
    sys.executable,
    "-c",
    "import os; print(os.environ['OMP_NUM_THREADS'], *sorted(os.sched_getaffinity(0)))",
]


def shares(ranks, *options, threads=None):
    result = hvdrun("-np", ranks, *options, *SHOW, env={"OMP_NUM_THREADS": threads}).check()
    lines = [[int(word) for word in result.out(rank)[0].split()] for rank in range(ranks)]
    return [line[0] for line in lines], [set(line[1:]) for line in lines]


def test_ranks_divide_the_cores_unless_told_otherwise():
    (alone,), (cpus,) = shares(1)
    assert 1 <= alone <= len(cpus) and cpus == os.sched_getaffinity(0)
    assert shares(2) == ([max(alone // 2, 1)] * 2, [cpus] * 2)
    assert shares(2, "-H", "localhost:1,127.0.0.1:1")[0] == [max(alone // 2, 1)] * 2
    assert shares(2, threads=7)[0] == shares(2, "-x", "OMP_NUM_THREADS=7")[0] == [7, 7]


def test_bound_ranks_have_cores_of_their_own():
    require(len(os.sched_getaffinity(0)) > 1, "two processors")
    (cores,), (cpus,) = shares(1, "--bind")
    _, (first, second) = shares(2, "--bind")
    assert first | second == cpus == os.sched_getaffinity(0)
    # The two processors may be threads of one core.
    assert first.isdisjoint(second) or cores == 1
