"""A worker that runs the GPU kernels of horovod.tensorflow on the stand-ins.

CPU tensors play GPU tensors, and a stream of the stand-in driver plays TensorFlow's own. So this
covers what our kernels do, but not how TensorFlow places them or their inputs.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import standin_cuda as cuda
import tensorflow as tf
from numpy.testing import assert_array_equal

import horovod.tensorflow as hvd
from horovod.numpy import barrier

KINDS = ("Allreduce", "GroupedAllreduce", "Allgather", "Broadcast", "Reducescatter", "Alltoall")
LABELS = {f"Horovod{kind}": "as_gpu" for kind in (*KINDS, "Join")}


def on_gpu(body):
    @tf.function(autograph=False)
    def labelled(*inputs):
        with tf.compat.v1.get_default_graph()._kernel_label_map(LABELS):
            return body(*inputs)

    return labelled


def own(rank, rows=4):
    return np.arange(rows, dtype=np.float32) + 10 * rank


class ComputeStream(cuda.Stream):
    """One that the stand-in's cuCtxRecordEvent captures."""

    def __init__(self):
        self.handle = cuda.make("cuStreamCreate", 1)


def synchronizations():
    return cuda.counter("context_synchronizations")


def exceeds(counter, value):
    """Whether the counter gets above the value before a deadline."""
    deadline = time.monotonic() + 60
    while cuda.counter(counter) <= value and time.monotonic() < deadline:
        time.sleep(0.005)
    return cuda.counter(counter) > value


def address_of(tensor):
    return np.asarray(memoryview(tensor)).ctypes.data


def inputs_may_be_late(rank):
    total = on_gpu(lambda x: hvd.allreduce(x, op=hvd.Sum))
    tensor, stream = tf.constant(-own(rank)), ComputeStream()
    total(tensor)
    calls = cuda.counter("nccl_calls")
    stream.delay(0.3)
    stream.write(address_of(tensor), own(rank))
    assert_array_equal(total(tensor), own(0) + own(1))
    assert cuda.counter("nccl_calls") > calls


def an_old_driver_makes_the_host_wait(rank):
    before = synchronizations()
    cuda.set_faults("no_context_events")
    inputs_may_be_late(rank)
    cuda.set_faults()
    assert synchronizations() == before + 2


def buckets_leave_while_the_gpu_is_busy(rank):
    """The stream is held until NCCL has been called, which a wait on the host would prevent."""
    weights = [tf.Variable(tf.zeros(5 << 18)) for _ in range(3)]

    @on_gpu
    def gradients(x):
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(each * x) for each in weights)
        return hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, weights)

    x, stream = tf.constant(rank + 1.0), ComputeStream()
    gradients(x)
    nodes = [op.type for op in gradients.get_concrete_function(x).graph.get_operations()]
    assert nodes.count("HorovodGroupedAllreduce") == 3
    before, calls = synchronizations(), cuda.counter("nccl_calls")
    release = stream.hold()
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(gradients, x)
        was_launched, had_ended = exceeds("nccl_calls", calls), step.done()
        release()
        assert was_launched and not had_ended
        for gradient in step.result(60):
            assert_array_equal(gradient, 3)
    assert synchronizations() == before


def a_result_waits_for_work_queued_before_its_allocation(rank):
    """That work may be using the memory that TensorFlow's allocator hands out."""
    gather, x, stream = on_gpu(hvd.allgather), tf.constant(own(rank, rank + 1)), ComputeStream()
    gather(x)
    if rank == 1:
        barrier()
        assert_array_equal(gather(x), [0, 10, 11])
        return
    events, calls = cuda.counter("context_events"), cuda.counter("nccl_calls")
    with ThreadPoolExecutor(1) as pool:
        step = pool.submit(gather, x)
        assert exceeds("context_events", events)
        release = stream.hold()
        barrier()  # Only now does rank 1 submit, and the size become known.
        was_launched = exceeds("nccl_calls", calls)
        had_ended = bool(wait([step], 1).done)
        release()
        assert was_launched and not had_ended
        assert_array_equal(step.result(60), [0, 10, 11])


def every_collective(rank):
    def body(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(x * x)
        return [
            hvd.DistributedGradientTape(tape).gradient(loss, x),
            hvd.allgather(x),
            hvd.allgather(x[: 3 * rank]),
            hvd.broadcast(x, 1),
            hvd.reducescatter(x, op=hvd.Sum),
            *hvd.alltoall(x, [1, 3]),
            hvd.allreduce(x[:0]),
            tf.shape(hvd.allgather(x[: rank + 1, None][:, :0])),
        ]

    total = own(0) + own(1)
    expected = [total, [*own(0), *own(1)], own(1, 3), own(1), np.split(total, 2)[rank]]
    expected += [[[0, 10], [1, 2, 3, 11, 12, 13]][rank], [1 + 2 * rank] * 2, [], [3, 0]]
    before = synchronizations()
    for got, wanted in zip(on_gpu(body)(tf.constant(own(rank))), expected):
        assert_array_equal(got, wanted)
    assert synchronizations() == before


def join(rank):
    if rank == 1:
        assert_array_equal(on_gpu(hvd.allreduce)(tf.constant(own(1))), own(1) / 2)
    assert on_gpu(hvd.join)() == 1


if __name__ == "__main__":
    os.environ["STANDIN_HOST_ORDINAL"] = os.environ["HOROVOD_RANK"]
    hvd.init()
    cuda.use_device(hvd.rank())
    for check in (
        inputs_may_be_late,
        an_old_driver_makes_the_host_wait,
        buckets_leave_while_the_gpu_is_busy,
        a_result_waits_for_work_queued_before_its_allocation,
        every_collective,
        join,
    ):
        check(hvd.rank())
    print("done")
