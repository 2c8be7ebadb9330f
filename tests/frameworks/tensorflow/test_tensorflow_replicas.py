"""Replicas stay equal with tapes and v1 optimizers, or the job fails."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from tensorflow_modes import ONE_THREAD

import horovod.tensorflow as hvd

pytestmark = pytest.mark.ranks("3")
v1 = tf.compat.v1
each_compiler = pytest.mark.parametrize(
    "compiled", [lambda f: f, lambda f: tf.function(f, autograph=False)], ids=["eager", "traced"]
)
SLOW_SEEDS = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12)]
DRIFT = (hvd.HorovodMismatchError, tf.errors.UnknownError)


def descent(variables, local=(), **options):
    def step():
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(tf.cast(each, tf.float32)) for each in variables)
        tape = hvd.DistributedGradientTape(tape, **options)
        for each in local:
            tape.register_local_source(each)
        for each, gradient in zip(variables, tape.gradient(loss, variables)):
            each.assign_sub(gradient / 64)

    return step


def are_equal(values):
    first, *others = hvd.allgather_object([np.array(each) for each in values])
    return [all(np.array_equal(each, other[i]) for other in others) for i, each in enumerate(first)]


@each_compiler
@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16, tf.float64], ids=lambda d: d.name)
def test_drift_fails_the_tenth_step_with_the_variable_and_the_rank(compiled, dtype):
    variables = [tf.Variable(tf.ones([3], dtype), name=name) for name in ("sound", "odd")]
    hvd.broadcast_variables(variables, 0)
    step = compiled(descent(variables))
    for _ in range(9):
        step()
    if hvd.rank() == 1:
        variables[1][2].assign(tf.constant(5, dtype))
    with pytest.raises(DRIFT, match=r"'odd:0' on rank 1 differs from that on ranks 0, 2"):
        step()
    hvd.allgather_object("all ranks have seen the error")


def test_variables_that_were_never_broadcast_fail_the_second_check():
    step = tf.function(descent([tf.Variable(float(hvd.rank()))]), autograph=False)
    for _ in range(209):
        step()
    with pytest.raises(DRIFT, match="drifted apart"):
        step()
    hvd.allgather_object("all ranks have seen the error")


@each_compiler
def test_rounding_is_removed_and_variables_that_differ_on_purpose_are_left(compiled):
    hvd.init(process_sets="dynamic")
    pair, rank = hvd.add_process_set([0, 1]), hvd.rank()
    rounded, local, paired = variables = [tf.Variable(1.0) for _ in range(3)]
    hvd.broadcast_variables(variables, 0)
    for each, value in zip(variables, [1 + rank * 2.0**-23, rank, rank // 2]):
        each.assign(value)
    steps = descent([rounded, local, paired], [local]), descent([paired], process_set=pair)
    both = compiled(lambda: [step() for step in steps])
    for _ in range(10):
        both()
    assert are_equal([rounded, local, paired]) == [True, False, False]
    hvd.remove_process_set(pair)


@each_compiler
def test_a_join_brings_weights_slots_and_statistics_up_to_date(compiled):
    layers = [tf.keras.layers.Dense(2), tf.keras.layers.BatchNormalization()]
    model = tf.keras.Sequential([tf.keras.Input((2,)), *layers])
    optimizer, local = tf.keras.optimizers.Adam(0.1), tf.Variable(0.0)
    variables = [*model.trainable_variables, local]
    hvd.broadcast_variables(model.variables, 0)

    @compiled
    def step():
        with tf.GradientTape() as tape:
            rows = tf.constant([[1.0, 2], [3, 5], [0, hvd.rank()]])
            loss = tf.reduce_sum(model(rows, training=True) ** 3) + local
        tape = hvd.DistributedGradientTape(tape)
        tape.register_local_source(local)
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))

    for epoch in range(2):  # A different rank has the most batches in each.
        for _ in range([[1, 12, 3], [2, 0, 11]][epoch][hvd.rank()]):
            step()
        own = model.get_weights()
        last = int(compiled(hvd.join)())
        assert last == epoch + 1 and are_equal([local]) == [False]
        slots = [each.numpy() for each in optimizer.variables if len(each.shape)]
        assert all(are_equal([*model.get_weights(), *slots, optimizer.iterations.numpy()]))
        assert_allclose(model.get_weights()[0], hvd.broadcast(own[0], last))


def test_a_join_after_equal_steps_changes_nothing():
    x = tf.Variable(0.0)
    descent([x])()
    x.assign(hvd.rank())
    hvd.join()
    assert x == hvd.rank()


def test_a_rank_that_never_stepped_fails_the_join():
    x = tf.Variable(tf.zeros([7, 11]))
    if hvd.rank() != 1:
        descent([x])()
    with pytest.raises(hvd.HorovodMismatchError, match="rank 1 joined before its first step"):
        hvd.join()


@pytest.mark.parametrize("resource", [True, False])
def test_a_join_in_a_session_brings_the_graph_up_to_date(resource):
    with tf.Graph().as_default(), v1.Session(config=ONE_THREAD) as session:
        x, local = (v1.Variable(0.0, use_resource=resource) for _ in range(2))
        optimizer = hvd.DistributedOptimizer(v1.train.MomentumOptimizer(1.0, 0.5))
        optimizer.register_local_var(local)
        step = v1.train.create_global_step()
        train, join = optimizer.minimize(x + local, step), hvd.join()
        session.run(v1.global_variables_initializer())
        for _ in range([1, 3, 0][hvd.rank()]):
            session.run(train)
        assert session.run(join) == 1
        slots = [optimizer.get_slot(each, "momentum") for each in (x, local)]
        values = session.run([x, step, slots[0], local, slots[1]])
    assert are_equal(values) == [True, True, True, False, False] and values[1] == 3


@pytest.mark.parametrize("resource", [True, False])
def test_drift_fails_the_tenth_step_of_a_session(resource):
    with tf.Graph().as_default(), v1.Session(config=ONE_THREAD) as session:
        rounded, local, odd = (
            v1.Variable(tf.ones([100, 100]), name=name, use_resource=resource)
            for name in ("rounded", "local", "odd")
        )
        optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(2.0**-10))
        optimizer.register_local_var(local)
        train = optimizer.minimize(tf.reduce_sum(rounded + local + odd))
        session.run(v1.global_variables_initializer())
        session.run(hvd.broadcast_global_variables(0))
        changes = {rounded: hvd.rank() * 2.0**-23, local: hvd.rank(), odd: hvd.rank() == 1}
        session.run([v.assign(v + float(change)) for v, change in changes.items()])
        for _ in range(9):
            session.run(train)
        with pytest.raises(DRIFT, match=r"'odd:0' on rank 1 differs from that on ranks 0, 2"):
            session.run(train)
    hvd.allgather_object("all ranks have seen the error")


def test_a_join_that_was_created_before_the_training_op_fails_if_steps_were_missed():
    with tf.Graph().as_default(), v1.Session(config=ONE_THREAD) as session:
        join = hvd.join()
        sgd = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(1.0))
        train = sgd.minimize(v1.Variable(tf.zeros([13])) * 2)
        session.run(v1.global_variables_initializer())
        for _ in range(hvd.rank()):
            session.run(train)
        with pytest.raises(DRIFT, match="created before the training op"):
            session.run(join)


def test_gradients_that_the_script_has_reduced_are_not_reduced_again():
    x = tf.Variable([0.0])
    optimizer = hvd.DistributedOptimizer(tf.keras.optimizers.SGD(1.0), op=hvd.Sum)
    optimizer.apply_gradients([(hvd.allreduce(tf.ones([1]), op=hvd.Sum), x)])
    assert x == -3


@pytest.mark.parametrize("seed", [0, 1, *SLOW_SEEDS])
def test_a_random_loop_matches_one_process(seed):
    check_random_loop(seed)


@pytest.mark.slow
@pytest.mark.ranks("2+1")
@pytest.mark.parametrize("seed", range(12, 16))
def test_a_random_loop_across_hosts_matches_one_process(seed):
    check_random_loop(seed)


def check_random_loop(seed):
    """The batches have different sizes, so the loss is a sum."""
    random = np.random.default_rng(seed)
    options = {"groups": [None, 1, 3][random.integers(3)], "sparse_as_dense": random.random() < 0.5}
    is_traced, sizes = seed % 2, random.integers(1, 5, (12, 3))
    batches = [[random.integers(0, 6, (size, 2)) for size in step] for step in sizes]

    def train(normalisation, wrap, batches):
        table = tf.Variable(np.linspace(-1, 1, 18, dtype=np.float32).reshape(6, 3) ** 3)
        layer = normalisation(momentum=0.5, epsilon=0.1)
        layer.fused = False
        layer.build([None, 3])
        variables = [table, *layer.trainable_variables]

        def step(rows):
            with tf.GradientTape() as tape:
                outputs = layer(tf.gather(table, rows[:, 0]), training=True)
                loss = tf.reduce_sum((outputs - tf.cast(rows[:, 1:], tf.float32)) ** 2)
            for each, gradient in zip(variables, wrap(tape).gradient(loss, variables)):
                each.assign_sub(0.002 * tf.convert_to_tensor(gradient))

        specification = [tf.TensorSpec([None, 2], tf.int64)]
        run = tf.function(step, specification, autograph=False) if is_traced else step
        for rows in batches:
            run(tf.constant(rows))
        return [table.numpy(), *layer.get_weights()]

    actual = train(
        hvd.SyncBatchNormalization,
        lambda tape: hvd.DistributedGradientTape(tape, op=hvd.Sum, **options),
        [step[hvd.rank()] for step in batches],
    )
    plain = tf.keras.layers.BatchNormalization
    for one, other in zip(actual, train(plain, lambda tape: tape, map(np.concatenate, batches))):
        assert_allclose(one, other, rtol=1e-3, atol=1e-4)
