"""Names that never repeat leave nothing behind in the adapters or the extension."""

import ctypes
import gc
import importlib
import sys

import pytest

pytestmark = pytest.mark.ranks("2")


class HeapFigures(ctypes.Structure):
    """glibc's struct mallinfo."""

    _fields_ = [("counts", ctypes.c_int * 10)]


def in_use():
    """Python's blocks, and the bytes that malloc has given out."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = HeapFigures
    _, _, _, _, mapped, _, _, allocated, _, _ = mallinfo().counts
    return sys.getallocatedblocks(), mapped + allocated


def run_collectives(hvd, ones, numbers):
    for number in numbers:
        name = f"a name that is used once: {number}"
        assert hvd.allreduce(ones, name=name, op=hvd.Sum)[0] == 2
        hvd.synchronize(hvd.allreduce_async(ones))
        hvd.grouped_allreduce([ones, ones], name=name)
        hvd.allgather(ones[: 1 + hvd.rank()], name=name)
        hvd.broadcast(ones, root_rank=number % 2, name=name)
        hvd.alltoall(ones, splits=[1, 3], name=name)
        hvd.reducescatter(ones, name=name)


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_ever_new_names_leave_memory_flat(framework):
    hvd = importlib.import_module(f"horovod.{framework}")
    ones = importlib.import_module(framework).ones(4)
    run_collectives(hvd, ones, range(1000, 1300))
    blocks_before, bytes_before = in_use()
    run_collectives(hvd, ones, range(2000, 3500))
    blocks, heap_bytes = in_use()
    # The least that any one of those calls could leak is 1,500 blocks, or 48,000 bytes.
    assert blocks - blocks_before < 500
    assert heap_bytes - bytes_before < 32_000
