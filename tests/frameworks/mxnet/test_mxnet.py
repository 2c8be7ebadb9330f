import pickle

import numpy as np
import pytest

mx = pytest.importorskip("mxnet", reason="MXNet needs an old NumPy: scripts/test old torch1.9")

import horovod.mxnet as hvd  # noqa: E402

pytestmark = pytest.mark.ranks("3")
N = 3
DTYPES = ("uint8", "int8", "int32", "int64", "float16", "float32", "float64")
# For each of three steps and each rank: four images.
DATA = np.random.default_rng(0).normal(size=(3, N, 4, 8, 5, 5)).astype(np.float32)


def values(array):
    return array.asnumpy().tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_operations(dtype):
    rank = hvd.rank()
    x = mx.nd.array([rank, 2, 3 * rank], dtype=dtype)
    results = {
        (1, 2, 3): hvd.allreduce(x),
        (6, 12, 18): hvd.allreduce(x, None, "named", 1, 1.0, 2.0, op=hvd.Sum),
        (2, 2, 6): hvd.allreduce(x, op=hvd.Max),
        (1, 2, 3, 1): mx.nd.concat(hvd.broadcast(x, 1), hvd.broadcast(x[:1], 1), dim=0),
        (0, 1, 2, 2, 2, 6): hvd.allgather(x[: rank + 1]),
        ((3, 6, 9)[rank],): hvd.reducescatter(x, hvd.Sum),
    }
    for expected, result in results.items():
        assert tuple(values(result)) == expected and result.dtype == x.dtype
    assert values(hvd.alltoall(x)) == [[0, 1, 2], [2, 2, 2], [0, 3, 6]][rank]
    assert values(x) == [rank, 2, 3 * rank]


def test_groups_and_operations_in_place():
    rank = hvd.rank()
    a, b = mx.nd.full((3,), rank), mx.nd.full((3, 1), 2 * rank, dtype="int32")
    assert [values(r) for r in hvd.grouped_allreduce([a, b])] == [[1] * 3, [[2]] * 3]
    assert [len(r) for r in hvd.grouped_allgather([a, b])] == [9, 9]
    assert [values(r) for r in hvd.grouped_reducescatter([a, b])] == [[1], [[2]]]
    hvd.broadcast_(a[:1], 2)
    assert hvd.allreduce_(a, op=hvd.Sum) is a and values(a) == [6, 3, 3]
    result = hvd.grouped_allreduce_([a, b])
    assert type(result) is list and result[1] is b and values(b) == [[2]] * 3


def test_uneven_and_empty_results():
    rank = hvd.rank()
    for splits in ([1, rank, 0], mx.nd.array([1, rank, 0], dtype="int32")):
        result, received = hvd.alltoall(mx.nd.full((1 + rank, 2), rank), splits)
        assert values(received) == [[1, 1, 1], [0, 1, 2], [0, 0, 0]][rank]
        assert result.shape == (3 if rank < 2 else 0, 2)
        assert [row[0] for row in values(result)] == [[0, 1, 2], [1, 2, 2], []][rank]


def test_numpy_arrays_keep_their_class():
    result = hvd.allreduce(mx.np.full((2,), hvd.rank(), dtype="float32"))
    assert type(result) is mx.np.ndarray and values(result) == [1, 1]


def test_an_operation_waits_for_the_engines_writes_and_reads():
    matrix = mx.nd.ones((400, 400))
    x = mx.nd.dot(matrix, matrix) * hvd.rank()
    before = mx.nd.dot(mx.nd.dot(matrix, matrix), matrix) * 0 + x
    hvd.allreduce_(x)
    assert np.all(x.asnumpy() == 400) and np.all(before.asnumpy() == 400 * hvd.rank())


def test_the_output_of_a_convolution_in_a_blocked_layout():
    def convolve(images):
        weight = mx.nd.arange(16 * 8).reshape(16, 8, 1, 1)
        return mx.nd.Convolution(mx.nd.array(images), weight, None, (1, 1), **options)

    options = {"num_filter": 16, "no_bias": True}
    expected = convolve(DATA[0].mean(0)).asnumpy()
    np.testing.assert_allclose(
        hvd.allreduce(convolve(DATA[0, hvd.rank()])).asnumpy(), expected, atol=1e-3
    )


def test_errors_are_also_mxnet_errors():
    x = mx.nd.ones(3)
    for call, kind, message in [
        (
            lambda: hvd.allreduce(mx.nd.ones(1 + hvd.rank()), name="w"),
            hvd.HorovodMismatchError,
            "w",
        ),
        (lambda: hvd.broadcast(x, N), ValueError, "root rank 3"),
        (lambda: hvd.allreduce(np.ones(3)), ValueError, "must be an NDArray"),
        (lambda: hvd.allreduce(x.tostype("row_sparse")), ValueError, "sparse"),
    ]:
        with pytest.raises(mx.MXNetError, match=message) as caught:
            call()
        assert isinstance(caught.value, kind)
    with pytest.raises(AssertionError, match="Adasum"):
        hvd.allreduce(x, op=hvd.Adasum)
    with pytest.raises(AssertionError, match="Average or Sum"):
        hvd.reducescatter(x, hvd.Max)
    for params in ([x], {"x": 1}):
        with pytest.raises(ValueError, match="must be a"):
            hvd.broadcast_parameters(params)


def make_model(seed):
    """The convolution's shape is known at once, and the dense layer's at the first batch."""
    model = mx.gluon.nn.HybridSequential(prefix="model_")
    with model.name_scope():
        model.add(mx.gluon.nn.Conv2D(16, 3, in_channels=8), mx.gluon.nn.Dense(2))
    model.initialize(mx.init.Constant(0.01 * (seed + 1)))
    model[0].bias.grad_req = "null"
    model.hybridize()
    return model


def train(model, trainer, batches):
    for batch in batches:
        images = mx.nd.array(batch.reshape(-1, 8, 5, 5))
        with mx.autograd.record():
            loss = (model(images) - images[:, :2, 0, 0]).square().sum(1)
        loss.backward()
        trainer.step(len(images))
    return np.concatenate([p.data().asnumpy().ravel() for p in model.collect_params().values()])


SETTINGS = {"learning_rate": 0.02, "momentum": 0.9}


def alone(batches):
    model = make_model(1)
    return train(model, mx.gluon.Trainer(model.collect_params(), "sgd", SETTINGS), batches)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-6),
        ({"gradient_predivide_factor": 4, "num_groups": 2, "prefix": "second."}, 1e-6),
        ({"compression": hvd.Compression.fp16}, 1e-3),
    ],
)
def test_the_trainer_matches_one_process(options, tolerance):
    model = make_model(hvd.rank())
    hvd.broadcast_parameters(model.collect_params(), root_rank=1)
    params = list(model.collect_params().values())[:: -1 if hvd.rank() else 1]
    trainer = hvd.DistributedTrainer(params, "sgd", SETTINGS, **options)
    np.testing.assert_allclose(
        train(model, trainer, DATA[:, hvd.rank()]), alone(DATA), atol=tolerance
    )


@pytest.mark.parametrize("aggregate", [0, 4])
def test_the_optimizer_matches_one_process(aggregate):
    model = make_model(1)
    optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD(momentum=0.9))
    optimizer.set_learning_rate(0.02)
    optimizer.aggregate_num = aggregate
    optimizer = pickle.loads(pickle.dumps(optimizer))
    trainer = mx.gluon.Trainer(model.collect_params(), optimizer, kvstore=None)
    np.testing.assert_allclose(train(model, trainer, DATA[:, hvd.rank()]), alone(DATA), atol=1e-6)
    assert optimizer.num_update == 3 and trainer.learning_rate == 0.02


def test_the_trainer_unwraps_a_distributed_optimizer():
    inner = mx.optimizer.SGD()
    with pytest.warns(UserWarning, match="twice"):
        trainer = hvd.DistributedTrainer(
            make_model(0).collect_params(), hvd.DistributedOptimizer(inner)
        )
    assert trainer.optimizer is inner


def test_a_parameter_on_two_devices_of_each_rank():
    weight = mx.gluon.Parameter("weight", shape=(1,), init=mx.init.Constant(hvd.rank()))
    weight.initialize(ctx=[mx.cpu(0), mx.cpu(1)])
    hvd.broadcast_parameters({"weight": weight}, root_rank=2)
    trainer = hvd.DistributedTrainer([weight], "sgd", {"learning_rate": 1})
    with mx.autograd.record():
        losses = [data * (hvd.rank() + i) for i, data in enumerate(weight.list_data())]
    mx.autograd.backward(losses)
    trainer.step(1)
    assert [values(data) for data in weight.list_data()] == [[2 - 3]] * 2


def test_a_rank_outside_the_process_set_trains_alone():
    hvd.init(process_sets="dynamic")
    pair, model = hvd.add_process_set([0, 1]), make_model(1)
    trainer = hvd.DistributedTrainer(model.collect_params(), "sgd", SETTINGS, process_set=pair)
    expected = alone(DATA[:, :2] if pair.included() else DATA[:, 2])
    np.testing.assert_allclose(train(model, trainer, DATA[:, hvd.rank()]), expected, atol=1e-6)
    hvd.remove_process_set(pair)


def test_the_setters_of_a_wrapped_subclass_are_called():
    calls = []

    class Own(mx.optimizer.SGD):
        def set_learning_rate(self, value):
            calls.append(value)

        set_lr_mult = set_wd_mult = set_learning_rate

    optimizer = hvd.DistributedOptimizer(Own())
    calls.clear()
    optimizer.set_learning_rate(0.5)
    optimizer.set_lr_mult({0: 2})
    optimizer.set_wd_mult({0: 3})
    assert calls == [0.5, {0: 2}, {0: 3}]


@pytest.mark.parametrize("wraps_optimizer", [False, True])
def test_drift_fails_the_tenth_step_but_rounding_is_removed(wraps_optimizer):
    def train(start):
        weight = mx.gluon.Parameter("odd", shape=(2,), init=mx.init.Constant(start))
        weight.initialize()
        sgd = mx.optimizer.SGD(learning_rate=0.0)
        if wraps_optimizer:
            trainer = mx.gluon.Trainer([weight], hvd.DistributedOptimizer(sgd), kvstore=None)
        else:
            trainer = hvd.DistributedTrainer([weight], sgd)
        for _ in range(10):
            with mx.autograd.record():
                loss = weight.data().sum()
            loss.backward()
            trainer.step(1)
        return values(weight.data())

    assert train(1 + hvd.rank() * 2.0**-23) == [1 + 2.0**-22] * 2
    with pytest.raises(hvd.HorovodMismatchError, match="on rank 2 differs from that on ranks 0, 1"):
        train(hvd.rank() // 2)
