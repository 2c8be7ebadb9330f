"""The public forms of the collectives. Each takes a pytree, and returns one of its structure.

All leaves travel as one operation, and may differ in dtype, so prefer one call on a tree to a call
on each leaf. Only `alltoall` makes an operation for each leaf.

**Order.** All ranks must make their calls in one order. Calls run in program order, within a jitted
function and from one to the next, even if nothing uses their results. So the predicate of a `cond`
or `while_loop` around a call must agree on all ranks. A rank that strays is reported by the call's
`name`. Threads that make calls at the same time need different names.

**Derivatives** are exact, as those of `jax.lax.psum` are: each rank gets the gradient of the sum of
all ranks' losses. PyTorch and TensorFlow scale `broadcast`, `allgather` and `reducescatter`
differently. Derivatives are calls too, so an input that is differentiated on one rank must be on
all. With JAX 0.4.25, and for second derivatives, a result that one rank's loss uses must also be
used by all. Otherwise the stall report names `<name>.derivative`.

**Errors.** Bad arguments raise while tracing. JAX runs compiled functions asynchronously, so a lost
peer or a mismatch in one surfaces later, as JAX's own runtime error with our message: from the
results, and once from the next collective. `elastic.run`, `commit` and eager collectives raise it
as `HorovodInternalError` or `HorovodMismatchError`.

**How calls run.** Compiled calls run in a native handler, without the GIL: on the CPU from JAX 0.5,
and on CUDA from JAX 0.7, with NCCL on XLA's stream. There, eager calls work on the arrays' memory
without compiling, except that `allgather` and `alltoall` of CUDA arrays go through host memory.
With any other JAX, all calls go through host memory, the compiled ones by a Python callback. JAX
refuses these collectives in a computation that spans several devices.
"""

from __future__ import annotations

import operator
from typing import Any, Callable

import jax
import jax.numpy as jnp

import horovod.numpy as _host
from horovod._variables import summed
from horovod.common._arguments import check_adasum
from horovod.common._collectives import choose_op
from horovod.common._operation import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    CPU,
    DTYPE_CODES,
    REDUCESCATTER,
    Adasum,
    Average,
    Max,
    Min,
    Product,
    Sum,
    set_size,
)
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.jax import _errors, _replicas
from horovod.jax._call import Call
from horovod.jax._primitive import bind
from horovod.jax.compression import Compression

# Calls are ordered, so they can share a name. The runtime's numbering of unnamed operations would
# not do: compiled calls run on XLA's threads, and would race with other frameworks' for numbers.
_DEFAULT_NAME = "jax.noname"


def _call(kind: int, name: str | None, process_set: ProcessSet, *options: Any) -> Call:
    """Checks now what would otherwise fail much later, inside a compiled function."""
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, not {process_set!r}")
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    set_size(process_set)
    process_set.rank()
    return Call(kind, name or _DEFAULT_NAME, process_set, *options)


def _static(convert: Callable[[Any], Any], value: Any, argument: str) -> Any:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{argument} must be a Python number, not a traced value")
    return convert(value)


def _scales(prescale: float, postscale: float) -> tuple[float, float]:
    return (
        _static(float, prescale, "prescale_factor"),
        _static(float, postscale, "postscale_factor"),
    )


def is_key(leaf: Any) -> bool:
    """Whether it is an array of typed PRNG keys."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_array(call: Call, path: Any, leaf: Any) -> Any:
    def refuse(problem: str) -> ValueError:
        return ValueError(f"'{call}': {jax.tree_util.keystr(path) or 'the input'} {problem}")

    if is_key(leaf):
        if call.kind in (ALLREDUCE, REDUCESCATTER):
            raise refuse("is a PRNG key, which cannot be reduced")
        array, dimensions = jax.random.key_data(leaf), leaf.ndim
    else:
        try:
            array = leaf if isinstance(leaf, jax.Array) else jnp.asarray(leaf)
        except (TypeError, ValueError):
            raise refuse(f"is a {type(leaf).__name__}, not an array of numbers") from None
        dimensions = array.ndim
    if array.dtype.name not in DTYPE_CODES:
        raise refuse(f"has the unsupported dtype {array.dtype}")
    if dimensions == 0 and call.kind not in (ALLREDUCE, BROADCAST):
        raise refuse("is a scalar, which has no dimension 0 to work along; reshape it")
    return array


def _map(call: Call, tree: Any, run: Callable[[list[Any]], list[Any]]) -> Any:
    """Passes the tree's arrays through `run` together. Gradients of integers hold no data."""
    entries, structure = jax.tree_util.tree_flatten_with_path(tree)
    leaves = [leaf for _, leaf in entries]
    sent = [i for i, leaf in enumerate(leaves) if getattr(leaf, "dtype", None) != jax.dtypes.float0]
    for i, result in zip(sent, run([_as_array(call, *entries[i]) for i in sent])):
        if is_key(leaves[i]):
            result = jax.random.wrap_key_data(result, impl=jax.random.key_impl(leaves[i]))
        leaves[i] = result
    return jax.tree_util.tree_unflatten(structure, leaves)


def _reduce(call: Call, tree: Any, compression: Any) -> Any:
    def run(arrays: list[Any]) -> list[Any]:
        pairs = [compression.compress(array) for array in arrays]
        results = bind(call, [array for array, _ in pairs])
        return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, pairs)]

    return _map(call, tree, run)


def allreduce(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the reduction of all members' trees, by default their average.

    The derivative is the same allreduce. Only `Sum` and `Average` have one.

    On the CPU a tree is one operation, since copies and reductions during the backward pass would
    take cores from it. With the CUDA handler, a large tree travels in buckets, cut at 16 to
    32 MiB, each a run of neighbouring leaves. That includes `DistributedOptimizer`'s and Keras's.
    Each bucket starts when its leaves are computed, those of the last layers first, and XLA's
    stream waits only after the last start.

    - XLA's scheduler places the starts, and a custom call cannot ask to run early. On the CPU back
      end it puts them between the layers of the backward pass. Its schedule for a GPU has not been
      checked.
    - The backward pass must be in the same `jit`, and outside any `cond` around the call. So
      nothing overlaps with `backward_passes_per_step`. The layers of a `scan` yield their gradients
      together, at its end.
    - Each bucket is copied once on the device, into the result. XLA may move an array between two
      custom calls that update it in place, which would lose the sum.
    - Ranks whose trees differ get a mismatch, or a stall report if one only has more buckets.
    - A Python callback that fails first waits for the buckets in flight, because XLA then frees
      their memory. For this, importing the module wraps the function with which JAX compiles
      callbacks.
    """
    op = choose_op(average, op)
    if op not in (Average, Sum, Adasum, Min, Max, Product):
        raise ValueError(f"op must be Average, Sum, Adasum, Min, Max or Product, not {op!r}")
    call = _call(ALLREDUCE, name, process_set, op, *_scales(prescale_factor, postscale_factor))
    check_adasum(op, process_set)
    result = _reduce(call, tensor, compression)
    summed.record(op, process_set.process_set_id, map(jnp.size, jax.tree_util.tree_leaves(result)))
    return result


def reducescatter(
    tensor: Any,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Reduces all members' trees, and returns this member's share of each array's rows.

    The derivative is `allgather`, scaled as this call is.
    """
    if op not in (Average, Sum):
        raise ValueError(f"reducescatter's op must be Average or Sum, not {op!r}")
    call = _call(REDUCESCATTER, name, process_set, op, *_scales(prescale_factor, postscale_factor))
    return _reduce(call, tensor, compression)


def allgather(
    tensor: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Any:
    """Concatenates all members' arrays on dimension 0, which may differ only in eager calls.

    The derivative is `reducescatter` with `Sum`.
    """
    call = _call(ALLGATHER, name, process_set)
    return _map(call, tensor, lambda arrays: bind(call, arrays))


def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the tree of `root_rank`, which is a rank of the job even within a set.

    The derivative is the sum on the root, and zero elsewhere.
    """
    root_rank = _static(operator.index, root_rank, "root_rank")
    call = _call(BROADCAST, name, process_set)._replace(root_rank=root_rank)
    if root_rank not in (process_set.ranks or ()):
        raise ValueError(f"'{call}': root rank {root_rank} is not a member of {process_set}")
    _replicas.mark_up_to_date()
    return _map(call, tensor, lambda arrays: bind(call, arrays))


def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends a block of each array's rows to each member, and concatenates what arrives.

    The blocks are equal, unless an eager call gives `splits`, the rows for each member. It then
    returns the tree and the counts received.
    """
    call = _call(ALLTOALL, name, process_set)
    if splits is not None:
        try:
            call = call._replace(splits=tuple(map(operator.index, splits)))
        except TypeError:
            raise ValueError(
                f"'{call}': splits must be a sequence of concrete integers, not {splits!r}"
            ) from None
    received: list[Any] = []

    def run(arrays: list[Any]) -> list[Any]:
        size = set_size(process_set)
        uneven = [len(array) for array in arrays if len(array) % size]
        if splits is None and uneven:
            raise ValueError(
                f"'{call}': without splits, dimension 0 ({uneven[0]}) must be a multiple of the "
                f"{size} ranks"
            )
        if splits is not None and not arrays:
            raise ValueError(f"'{call}' has splits, but no array to split")
        outcomes = [bind(call, [array]) for array in arrays]
        received.extend(outcome[-1] for outcome in outcomes)
        return [outcome[0] for outcome in outcomes]

    result = _map(call, tensor, run)
    return result if splits is None else (result, received[0])


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns when all members have called it, and their earlier collectives have run.

    It works only eagerly.
    """
    _errors.drain()
    _host.barrier(process_set)


def join(device: int = CPU) -> int:
    """Adds zeros to the others' allreduces until all ranks have joined; returns the last.

    It works only eagerly. Arrays are immutable, so it cannot update a rank that missed optimizer
    steps. Give that rank the newest arrays:

    ```python
    params, opt_state = hvd.broadcast_parameters((params, opt_state), root_rank=hvd.join())
    ```

    Without that, the next step fails. If there is none, the rank says so when it exits, and its
    status is 1.
    """
    _errors.drain()
    return _host.join(device)
