"""horovod.jax: compiled and eager collectives, training, and the time of a step."""

from __future__ import annotations

from typing import Any, Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import horovod.jax as hvd
from gpu_check.ranks.context import WARM_UP_STEPS, Context, Skip, note, require
from gpu_check.ranks.expected import input_and_results
from gpu_check.ranks.timing import describe, figures, time_in_turns


def _choose_device(context: Context) -> None:
    if not context.on_gpu:
        jax.config.update("jax_platforms", "cpu")
        return
    gpu = 0 if context.shares_gpus else hvd.local_rank()
    jax.config.update("jax_cuda_visible_devices", str(gpu))
    if jax.default_backend() != "gpu":
        raise Skip("this JAX has no support for GPUs")


def _collectives(context: Context) -> None:
    rank, size = hvd.rank(), hvd.size()
    given, wanted = input_and_results(rank, size)

    def calls(own: Any) -> dict[str, Any]:
        return {
            "allreduce": hvd.allreduce(own),
            "broadcast": hvd.broadcast(own, size - 1),
            "reducescatter": hvd.reducescatter(own, op=hvd.Sum),
        }

    own = jnp.asarray(given)
    # Eagerly, docs/jax.md has these two go through the host.
    compiled = jax.jit(
        lambda x: {**calls(x), "allgather": hvd.allgather(x), "alltoall": hvd.alltoall(x)}
    )
    calls_back = "callback" in compiled.lower(own).as_text()
    require(not (calls_back and context.on_gpu), "compiled collectives go through host memory")
    for how, results in (("eager", calls(own)), ("compiled", compiled(own))):
        for name, got in results.items():
            require(np.array_equal(got, wanted[name]), f"the {how} {name} is wrong")


def _loss(weights: list[Any], batch: Any) -> Any:
    for weight in weights:
        batch = jnp.tanh(jnp.matmul(batch, weight, precision="highest"))
    return jnp.mean(jnp.square(batch))


class _Trainer:
    def __init__(self, optimizer: Any, weights: list[Any], batch: Any) -> None:
        def update(weights: Any, state: Any, batch: Any) -> Any:
            updates, state = optimizer.update(jax.grad(_loss)(weights, batch), state, weights)
            return optax.apply_updates(weights, updates), state

        self.weights, self._state, self._batch = (
            weights,
            optimizer.init(weights),
            jnp.asarray(batch),
        )
        self._update: Callable[..., Any] = jax.jit(update)

    def step(self) -> None:
        self.weights, self._state = self._update(self.weights, self._state, self._batch)


def train(context: Context) -> None:
    hvd.init()
    _choose_device(context)
    _collectives(context)
    width, depth, rows = (16, 3, 4) if context.small else (1024, 12, 2048)
    random = np.random.default_rng(0)
    weights = list(jnp.asarray(random.standard_normal((depth, width, width), "f") / width**0.5))
    batches = random.standard_normal((hvd.size(), rows, width), "f")
    ours = _Trainer(hvd.DistributedOptimizer(optax.sgd(1.0)), weights, batches[hvd.rank()])
    alone = _Trainer(optax.sgd(1.0), weights, batches.reshape(-1, width))
    for _ in range(WARM_UP_STEPS):
        ours.step()
        alone.step()
    for got, wanted, first in zip(ours.weights, alone.weights, weights):
        error, change = jnp.linalg.norm(got - wanted), jnp.linalg.norm(wanted - first)
        require(error < change / 100, "the weights differ from one process's")

    bare = _Trainer(optax.sgd(1.0), weights, batches[hvd.rank()])
    times = time_in_turns(
        context,
        {"bare": bare.step, "hvdrun": ours.step},
        5,
        lambda: jax.block_until_ready([bare.weights, ours.weights]),
        lambda flag: any(hvd.allgather_object(flag)),
    )
    note(f"JAX {jax.__version__}: {describe(times)}", **figures(times))
