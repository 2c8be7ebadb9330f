"""horovod.tensorflow: collectives, training, and the time of a step."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

import horovod.tensorflow as hvd
from gpu_check.ranks.context import WARM_UP_STEPS, Context, Skip, note, require
from gpu_check.ranks.expected import input_and_results
from gpu_check.ranks.timing import describe, figures, time_in_turns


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


def train(context: Context) -> None:
    hvd.init()
    _choose_device(context)
    _collectives(context)
    width, depth, rows = (16, 3, 4) if context.small else (1024, 12, 2048)
    random = np.random.default_rng(0)
    weights = random.standard_normal((depth, width, width), "f") / width**0.5
    batches = random.standard_normal((hvd.size(), rows, width), "f")
    ours = _Trainer(weights, batches[hvd.rank()], distributed=True)
    alone = _Trainer(weights, batches.reshape(-1, width), distributed=False)
    for _ in range(WARM_UP_STEPS):
        ours.step()
        alone.step()
    for got, wanted, first in zip(ours.weights, alone.weights, weights):
        error, change = tf.norm(got - wanted), tf.norm(wanted - first)
        require(error < change / 100, "the weights differ from one process's")

    bare = _Trainer(weights, batches[hvd.rank()], distributed=False)
    times = time_in_turns(
        context,
        {"bare": bare.step, "hvdrun": ours.step},
        5,
        lambda: [trainer.weights[0][0, 0].numpy() for trainer in (bare, ours)],
        lambda flag: any(hvd.allgather_object(flag)),
    )
    note(f"TensorFlow {tf.__version__}: {describe(times)}", **figures(times))
