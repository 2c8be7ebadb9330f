"""horovod.jax: compiled and eager collectives, training, and the time of a step."""

from __future__ import annotations

from typing import Any, Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import horovod.jax as hvd
from gpu_check.ranks.context import Context, Skip, require
from gpu_check.ranks.frameworks import check_training, input_and_results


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
    # Eagerly, these two go through the host.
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
    def __init__(self, weights: Any, batch: Any, distributed: bool) -> None:
        optimizer = hvd.DistributedOptimizer(optax.sgd(1.0)) if distributed else optax.sgd(1.0)

        def update(weights: Any, state: Any, batch: Any) -> Any:
            updates, state = optimizer.update(jax.grad(_loss)(weights, batch), state, weights)
            return optax.apply_updates(weights, updates), state

        self.weights, self._batch = list(jnp.asarray(weights)), jnp.asarray(batch)
        self._state = optimizer.init(self.weights)
        self._update: Callable[..., Any] = jax.jit(update)

    def step(self) -> None:
        self.weights, self._state = self._update(self.weights, self._state, self._batch)

    def wait(self) -> None:
        jax.block_until_ready(self.weights)


def train(context: Context) -> None:
    hvd.init()
    _choose_device(context)
    _collectives(context)
    check_training(context, f"JAX {jax.__version__}", _Trainer)
