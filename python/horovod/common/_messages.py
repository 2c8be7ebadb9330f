"""The public forms of send and receive, which Horovod does not have.

Only the two ranks take part. Ranks are the job's, also within a `process_set`, and each set has its
own messages. A tag is any 64-bit integer. Autograd does not see these calls.

- Two ranks that send to each other must not both block in `send`. Start with `recv_async`.
- If the dtype or the number of elements differs, the message is dropped, and only the receiver gets
  `HorovodMismatchError`.
- Ctrl-C withdraws a blocking call, unless its message is under way.
- Messages that a rank started before `join()` still arrive. Waiting for any other of that rank's
  fails the job after `HOROVOD_GLOO_TIMEOUT_SECONDS` (30), unless the stall check is off.
- In an elastic job, use them only inside the function that `elastic.run` decorates.

CUDA tensors go through NCCL, which has no tags, so the two ranks first match a message on the host.
It then takes its place in the one order of all GPU operations, which rules out a deadlock in NCCL.
It follows that:

- Both tensors must be on GPUs, or both on the CPU. Otherwise the receiver gets
  `HorovodMismatchError`.
- A send always waits for its receive to be submitted, though not for either GPU.
- Each message costs two small host messages and a round of the global set, in which every rank's
  background thread takes part. Once one rank has shut down, messages through NCCL fail, so end such
  a script with `barrier()`.
- A rank's messages and collectives run one after another, also two messages in opposite directions.
- Each pair of ranks makes a communicator at its first message, and keeps that GPU memory until
  `shutdown()`. Until then those ranks also [launch nothing ahead](gpu.md#launching-ahead).
"""

from __future__ import annotations

from typing import Any, Generic

from horovod.common import _handles
from horovod.common._operation import (
    RECEIVE,
    SEND,
    WAIT_FOLLOWS,
    Backend,
    InPlace,
    Pending,
    Sum,
    T,
)
from horovod.common.process_sets import ProcessSet, global_process_set

_ANY_RANK = -1


def _options(peer: int, tag: int) -> tuple[Any, ...]:
    return Sum, 1.0, 1.0, peer, None, None, tag


def _finish(pending: Pending[Any]) -> None:
    try:
        pending.results()
    except BaseException:
        # An interrupted receive that stayed behind would take the message of the next one.
        pending.operation.cancel()
        raise


def _source_of(pending: Pending[Any]) -> int:
    return pending.operation.result(0)[3]


class Messages(Generic[T]):
    """An adapter exports the methods of one instance as its functions."""

    def __init__(self, backend: Backend[T]) -> None:
        self._backend = backend

    def _start_send(
        self, tensor: T, dest_rank: int, tag: int, process_set: ProcessSet, flags: int
    ) -> Pending[T]:
        inputs = [self._backend.describe(tensor, None, False)]
        options = _options(dest_rank, tag)
        return Pending(self._backend, SEND, inputs, None, None, process_set, flags, *options)

    def _start_receive(
        self, tensor: T, source_rank: int | None, tag: int, process_set: ProcessSet, flags: int
    ) -> Pending[T]:
        # `rank() - 1` on rank 0 must not pass for "any rank".
        if source_rank == _ANY_RANK:
            raise ValueError("there is no rank -1; pass source_rank=None to receive from any rank")
        inputs = [self._backend.describe(tensor, None, True)]
        options = _options(_ANY_RANK if source_rank is None else source_rank, tag)
        pending = InPlace(self._backend, RECEIVE, inputs, None, None, process_set, flags, *options)
        pending.tensors = [tensor]
        return pending

    def send(
        self, tensor: T, dest_rank: int, tag: int = 0, process_set: ProcessSet = global_process_set
    ) -> None:
        """Sends `tensor` to `dest_rank`, and returns when it may be changed.

        That may be before the receive has begun, or only afterwards.
        """
        _finish(self._start_send(tensor, dest_rank, tag, process_set, WAIT_FOLLOWS))

    def send_async(
        self, tensor: T, dest_rank: int, tag: int = 0, process_set: ProcessSet = global_process_set
    ) -> int:
        """Starts send(), and returns a handle for synchronize()."""
        pending = self._start_send(tensor, dest_rank, tag, process_set, 0)
        return _handles.add(pending, lambda _: None)

    def recv(
        self,
        tensor: T,
        source_rank: int | None = None,
        tag: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Overwrites `tensor` with the oldest message that has this tag, and returns its sender.

        Without `source_rank` it takes a message of any member.
        """
        pending = self._start_receive(tensor, source_rank, tag, process_set, WAIT_FOLLOWS)
        _finish(pending)
        return _source_of(pending)

    def recv_async(
        self,
        tensor: T,
        source_rank: int | None = None,
        tag: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts recv(), and returns a handle for synchronize(), which returns the sender."""
        pending = self._start_receive(tensor, source_rank, tag, process_set, 0)
        return _handles.add(pending, lambda _: _source_of(pending))
