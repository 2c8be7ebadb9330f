"""The conventions of the collectives, and what misuse raises. horovod.torch shares this code."""

import pickle
import threading
import time

import numpy as np
import pytest

import horovod.numpy as hvd

pytestmark = pytest.mark.ranks("3", "2+1")
N = 3


def test_topology(layout):
    places = hvd.allgather_object(
        (hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size())
    )
    if layout == "3":
        assert places == [(0, 3, 0, 1), (1, 3, 0, 1), (2, 3, 0, 1)] and hvd.is_homogeneous()
    else:
        assert places == [(0, 2, 0, 2), (1, 2, 0, 1), (0, 1, 1, 2)] and not hvd.is_homogeneous()


def test_integer_averages_are_exact_and_truncate_toward_zero():
    rank = hvd.rank()
    values = np.array([-1 - (rank > 0), 2**63 - 1 - rank, 2**53 + 1], np.int64)
    assert hvd.allreduce(values).tolist() == [-1, 2**63 - 2, 2**53 + 1]


def test_average_is_deprecated_but_works():
    with pytest.warns(DeprecationWarning, match="average"):
        assert [hvd.allreduce(2.0, average=flag) for flag in (True, False)] == [2, 2 * N]
    with pytest.raises(ValueError, match="replaces"):
        hvd.allreduce(2.0, average=True, op=hvd.Sum)


def test_arrays_that_are_not_plain_memory():
    swapped = np.arange(4, dtype=">f8" if hvd.rank() else "<f8")
    assert hvd.allreduce_(swapped, op=hvd.Sum).tolist() == [0, 3, 6, 9]
    unaligned = np.zeros(17, np.uint8)[1:].view(np.int64)
    unaligned += 1
    assert hvd.allreduce_(unaligned, op=hvd.Sum).tolist() == [N, N]
    assert hvd.allgather([hvd.rank()]).tolist() == [0, 1, 2]
    rounded = hvd.allreduce(np.array([1 + 2.0**-20]), compression=hvd.Compression.fp16)
    assert (rounded.dtype, rounded[0]) == (np.float64, 1)


def test_handles():
    array = np.ones(2)
    if hvd.rank() == 0:
        handle = hvd.allreduce_async_(array, name="late", op=hvd.Sum)
        assert hvd.poll(handle) is False
        with pytest.raises(ValueError, match=r"allreduce\.late"):
            hvd.allreduce_async(array, name="late")
    hvd.barrier()
    if hvd.rank() != 0:
        handle = hvd.allreduce_async_(array, name="late", op=hvd.Sum)
    deadline = time.monotonic() + 60
    while not hvd.poll(handle):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert type(handle) is int and hvd.synchronize(handle) is array and array.tolist() == [N, N]
    assert hvd.synchronize(handle) is None
    with pytest.raises(ValueError, match=f"handle {handle}"):
        hvd.poll(handle)


def test_misuse_is_refused_before_anything_is_sent():
    ones = np.ones(4)
    for call in [
        lambda: hvd.allreduce(np.array(["text"]), name="culprit"),
        lambda: hvd.allreduce(ones, name="culprit", op=17),
        lambda: hvd.allreduce(np.ones(2, int), name="culprit", op=hvd.Adasum),
        lambda: hvd.allreduce(ones * 1j, name="culprit", op=hvd.Min),
        lambda: hvd.allreduce_(np.broadcast_to(1.0, 4), name="culprit"),
        lambda: hvd.allreduce_([1.0], name="culprit"),
        lambda: hvd.grouped_allreduce([], name="culprit"),
        lambda: hvd.broadcast(ones, N, name="culprit"),
        lambda: hvd.broadcast(ones, -1, name="culprit"),
        lambda: hvd.allgather(1.0, name="culprit"),
        lambda: hvd.reducescatter(1.0, name="culprit"),
        lambda: hvd.alltoall(ones, name="culprit"),
        *(
            lambda splits=splits: hvd.alltoall(ones, splits, name="culprit")
            for splits in ([], [1, 1], [2, 2, 2], [2, -1, 1], np.ones(N), np.ones((N, 1), int), 3)
        ),
    ]:
        with pytest.raises(ValueError, match="culprit"):
            call()
    with pytest.raises(hvd.HorovodInternalError, match="culprit"):
        hvd.reducescatter(ones, name="culprit", op=hvd.Max)
    assert hvd.allreduce(ones, name="culprit").tolist() == [1] * 4


@pytest.mark.parametrize(
    "disagree",
    [
        lambda odd: hvd.allreduce(np.ones(2), name="culprit", op=hvd.Max if odd else hvd.Sum),
        lambda odd: hvd.allreduce(np.ones(2), name="culprit", prescale_factor=1.0 + odd),
        lambda odd: hvd.allreduce(np.ones(2), name="culprit", postscale_factor=1.0 + odd),
        lambda odd: hvd.grouped_allreduce([np.ones(2), np.ones(2 + odd)], name="culprit"),
        lambda odd: hvd.grouped_allreduce([np.ones(2)] * (1 + odd), name="culprit"),
        lambda odd: hvd.broadcast(np.ones(2), int(odd), name="culprit"),
        lambda odd: hvd.broadcast(np.ones(2 + odd), 0, name="culprit"),
        lambda odd: hvd.allgather(np.ones((2, 2 + odd)), name="culprit"),
        lambda odd: hvd.alltoall(np.ones(N, int if odd else float), name="culprit"),
        lambda odd: hvd.reducescatter(np.ones(4 + odd), name="culprit"),
    ],
)
def test_disagreement_fails_on_all_ranks_and_the_runtime_survives(disagree):
    with pytest.raises(hvd.HorovodMismatchError, match=r"culprit.*rank 2"):
        disagree(hvd.rank() == 2)
    disagree(False)


def test_join():
    rank = hvd.rank()
    for step in range(rank):
        active = N - 1 - step
        assert hvd.allreduce(np.full(2, 3.0), name=f"mean{step}").tolist() == [active] * 2
        assert hvd.allreduce(np.array(5), op=hvd.Min) == 5
        with pytest.raises(hvd.HorovodMismatchError, match="join"):
            hvd.allgather(np.ones(1), name=f"forbidden{step}")
    assert hvd.join() == N - 1
    assert hvd.allreduce(1, op=hvd.Sum) == N
    for _ in range(50):
        assert len(set(hvd.allgather_object(hvd.join()))) == 1


def test_objects():
    rank, mine = hvd.rank(), {"rank": hvd.rank()}
    assert hvd.broadcast_object(lambda: rank, root_rank=2)() == 2
    assert (hvd.broadcast_object(mine if rank == 0 else None) is mine) == (rank == 0)
    assert hvd.allgather_object("x" * 100_000 * rank or None) == [
        None,
        "x" * 100_000,
        "x" * 200_000,
    ]
    lock = threading.Lock() if rank == 1 else None
    for call in (lambda: hvd.broadcast_object(lock, 1), lambda: hvd.allgather_object(lock)):
        with pytest.raises(TypeError if rank == 1 else pickle.PicklingError, match="pickle"):
            call()
    params = {"w": np.full(3, rank)}
    hvd.broadcast_parameters(params, 1)
    assert params["w"].tolist() == [1, 1, 1]
