"""horovod.tensorflow.elastic in a job of fixed size. test_tensorflow_jobs.py kills ranks."""

import pytest
import tensorflow as tf

import horovod.tensorflow as hvd
from horovod.common import _job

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


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_a_commit_keeps_every_ranks_part_of_an_accumulation(op):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.Variable(0.0)
        sgd = v1.train.GradientDescentOptimizer(1.0)
        optimizer = hvd.DistributedOptimizer(sgd, op=op, backward_passes_per_step=2)
        step = optimizer.minimize(x * -hvd.rank())
        session.run(v1.global_variables_initializer())
        state, starts = hvd.elastic.TensorFlowState(passes=0), []
        late = v1.Variable(hvd.rank())
        session.run(late.initializer)

        @hvd.elastic.run
        def train(state):
            starts.append(state.passes)
            if state.passes == 0:
                session.run(step)
                state.passes = 1
                state.commit()
                if hvd.rank() == 0:
                    raise hvd.HorovodInternalError("this rank leaves, and the others' step fails")
            session.run(step)

        train(state)
        assert session.run([x, late]) == [2 if op == hvd.Average else 6, 0] and starts == [0, 1]


def test_a_commit_within_adasums_passes_is_refused():
    def distributed():
        sgd = v1.train.GradientDescentOptimizer(1.0)
        return hvd.DistributedOptimizer(sgd, op=hvd.Adasum, backward_passes_per_step=2)

    def check(step, state):
        step()
        with pytest.raises(ValueError, match="commit after a pass that steps"):
            state.commit()
        step()
        state.commit()

    x, optimizer = tf.Variable(0.0), distributed()
    check(lambda: optimizer.minimize(lambda: x * 2, var_list=[x]), hvd.elastic.TensorFlowState([x]))
    with tf.Graph().as_default(), v1.Session() as session:
        step = distributed().minimize(v1.Variable(0.0) * 2)
        session.run(v1.global_variables_initializer())
        check(lambda: session.run(step), hvd.elastic.TensorFlowState())


def test_variables_and_modules_in_containers_are_restored_in_place():
    module, x = tf.Module(), tf.Variable(float(hvd.rank()))
    module.layer, module.y = tf.keras.layers.Dense(1), tf.Variable(float(hvd.rank()))
    module.layer.build([None, 1])
    module.layer.bias.assign([hvd.rank()])
    variables = [x, module.y, module.layer.bias]
    state = hvd.elastic.TensorFlowState([], parts={"all": [(module, x)]})
    state.sync()
    for each in variables:
        each.assign(each + 5)
    state.restore()
    assert state.parts["all"][0][0] is module and state.parts["all"][0][1] is x
    assert [each.numpy().sum() for each in variables] == [0, 0, 0]


def test_a_sync_leaves_the_local_variables_of_a_tape():
    x = tf.Variable(float(hvd.rank()))
    hvd.DistributedGradientTape(tf.GradientTape()).register_local_source(x)
    hvd.elastic.TensorFlowState([x]).sync()
    assert x == hvd.rank()


def test_a_traced_size_or_rank_follows_a_reset(monkeypatch):
    def traced(function, **options):
        return tf.function(function, autograph=False, **options)

    def in_branch(x):
        return tf.cond(x > 0, lambda: x * hvd.global_process_set.size(), lambda: x)

    one, rank = tf.constant(1), hvd.rank()
    inner = traced(lambda x: x * hvd.size(), jit_compile=True)
    unaffected = traced(lambda x: x * hvd.size_op())
    functions = inner, traced(lambda x: inner(x) + 1), traced(in_branch), unaffected
    with monkeypatch.context() as patch:  # They are traced as in a job of five.
        patch.setenv("HOROVOD_ELASTIC", "1")
        patch.setattr(_job, "current", _job.current._replace(size=5))
        patch.setattr(hvd.global_process_set, "ranks", list(range(5)))
        assert [int(function(one)) for function in functions] == [5, 6, 5, 3]
        concrete = functions[1].get_concrete_function(one)
        own_rank = traced(lambda x: x * hvd.rank()).get_concrete_function(one)
    hvd.allgather_object("all ranks have finished")
    hvd.shutdown()
    hvd.init()
    assert [int(function(one)) for function in functions] == [3, 4, 3, 3]
    assert unaffected.experimental_get_tracing_count() == 1 and own_rank(one) == rank
    with pytest.raises(ValueError, match=r"traced when size\(\) was 5, but that is now 3"):
        concrete(one)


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
