"""The public forms of the collectives, for any framework whose operations run eagerly.

Every member of the process set calls a collective, and all get the same bits. Calls match across
ranks by their kind and `name`, in any order and from any thread. A name can be in flight once on a
rank. Unnamed calls of one kind and process set match in the order in which they were made. Ctrl-C
interrupts any wait.

A collective has up to three more forms, which combine:

- With a trailing `_`, it overwrites its input and returns it.
- With `_async`, it returns an int handle at once. Leave the tensors alone until
  `synchronize(handle)` has returned the result.
- With `grouped_`, it takes a list of tensors on one device, as one operation. The list may hold one
  tensor twice, as the `state_dict()` of tied weights does.

Any other overlap with a tensor that is being overwritten is a `ValueError`, in a group or with an
operation whose handle has not been synchronized. A tensor that is not contiguous is copied, and a
new result is always contiguous.

A CUDA operation reads its inputs after the work that is queued on the current stream. Its end makes
the current stream wait for the result, and the host does not wait for the device.

In PyTorch, the blocking forms that return a new tensor are differentiable. All members must run the
backward pass, also those whose result has no rows, as by `result.sum().backward()`. Below, g is the
gradient of the result and N the number of members. The gradients of `allgather`, `broadcast` and
`reducescatter` are scaled as in Horovod, which is not the mathematical adjoint. Under
`torch.compile` a collective breaks the graph, so it rules out `fullgraph=True`.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, Generic

from horovod import _native
from horovod.common import _handles, _job, _submit
from horovod.common._compression import Compression
from horovod.common._operation import (
    ALLREDUCE,
    BARRIER,
    BLOCKING,
    CPU,
    GROUPED,
    JOIN,
    Average,
    Backend,
    Pending,
    Sum,
    T,
    set_id,
)
from horovod.common.process_sets import ProcessSet, global_process_set

_only = itemgetter(0)


def choose_op(average: bool | None, op: int | None) -> int:
    if average is None:
        return Average if op is None else op
    if op is not None:
        raise ValueError("pass `op` alone: it replaces `average`")
    # The warning names the caller's line, however many of our functions lie between.
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("horovod."):
        level, frame = level + 1, frame.f_back
    warnings.warn(
        "`average` is deprecated; pass op=hvd.Average or op=hvd.Sum",
        DeprecationWarning,
        stacklevel=level,
    )
    return Average if average else Sum


class Collectives(Generic[T]):
    """An adapter exports the methods of one instance as its functions.

    Every differentiable form passes through a method whose name starts with an underscore, which
    an adapter overrides to record the operation for its automatic differentiation.
    """

    def __init__(self, backend: Backend[T]) -> None:
        self._backend = backend

    def _is_recorded(self, tensor: T) -> bool:
        """Whether that would happen to an operation on `tensor`."""
        return False

    def _allreduce(self, tensors: Sequence[T], *arguments: Any) -> list[T]:
        return _submit.allreduce(self._backend, tensors, False, *arguments).results()

    def _allgather(self, tensors: Sequence[T], *arguments: Any) -> list[T]:
        return _submit.allgather(self._backend, tensors, *arguments).results()

    def _broadcast(self, tensors: Sequence[T], *arguments: Any) -> list[T]:
        return _submit.broadcast(self._backend, tensors, False, *arguments).results()

    def _reducescatter(self, tensors: Sequence[T], *arguments: Any) -> list[T]:
        return _submit.reducescatter(self._backend, tensors, *arguments).results()

    def _alltoall(self, tensors: Sequence[T], splits: Any, *arguments: Any) -> list[T]:
        pending = _submit.alltoall(self._backend, tensors[0], splits, *arguments)
        return [*pending.results(), self._received_splits(pending, splits)]

    def _allreduce_async(self, tensors: Sequence[T], in_place: bool, flags: int, *rest: Any) -> int:
        name, process_set, average, op, *scales = rest
        op = choose_op(average, op)
        pending = _submit.allreduce(
            self._backend, tensors, in_place, name, process_set, flags, op, *scales
        )
        return _handles.add(pending, tuple if flags & GROUPED else _only)

    def _received_splits(self, pending: Pending[T], splits: Any) -> T:
        return self._backend.make_splits(pending.operation.result(0)[1], splits)

    def allreduce(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        compression: Any = Compression.none,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Returns the reduction of all members' tensors, by default their average.

        The result is `postscale_factor * op(prescale_factor * tensor)`. `op` is one of:

        - `Average`, the default. For integers it is exact, and truncated toward zero. It does not
          take bool.
        - `Sum` or `Product`. Integers wrap around, and for bool they are "or" and "and".
        - `Min` or `Max`. For bool they are "and" and "or". They do not take complex numbers.
        - `Adasum`, for real floats in the global process set. It combines two tensors as `(1 -
          a·b/2|a|²) a + (1 - a·b/2|b|²) b`, and more along a tree of neighbouring ranks, in which
          one without a partner moves up a level unchanged.

        The dtypes are bool, the integers of 8 to 64 bits, float16, bfloat16, float32, float64,
        complex64 and complex128. Scaling an integer truncates toward zero.

        `compression` is `Compression.none`, `.fp16`, `.bf16` (PyTorch), or any object with
        `compress(tensor) -> (tensor, ctx)` and `decompress(tensor, ctx)`. `average` is deprecated.
        The gradient is the same allreduce of g.
        """
        op = choose_op(average, op)
        is_usual = process_set is global_process_set and compression is Compression.none
        if is_usual and not self._is_recorded(tensor):
            how = False, name, 0, BLOCKING, op, prescale_factor, postscale_factor
            if started := self._backend.try_allreduce((tensor,), how):
                started[0].wait()
                result: T = started[1][0]
                return result
        return _compressed(
            self._allreduce,
            compression,
            (tensor,),
            name,
            process_set,
            BLOCKING,
            op,
            prescale_factor,
            postscale_factor,
        )[0]

    def allreduce_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """allreduce() in place."""
        backend, op = self._backend, choose_op(average, op)
        if process_set is global_process_set:
            # The usual case. For a small tensor, the general path's layers cost as much as this.
            how = True, name, 0, BLOCKING, op, prescale_factor, postscale_factor
            if started := backend.try_allreduce((tensor,), how):
                started[0].wait()
                return tensor
        options = op, prescale_factor, postscale_factor
        described = backend.describe(tensor, name, True)
        if described[4] == CPU and process_set is global_process_set:
            inputs = [described]
            _native.submit(ALLREDUCE, inputs, None, name, 0, BLOCKING, CPU, 0, *options).wait()
        else:
            dense = [described[0]]
            _submit.allreduce(backend, dense, True, name, process_set, BLOCKING, *options).wait()
        if described[0] is not tensor:
            backend.write_back(tensor, described[0])
        return tensor

    def allreduce_async(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts allreduce(), and returns a handle for synchronize()."""
        return self._allreduce_async(
            (tensor,), False, 0, name, process_set, average, op, prescale_factor, postscale_factor
        )

    def allreduce_async_(
        self,
        tensor: T,
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts allreduce_(), and returns a handle for synchronize()."""
        return self._allreduce_async(
            (tensor,), True, 0, name, process_set, average, op, prescale_factor, postscale_factor
        )

    def allgather(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> T:
        """Concatenates all members' tensors on dimension 0, which may differ between them.

        The gradient is this rank's rows of the average of g.
        """
        return self._allgather((tensor,), name, process_set, BLOCKING)[0]

    def allgather_async(
        self, tensor: T, name: str | None = None, process_set: ProcessSet = global_process_set
    ) -> int:
        """Starts allgather(), and returns a handle for synchronize()."""
        return _handles.add(
            _submit.allgather(self._backend, (tensor,), name, process_set, 0), _only
        )

    def reducescatter(
        self,
        tensor: T,
        name: str | None = None,
        compression: Any = Compression.none,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> T:
        """Reduces all members' tensors, and returns this member's share of the rows.

        `op` is `Average` or `Sum`. Of d rows, member r of N gets `d // N`, and one more if `r < d %
        N`. The gradient is the allgather of g times the scale factors, and times N for `Sum`.
        """
        return _compressed(
            self._reducescatter,
            compression,
            (tensor,),
            name,
            process_set,
            BLOCKING,
            op,
            prescale_factor,
            postscale_factor,
        )[0]

    def reducescatter_async(
        self,
        tensor: T,
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Starts reducescatter(), and returns a handle for synchronize()."""
        pending = _submit.reducescatter(
            self._backend, (tensor,), name, process_set, 0, op, prescale_factor, postscale_factor
        )
        return _handles.add(pending, _only)

    def grouped_allreduce(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        compression: Any = Compression.none,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> list[T]:
        """Reduces several tensors as one operation."""
        return _compressed(
            self._allreduce,
            compression,
            tensors,
            name,
            process_set,
            BLOCKING | GROUPED,
            choose_op(average, op),
            prescale_factor,
            postscale_factor,
        )

    def grouped_allreduce_(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        """grouped_allreduce() in place."""
        return tuple(
            _submit.allreduce(
                self._backend,
                tensors,
                True,
                name,
                process_set,
                BLOCKING | GROUPED,
                choose_op(average, op),
                prescale_factor,
                postscale_factor,
            ).results()
        )

    def grouped_allreduce_async(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts grouped_allreduce(), and returns a handle for synchronize()."""
        return self._allreduce_async(
            tensors,
            False,
            GROUPED,
            name,
            process_set,
            average,
            op,
            prescale_factor,
            postscale_factor,
        )

    def grouped_allreduce_async_(
        self,
        tensors: Sequence[T],
        average: bool | None = None,
        name: str | None = None,
        op: int | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts grouped_allreduce_(), and returns a handle for synchronize()."""
        return self._allreduce_async(
            tensors,
            True,
            GROUPED,
            name,
            process_set,
            average,
            op,
            prescale_factor,
            postscale_factor,
        )

    def grouped_allgather(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> tuple[T, ...]:
        """Gathers several tensors as one operation."""
        return tuple(self._allgather(tensors, name, process_set, BLOCKING | GROUPED))

    def grouped_allgather_async(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts grouped_allgather(), and returns a handle for synchronize()."""
        return _handles.add(
            _submit.allgather(self._backend, tensors, name, process_set, GROUPED), tuple
        )

    def grouped_reducescatter(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        compression: Any = Compression.none,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> list[T]:
        """Reduces and scatters several tensors as one operation."""
        return _compressed(
            self._reducescatter,
            compression,
            tensors,
            name,
            process_set,
            BLOCKING | GROUPED,
            op,
            prescale_factor,
            postscale_factor,
        )

    def grouped_reducescatter_async(
        self,
        tensors: Sequence[T],
        name: str | None = None,
        op: int = Average,
        process_set: ProcessSet = global_process_set,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
    ) -> int:
        """Starts grouped_reducescatter(), and returns a handle for synchronize()."""
        pending = _submit.reducescatter(
            self._backend,
            tensors,
            name,
            process_set,
            GROUPED,
            op,
            prescale_factor,
            postscale_factor,
        )
        return _handles.add(pending, tuple)

    def broadcast(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Returns the tensor of `root_rank`, which is a rank of the job even within a set.

        The gradient is the average of g on the root, and zeros elsewhere.
        """
        return self._broadcast((tensor,), name, process_set, BLOCKING, root_rank)[0]

    def broadcast_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """broadcast() in place."""
        return _submit.broadcast(
            self._backend, [tensor], True, name, process_set, BLOCKING, root_rank
        ).results()[0]

    def broadcast_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts broadcast(), and returns a handle for synchronize()."""
        pending = _submit.broadcast(self._backend, [tensor], False, name, process_set, 0, root_rank)
        return _handles.add(pending, _only)

    def broadcast_async_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts broadcast_(), and returns a handle for synchronize()."""
        pending = _submit.broadcast(self._backend, [tensor], True, name, process_set, 0, root_rank)
        return _handles.add(pending, _only)

    def alltoall(
        self,
        tensor: T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T | tuple[T, T]:
        """Sends the next `splits[j]` rows to each member j, and concatenates what arrives.

        With `splits`, a list or an int32 vector, it returns `(tensor, received_splits)`. Without,
        the rows must divide equally. The gradient is the alltoall that sends g back.
        """
        output, received_splits = self._alltoall((tensor,), splits, name, process_set, BLOCKING)
        return output if splits is None else (output, received_splits)

    def alltoall_async(
        self,
        tensor: T,
        splits: Any = None,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts alltoall(). synchronize() returns the tensor and the counts received."""
        pending = _submit.alltoall(self._backend, tensor, splits, name, process_set, 0)
        return _handles.add(
            pending, lambda results: (results[0], self._received_splits(pending, splits))
        )

    def join(self, device: int = CPU) -> int:
        """Adds zeros to the others' allreduces until all ranks have joined; returns the last.

        Call it on a rank that has run out of data. `Average` still divides by all ranks, and the
        others' collectives of other kinds fail. `device` is the GPU for the zeros, and need not
        exist if no rank uses one.
        """
        # The device is touched only if another rank reduces GPU tensors, so it need not exist.
        operation = _native.submit(JOIN, [], None, None, 0, BLOCKING, device, 0)
        operation.wait()
        _job.sync_epoch += 1
        for catch_up in _job.after_join:
            catch_up()
        return operation.result(0)[2]

    def barrier(self, process_set: ProcessSet = global_process_set) -> None:
        """Returns when all members have called it."""
        _native.submit(BARRIER, [], None, None, set_id(process_set), BLOCKING, CPU, 0).wait()


def _compressed(reduce: Any, compression: Any, tensors: Sequence[T], *arguments: Any) -> list[T]:
    if compression is Compression.none:
        return list(reduce(tensors, *arguments))
    pairs = [compression.compress(tensor) for tensor in tensors]
    results = reduce([tensor for tensor, _ in pairs], *arguments)
    return [compression.decompress(result, ctx) for result, (_, ctx) in zip(results, pairs)]
