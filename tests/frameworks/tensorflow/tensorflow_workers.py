"""Workers for test_tensorflow_jobs.py. The first argument names the function to run."""

import itertools
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import pytest
import tensorflow as tf

import horovod.tensorflow as hvd


def sums_in_own_order():
    names = ["first", "second"][:: -1 if hvd.rank() else 1]
    sums = {name: hvd.allreduce(len(name), op=hvd.Sum, name=name) for name in names}
    return sums["first"], sums["second"]


def one_thread():
    tf.config.threading.set_inter_op_parallelism_threads(1)
    assert hvd.process_set_included_op() == -1
    with pytest.raises(tf.errors.FailedPreconditionError, match="not been initialized"):
        hvd.allreduce(1)
    hvd.init()
    print("same order:", int(tf.function(lambda: hvd.allgather([hvd.rank() + 1])[1])()), flush=True)
    print("own orders:", *map(int, tf.function(sums_in_own_order)()), flush=True)
    if hvd.rank() == 0:
        try:
            hvd.allreduce(1, name="alone")
        except tf.errors.UnknownError as error:
            print("alone:", error.message)


def example_with_a_death(folder, example, *arguments):
    """The first rank 0 dies in the third epoch. The survivor trains alone until the sixth."""
    died, calls, rank = Path(folder, "died"), itertools.count(), hvd.rank
    commit = hvd.elastic.TensorFlowKerasState.commit

    def rank_until_death():
        if next(calls) == 30 and rank() == 0 and not died.exists():
            died.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return rank()

    def commit_and_await_newcomer(state):
        if state.epoch < 6 and hvd.size() == 1:
            return state.save()
        commit(state)
        deadline = time.monotonic() + 200
        while hvd.size() == 1 and time.monotonic() < deadline:
            time.sleep(0.05)
            state.check_host_updates()

    hvd.rank = rank_until_death
    hvd.elastic.TensorFlowKerasState.commit = commit_and_await_newcomer
    sys.argv = [example, *arguments]
    runpy.run_path(example, run_name="__main__")


def resizes():
    """Traces one step at size 3, and runs it at 3, 2 and 1 as the last rank leaves each time."""
    hvd.init(process_sets="dynamic")
    # In a reset the gap is closed, so that the second set gets another id.
    gap, pair, first = (hvd.add_process_set(ranks) for ranks in ([1, 2], [0, 1], [0]))
    hvd.remove_process_set(gap)
    dense, table, local = variables = [tf.Variable([1.0]) for _ in range(3)]
    norm = hvd.SyncBatchNormalization(momentum=0.0)
    norm.build([None, 1])

    @tf.function
    def step():
        own = tf.cast(hvd.rank_op() + 1, tf.float32)
        with tf.GradientTape(persistent=True) as tape:
            loss = (dense + tf.gather(table, [0]) + local) * own
        everyone = hvd.DistributedGradientTape(tape)
        everyone.register_local_source(local)
        gradients = [tf.convert_to_tensor(each) for each in everyone.gradient(loss, variables)]
        norm(tf.fill([2, 1], own), training=True)
        alone = hvd.DistributedGradientTape(tape, op=hvd.Sum, process_set=first)
        return [*gradients, norm.moving_mean + 0, alone.gradient(loss, dense)]

    @tf.function
    def pair_step():
        with tf.GradientTape() as tape:
            loss = dense * tf.cast(hvd.rank_op() + 1, tf.float32)
        return hvd.DistributedGradientTape(tape, op=hvd.Sum, process_set=pair).gradient(loss, dense)

    @hvd.elastic.run
    def train(state):
        size = hvd.size()
        values = [*step(), *([pair_step()] if size > 1 else [])]
        print(size, *(f"{value[0]:.3g}" for value in values), flush=True)
        state.commit()
        if size > 1:
            if hvd.rank() == size - 1:
                hvd.allreduce(0, name="printed")
                os.kill(os.getpid(), signal.SIGKILL)
            hvd.allreduce(0, name="printed")
            dense.assign([5.0])
            step()
        assert dense == 1 and step.experimental_get_tracing_count() == 1

    train(hvd.elastic.TensorFlowState(variables))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
