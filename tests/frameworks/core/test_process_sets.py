import os

import numpy as np
import pytest

import horovod.numpy as hvd

pytestmark = pytest.mark.ranks("2+1")


@pytest.fixture(autouse=True)
def not_initialized(layout, monkeypatch):
    monkeypatch.setenv("HOROVOD_DYNAMIC_PROCESS_SETS", "0")
    hvd.shutdown()
    yield
    hvd.shutdown()  # Drops the test's sets.


def test_static_sets():
    ends, single = hvd.ProcessSet(np.array([2, 0])), hvd.ProcessSet([1])
    assert (ends.process_set_id, ends.size(), ends.rank()) == (None, None, None)
    hvd.init(process_sets=[ends, single])
    assert str(ends) == "ProcessSet(process_set_id=1, ranks=[0, 2], mpi_comm=None)"
    assert (single.process_set_id, ends.size(), ends.included()) == (2, 2, hvd.rank() != 1)
    assert (hvd.global_process_set.ranks, hvd.global_process_set.rank()) == ([0, 1, 2], hvd.rank())
    if ends.included():
        assert ends.rank() == hvd.rank() // 2
        assert hvd.broadcast_object(hvd.rank(), 2, process_set=ends) == 2
        hvd.barrier(ends)
        with pytest.raises(ValueError, match="root"):
            hvd.broadcast(np.ones(1), 1, process_set=ends)
        with pytest.raises(NotImplementedError):
            hvd.allreduce(np.ones(1), op=hvd.Adasum, process_set=ends)
    else:
        for call in (ends.rank, lambda: hvd.allreduce(1, process_set=ends)):
            with pytest.raises(ValueError, match=r"rank 1 .*not"):
                call()
    for call in (lambda: hvd.add_process_set([0]), lambda: hvd.remove_process_set(ends)):
        with pytest.raises(ValueError, match="dynamic"):
            call()
    hvd.barrier()
    hvd.shutdown()
    assert ends.process_set_id is None


def test_a_repeated_set_is_an_error_that_leaves_the_runtime_up():
    with pytest.raises(ValueError, match="twice"):
        hvd.init(process_sets=[hvd.ProcessSet(r) for r in ([0], [0], [0, 1, 2], [1, 2])])
    assert hvd.is_initialized()
    later = [hvd.ProcessSet([1, 2]), hvd.ProcessSet([0])]
    hvd.init(process_sets=later)
    assert [process_set.process_set_id for process_set in later] == [2, 1]


def test_ranks_must_pass_the_same_sets():
    with pytest.raises(ValueError, match=r"ranks \[0\].*ranks \[1\]"):
        hvd.init(process_sets=[hvd.ProcessSet([int(os.environ["HOROVOD_RANK"])])])


def test_dynamic_sets():
    hvd.init(process_sets="Dynamic")
    sets = [hvd.add_process_set(ranks) for ranks in ([0], [0, 1], hvd.ProcessSet([1, 2]))]
    assert [process_set.process_set_id for process_set in sets] == [1, 2, 3]
    for ranks in ([1, 0], [0, 1, 2], [], [1, 1], [3], [-1], ["0"], 1):
        with pytest.raises(ValueError, match="ranks"):
            hvd.add_process_set(ranks)
    assert [hvd.remove_process_set(s) for s in (sets[2], sets[0], sets[0])] == [True, True, False]
    assert hvd.remove_process_set(hvd.global_process_set) is False
    with pytest.raises(ValueError, match="not registered"):
        hvd.allreduce(1, process_set=sets[0])
    assert [hvd.add_process_set(s).process_set_id for s in (sets[0], sets[2], [2])] == [3, 1, 4]


def test_a_set_progresses_while_another_waits():
    first, second = hvd.ProcessSet([0, 1]), hvd.ProcessSet([1, 2])
    hvd.init(process_sets=[first, second])
    if hvd.rank() == 1:
        waiting = hvd.allreduce_async(np.ones(1), name="x", op=hvd.Sum, process_set=first)
    if second.included():
        for _ in range(10):
            assert hvd.allreduce(np.full(1, 4), name="x", op=hvd.Sum, process_set=second) == 8
    hvd.barrier()
    if hvd.rank() == 0:
        waiting = hvd.allreduce_async(np.ones(1), name="x", op=hvd.Sum, process_set=first)
    assert hvd.rank() == 2 or hvd.synchronize(waiting) == 2
