"""Parameters that differ between ranks fail the job, also those that a join has left behind."""

import contextlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import hvdrun

import horovod.jax as hvd
from horovod.jax import _errors, _replicas

on_ranks = pytest.mark.ranks("3")


@pytest.fixture(autouse=True)
def steps_count_from_zero():
    _replicas._restart_counts()


def step(params):
    optimizer = hvd.DistributedOptimizer(optax.sgd(2.0**-6))
    gradients = jax.tree.map(jnp.ones_like, params)
    return optax.apply_updates(
        params, optimizer.update(gradients, optimizer.init(params), params)[0]
    )


@contextlib.contextmanager
def raises_drift(message):
    with pytest.raises(hvd.HorovodMismatchError, match=message), _errors.translated():
        try:
            yield
        finally:
            _errors.drain()


@on_ranks
@pytest.mark.parametrize(
    "run", [step, jax.jit(step), jax.jit(jax.vmap(step))], ids=["eager", "jit", "vmap"]
)
def test_drift_fails_the_tenth_step_with_the_parameter_and_the_rank(run):
    params = {
        "rounded": jnp.full((2, 300), 1 + hvd.rank() * 2.0**-7, jnp.bfloat16),
        "sound": jnp.ones((2, 0)),
        "wrong": jnp.ones((2, 50, 50)).at[1, 40:].add(hvd.rank() == 1),
    }
    for _ in range(9):
        jax.block_until_ready(run(params))
    with raises_drift(r"params\['wrong'\]\" on rank 1 differs from that on ranks 0, 2"):
        run(params)


@on_ranks
def test_the_parameters_of_a_process_set_may_differ():
    hvd.init(process_sets="dynamic")
    pair = hvd.add_process_set([0, 1])
    update = jax.jit(hvd.DistributedOptimizer(optax.identity(), process_set=pair).update)
    for _ in range(10):
        updates, _ = update(jnp.float32(hvd.rank()), optax.EmptyState(), jnp.float32(hvd.rank()))
    assert updates == [0.5, 0.5, 2][hvd.rank()]
    hvd.remove_process_set(pair)


@on_ranks
def test_a_step_can_be_differentiated():
    gradient = jax.jit(jax.grad(lambda x: (step(x) ** 2).sum()))(jnp.ones(2))
    np.testing.assert_array_equal(gradient, 2 - 2.0**-5)


@on_ranks
def test_the_first_step_after_a_join_needs_the_newest_parameters():
    params, run = jnp.zeros(3), jax.jit(step)
    for _ in range([2, 3, 0][hvd.rank()]):
        params = run(params)
    newest = hvd.broadcast_parameters(params, hvd.join())
    np.testing.assert_allclose(run(newest), -(2 / 3 + 2 / 3 + 1 / 3 + 1) / 64)
    if hvd.rank() == 0:
        newest = run(newest)
    assert hvd.join() == 0
    with raises_drift("on rank 0 differs"):
        run(newest)
    _replicas.mark_up_to_date()


UNEVEN = """
import sys, jax.numpy as jnp, optax
import horovod.jax as hvd

hvd.init()
optimizer, params = hvd.DistributedOptimizer(optax.sgd(1.0)), jnp.zeros(())
for _ in range(1 + hvd.rank()):
    params += optimizer.update(jnp.ones(()), optimizer.init(params), params)[0]
last = hvd.join()
print(hvd.broadcast_parameters(params, last) if "broadcast" in sys.argv else params)
"""


@pytest.mark.slow
def test_a_rank_that_ends_with_the_parameters_from_before_a_join_fails_the_job():
    command = "-np", 2, sys.executable, "-c", UNEVEN
    assert hvdrun(*command, "broadcast").check().out(0) == ["-1.5"]
    result = hvdrun(*command)
    assert result.status == 1 and "missed steps in join()" in result.stderr
