"""Calls JAX's CUDA handler as XLA would, with stand-in device memory. See python/xla/ffi.h."""

import ctypes
import os
import struct
from pathlib import Path

import numpy as np
import standin_cuda as cuda
from gpu_api import SUM, Tensor, run_scenario

handler = ctypes.CDLL(str(Path(os.environ["HVD_LIBRARY"]).with_name("libhvd_xla.so"))).hvd_xla_cuda
handler.argtypes, handler.restype = [ctypes.c_void_p], ctypes.c_void_p
Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
FLOAT32, TOKEN, EXECUTE = 11, 17, 3
ALLREDUCE, ALLGATHER = 0, 2
alive = []


def place(data):
    alive.append(ctypes.create_string_buffer(data))
    return ctypes.addressof(alive[-1])


def words(*values):
    """Every field of the interface's structs is padded to eight bytes."""
    return place(struct.pack(f"{len(values)}q", *values))


def text(value):
    return words(place(value.encode()), len(value))


def answer(value):
    """A function of the interface that writes `value` to the fourth field of its argument."""

    def write(query):
        ctypes.c_int64.from_address(query + 24).value = value

    alive.append(Function(write))
    return ctypes.cast(alive[-1], ctypes.c_void_p).value


def buffers(tensors):
    items = [words(48, 0, FLOAT32, t.address, len(t.shape), words(*t.shape)) for t in tensors]
    return 40, 0, 1 + len(items), 0, words(words(48, 0, TOKEN, 0, 0, 0), *items)


def call(me, kind, inputs, outputs):
    numbers = {"kind": kind, "process_set": 0, "op": SUM, "root_rank": 0}
    numbers.update(rank=me.rank, size=me.size)
    values = {name: words(0, words(value)) for name, value in numbers.items()}
    values["prescale"] = values["postscale"] = words(0, place(struct.pack("d", 1)))
    values["name"] = text("test")
    attributes = 48, 0, len(values), 0, words(*map(text, values)), words(*values.values())
    # A failure calls the null function, so the rank dies.
    functions = *[0] * 4, answer(me.stream.handle), *[0] * 12, answer(me.device)
    api = words(8 * (6 + len(functions)), *[0] * 5, *functions)
    assert not handler(
        words(0, 0, api, 0, EXECUTE, *buffers(inputs), *buffers(outputs), *attributes)
    )


def results_are_ordered_on_xlas_stream(me):
    me.stream.delay(0.1)
    tensors = [me.tensor([me.rank + 1] * 3), me.tensor([[me.rank]])]
    gathered = Tensor((6,), "float32")
    call(me, ALLREDUCE, tensors, tensors)
    call(me, ALLGATHER, tensors[:1], [gathered])
    assert tensors[1].read(me.stream).tolist() == [[1]]
    np.testing.assert_array_equal(gathered.read(me.stream), 3)
    assert cuda.counter("nccl_calls") > 0


if __name__ == "__main__":
    run_scenario(globals())
