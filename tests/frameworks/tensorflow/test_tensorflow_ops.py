"""The collectives of horovod.tensorflow and their gradients."""

import threading
import time

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from tensorflow_modes import each_graph, each_mode, in_function

import horovod.tensorflow as hvd

pytestmark = pytest.mark.ranks("3")

NUMBERS = [tf.int8, tf.uint8, tf.int16, tf.uint16, tf.int32, tf.uint32, tf.int64, tf.uint64]
NUMBERS += [tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.complex64, tf.complex128]


def own(rank=None, rows=2):
    rank = hvd.rank() if rank is None else rank
    return np.arange(rows * 2, dtype=np.float32).reshape(rows, 2) + 10 * rank


def everyones(ranks=(0, 1, 2), rows=2):
    return np.stack([own(rank, rows) for rank in ranks])


@pytest.fixture
def pair():
    """The set of ranks 0 and 2, in which places differ from ranks."""
    if not hvd.is_initialized() or hvd.size() == 1:  # The process that starts the ranks.
        yield None
        return
    hvd.init(process_sets="dynamic")
    process_set = hvd.add_process_set([0, 2])
    yield process_set
    hvd.allreduce(0)
    hvd.remove_process_set(process_set)


@each_mode
def test_allreduce(run):
    def body():
        x = tf.constant(own())
        return {
            "average": hvd.allreduce(x),
            "scaled": hvd.allreduce(x, op=hvd.Sum, prescale_factor=0.5, postscale_factor=3),
            "min": hvd.allreduce(x, op=hvd.Min, name="dense/kernel:0"),
            "max": hvd.allreduce(own(), op=hvd.Max),
            "product": hvd.allreduce(hvd.rank() + 2, op=hvd.Product),
            "integer": hvd.allreduce(-(hvd.rank() ** 2)),
            "half": hvd.allreduce(x + 2**-12, op=hvd.Min, compression=hvd.Compression.fp16),
            "adasum": hvd.allreduce(tf.one_hot(hvd.rank(), 3), op=hvd.Adasum),
            "empty": hvd.allreduce(x[:0]),
            "large": hvd.allreduce(tf.fill([1 << 20], hvd.rank()) + hvd.rank_op(), op=hvd.Sum),
            "input": x,
        }

    got, all_ = run(body), everyones()
    assert_allclose(got["average"], all_.mean(0), rtol=1e-6)
    assert_array_equal(got["scaled"], 1.5 * all_.sum(0))
    assert_array_equal([got["min"], got["max"], got["input"]], [own(0), own(2), own()])
    assert (got["product"], got["integer"], got["empty"].shape) == (24, -1, (0, 2))
    assert got["half"].dtype == np.float32 and got["half"].tolist() == [[2**-12, 1], [2, 3]]
    assert got["adasum"].tolist() == [1, 1, 1]
    assert (got["large"] == 6).all()


@each_mode
def test_every_dtype(run):
    def body():
        tensors = [tf.constant(np.array([hvd.rank() + 1], t.as_numpy_dtype)) for t in NUMBERS]
        flag = tf.constant([hvd.rank() == 1])
        return hvd.grouped_allreduce(tensors, op=hvd.Sum), hvd.grouped_allgather([*tensors, flag])

    sums, gathered = run(body)
    assert [(tf.as_dtype(each.dtype), each[0]) for each in sums] == [(t, 6) for t in NUMBERS]
    assert [list(each) for each in gathered] == [[1, 2, 3]] * len(NUMBERS) + [[False, True, False]]


@each_mode
def test_moving_data(run):
    rank = hvd.rank()

    def body():
        return {
            # Rank 1 guesses the result's size right, rank 0 too low and rank 2 too high.
            "gathered": hvd.allgather(own(rows=rank)),
            "broadcast": hvd.broadcast(own(), 2),
            "even": hvd.alltoall(own(rows=3)),
            "uneven": hvd.alltoall(own(rows=4), [0, 1, 2]),
            "share": hvd.reducescatter(own(rows=4), op=hvd.Sum),
            "shares": hvd.grouped_reducescatter([own(rows=1), own(rows=3)], postscale_factor=3),
        }

    got = run(body)
    assert_array_equal(got["gathered"], np.concatenate([own(r, r) for r in range(3)]))
    assert_array_equal(got["broadcast"], own(2))
    assert_array_equal(got["even"], everyones(rows=3)[:, rank])
    sent = [slice(0, 0), slice(0, 1), slice(1, 3)][rank]
    assert_array_equal(got["uneven"][0], everyones(rows=4)[:, sent].reshape(-1, 2))
    assert got["uneven"][1].tolist() == [rank] * 3 and got["uneven"][1].dtype == np.int32
    assert_array_equal(got["share"], np.array_split(everyones(rows=4).sum(0), 3)[rank])
    for share, rows in zip(got["shares"], (1, 3)):
        assert_allclose(share, np.array_split(everyones(rows=rows).sum(0), 3)[rank], rtol=1e-6)


def gradient(collective, x, weight):
    x = tf.constant(x)
    if tf.compat.v1.executing_eagerly_outside_functions():
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(collective(x) * weight)
        return tape.gradient(loss, x)
    return tf.gradients(collective(x) * weight, x)[0]


@each_mode
def test_gradients(run):
    rank = hvd.rank()
    weight = rank + 1.0  # Their sum is 6, and their mean 2.
    by_row = tf.constant([[1.0], [2.0], [3.0]]).numpy()

    def body():
        return [
            gradient(lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2), own(), weight),
            gradient(lambda x: hvd.grouped_allreduce([x, x * x])[0], own(), weight),
            gradient(hvd.allgather, own(rows=rank), weight * by_row),
            gradient(lambda x: sum(hvd.grouped_allgather([x, 2 * x])), own(), weight),
            gradient(lambda x: hvd.broadcast(x, 1), own(), weight),
            gradient(lambda x: hvd.alltoall(x, [1, 0, 2])[0], own(rows=4), weight),
            gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum), own(rows=3), weight),
            gradient(lambda x: hvd.grouped_reducescatter([x], prescale_factor=2)[0], own(), weight),
        ]

    expected = [[12, 12], [2, 2], [[], [2], [4, 6]][rank], [6, 6], [2 * (rank == 1)] * 2]
    expected += [[1, 3, 3, 0], [3, 6, 9], [2, 4]]
    for got, column in zip(run(body), expected):
        assert_allclose(got, np.transpose([column, column]), rtol=1e-6)


def test_gradients_pass_through_functions_loops_and_gradients():
    @tf.function
    def thrice(x):
        for _ in tf.range(3):
            x = hvd.allreduce(x * (hvd.rank() + 1.0))
        return x

    x = tf.constant(1.0)
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            looped, cubed = thrice(x), hvd.allreduce(x**3, op=hvd.Sum)
        first = tape.gradient(cubed, x)
    assert_allclose([looped, tape.gradient(looped, x)], [8, 4 * (hvd.rank() + 1)], rtol=1e-6)
    assert (first, outer.gradient(first, x)) == (9, 18)


@each_mode
def test_indexed_slices(run):
    def body():
        rows = hvd.rank() + 1
        slices = tf.IndexedSlices(tf.fill([rows, 2], 3.0), tf.range(rows), tf.constant([4, 2]))
        mixed = hvd.grouped_allreduce([slices, tf.constant(1), slices], op=hvd.Sum)
        mean = hvd.allreduce(slices)
        return mean.indices, [tf.convert_to_tensor(each) for each in (mean, *mixed)]

    indices, (mean, first, dense, last) = run(body)
    assert indices.tolist() == [0, 0, 1, 0, 1, 2] and dense == 3
    assert [each[:, 0].tolist() for each in (mean, first / 3, last / 3)] == [[3, 2, 1, 0]] * 3


@each_mode
@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32", "int64", "uint64", "half", "bfloat16"])
def test_slices_equal_dense_tensors_in_narrow_types(run, dtype):
    dtype, rank = tf.as_dtype(dtype), hvd.rank()
    if dtype.is_integer:
        row = [1, 7, dtype.max, dtype.min, rank // 2, dtype.min and -1 - rank // 2]
    else:
        row = [2.0**-24, 1 + rank / 128, 256.0 if rank == 0 else 1.0]

    def body():
        values = tf.constant(np.array([row], dtype.as_numpy_dtype))
        slices = tf.IndexedSlices(values, tf.constant([0]), tf.constant([1, len(row)]))
        ops = [hvd.Average] if dtype.is_integer else [hvd.Average, hvd.Sum]
        sparse = [tf.convert_to_tensor(hvd.allreduce(slices, op=op)) for op in ops]
        return sparse, [hvd.allreduce(values, op=op) for op in ops]

    sparse, dense = run(body)
    assert [each.tolist() for each in sparse] == [each.tolist() for each in dense]


@each_mode
def test_process_sets_and_queries(run, pair):
    rank, set_id = hvd.rank(), pair.process_set_id

    def queries():
        sets = [hvd.process_set_included_op(each) for each in (0, set_id, 99)]
        places = [hvd.rank_op(), hvd.local_rank_op(), hvd.local_size_op()]
        return [*sets, *places, hvd.size_op(), hvd.size_op(set_id)]

    assert run(queries) == [1, rank != 1, -3, rank, rank, 3, 3, 2]
    if rank == 1:
        with pytest.raises(tf.errors.InvalidArgumentError, match="rank 1 is not a member"):
            run(lambda: hvd.allreduce(1.0, process_set=pair))
        return

    def body():
        return (
            hvd.allreduce(own(), process_set=pair),
            hvd.broadcast(own(), 2, process_set=pair),
            hvd.reducescatter(own(rows=3), op=hvd.Sum, process_set=pair),
            gradient(lambda x: hvd.allgather(x, process_set=pair), own(rows=1), own(0)),
        )

    mean, broadcast, share, grad = run(body)
    assert_array_equal([mean, broadcast], [own(1), own(2)])
    assert_array_equal(share, np.array_split(everyones((0, 2), 3).sum(0), 2)[rank // 2])
    assert_array_equal(grad[0], own(0)[rank // 2])
    assert hvd.allgather_object(rank, process_set=pair) == [0, 2]
    assert hvd.broadcast_object_fn(2, process_set=pair)({"rank": rank}) == {"rank": 2}


@each_mode
def test_errors_have_horovods_classes_and_leave_the_job_usable(run):
    errors, rank = tf.errors, hvd.rank()
    cases = [
        (errors.FailedPreconditionError, "Mismatched shape.*rank", hvd.allreduce, own(rows=rank)),
        (errors.FailedPreconditionError, "Mismatched root", hvd.broadcast, 1.0, rank),
        (errors.FailedPreconditionError, "is a scalar", hvd.allgather, 1.0),
        (errors.InvalidArgumentError, "is a scalar", hvd.reducescatter, 1.0),
        (errors.InvalidArgumentError, "root rank 3", hvd.broadcast, 1.0, 3),
        (errors.InvalidArgumentError, "add up to more", hvd.alltoall, own(), [1, 1, 1]),
        (errors.InvalidArgumentError, "splits must be a vector", hvd.alltoall, own(), [[1, 1, 0]]),
        (errors.InvalidArgumentError, "no process set 99", hvd.size_op, 99),
        (errors.AbortedError, "Average or Sum", lambda: hvd.reducescatter(own(), op=hvd.Max)),
    ]
    for error, message, function, *arguments in cases:
        with pytest.raises(error, match=f"Horovod\\w+ failed: .*{message}"):
            run(lambda: function(*arguments))  # noqa: B023
    assert run(lambda: hvd.allreduce(1, op=hvd.Sum)) == 3


def test_arguments_that_are_refused_at_once():
    slices = tf.IndexedSlices(tf.ones([1]), tf.constant([0]))
    for keywords in ({"op": hvd.Max}, {"prescale_factor": 2}):
        with pytest.raises(NotImplementedError, match="IndexedSlices take"):
            hvd.allreduce(slices, **keywords)
    with pytest.raises(ValueError, match="not registered"):
        hvd.allreduce(1, process_set=hvd.ProcessSet([0]))
    with pytest.raises(ValueError, match="only variables"):
        hvd.broadcast_variables([tf.ones([1])], 0)
    with pytest.raises(TypeError, match="splits must be integers"):
        hvd.alltoall(own(), [0.5, 0.5, 1])
    with pytest.raises(RuntimeError, match="broadcast_variables"):
        hvd.broadcast_global_variables(0)
    assert hvd.grouped_allreduce([]) == hvd.grouped_reducescatter([]) == []


def test_nodes_have_horovods_names_and_static_shapes():
    with tf.Graph().as_default(), tf.name_scope("scope"):
        x = tf.compat.v1.placeholder(tf.float32, [6, 2], "x")
        results = [hvd.allreduce(x), hvd.broadcast(x, 0, "mine"), *hvd.grouped_allgather([x])]
        results += [hvd.reducescatter(x), *hvd.alltoall(x, [2, 2, 2]), hvd.size_op(), hvd.join()]
    assert [each.op.name for each in results[:3]] == [
        "scope/HorovodAllreduce_scope_x_0",
        "scope/mine",
        "scope/HorovodGroupedAllgather_scope_x_0_scope_x_0",
    ]
    shapes = [each.shape.as_list() for each in results]
    assert shapes == [[6, 2], [6, 2], [None, 2], [None, 2], [None, 2], [None], [], []]


@each_graph
def test_ranks_may_trace_in_any_order_and_scope(run):
    def body():
        results = {}
        for index in np.random.default_rng(hvd.rank()).permutation(40).tolist():
            x = tf.fill([100_000 if index % 4 == 0 else 1], float(index))
            with tf.name_scope(f"only_on_{hvd.rank()}"):
                results[index] = hvd.allreduce(x, name=f"x{index}", ignore_name_scope=True)[0]
        return results

    assert run(body) == {index: index for index in range(40)}


def test_a_function_runs_unused_and_constant_collectives_at_every_call():
    @tf.function
    def unused():
        hvd.allreduce(tf.constant(1), op=hvd.Sum, name="once")

    @tf.function
    def used(x):
        return hvd.allreduce(x, op=hvd.Sum, name="once")

    for step in range(5):
        assert unused() is None if hvd.rank() == 0 else used(tf.constant(step)) == 2 * step + 1


def test_other_graphs_do_not_change_the_keys_in_a_loop():
    @tf.function
    def looped(x):
        if hvd.rank() == 0:
            x = tf.cond(x > 0, lambda: x * 1, lambda: x - 1)
        for _ in tf.range(20):
            x = hvd.allreduce(x, name="x") + 1
        return x

    assert looped(tf.constant(1)) == 21


def test_python_runs_while_a_collective_waits():
    # Rank 0 can only release the others from a second thread, while its first one waits.
    if hvd.rank() == 0:
        helper = threading.Timer(0.1, hvd.allreduce, [1], {"name": "release"})
        helper.start()
    else:
        hvd.allreduce(1, name="release")
    assert hvd.allreduce(1, op=hvd.Sum, name="held") == 3
    if hvd.rank() == 0:
        helper.join(60)


@each_mode
def test_join(run):
    @tf.function
    def step():
        return hvd.allreduce(3.0, name="step")

    assert [step() for _ in range(hvd.rank())] == [2, 1][: hvd.rank()]
    assert run(hvd.join) == 2
    assert run(lambda: hvd.join(hvd.local_rank())) in range(3)


def test_join_keeps_its_place_in_a_function():
    def body():
        slow = tf.numpy_function(lambda: time.sleep(0.05) or np.float32(1), [], tf.float32)
        before = hvd.allreduce(slow, op=hvd.Sum, name="before")
        hvd.join()
        return before, hvd.allgather([hvd.rank()], name="after")

    before, after = in_function(body)
    assert before == 3 and after.tolist() == [0, 1, 2]


def test_xla_is_refused_with_advice_that_works():
    x = tf.constant(own())
    with pytest.raises(ValueError, match=r"HorovodAllreduce cannot.*Remove jit_compile=True"):
        tf.function(lambda x: hvd.allreduce(x), jit_compile=True)(x)
    inner = tf.function(lambda x: x + x, jit_compile=True)
    assert_array_equal(in_function(lambda: hvd.allreduce(inner(x), op=hvd.Max)), 2 * own(2))


def test_a_saved_model_keeps_its_collectives(tmp_path):
    module = tf.Module()
    module.total = tf.function(
        lambda x: hvd.allreduce(x, op=hvd.Sum), input_signature=[tf.TensorSpec([None, 2])]
    )
    tf.saved_model.save(module, str(tmp_path))
    total = tf.saved_model.load(str(tmp_path)).total
    assert_array_equal(total(own()), everyones().sum(0))
    assert_array_equal(gradient(total, own(), 1.0), np.full([2, 2], 3))


def test_variables_are_broadcast_eagerly_and_in_a_function(monkeypatch):
    monkeypatch.setattr(hvd.functions, "_BYTES_AT_ONCE", 16)
    variables = [tf.Variable(own()), tf.Variable(hvd.rank()), tf.Variable(hvd.rank() == 1)]
    snapshot = variables[0].read_value()
    assert hvd.broadcast_(variables[1:2], 2)[0] == variables[1] == 2
    hvd.broadcast_variables(variables, 1)
    assert_array_equal([variables[0], snapshot], [own(1), own()])
    assert variables[2]

    @tf.function
    def change_and_broadcast():
        variables[0].assign(own())
        hvd.broadcast_variables(variables, 0, inplace=True)
        return variables[0] + 0

    assert_array_equal(change_and_broadcast(), own(0))


def test_the_hook_broadcasts_both_kinds_of_v1_variable():
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        variables = [v1.Variable(own(), use_resource=each) for each in (False, True)]
        with v1.train.MonitoredSession(hooks=[hvd.BroadcastGlobalVariablesHook(2)]) as session:
            assert_array_equal(session.run(variables), [own(2)] * 2)
            assert hvd.broadcast_object(hvd.rank(), 1, session) == 1
