"""The public forms of reduce, gather and scatter, which Horovod does not have."""

from __future__ import annotations

from operator import itemgetter
from typing import Any, Generic

from horovod.common import _handles, _submit
from horovod.common._operation import BLOCKING, Average, Backend, T
from horovod.common.process_sets import ProcessSet, global_process_set

_only = itemgetter(0)


class RootedCollectives(Generic[T]):
    """Adapters export and override its methods as they do those of Collectives.

    Where only the root has a result, the other members get a tensor without rows, through which
    they can take part in a backward pass.
    """

    def __init__(self, backend: Backend[T]) -> None:
        self._backend = backend

    def _reduce(self, tensor: T, *arguments: Any) -> T:
        return _submit.reduce(self._backend, tensor, False, *arguments).results()[0]

    def _gather(self, tensor: T, *arguments: Any) -> T:
        return _submit.gather(self._backend, tensor, *arguments).results()[0]

    def _scatter(self, tensor: T, *arguments: Any) -> T:
        return _submit.scatter(self._backend, tensor, *arguments).results()[0]

    def reduce(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        op: int = Average,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Returns what allreduce() would on `root_rank`, and a tensor without rows elsewhere.

        It takes any `op` but `Adasum`. The gradient is the root's g times the scale factors,
        divided by N for `Average`. For reductions other than that and `Sum`, `backward()` raises
        `NotImplementedError`.
        """
        reduction = op, prescale_factor, postscale_factor
        return self._reduce(tensor, name, process_set, BLOCKING, root_rank, *reduction)

    def reduce_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        op: int = Average,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """reduce() in place. Only the root's tensor changes."""
        how = name, process_set, BLOCKING, root_rank, op, prescale_factor, postscale_factor
        return _submit.reduce(self._backend, tensor, True, *how).results()[0]

    def reduce_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        op: int = Average,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts reduce(), and returns a handle for synchronize()."""
        how = name, process_set, 0, root_rank, op, prescale_factor, postscale_factor
        return _handles.add(_submit.reduce(self._backend, tensor, False, *how), _only)

    def reduce_async_(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        op: int = Average,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts reduce_(), and returns a handle for synchronize()."""
        how = name, process_set, 0, root_rank, op, prescale_factor, postscale_factor
        return _handles.add(_submit.reduce(self._backend, tensor, True, *how), _only)

    def gather(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Returns what allgather() would on `root_rank`, and a tensor without rows elsewhere.

        The gradient is this rank's rows of the root's g.
        """
        return self._gather(tensor, name, process_set, BLOCKING, root_rank)

    def gather_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts gather(), and returns a handle for synchronize()."""
        pending = _submit.gather(self._backend, tensor, name, process_set, 0, root_rank)
        return _handles.add(pending, _only)

    def scatter(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> T:
        """Divides the rows of the root's tensor equally, and returns this member's share.

        Elsewhere `tensor` only gives the shape, dtype and device of one share.

        The gradient is the gather of g on the root, and zeros elsewhere.
        """
        return self._scatter(tensor, name, process_set, BLOCKING, root_rank)

    def scatter_async(
        self,
        tensor: T,
        root_rank: int,
        name: str | None = None,
        process_set: ProcessSet = global_process_set,
    ) -> int:
        """Starts scatter(), and returns a handle for synchronize()."""
        pending = _submit.scatter(self._backend, tensor, name, process_set, 0, root_rank)
        return _handles.add(pending, _only)
