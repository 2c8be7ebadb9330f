"""horovod.tensorflow.elastic in a job of fixed size. test_tensorflow_jobs.py kills ranks."""

import pytest
import tensorflow as tf

import horovod.tensorflow as hvd

pytestmark = pytest.mark.ranks("3")
v1 = tf.compat.v1


def test_variables_and_keywords_are_saved_restored_and_synchronised():
    x = tf.Variable([float(hvd.rank())])
    state = hvd.elastic.TensorFlowState([x], epoch=hvd.rank())
    x.assign_add([10])
    state.sync()
    assert (x, state.epoch) == (10, 0)
    x.assign_add([1])
    state.commit()
    x.assign_add([1])
    state.epoch = 5
    state.restore()
    assert (x, state.epoch) == (11, 0)


def test_a_finalised_graph_recovers_in_the_middle_of_an_accumulation():
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.Variable(float(hvd.rank()))
        sgd = v1.train.GradientDescentOptimizer(1.0)
        step = hvd.DistributedOptimizer(sgd, backward_passes_per_step=2).minimize(x * -hvd.rank())
        session.run(v1.global_variables_initializer())
        graph.finalize()
        positions = []

        @hvd.elastic.run
        def train(state):
            for _ in range(3):
                session.run(step)
                positions.append(session.run(x))
            if len(positions) == 3:
                if hvd.rank() == 0:
                    raise hvd.HorovodInternalError("this rank leaves, and the others' step fails")
                session.run(step)

        train(hvd.elastic.TensorFlowState())
    assert positions == [0, 2, 2] * 2


def test_only_failed_collectives_are_retried():
    def unrelated():
        raise tf.errors.UnknownError(None, None, "the disk is on fire")

    def attempts(error, body):
        calls = []
        with pytest.raises(error):
            hvd.elastic.run(lambda _: (calls.append(1), body()))(hvd.elastic.ObjectState())
        return len(calls)

    assert attempts(tf.errors.UnknownError, unrelated) == 1
    assert attempts(tf.errors.FailedPreconditionError, lambda: hvd.broadcast(1, hvd.rank())) == 1


def test_a_state_needs_variables_or_a_session():
    with pytest.raises(ValueError, match="pass `variables`"):
        hvd.elastic.TensorFlowState()
    with pytest.raises(ValueError, match="must hold variables"):
        hvd.elastic.TensorFlowState([tf.ones([1])])
    with tf.Graph().as_default(), pytest.raises(ValueError, match="default session"):
        hvd.elastic.TensorFlowState()
