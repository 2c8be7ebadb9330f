"""Compiles a collective: to a call of the native handler, or else to a Python callback.

The calls carry an ordered effect, so they run in program order, within a compiled function and
across functions. XLA would otherwise reorder them, and ranks that block in different ones deadlock.
"""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from collections.abc import Sequence
from typing import Any, Callable

import jax
import numpy as np
from jax._src import callback as jax_callback
from jax._src import core, effects
from jax.interpreters import mlir

from horovod._buckets import cut_into_buckets
from horovod.common import _job
from horovod.common._operation import ALLREDUCE, BROADCAST, set_id, set_size
from horovod.common.exceptions import HorovodMismatchError
from horovod.jax import _schedule
from horovod.jax._call import Call
from horovod.jax._library import library

_TARGET = "horovod_collective"
# For each platform: XLA's name for it, and the first JAX that gives the handler all that it needs.
_XLA_NAME = {"cpu": "cpu", "cuda": "CUDA"}
_MIN_VERSION = {"cpu": (0, 5), "cuda": (0, 7)}
# The platforms for which the handler has been registered.
native_platforms: set[str] = set()
# On these platforms a large allreduce travels in buckets. On the CPU, their copies and their
# reduction would take cores from the backward pass.
_OVERLAPPING = {"cuda"}
# The part of an operation that one call of the handler does, as in python/xla/handler.cpp.
_WHOLE, _FIRST_START, _START, _FINISH, COUNT_STEP = range(5)


class _Collective(effects.Effect):
    def __str__(self) -> str:
        return "HorovodCollective"


EFFECT = _Collective()
for _allowed in (
    "ordered_effects",
    "lowerable_effects",
    "control_flow_allowed_effects",
    "custom_derivatives_allowed_effects",
    "remat_allowed_effects",
):
    getattr(effects, _allowed).add_type(_Collective)
# Without this, differentiation drops the backward call of a result that this rank's loss ignores.
KEEPS_UNUSED_GRADIENTS = hasattr(effects, "partial_eval_kept_effects")
if KEEPS_UNUSED_GRADIENTS:
    effects.partial_eval_kept_effects.add_type(_Collective)


@functools.cache
def _has_handler(platform: str) -> bool:
    """Registers the handler.

    That waits for the first compilation, when the backend is running: a handler that XLA refuses
    while the backend starts takes the whole backend with it.
    """
    if platform not in _XLA_NAME or jax.__version_info__ < _MIN_VERSION[platform]:
        return False
    handler = jax.ffi.pycapsule(library[f"hvd_xla_{platform}"])
    try:
        jax.ffi.register_ffi_target(_TARGET, handler, platform=_XLA_NAME[platform])
    except RuntimeError as error:
        warnings.warn(
            f"JAX {jax.__version__} refused the native collectives, so they run as slower Python "
            f"callbacks: {error}",
            stacklevel=1,
        )
        return False
    native_platforms.add(platform)
    return True


def call_handler(
    ctx: Any, token: Any, operands: Sequence[Any], is_in_place: bool, **attributes: Any
) -> tuple[Any, Any]:
    """Returns the results and the next token."""
    with_token = copy.copy(ctx)
    with_token.avals_in = [core.abstract_token, *ctx.avals_in]
    with_token.avals_out = [core.abstract_token, *ctx.avals_out]
    aliases = {i: i for i in range(1, len(operands) + 1) if is_in_place}
    rule = jax.ffi.ffi_lowering(_TARGET, has_side_effect=True, operand_output_aliases=aliases)
    typed = {
        key: np.int32(each) if isinstance(each, int) else each for key, each in attributes.items()
    }
    token, *results = rule(with_token, token, *operands, **typed)
    return results, token


def call_python(ctx: Any, token: Any, operands: Sequence[Any], callback: Any) -> tuple[Any, Any]:
    """Returns the results and the next token."""
    results, token, _ = mlir.emit_python_callback(
        ctx, callback, token, list(operands), ctx.avals_in, ctx.avals_out, has_side_effect=True
    )
    return results, token


def _emit_part(
    ctx: Any, token: Any, operands: Sequence[Any], call: Call, part: int = _WHOLE, bucket: int = 0
) -> tuple[Any, Any]:
    job = _job.require()
    return call_handler(
        ctx,
        token,
        operands,
        is_in_place=call.kind in (ALLREDUCE, BROADCAST) and part != _FINISH,
        kind=call.kind,
        name=call.name,
        process_set=set_id(call.process_set),
        op=int(call.op),
        prescale=np.float64(call.prescale),
        postscale=np.float64(call.postscale),
        root_rank=call.root_rank,
        rank=job.rank,
        size=job.size,
        part=part,
        bucket=bucket,
    )


def _emit_buckets(
    ctx: Any, token: Any, operands: Sequence[Any], call: Call, buckets: list[range]
) -> tuple[Any, Any]:
    """A start depends only on its own arrays and the start before, so XLA can run it early."""
    order = _schedule.earliest_first(buckets, operands)
    steps = [(_FIRST_START if number == order[0] else _START, number) for number in order]
    steps += [(_FINISH, number) for number in order]
    values = list(operands)
    for part, number in steps:
        own = slice(buckets[number].start, buckets[number].stop)
        narrowed = copy.copy(ctx)
        narrowed.avals_in = narrowed.avals_out = ctx.avals_out[own]
        values[own], token = _emit_part(narrowed, token, values[own], call, part, number)
    return values, token


def emit_native(ctx: Any, token: Any, operands: tuple[Any, ...], call: Call) -> tuple[Any, Any]:
    overlaps = ctx.module_context.platforms[0] in _OVERLAPPING and set_size(call.process_set) > 1
    if overlaps and call.kind == ALLREDUCE:
        sizes = [aval.size * aval.dtype.itemsize for aval in ctx.avals_in]
        buckets = cut_into_buckets(sizes, on_gpu=True)
        if len(buckets) > 1:
            return _emit_buckets(ctx, token, operands, call, buckets)
    return _emit_part(ctx, token, operands, call)


def check_rows(call: Call, results: list[Any], shapes: list[tuple[int, ...]]) -> None:
    for result, shape in zip(results, shapes):
        if result.shape != shape:
            raise HorovodMismatchError(
                f"'{call}' gave {result.shape[0]} rows instead of {shape[0]}: "
                "under a JAX transformation all ranks must send as many rows"
            )


def emit_callback(ctx: Any, token: Any, operands: tuple[Any, ...], call: Call) -> tuple[Any, Any]:
    shapes = [aval.shape for aval in ctx.avals_out]

    def callback(*arrays: Any) -> tuple[Any, ...]:
        results = call.run_on_host(arrays)
        check_rows(call, results, shapes)
        return tuple(results)

    return call_python(ctx, token, operands, callback)


def register(primitive: Any, native: Callable[..., Any], fallback: Callable[..., Any]) -> None:
    """A rule takes a context, a token, operands and parameters. It returns results and a token."""

    def lower(ctx: Any, *operands: Any, **parameters: Any) -> Any:
        emit = native if _has_handler(ctx.module_context.platforms[0]) else fallback
        token = ctx.tokens_in.get(EFFECT)
        # In older versions a token is a sequence of one value.
        wrapped = isinstance(token, (tuple, list))
        results, token = emit(ctx, token[0] if wrapped else token, operands, **parameters)
        tokens = mlir.TokenSet({EFFECT: (token,) if wrapped else token})
        ctx.set_tokens_out(ctx.tokens_in.update_tokens(tokens))
        return results

    # On a TPU each callback needs a channel of its own.
    may_cache = "cacheable" in inspect.signature(mlir.register_lowering).parameters
    options: dict[str, Any] = {"cacheable": False} if may_cache else {}
    mlir.register_lowering(primitive, lower, **options)


def _guard_callbacks(emit: Callable[..., Any]) -> Callable[..., Any]:
    """XLA frees a program's memory when a callback raises, so buckets in flight must end first."""

    @functools.wraps(emit)
    def emit_guarded(ctx: Any, callback: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def guarded(*arrays: Any) -> Any:
            try:
                results = callback(*arrays)
            except BaseException:
                library.hvd_xla_wait_for_buckets()
                raise
            # JAX raises for results of the wrong shape or dtype, after this function has returned.
            if list(map(_signature, results)) != list(map(_signature, ctx.avals_out)):
                library.hvd_xla_wait_for_buckets()
            return results

        return emit(ctx, guarded, *args, **kwargs)

    return emit_guarded


def _signature(array: Any) -> tuple[Any, Any]:
    return getattr(array, "shape", None), getattr(array, "dtype", None)


if jax.__version_info__ >= _MIN_VERSION["cuda"]:
    jax_callback.emit_python_callback = _guard_callbacks(jax_callback.emit_python_callback)
