"""Tapes, optimizers and batch normalisation of horovod.tensorflow."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from tensorflow_modes import ONE_THREAD, eagerly, in_function

import horovod.tensorflow as hvd
from horovod.tensorflow import _reduction

pytestmark = pytest.mark.ranks("3")
v1 = tf.compat.v1
with_tapes = pytest.mark.parametrize("run", [eagerly, in_function])


def linear_tape(variables, **keywords):
    """Gives each variable a gradient of rank + 1, whose mean is 2 and whose sum is 6."""
    with tf.GradientTape(**keywords) as tape:
        loss = sum(tf.reduce_sum(each) for each in variables) * (hvd.rank() + 1.0)
    return tape, loss


def collectives(body):
    """The name and number of tensors of each collective that `body` traces."""
    graph = tf.function(body, autograph=False).get_concrete_function().graph
    return {op.name: len(op.inputs) for op in graph.get_operations() if "Grouped" in op.type}


@with_tapes
def test_a_tape_reduces_dense_sparse_and_local_gradients(run):
    dense, table, local, unused = (tf.Variable(tf.ones([3])) for _ in range(4))

    def gradients(**keywords):
        with hvd.DistributedGradientTape(tf.GradientTape(), **keywords) as tape:
            parts = dense, tf.gather(table, [hvd.rank() // 2]), local
            loss = sum(map(tf.reduce_sum, parts)) * (hvd.rank() + 1.0)
        tape.register_local_source(local)
        got = tape.gradient(loss, (dense, unused, table, local))
        assert isinstance(got, list) and got.pop(1) is None
        assert isinstance(got[1], tf.IndexedSlices) != keywords.get("sparse_as_dense", False)
        return [tf.convert_to_tensor(each) for each in got]

    own = hvd.rank() + 1
    means, sums = [[2] * 3, [1, 1, 0], [own / 3] * 3], [[6] * 3, [3, 3, 0], [own] * 3]
    for keywords, expected in [
        ({}, means),
        ({"sparse_as_dense": True, "compression": hvd.Compression.bf16}, means),
        ({"gradient_predivide_factor": 4, "groups": 5, "device_dense": "/cpu:0"}, means),
        ({"op": hvd.Sum, "scale_local_gradients": False}, sums),
    ]:
        assert_allclose(run(lambda: gradients(**keywords)), expected, rtol=1e-6)  # noqa: B023


def test_predividing_keeps_float16_from_overflowing():
    x = tf.Variable(tf.ones([1], tf.float16))
    with tf.GradientTape() as tape:
        loss = x * 40000
    tape = hvd.DistributedGradientTape(tape, gradient_predivide_factor=4)
    assert tape.gradient(loss, x) == 40000


def test_a_tape_keeps_its_class_persistence_and_the_structure_of_sources():
    class Mine(tf.GradientTape):
        pass

    x, y = tf.Variable(1.0), tf.Variable(1.0)
    with Mine(persistent=True) as plain:
        loss = x * (hvd.rank() + 1)
    mean, total = (hvd.DistributedGradientTape(plain, op=op) for op in (hvd.Average, hvd.Sum))
    assert isinstance(mean, Mine) and type(mean).__name__ == "Mine"
    assert (mean.gradient(loss, x), total.gradient(loss, {"x": x, "y": [y]})) == (
        2,
        {"x": 6, "y": [None]},
    )
    assert total.gradient(loss, [y], unconnected_gradients="zero") == [0]
    assert plain.gradient(loss, x) == mean.jacobian(loss, x) == hvd.rank() + 1


def test_a_partial_tape_keeps_its_layers_local():
    shared, own = (tf.keras.layers.Dense(1, use_bias=False) for _ in range(2))
    x = tf.constant([[hvd.rank() + 1.0]])
    with tf.GradientTape() as tape:
        loss = shared(x) + own(x)
    tape = hvd.PartialDistributedGradientTape(tape, local_layers=own)
    [local], [other] = tape.get_local_and_global_gradients(loss, [shared.kernel, own.kernel])
    assert local[0] is own.kernel and other[0] is shared.kernel
    assert_allclose([local[1], other[1]], [x / 3, [[2]]], rtol=1e-6)


def test_gradients_are_cut_into_buckets_or_groups(monkeypatch):
    monkeypatch.setattr(_reduction, "_BUCKET_BYTES", 16)
    variables = [tf.Variable(tf.ones([size])) for size in (2, 2, 9, 1, 1, 1)]

    def layout(used=variables, generic=False, **keywords):
        def body():
            tape, loss = linear_tape(used)
            with tf.name_scope("outer"):
                hvd.DistributedGradientTape(tape, **keywords).gradient(
                    loss, variables, None, generic
                )

        prefix = "" if generic else "outer/DistributedGradientTape/"
        return {name.removeprefix(prefix): count for name, count in collectives(body).items()}

    assert layout() == layout(generic=True) == {"grad_0": 2, "grad_2": 1, "grad_3": 3}
    assert layout(groups=4) == {"grad_0": 2, "grad_2": 2, "grad_4": 1, "grad_5": 1}
    assert layout(groups=[variables[1:4]]) == {"grad_1": 3, "grad_0-0.4": 3}
    assert layout(variables[:2] + variables[3:], groups=1) == {"grad_0-1.3": 5}
    with pytest.warns(DeprecationWarning, match="num_groups"):
        assert layout(num_groups=1) == {"grad_0": 6}


def test_bad_arguments_are_refused():
    x, sgd = tf.Variable(1.0), v1.train.GradientDescentOptimizer(1)
    for message, keywords in [
        ("only with op=hvd.Average", {"op": hvd.Sum, "gradient_predivide_factor": 2}),
        ("must be positive", {"gradient_predivide_factor": 0}),
        ("positive integer or a list", {"groups": 0}),
        ("positive integer or a list", {"groups": [x]}),
        ("each of them once", {"groups": [[x], [x]]}),
        ("Keras layers", {"local_layers": [x]}),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.PartialDistributedGradientTape(tf.GradientTape(), **keywords)
    for message, optimizer, keywords in [
        ("only in a graph", sgd, {"backward_passes_per_step": 2}),
        ("positive integer", sgd, {"backward_passes_per_step": 0}),
        ("none to average", sgd, {"op": hvd.Adasum, "average_aggregated_gradients": True}),
        ("optimizer of tf.compat.v1", tf.keras.optimizers.SGD(), {"op": hvd.Adasum}),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.DistributedOptimizer(optimizer, **keywords)
    with pytest.raises(ValueError, match="fused=False"):
        hvd.SyncBatchNormalization(fused=None)


@with_tapes
def test_a_gradient_is_reduced_exactly_once(run):
    x, y = tf.Variable([1.0]), tf.Variable([1.0])
    optimizers = _reduction.GradientReducer("optimizer", op=hvd.Sum)

    def from_tape():
        tape, loss = linear_tape([x])
        return hvd.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, [x])

    def plain():
        tape, loss = linear_tape([x, y])
        return tape.gradient(loss, [x, y])

    assert len(collectives(lambda: optimizers.reduce(from_tape(), [x]))) == 1
    assert run(lambda: optimizers.reduce(from_tape(), [x])) == [6]
    assert run(lambda: optimizers.reduce([from_tape()[0] / 2, plain()[1]], [x, y])) == [3, 6]
    assert run(lambda: optimizers.reduce(tf.function(from_tape)(), [x])) == [6]
    assert run(lambda: optimizers.reduce(plain(), [x, y])) == [6, 6]


def test_a_tape_over_a_process_set_leaves_other_ranks_alone():
    hvd.init(process_sets="dynamic")
    pair = hvd.add_process_set([1, 2])
    x = tf.Variable(1.0)
    tape, loss = linear_tape([x])
    assert hvd.DistributedGradientTape(tape, process_set=pair).gradient(loss, x) == (
        2.5 if hvd.rank() else 1
    )
    hvd.remove_process_set(pair)


@pytest.fixture(params=[False, True])
def resource(request):
    """Reference variables go with v1's control flow, as after disable_v2_behavior()."""
    if not request.param:
        v1.disable_control_flow_v2()
    yield request.param
    v1.enable_control_flow_v2()


def v1_steps(steps, resource=True, **keywords):
    """Descends from 0 along those gradients. Returns the optimizer, and -x after each step."""
    with tf.Graph().as_default(), v1.Session(config=ONE_THREAD) as session:
        x, unused = (v1.Variable([0.0] * 3, use_resource=resource) for _ in range(2))
        step, direction = v1.train.create_global_step(), v1.placeholder(tf.float32, [3])
        optimizer = hvd.DistributedOptimizer(v1.train.MomentumOptimizer(1.0, 0.0), **keywords)
        train = optimizer.minimize(tf.reduce_sum(x * direction), step)
        assert optimizer.get_slot(x, "momentum") in optimizer.variables()
        assert optimizer.get_slot(unused, "momentum") is None
        session.run(v1.global_variables_initializer())
        history = []
        for each in steps:
            session.run(train, {direction: each})
            history.append(session.run([x, step]))
    assert [step for _, step in history] == list(range(1, len(steps) + 1))
    return optimizer, [(-x).tolist() for x, _ in history]


def test_a_v1_optimizer_reduces_and_accumulates(resource):
    steps = [[(hvd.rank() + 1.0) * step, 0, 0] for step in (1, 2, 3, 4)]

    def positions(**keywords):
        optimizer, history = v1_steps(steps, resource, **keywords)
        assert optimizer.get_name() == "DistributedMomentumOptimizer"
        return [x[0] for x in history]

    assert positions() == [2, 6, 12, 20]
    assert positions(backward_passes_per_step=2, op=hvd.Sum) == [0, 18, 18, 60]
    assert positions(backward_passes_per_step=3, average_aggregated_gradients=True) == [0, 0, 4, 4]


def test_adasum_combines_the_ranks_steps(resource):
    # Steps at right angles add up, and equal ones count once.
    own = np.eye(3)[hvd.rank()]
    optimizer, history = v1_steps([own, np.ones(3)], resource, op=hvd.Adasum)
    assert optimizer.get_name() == "DistributedDeltaMomentumOptimizer"
    assert optimizer.get_slot_names() == ["delta_start", "momentum"]
    assert_allclose(history, [[1] * 3, [2] * 3], rtol=1e-6)
    _, history = v1_steps([own] * 4, resource, op=hvd.Adasum, backward_passes_per_step=2)
    assert_allclose(history, [own, [2] * 3, own + 2, [4] * 3], rtol=1e-6)


@with_tapes
@pytest.mark.parametrize("op", [hvd.Average, hvd.Adasum])
def test_a_v1_optimizer_works_without_a_session(run, op):
    shared, local = tf.Variable([0.0] * 3), tf.Variable(0.0)
    optimizer = hvd.DistributedOptimizer(v1.train.GradientDescentOptimizer(-3.0), op=op)
    optimizer.register_local_var(local)

    def step():
        optimizer.minimize(
            lambda: shared[hvd.rank()] + local * hvd.rank(), var_list=[shared, local]
        )

    run(step)
    factor = 1 if op == hvd.Average else 3
    assert_allclose([*shared.numpy(), local], np.multiply([1, 1, 1, hvd.rank()], factor), rtol=1e-6)


def test_sparse_gradients_accumulate_only_as_dense_ones():
    with tf.Graph().as_default():
        loss = tf.gather(v1.Variable([1.0], name="table"), 0)
        sgd = v1.train.GradientDescentOptimizer(1)
        with pytest.raises(ValueError, match=r"table:0 is sparse.*sparse_as_dense=True"):
            hvd.DistributedOptimizer(sgd, backward_passes_per_step=2).minimize(loss)


@with_tapes
@pytest.mark.parametrize("ends", [(0, 2, 4, 6), (0, 1, 2, 6), (0, 4, 4, 6)], ids=str)
def test_batch_normalisation_matches_one_process(run, ends):
    images = np.random.default_rng(0).normal(size=(6, 2, 2, 3)).astype(np.float32)
    images += np.arange(6, dtype=np.float32).reshape(6, 1, 1, 1)
    own = slice(*ends[hvd.rank() :][:2])

    def outcome(layer, images, wrap):
        x = tf.constant(images)
        layer.build(x.shape)

        def body():
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(x)
                y = layer(x, training=True)
                loss = tf.reduce_sum(y**3)
            return y, tape.gradient(loss, x), wrap(tape).gradient(loss, [layer.gamma, layer.beta])

        return *run(body), layer.get_weights()[2:]

    layer = hvd.SyncBatchNormalization(momentum=0.5)
    got = outcome(layer, images[own], lambda tape: hvd.DistributedGradientTape(tape, op=hvd.Sum))
    reference = tf.keras.layers.BatchNormalization(momentum=0.5)
    reference.fused = False  # In Keras 2 the fused kernel keeps an unbiased variance.
    y, dx, *shared = outcome(reference, images, lambda tape: tape)
    for actual, expected in zip(got, [y[own], dx[own], *shared]):
        assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)
    assert layer.name.startswith("sync_batch_normalization")
    copy = tf.keras.layers.deserialize(tf.keras.layers.serialize(layer))
    assert type(copy) is hvd.SyncBatchNormalization and copy.momentum == 0.5


def test_batch_normalisation_counts_only_what_a_mask_leaves():
    rows = np.arange(9, dtype=np.float32).reshape(3, 1, 3, 1) ** 2
    masks = np.tri(3, dtype=bool)[:, None]
    layer = hvd.SyncBatchNormalization(momentum=0.0)
    layer(tf.constant(rows[hvd.rank()]), training=True, mask=tf.constant(masks[hvd.rank()]))
    assert_allclose(layer.get_weights()[2:], [[rows[masks].mean()], [rows[masks].var()]], rtol=1e-5)
