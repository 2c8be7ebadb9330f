"""The JAX primitive behind every collective, and its rule for each transformation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core
from jax.interpreters import ad, batching

from horovod.common import _job
from horovod.common._operation import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    REDUCESCATTER,
    Adasum,
    Average,
    Sum,
    set_size,
)
from horovod.jax import _errors, _lowering
from horovod.jax._call import Call

_primitive: Any = core.Primitive("horovod")
_primitive.multiple_results = True


def bind(call: Call, arrays: Sequence[Any]) -> list[Any]:
    """Runs or traces one operation on all of `arrays`."""
    return list(_primitive.bind(*arrays, call=call)) if arrays else []


def sharding_of(array: Any) -> Any:
    """Where to put a result so that jitted functions take it for `array`, and do not recompile."""
    return array.sharding if getattr(array, "_committed", False) else None


def _run(*arrays: Any, call: Call) -> list[Any]:
    """Outside jit nothing need be compiled, and a result's rows need not be known in advance."""
    static = call.kind not in (ALLGATHER, ALLTOALL)
    if static and jax.default_backend() != "cpu":
        with jax.disable_jit(False):
            return list(_compiled(call, arrays))
    _errors.drain()
    results = call.run_on_host([np.asarray(array) for array in arrays])
    shardings = [sharding_of(array) for array in arrays] + [None]
    return [jax.device_put(result, sharding) for result, sharding in zip(results, shardings)]


_compiled = jax.jit(bind, static_argnums=0)


def _refuse_splits(call: Call) -> None:
    if call.splits is not None:
        raise ValueError(
            f"'{call}' has splits, so the shape of its result is not known in advance: "
            "call it outside jit, grad and vmap, or pad the blocks to one size"
        )


def _describe(*avals: Any, call: Call) -> tuple[list[Any], set[Any]]:
    _refuse_splits(call)
    shapes = call.result_shapes([aval.shape for aval in avals])
    results = [aval.update(shape=shape, weak_type=False) for aval, shape in zip(avals, shapes)]
    return results, {_lowering.EFFECT}


def _select(call: Call, indices: Sequence[int]) -> Call:
    """The same operation on some of its arrays."""
    return call._replace(rows=call.rows and tuple(call.rows[i] for i in indices))


def _zero_tangent(array: Any) -> Any:
    inexact = jnp.issubdtype(array.dtype, jnp.inexact)
    return ad.Zero(core.ShapedArray(array.shape, array.dtype if inexact else jax.dtypes.float0))


def _jvp(primals: Any, tangents: Any, *, call: Call) -> tuple[list[Any], list[Any]]:
    _refuse_splits(call)
    if call.op not in (Sum, Average):
        raise NotImplementedError(
            f"'{call}' has a derivative only with op=Sum or op=Average; "
            "apply jax.lax.stop_gradient to its input"
        )
    results = bind(call, primals)
    _lowering.check_rows(call, results, call.result_shapes([np.shape(p) for p in primals]))
    nonzero = [
        i
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    ]
    # With a name of its own, a derivative that one rank omits cannot match that rank's next call.
    derivative = _select(call, nonzero)._replace(name=f"{call.name}.derivative")
    moved = dict(zip(nonzero, bind(derivative, [tangents[i] for i in nonzero])))
    return results, [moved[i] if i in moved else _zero_tangent(r) for i, r in enumerate(results)]


def _adjoint(call: Call, cotangents: list[Any], shapes: list[tuple[int, ...]]) -> list[Any]:
    """Exact: each rank gets the gradient of the sum of all ranks' losses."""
    if call.kind == BROADCAST:
        sums = bind(call._replace(kind=ALLREDUCE, root_rank=0), cotangents)
        is_root = _job.require().rank == call.root_rank
        # A select keeps the sum in every rank's graph, for derivatives of higher order.
        return [jnp.where(is_root, total, 0) for total in sums]
    if call.kind == ALLGATHER:
        return bind(call._replace(kind=REDUCESCATTER, rows=None), cotangents)
    if call.kind == REDUCESCATTER:
        scale = call.prescale * call.postscale
        scale /= set_size(call.process_set) if call.op == Average else 1
        gather = Call(ALLGATHER, call.name, call.process_set, rows=tuple(s[0] for s in shapes))
        return bind(gather, [cotangent * scale for cotangent in cotangents])
    return bind(call, cotangents)


def _transpose(cotangents: Any, *inputs: Any, call: Call) -> list[Any]:
    linear = [i for i, value in enumerate(inputs) if ad.is_undefined_primal(value)]
    # Zeros are sent too: a result that this rank's loss ignores may matter to another's.
    sent = [ad.instantiate_zeros(cotangents[i]) for i in linear]
    shapes = [inputs[i].aval.shape for i in linear]
    received = dict(zip(linear, _adjoint(_select(call, linear), sent, shapes)))
    return [received.get(i) for i in range(len(inputs))]


def _batch(arrays: Any, axes: Any, *, call: Call) -> tuple[list[Any], list[int | None]]:
    """One operation serves the whole batch, whose axis stays out of the way of the rows."""
    _refuse_splits(call)
    target = 0 if call.kind in (ALLREDUCE, BROADCAST) else 1
    moved = [a if axis is None else jnp.moveaxis(a, axis, target) for a, axis in zip(arrays, axes)]
    results = _bind_each(call, moved, axes) if call.op == Adasum else bind(call, moved)
    return results, [None if axis is None else target for axis in axes]


def _bind_each(call: Call, arrays: list[Any], axes: Any) -> list[Any]:
    """Adasum weighs a tensor as a whole, so each element of a batch must be a tensor of its own."""
    parts = [[a] if axis is None or not len(a) else list(a) for a, axis in zip(arrays, axes)]
    results = iter(bind(call, [part for own in parts for part in own]))
    return [
        jnp.stack([next(results) for _ in own]).reshape(array.shape)
        for array, own in zip(arrays, parts)
    ]


_primitive.def_impl(_run)
_primitive.def_effectful_abstract_eval(_describe)
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
_lowering.register(_primitive, _lowering.emit_native, _lowering.emit_callback)
