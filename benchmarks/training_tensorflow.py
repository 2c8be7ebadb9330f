"""Times a TensorFlow training step with hvdrun, with MultiWorkerMirroredStrategy, and alone.

    python benchmarks/training_tensorflow.py [RANKS]

One job runs all three in turns, so that they meet the same noise, and checks that both distributed
ones have learnt the same weights.
"""

from __future__ import annotations

import json
import os
import socket
import statistics
import subprocess
import sys
import time
from typing import Any, Callable

from tables import print_table

BATCH = 32
ROUNDS = 7
SECONDS_PER_TURN = 0.2
# The widths of dense layers, after the input's.
MODELS = {
    "small": [64, 128, 10],
    "deep": [64] * 50 + [10],
    "medium": [512] * 5 + [10],
    "wide": [2048] * 3 + [10],
}


def make_strategy(tf: Any, hvd: Any) -> Any:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        workers = hvd.allgather_object(f"127.0.0.1:{probe.getsockname()[1]}")
    task = {"type": "worker", "index": hvd.rank()}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


def make_step(
    tf: Any, widths: list[int], seed: int, share: float, wrap: Callable[[Any], Any]
) -> tuple[Callable[[], None], list[Any]]:
    """The model is plain variables, so that no layer library's overhead hides the difference."""
    variables = []
    for layer, shape in enumerate(zip(widths, widths[1:])):
        kernel = tf.random.stateless_normal(shape, [layer, 0], stddev=shape[0] ** -0.5)
        variables += [tf.Variable(kernel), tf.Variable(tf.zeros(shape[1]))]
    inputs = tf.random.stateless_normal([BATCH, widths[0]], [seed, 1])
    optimizer = tf.compat.v1.train.GradientDescentOptimizer(0.001)

    def step() -> None:
        with tf.GradientTape() as tape:
            x = inputs
            for kernel, bias in zip(variables[::2], variables[1::2]):
                x = tf.tanh(tf.nn.bias_add(x @ kernel, bias))
            loss = tf.reduce_mean(tf.square(x - 0.5)) * share
        optimizer.apply_gradients(zip(wrap(tape).gradient(loss, variables), variables))

    return step, variables


def median_times(hvd: Any, steps: list[Callable[[], None]]) -> list[float]:
    """Seconds for each step, on the slowest rank. All get the same number of calls."""

    def turn(step: Callable[[], None], calls: int) -> float:
        hvd.allgather_object(None)
        start = time.perf_counter()
        for _ in range(calls):
            step()
        return float(max(hvd.allgather_object(time.perf_counter() - start)) / calls)

    for step in steps:
        turn(step, 2)
    calls = max(3, round(SECONDS_PER_TURN / max(turn(step, 3) for step in steps)))
    rounds = [[turn(step, calls) for step in steps] for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds)]


def compare(tf: Any, hvd: Any, strategy: Any, name: str) -> list[str]:
    widths, rank = MODELS[name], hvd.rank()
    ours, our_weights = make_step(tf, widths, rank, 1, hvd.DistributedGradientTape)
    alone, _ = make_step(tf, widths, rank, 1, lambda tape: tape)
    with strategy.scope():
        # The strategy sums gradients.
        theirs, their_weights = make_step(tf, widths, rank, 1 / hvd.size(), lambda tape: tape)
    initial = our_weights[-1].numpy()
    steps = [lambda: strategy.run(theirs), ours, alone]
    functions = [tf.function(step, autograph=False) for step in steps]
    their_time, our_time, alone_time = median_times(hvd, functions)

    change = float(tf.norm(our_weights[-1] - initial))
    if not float(tf.norm(our_weights[-1] - their_weights[-1].numpy())) < change / 1000:
        sys.exit(f"{name}: the two have learnt different weights")
    megabytes = sum(each.numpy().nbytes for each in our_weights) / 1e6
    cells = [f"{seconds * 1e3:.2f}" for seconds in (our_time, their_time, alone_time)]
    label = f"{name}: {len(our_weights)} gradients, {megabytes:.2g} MB"
    return [label, *cells, f"{their_time / our_time:.2f}"]


def work() -> None:
    import tensorflow as tf

    import horovod.tensorflow as hvd

    hvd.init()
    cores = max(1, (os.cpu_count() or 1) // hvd.local_size())
    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(cores)
    strategy = make_strategy(tf, hvd)
    rows = [compare(tf, hvd, strategy, name) for name in MODELS]
    if hvd.rank() == 0:
        title = f"TensorFlow {tf.__version__}, {hvd.size()} ranks, ms for a step"
        heading = [title, "hvdrun", "MultiWorkerMirroredStrategy", "No communication", "Speed-up"]
        print_table(heading, rows)


def main() -> None:
    ranks = sys.argv[1] if len(sys.argv) > 1 else "2"
    command = ["hvdrun", "-np", ranks, sys.executable, __file__, "--worker"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(output.replace("[0]<stdout>:", ""))


if __name__ == "__main__":
    work() if sys.argv[1:] == ["--worker"] else main()
