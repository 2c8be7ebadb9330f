"""JAX's collectives under each transformation. Expected values come from one-process JAX."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import horovod.jax as hvd
from horovod.common._operation import DTYPE_CODES
from horovod.jax import _errors, _lowering

pytestmark = pytest.mark.ranks("3")
N = 3
MODES = {"eager": lambda function: function, "jit": jax.jit}
both_modes = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def everyones(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(N, *shape)).astype(np.float32)


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert isinstance(got, jax.Array) and got.shape == np.shape(wanted)
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


def operations(x):
    return {
        "average": hvd.allreduce(x),
        "scaled": hvd.allreduce(x, op=hvd.Sum, prescale_factor=0.5, postscale_factor=3),
        "broadcast": hvd.broadcast(x, 1),
        "allgather": hvd.allgather(x),
        "alltoall": hvd.alltoall(x),
        "uneven": hvd.reducescatter(x[:4], postscale_factor=2),
        "sum": hvd.reducescatter(x, op=hvd.Sum),
    }


def reference(xs, rank):
    """What operations() gives that rank, from all ranks' inputs of 6 rows."""
    return {
        "average": xs.mean(0),
        "scaled": xs.sum(0) * 1.5,
        "broadcast": xs[1],
        "allgather": xs.reshape(-1, 2),
        "alltoall": xs[:, 2 * rank : 2 * rank + 2].reshape(-1, 2),
        "uneven": 2 * xs.mean(0)[(slice(2), slice(2, 3), slice(3, 4))[rank]],
        "sum": xs.sum(0)[2 * rank : 2 * rank + 2],
    }


def loss(results, rank, alike):
    """Differs between ranks, and unless `alike`, rank 2's ignores some results altogether."""
    ignores = rank == 2 and not alike and _lowering.KEEPS_UNUSED_GRADIENTS
    used = [value for key, value in results.items() if not (ignores and key[0] == "a")]
    return sum(jnp.sin(value * (rank + 1)).sum() for value in used)


def total_loss(xs, alike=False):
    return sum(loss(reference(xs, rank), rank, alike) for rank in range(N))


def own_loss(x, alike=False):
    return loss(operations(x), hvd.rank(), alike)


@both_modes
def test_results(mode):
    xs = everyones(6, 2)
    assert_close(mode(operations)(xs[hvd.rank()]), reference(xs, hvd.rank()))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.jit(jax.grad(f)),
        pytest.param(lambda f: jax.grad(jax.jit(f)), marks=pytest.mark.slow),
        pytest.param(lambda f: jax.jit(jax.grad(jax.checkpoint(f))), marks=pytest.mark.slow),
        pytest.param(jax.grad, marks=pytest.mark.slow),
    ],
    ids=["jit of grad", "grad of jit", "checkpoint", "eager"],
)
def test_gradients_are_those_of_the_sum_of_all_losses(transform):
    xs = everyones(6, 2)
    assert_close(transform(own_loss)(xs[hvd.rank()]), reference_gradient(xs)[hvd.rank()])


reference_gradient = jax.jit(jax.grad(total_loss))


@pytest.mark.slow
def test_forward_mode_and_second_derivatives():
    xs, directions, rank = everyones(6, 2), everyones(6, 2, seed=1), hvd.rank()

    def curvature(function):
        gradient = jax.grad(functools.partial(function, alike=True))
        return jax.jit(lambda x, direction: jax.jvp(gradient, (x,), (direction,))[1])

    expected = curvature(total_loss)(xs, directions)[rank]
    assert_close(curvature(own_loss)(xs[rank], directions[rank]), expected)


def test_eager_gradients_of_a_tree_with_constants_and_integers():
    def function(x):
        tree = hvd.allreduce({"x": x, "constant": 2.0, "count": hvd.rank()}, op=hvd.Sum)
        return tree["x"] * tree["constant"] * tree["count"]

    assert jax.grad(function)(1.0) == N * 6 * 3
    with pytest.raises(NotImplementedError, match="stop_gradient"):
        jax.grad(lambda x: hvd.allreduce(x, op=hvd.Max))(1.0)


def test_vmap_with_a_different_axis_on_each_rank():
    xs, rank = everyones(4, 6, 2), hvd.rank()
    expected = jax.tree.map(lambda *r: np.stack(r), *(reference(xs[:, i], rank) for i in range(4)))
    assert_close(jax.jit(jax.vmap(operations, rank))(np.moveaxis(xs[rank], 0, rank)), expected)
    pair = jax.vmap(lambda x: hvd.allgather((x, np.ones(1))), out_axes=(0, None))(xs[rank, :, 0])
    assert_close(pair, (np.concatenate(xs[:, :, 0], 1), np.ones(N)))


def test_vmap_of_adasum_keeps_the_elements_of_a_batch_apart():
    batch, single = everyones(4, 2)[hvd.rank()], everyones(3, seed=1)[hvd.rank()]
    adasum = functools.partial(hvd.allreduce, op=hvd.Adasum)
    mapped = jax.vmap(lambda x: adasum((x, single)), out_axes=(0, None))(batch)
    assert_close(mapped, (np.stack([adasum(x) for x in batch]), adasum(single)))


def test_control_flow():
    def body(carry, x):
        carry = jax.lax.cond(x > 0, lambda: hvd.allreduce(carry * x, op=hvd.Sum), lambda: carry)
        return carry, None

    def scanned(x):
        return jax.lax.scan(body, x, np.array([2, 0, 1], np.float32))[0]

    assert jax.jit(jax.value_and_grad(scanned))(float(hvd.rank())) == (18, 18)
    grow = functools.partial(hvd.allreduce, op=hvd.Sum)
    assert jax.lax.while_loop(lambda x: x < 50, grow, 1) == 81


def test_independent_calls_keep_their_order_however_long_their_inputs_take():
    rank = hvd.rank()

    @jax.jit
    def function(matrix):
        slow = jnp.isfinite((matrix @ matrix @ matrix).sum())
        inputs = [i * slow if i % N == rank else i for i in range(12)]
        results = [hvd.allreduce(value, op=hvd.Sum) for value in inputs]
        # A result that only one rank uses must still be computed by all.
        last = hvd.allreduce(matrix[0, 0])
        return jnp.stack(results), last if rank == 0 else None

    for _ in range(20):
        assert function(np.ones((200, 200), np.float32))[0].tolist() == list(range(0, 36, 3))


def test_functions_keep_their_order_among_themselves_and_with_eager_calls():
    matrix = np.ones((300, 300) if hvd.rank() == 0 else (1, 1), np.float32)
    slow = jax.jit(lambda m: hvd.allreduce(jnp.isfinite((m @ m @ m).sum()) * 1, op=hvd.Sum))
    quick = jax.jit(lambda: hvd.allreduce(10, op=hvd.Sum))
    # An eager call matches a compiled one.
    third = MODES["eager" if hvd.rank() == 1 else "jit"](lambda: hvd.allreduce(100, op=hvd.Sum))
    results = [function() for _ in range(10) for function in (lambda: slow(matrix), quick, third)]
    assert [int(result) for result in results] == [3, 30, 300] * 10


@both_modes
def test_every_dtype_in_one_tree(mode):
    jax.config.update("jax_enable_x64", True)
    try:
        tree = {name: np.full(2, hvd.rank(), jnp.dtype(name)) for name in DTYPE_CODES}
        sums, gathered = mode(lambda t: (hvd.allreduce(t, op=hvd.Sum), hvd.allgather(t)))(tree)
        for name, array in tree.items():
            assert sums[name].dtype == gathered[name].dtype == array.dtype
            np.testing.assert_array_equal(sums[name], np.full(2, 3, array.dtype))
            np.testing.assert_array_equal(
                gathered[name], np.arange(N).repeat(2).astype(array.dtype)
            )
    finally:
        jax.config.update("jax_enable_x64", False)


@both_modes
def test_odd_trees(mode):
    x = jnp.full((2, 3), hvd.rank(), jnp.float32)
    result = mode(hvd.allreduce)({"twice": (x, x), "none": None, "empty": x[:0], "turned": x.T})
    ones = np.ones((2, 3))
    assert_close(result, {"twice": (ones, ones), "none": None, "empty": ones[:0], "turned": ones.T})
    assert np.all(np.asarray(x) == hvd.rank())
    assert mode(hvd.allreduce)([(), None]) == [(), None]
    key = mode(lambda k: hvd.broadcast(k, 2))(jax.random.key(hvd.rank()))
    assert key == jax.random.key(2)


def test_the_other_reductions_and_compression():
    @jax.jit
    def function(x):
        exact = [hvd.allreduce(x, op=op) for op in (hvd.Min, hvd.Max, hvd.Product, hvd.Adasum)]
        kinds = hvd.Compression.fp16, hvd.Compression.bf16
        return exact, [hvd.allreduce(jnp.float32(1 + 2**-9), compression=c) for c in kinds]

    exact, compressed = function(np.eye(N, dtype=np.float32)[hvd.rank()] * 2)
    assert [result.tolist() for result in exact] == [[0] * N, [2] * N, [0] * N, [2] * N]
    assert compressed == [1 + 2**-9, 1] and {c.dtype.name for c in compressed} == {"float32"}


def test_rows_may_differ_in_eager_calls():
    rank = hvd.rank()
    assert hvd.allgather([np.full(rank, rank)])[0].tolist() == [1, 2, 2]
    tree, received = hvd.alltoall({"a": np.full(N * rank, rank)}, np.full(N, rank))
    assert tree["a"].tolist() == [1, 2, 2] and received.tolist() == [0, 1, 2]


def test_process_sets():
    hvd.init(process_sets="dynamic")
    pair = hvd.add_process_set([0, 2])

    @jax.jit
    @jax.value_and_grad
    def function(x):
        return hvd.allgather(hvd.broadcast(x, 2, process_set=pair) + x, process_set=pair).sum()

    if pair.included():
        value, gradient = function(np.float32([hvd.rank()]))
        assert (value, gradient[0]) == (6, 6 if hvd.rank() else 2)
    else:
        with pytest.raises(ValueError, match="not a member"):
            function(np.float32([1]))
    hvd.remove_process_set(pair)
    # What was compiled for that set must not run on another that gets its id.
    other = hvd.add_process_set([0, 1])
    with pytest.raises(ValueError, match="not registered"):
        function(np.float32([1]))
    hvd.remove_process_set(other)


def test_join_waits_for_dispatched_calls():
    step = jax.jit(lambda x: hvd.allreduce(x, op=hvd.Sum))
    results = [step(1) for _ in range(hvd.rank() + 1)]
    assert hvd.join(hvd.local_rank()) == 2
    assert results == [3, 2, 1][: hvd.rank() + 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: hvd.allreduce({"a": [x, "text"]}), r"\['a'\]\[1\] is a str"),
        (lambda x: hvd.allreduce(x.astype(jnp.float8_e5m2)), "unsupported dtype float8"),
        (lambda x: hvd.allreduce(jax.random.key(0)), "PRNG key"),
        (lambda x: hvd.allreduce(x, op=17), "op must be"),
        (lambda x: hvd.allreduce(x, prescale_factor=x[0]), "prescale_factor .* traced"),
        (lambda x: hvd.allgather(x[0]), "is a scalar"),
        (lambda x: hvd.broadcast(x, N), "root rank 3"),
        (lambda x: hvd.reducescatter(x, op=hvd.Max), "Average or Sum"),
        (lambda x: hvd.alltoall(x), "multiple of the 3 ranks"),
        (lambda x: hvd.alltoall(x, [1, 1, 2]), "outside jit"),
        (lambda x: hvd.allreduce(x, process_set=hvd.ProcessSet([0])), "not registered"),
        (lambda x: hvd.broadcast_parameters(x, 0), "cannot be traced"),
    ],
)
def test_misuse_fails_while_tracing(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(call, np.ones(4, np.float32))


@pytest.mark.parametrize(
    ("collective", "message"),
    [(hvd.allreduce, r"allreduce\.loss"), (hvd.allgather, "as many rows")],
    ids=["allreduce", "allgather"],
)
def test_a_mismatch_under_jit_reaches_all_ranks_and_the_job_goes_on(collective, message):
    function = jax.jit(lambda x: collective(x, name="loss"))
    with pytest.raises(hvd.HorovodMismatchError, match=message), _errors.translated():
        function(np.ones(1 + (hvd.rank() == 1), np.float32))
        hvd.barrier()
    assert function(np.ones(1, np.float32)).tolist()[0] == 1


def test_shutdown_waits_for_dispatched_calls_and_forgets_traces():
    traces = []

    @jax.jit
    def function(matrix):
        traces.append(hvd.size())
        return hvd.allreduce((matrix @ matrix)[0, 0], op=hvd.Sum)

    matrix = np.ones((300, 300), np.float32)
    function(matrix).block_until_ready()
    time.sleep(0.2 * (hvd.rank() == 0))
    result = function(matrix)
    hvd.shutdown()
    hvd.init()
    assert result == function(matrix) == 900 and traces == [N, N]
