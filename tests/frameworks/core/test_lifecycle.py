"""Joining and leaving the job, signals and forks."""

import gc
import os
import signal
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

import horovod.numpy as hvd

pytestmark = pytest.mark.ranks("2", "1+1")


def press_ctrl_c_soon():
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()


def test_after_shutdown():
    hvd.shutdown()
    hvd.shutdown()
    assert not hvd.is_initialized() and hvd.gloo_enabled()
    for query in (hvd.rank, hvd.size, hvd.local_rank, hvd.cross_size, hvd.stop_timeline):
        with pytest.raises(ValueError, match="not been initialized"):
            query()
    for operation in (hvd.allreduce, hvd.allgather, hvd.reducescatter, hvd.broadcast_object):
        with pytest.raises(hvd.HorovodInternalError, match="init"):
            operation(np.ones(2))
    hvd.init()
    handle = hvd.allreduce_async(np.ones(1))
    assert (handle, hvd.synchronize(handle)) == (1, 1)


def test_a_rank_that_leaves_fails_the_others_operations():
    if hvd.rank() == 0:
        for _ in range(2):
            with pytest.raises(hvd.HorovodInternalError, match="rank 1") as caught:
                hvd.allreduce(np.ones(1))
            assert not isinstance(caught.value, hvd.HorovodMismatchError)
    hvd.shutdown()


def test_shutdown_ends_another_threads_wait():
    timer = threading.Timer(0.2, hvd.shutdown)
    timer.start()
    with pytest.raises(hvd.HorovodInternalError):
        hvd.allreduce(np.ones(1), name=f"only on rank {hvd.rank()}")
    timer.join()


def test_ctrl_c_during_a_blocked_collective():
    if hvd.rank() == 0:
        array = np.ones(1 << 20)
        alive = weakref.ref(array)
        handle = hvd.allreduce_async(np.ones(1), name="resumed", op=hvd.Sum)
        for wait in (
            lambda x: hvd.allreduce_(x, name="dropped"),
            lambda _: hvd.synchronize(handle),
        ):
            press_ctrl_c_soon()
            with pytest.raises(KeyboardInterrupt):
                wait(array)
        del array
        gc.collect()
        assert alive() is not None, "the runtime still needs that buffer"
    hvd.barrier()
    if hvd.rank() == 1:
        assert (hvd.allreduce(np.full(1 << 20, 3.0), name="dropped") == 2).all()
        handle = hvd.allreduce_async(np.ones(1), name="resumed", op=hvd.Sum)
    assert hvd.synchronize(handle) == 2
    hvd.barrier()
    hvd.barrier()
    assert hvd.rank() == 1 or alive() is None


def test_a_forked_child_knows_its_rank_and_cannot_disturb_the_job():
    rank, handle = hvd.rank(), hvd.allreduce_async(np.ones(1), name=f"from {hvd.rank()}")
    child = os.fork()
    if child == 0:
        status = 1
        try:
            assert hvd.rank() == rank
            for call in (lambda: hvd.allreduce(np.ones(1)), lambda: hvd.synchronize(handle)):
                with pytest.raises((ValueError, hvd.HorovodInternalError), match="fork"):
                    call()
            hvd.shutdown()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    hvd.allreduce(np.ones(1), name=f"from {1 - rank}")
    assert hvd.synchronize(handle) == 1


def test_hundreds_of_cycles_with_operations_pending_leak_nothing():
    def usage():
        return {
            "descriptors": len(os.listdir("/proc/self/fd")),
            "threads": len(os.listdir("/proc/self/task")),
            "shared mappings": Path("/proc/self/maps").read_text().count(" rw-s "),
            "megabytes": int(Path("/proc/self/statm").read_text().split()[1]) // 256,
        }

    for cycle in range(300):
        hvd.init()
        unmatched = np.ones(1 << 16)
        alive = weakref.ref(unmatched)
        hvd.allreduce_async_(unmatched, name=f"only on rank {hvd.rank()}")
        del unmatched
        assert hvd.allreduce(np.full(1 << 15, cycle), op=hvd.Sum)[-1] == 2 * cycle
        hvd.shutdown()
        assert alive() is None
        if cycle == 20:
            early = usage()
    # The kernel may list a thread for a moment after it was joined.
    slack = {"threads": 2, "megabytes": 8}
    assert {k: v for k, v in usage().items() if v > early[k] + slack.get(k, 0)} == {}
