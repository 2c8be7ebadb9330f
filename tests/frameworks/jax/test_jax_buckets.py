"""An allreduce in buckets, as it is compiled for GPUs. Here XLA's CPU back end runs it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import horovod.jax as hvd
from horovod.jax import _errors, _lowering

__test__ = jax.__version_info__ >= (0, 7)  # Older ones have no handler for GPUs.
pytestmark = pytest.mark.ranks("2")
# In the order of the forward pass, which is neither that of the pytree nor its reverse.
LAYERS = ["embed", "block_9", "block_10", "mixer", "head"]
WIDTH = 16


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(_lowering, "_OVERLAPPING", {"cpu"})
    monkeypatch.setattr("horovod._buckets._SMALLEST_BUCKET", 1)


def parameters():
    random = np.random.default_rng(0)
    return {name: jnp.float32(random.normal(size=(WIDTH, WIDTH)) / 4) for name in LAYERS}


def batch(rank):
    return np.random.default_rng(rank).normal(size=(8, WIDTH)).astype(np.float32)


def loss(params, x):
    for name in LAYERS:
        with jax.named_scope(name):
            x = jnp.tanh(x @ params[name])
    return jnp.mean(x**2)


def step_of(optimizer):
    def step(params, x):
        updates, _ = optimizer.update(jax.grad(loss)(params, x), optimizer.init(params), params)
        return optax.apply_updates(params, updates)

    return step


def schedule(function, *arguments):
    """The handler's calls and the backward pass's layers, in the order that XLA has chosen."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    assert "is_scheduled=true" in text
    events = []
    for line in text[text.index("ENTRY") :].splitlines():
        if "horovod_collective" in line and "bucket =" in line:
            part, bucket = (
                int(re.search(rf"{key} = (\d+)", line)[1]) for key in ("part", "bucket")
            )
            events.append((["whole", "start", "start", "finish"][part], bucket))
        elif layer := re.search(r"transpose\(jvp\((\w+)\)\)/", line):
            events.append(("backward", layer[1]))
    return events


def test_buckets_start_as_the_backward_pass_yields_them():
    step = step_of(hvd.DistributedOptimizer(optax.sgd(1.0)))
    events = schedule(step, parameters(), batch(0))
    by_bucket = sorted(LAYERS, reverse=True)
    starts = [by_bucket[bucket] for what, bucket in events if what == "start"]
    assert starts == LAYERS[::-1]
    kinds = [what for what, _ in events]
    assert kinds.index("start") < events.index(("backward", "embed")) < kinds.index("finish")


def test_a_small_tree_stays_one_operation(monkeypatch):
    monkeypatch.setattr("horovod._buckets._SMALLEST_BUCKET", 1 << 20)
    assert schedule(lambda tree: hvd.allreduce(tree), parameters()) == [("whole", 0)]


@pytest.mark.parametrize("form", ["plain", "donated", "scan"])
def test_training_matches_one_process(form):
    def twice(step):
        if form == "scan":
            return jax.jit(lambda p, x: jax.lax.scan(lambda p, _: (step(p, x), ()), p, None, 2)[0])
        once = jax.jit(step, donate_argnums=(0,) if form == "donated" else ())
        return lambda params, x: once(once(params, x), x)

    ours = twice(step_of(hvd.DistributedOptimizer(optax.sgd(1.0))))(parameters(), batch(hvd.rank()))
    expected = twice(step_of(optax.sgd(1.0)))(parameters(), np.concatenate([batch(0), batch(1)]))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, expected)


def test_ranks_may_compute_their_leaves_in_different_orders():
    @jax.jit
    def total(x):
        leaves = {}
        for name in "abc" if hvd.rank() == 0 else "cba":
            leaves[name] = x = 2 * x
        return hvd.allreduce(leaves, op=hvd.Sum)

    assert jax.tree.map(float, total(1.0)) == {"a": 2 + 8, "b": 4 + 4, "c": 8 + 2}


def test_leaves_of_any_kind_and_their_inputs_survive():
    @jax.jit
    def total(x):
        tree = [x, x, x.astype(jnp.bfloat16), x[:0], jnp.ones(3, jnp.int32), (x * x[:, None]).T]
        return tree, hvd.allreduce(tree, op=hvd.Sum)

    x = np.float32([1, 2, 3])
    tree, sums = total(x)
    np.testing.assert_array_equal(tree[0], x)
    for leaf, summed in zip(tree, sums):
        np.testing.assert_array_equal(summed, 2 * leaf)


def test_a_mismatch_in_one_bucket_is_raised_and_frees_the_name():
    total = jax.jit(lambda tree: hvd.allreduce(tree, op=hvd.Sum))
    with pytest.raises(hvd.HorovodMismatchError), _errors.translated():
        try:
            total([np.ones(4), np.ones(4 + hvd.rank()), np.ones(4)])
        finally:
            _errors.drain()
    np.testing.assert_array_equal(total([np.ones(4)] * 3), 2)


@pytest.mark.parametrize("callback", [lambda x: 1 / 0, lambda x: x[:1]], ids=["raises", "shape"])
def test_a_failing_callback_waits_for_the_buckets_in_flight(callback, monkeypatch):
    """tests/gpu has the handler's side of this, since XLA's CPU schedule cannot be chosen."""
    waits = []
    monkeypatch.setattr(_lowering.library, "hvd_xla_wait_for_buckets", lambda: waits.append(1))
    x = np.ones(2, np.float32)
    assert jax.jit(lambda x: jax.pure_callback(np.negative, x, x))(x)[0] == -1 and not waits
    with pytest.raises(Exception, match=r"division by zero|Incorrect output shape"):
        jax.jit(lambda x: jax.pure_callback(callback, x, x))(x).block_until_ready()
    assert waits == [1]
