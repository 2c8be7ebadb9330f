"""An Optax optimizer that combines all ranks' gradients."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from horovod._counts import positive_integer
from horovod.common._arguments import check_predivide
from horovod.common._operation import Adasum, Average, Sum, set_size
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.jax import _replicas
from horovod.jax._accumulation import AccumulationState, Reduction
from horovod.jax._collectives import allreduce
from horovod.jax.compression import Compression

_tree_map = jax.tree_util.tree_map


def DistributedOptimizer(
    optimizer: Any,
    *,
    name: str | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Wraps an Optax GradientTransformation, so that update() first reduces the gradients.

    The state is the wrapped optimizer's own, so checkpoints also load without Horovod. Extra
    arguments of `update`, such as `value`, pass through unreduced.

    - `name`: the operation's name, by default `gradients`.
    - `compression`: `Compression.none`, `.fp16` or `.bf16`.
    - `backward_passes_per_step`: sums this many gradients locally, and then reduces and steps once.
      The other calls give zero updates. The state becomes a named tuple `(passes, gradients,
      inner_state)`.
    - `op`: `Average`, `Sum`, or `Adasum`, which combines the updates instead of the gradients.
    - `gradient_predivide_factor`: with `Average`, divides by this before the sum and multiplies
      after it.
    - `average_aggregated_gradients`: divides the local sum by the number of passes.
    - `process_set`: ranks outside it step on their own gradients.

    **Equal replicas.** At step 10 and then every 200 steps, the ranks compare the `params` that
    `update` is given. If those differ by more than rounding, the error names the parameter and the
    ranks. Each step samples up to 128 evenly spaced elements of each array for this, so the cost
    does not grow with their size. Optimizers of other process sets are left out, and
    `HVDRUN_CHECK_REPLICAS=0` turns the comparison off.
    """
    import optax  # The collectives work without it.

    if not all(callable(getattr(optimizer, method, None)) for method in ("init", "update")):
        raise TypeError(
            f"optimizer must be an Optax GradientTransformation, such as optax.sgd(0.1), not "
            f"{optimizer!r}"
        )
    passes = positive_integer("backward_passes_per_step", backward_passes_per_step)
    if op not in (Average, Sum, Adasum):
        raise ValueError(f"op must be Average, Sum or Adasum, not {op!r}")
    check_predivide(gradient_predivide_factor, op)
    inner = optax.with_extra_args_support(optimizer)

    def combine(tree: Any) -> Any:
        set_size(process_set)  # Raises unless the set is registered.
        if not process_set.included():
            return tree
        return allreduce(
            tree,
            name=name or "gradients",
            compression=compression,
            op=op,
            prescale_factor=1 / gradient_predivide_factor,
            postscale_factor=gradient_predivide_factor,
            process_set=process_set,
        )

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        if process_set is global_process_set:
            leaves = jax.tree_util.tree_leaves_with_path(params)
            _replicas.count_step(
                [(f"params{jax.tree_util.keystr(path)}", leaf) for path, leaf in leaves]
            )
        if op != Adasum:
            return inner.update(combine(gradients), state, params, **extra)
        updates, state = inner.update(gradients, state, params, **extra)
        return combine(updates), state

    if passes == 1:
        return optax.GradientTransformationExtraArgs(inner.init, update)
    reduction = Reduction(op, process_set)

    def accumulate(gradients: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        step = functools.partial(update, params=params, **extra)
        state = reduction.register(state)
        return _accumulate(step, passes, average_aggregated_gradients, gradients, state)

    def init(params: Any) -> Any:
        return reduction.register(
            AccumulationState(jnp.int32(0), _zeros(params), inner.init(params))
        )

    return optax.GradientTransformationExtraArgs(init, accumulate)


def _zeros(tree: Any) -> Any:
    return _tree_map(jnp.zeros_like, tree)


def _cast_like(leaf: Any, like: Any) -> Any:
    return leaf if getattr(leaf, "dtype", None) == like.dtype else jnp.asarray(leaf, like.dtype)


def _accumulate(
    update: Any, passes: int, average: bool, gradients: Any, state: AccumulationState
) -> Any:
    """Unlike optax.MultiSteps, this communicates only in the pass that takes a step."""
    sums = _tree_map(lambda total, new: total + new.astype(total.dtype), state.gradients, gradients)

    def step() -> Any:
        combined = _tree_map(lambda total: total / passes, sums) if average else sums
        updates, inner_state = update(combined, state.inner_state)
        return updates, AccumulationState(jnp.int32(0), _zeros(sums), inner_state)

    def wait() -> Any:
        # Both branches must give the same types, and a step may promote the state's.
        updates, stepped = jax.eval_shape(step)
        inner_state = _tree_map(_cast_like, state.inner_state, stepped.inner_state)
        zeros = _tree_map(lambda like: jnp.zeros(like.shape, like.dtype), updates)
        return zeros, AccumulationState(state.passes + 1, sums, inner_state)

    is_last = state.passes + 1 >= passes
    if isinstance(is_last, jax.core.Tracer):
        return jax.lax.cond(is_last, step, wait)
    return step() if is_last else wait()  # An eager cond would compile on every call.
