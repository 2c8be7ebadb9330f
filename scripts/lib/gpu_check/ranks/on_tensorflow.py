"""horovod.tensorflow: collectives, training, and the time of a step."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

import horovod.tensorflow as hvd
from gpu_check.ranks.context import Context, Skip, require
from gpu_check.ranks.frameworks import check_training, input_and_results


def _choose_device(context: Context) -> None:
    gpus = tf.config.list_physical_devices("GPU") if context.on_gpu else []
    if context.on_gpu and not gpus:
        raise Skip("this TensorFlow has no support for GPUs")
    tf.config.set_visible_devices([gpus[hvd.local_rank() % len(gpus)]] if gpus else [], "GPU")
    tf.config.experimental.enable_tensor_float_32_execution(False)


def _collectives(context: Context) -> None:
    rank, size = hvd.rank(), hvd.size()
    given, wanted = input_and_results(rank, size)

    def calls(own: Any) -> dict[str, Any]:
        return {
            "allreduce": hvd.allreduce(own),
            "broadcast": hvd.broadcast(own, size - 1),
            "reducescatter": hvd.reducescatter(own, op=hvd.Sum),
            "uneven allgather": hvd.allgather(own[rank:]),
            "alltoall": hvd.alltoall(own),
        }

    own = tf.identity(given)
    for how, results in (("eager", calls(own)), ("graph", tf.function(calls)(own))):
        for name, got in results.items():
            require(np.array_equal(got, wanted[name]), f"the {how} {name} is wrong")
            require(("GPU" in got.device) == context.on_gpu, f"{name} ran on {got.device}")


class _Trainer:
    def __init__(self, weights: Any, batch: Any, distributed: bool) -> None:
        self.weights = [tf.Variable(weight) for weight in weights]
        inputs = tf.Variable(batch, trainable=False)

        def step() -> None:
            with tf.GradientTape() as tape:
                values = inputs
                for weight in self.weights:
                    values = tf.tanh(tf.matmul(values, weight))
                loss = tf.reduce_mean(tf.square(values))
            source = hvd.DistributedGradientTape(tape) if distributed else tape
            for weight, grad in zip(self.weights, source.gradient(loss, self.weights)):
                weight.assign_sub(grad)

        self.step = tf.function(step, autograph=False)

    def wait(self) -> None:
        self.weights[0][0, 0].numpy()


def train(context: Context) -> None:
    hvd.init()
    _choose_device(context)
    _collectives(context)
    check_training(context, f"TensorFlow {tf.__version__}", _Trainer)
