"""Calls JAX's CUDA handler as XLA would, with stand-in device memory. See python/xla/ffi.h."""

import ctypes
import os
import struct
import time
from pathlib import Path

import numpy as np
import standin_cuda as cuda
from gpu_api import SUM, Tensor, run_scenario

library = ctypes.CDLL(str(Path(os.environ["HVD_LIBRARY"]).with_name("libhvd_xla.so")))
handler = library.hvd_xla_cuda
handler.argtypes, handler.restype = [ctypes.c_void_p], ctypes.c_void_p
Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
FLOAT32, TOKEN, EXECUTE = 11, 17, 3
ALLREDUCE, ALLGATHER = 0, 2
WHOLE, FIRST_START, START, FINISH, COUNT_STEP = range(5)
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


errors = []


@Function
def new_error(arguments):
    errors.append(ctypes.c_char_p.from_address(arguments + 16).value.decode())
    return 1


def buffers(tensors):
    items = [words(48, 0, FLOAT32, t.address, len(t.shape), words(*t.shape)) for t in tensors]
    return 40, 0, 1 + len(items), 0, words(words(48, 0, TOKEN, 0, 0, 0), *items)


def attempt(me, kind, inputs, outputs, part=WHOLE, bucket=0):
    """Returns the message of the handler's error, if it gives one."""
    numbers = {"kind": kind, "process_set": 0, "op": SUM, "root_rank": 0}
    numbers.update(rank=me.rank, size=me.size, part=part, bucket=bucket)
    numbers.update(counter=7, period=3, first_step=2)
    values = {name: words(0, words(value)) for name, value in numbers.items()}
    values["prescale"] = values["postscale"] = words(0, place(struct.pack("d", 1)))
    values["name"] = text("test")
    attributes = 48, 0, len(values), 0, words(*map(text, values)), words(*values.values())
    functions = ctypes.cast(new_error, ctypes.c_void_p).value, *[0] * 3, answer(me.stream.handle)
    functions += *[0] * 12, answer(me.device)
    api = words(8 * (6 + len(functions)), *[0] * 5, *functions)
    frame = words(0, 0, api, 0, EXECUTE, *buffers(inputs), *buffers(outputs), *attributes)
    return errors.pop() if handler(frame) else None


def call(*arguments):
    error = attempt(*arguments)
    assert error is None, error


def start(me, tensor, bucket, part=START):
    call(me, ALLREDUCE, [tensor], [tensor], part, bucket)


def finish(me, tensor, bucket):
    result = Tensor(tensor.shape, tensor.dtype)
    call(me, ALLREDUCE, [tensor], [result], FINISH, bucket)
    return result


def results_are_ordered_on_xlas_stream(me):
    me.stream.delay(0.1)
    tensors = [me.tensor([me.rank + 1] * 3), me.tensor([[me.rank]])]
    gathered = Tensor((6,), "float32")
    call(me, ALLREDUCE, tensors, tensors)
    call(me, ALLGATHER, tensors[:1], [gathered])
    assert tensors[1].read(me.stream).tolist() == [[1]]
    np.testing.assert_array_equal(gathered.read(me.stream), 3)
    assert cuda.counter("nccl_calls") > 0


def a_bucket_is_reduced_while_xlas_stream_goes_on(me):
    me.check_sum()
    me.stream.delay(0.1)
    early, late = me.tensor([me.rank + 1] * 3), Tensor((2,), "float32")
    start(me, early, 1, FIRST_START)
    release = me.stream.hold()  # Stands for the rest of the backward pass.
    observer, deadline = cuda.Stream(), time.monotonic() + 60
    while early.read(observer).tolist() != [3] * 3:
        assert time.monotonic() < deadline, "the bucket waits for later work"
        time.sleep(0.005)
    me.stream.write(late.address, np.float32([10 * me.rank] * 2))
    start(me, late, 0)
    results = finish(me, early, 1), finish(me, late, 0)
    release()
    assert [result.read(me.stream).tolist() for result in results] == [[3] * 3, [10] * 2]


def a_start_waits_for_no_other_rank(me):
    """Rank 1 starts only after rank 0's starts have returned, and in another order."""
    tensors = [me.tensor([me.rank + bucket]) for bucket in range(2)]
    order = [me.rank, 1 - me.rank]
    if me.rank == 1:
        me.barrier()
    for bucket, part in zip(order, (FIRST_START, START)):
        start(me, tensors[bucket], bucket, part)
    if me.rank == 0:
        me.barrier()
    for bucket in order:
        assert finish(me, tensors[bucket], bucket).read(me.stream).tolist() == [1 + 2 * bucket]


def a_steady_step_waits_for_no_other_rank(me):
    def step(order):
        tensors = [me.tensor([me.rank + bucket]) for bucket in range(3)]
        for bucket, part in zip(order, (FIRST_START, START)):
            start(me, tensors[bucket], bucket, part)
        results = {bucket: finish(me, tensors[bucket], bucket) for bucket in order}
        call(me, ALLREDUCE, tensors[2:], tensors[2:])
        return [results[0], results[1], tensors[2]]

    def check(results):
        assert [result.read(me.stream).tolist() for result in results] == [[1], [3], [5]]

    for _ in range(20):
        check(step([0, 1]))
    if me.rank == 1:
        me.barrier()  # Rank 0 gets here only if none of its calls has waited for this rank.
    results = step([0, 1])
    if me.rank == 0:
        me.barrier()
    check(results)
    for _ in range(20):
        check(step([me.rank, 1 - me.rank]))


def a_failure_leaves_no_bucket_in_flight(me):
    me.check_sum()
    uneven, sound = me.tensor([1] * (me.rank + 1)), me.tensor([1])
    start(me, uneven, 0, FIRST_START)
    if me.rank == 1:
        me.stream.delay(0.3)
    start(me, sound, 1)
    assert "HorovodMismatchError" in attempt(me, ALLREDUCE, [uneven], [uneven], FINISH, 0)
    # XLA would now reuse the memory on its stream, so the sum must be there already.
    assert sound.read(me.stream).tolist() == [2]


def a_run_that_xla_gave_up_does_not_disturb_the_next(me):
    start(me, me.tensor([100]), 0, FIRST_START)
    tensor = me.tensor([1])
    start(me, tensor, 0, FIRST_START)
    assert finish(me, tensor, 0).read(me.stream).tolist() == [2]


def a_failing_callback_leaves_no_bucket_in_flight(me):
    me.check_sum()
    tensor = me.tensor([1])
    if me.rank == 1:
        me.stream.delay(0.3)
    start(me, tensor, 0, FIRST_START)
    library.hvd_xla_wait_for_buckets()
    assert tensor.read(cuda.Stream()).tolist() == [2]


def only_a_due_check_gets_the_samples(me):
    floats, size, seen = ctypes.POINTER(ctypes.c_float), ctypes.c_size_t, []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int32, floats, size, ctypes.c_void_p, size)
    def check(counter, samples, count, message, capacity):
        seen.append((counter, samples[:count]))
        return 0

    library.hvd_xla_set_replica_check(check)
    library.hvd_set_step_count(7, 0)
    for step in range(1, 7):
        me.stream.delay(0.01)
        call(me, ALLREDUCE, [me.tensor([step, me.rank])], [], COUNT_STEP)
    assert seen == [(7, [2, me.rank]), (7, [5, me.rank])]


def a_moved_array_is_an_error(me):
    start(me, me.tensor([1]), 0, FIRST_START)
    moved = me.tensor([1])
    assert "has moved an array" in attempt(me, ALLREDUCE, [moved], [moved], FINISH, 0)


if __name__ == "__main__":
    run_scenario(globals())
