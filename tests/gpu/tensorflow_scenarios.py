"""A worker that runs the GPU kernels of horovod.tensorflow on the stand-ins.

CPU tensors play GPU tensors, and a stream of the stand-in driver plays TensorFlow's own. So this
covers what our kernels do, but not how TensorFlow places them or their inputs.
"""

import os

import numpy as np
import standin_cuda as cuda
import tensorflow as tf
from numpy.testing import assert_array_equal

import horovod.tensorflow as hvd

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


def inputs_may_be_late(rank):
    total = on_gpu(lambda x: hvd.allreduce(x, op=hvd.Sum))
    tensor, stream = tf.constant(-own(rank)), cuda.Stream()
    total(tensor)
    calls = cuda.counter("nccl_calls")
    stream.delay(0.3)
    stream.write(np.asarray(memoryview(tensor)).ctypes.data, own(rank))
    assert_array_equal(total(tensor), own(0) + own(1))
    assert cuda.counter("nccl_calls") > calls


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
        ]

    total = own(0) + own(1)
    expected = [total, [*own(0), *own(1)], own(1, 3), own(1), np.split(total, 2)[rank]]
    expected += [[[0, 10], [1, 2, 3, 11, 12, 13]][rank], [1 + 2 * rank] * 2, []]
    for got, wanted in zip(on_gpu(body)(tf.constant(own(rank))), expected):
        assert_array_equal(got, wanted)


def join(rank):
    if rank == 1:
        assert_array_equal(on_gpu(hvd.allreduce)(tf.constant(own(1))), own(1) / 2)
    assert on_gpu(hvd.join)() == 1


if __name__ == "__main__":
    os.environ["STANDIN_HOST_ORDINAL"] = os.environ["HOROVOD_RANK"]
    hvd.init()
    cuda.use_device(hvd.rank())
    for check in (inputs_may_be_late, every_collective, join):
        check(hvd.rank())
    print("done")
