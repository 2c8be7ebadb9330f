"""The static description of one collective, and how to run it on host memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from horovod.common import _submit
from horovod.common._operation import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    REDUCESCATTER,
    WAIT_FOLLOWS,
    Sum,
    set_size,
)
from horovod.common.process_sets import ProcessSet
from horovod.numpy._backend import backend

KINDS = ("allreduce", "broadcast", "allgather", "reducescatter", "alltoall")


class Call(NamedTuple):
    kind: int
    name: str
    process_set: ProcessSet
    op: int = Sum
    prescale: float = 1.0
    postscale: float = 1.0
    root_rank: int = 0
    splits: tuple[int, ...] | None = None
    # The rows of an allgather's results, where they are known and the members' shares may differ.
    rows: tuple[int, ...] | None = None

    def __repr__(self) -> str:
        return f"{KINDS[self.kind]}.{self.name}"

    def result_shapes(self, shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """What the shapes will be if the other members' arrays are shaped like these."""
        if self.kind not in (ALLGATHER, REDUCESCATTER):
            return list(shapes)
        size, group_rank = set_size(self.process_set), self.process_set.rank() or 0
        if self.kind == ALLGATHER:
            rows = self.rows or tuple(shape[0] * size for shape in shapes)
        else:
            rows = tuple(shape[0] // size + (group_rank < shape[0] % size) for shape in shapes)
        return [(count, *shape[1:]) for count, shape in zip(rows, shapes)]

    def run_on_host(self, arrays: Sequence[Any]) -> list[Any]:
        """Returns NumPy arrays. After an alltoall with splits, the last is the rows received."""
        where = self.name, self.process_set, WAIT_FOLLOWS
        spec = self.op, self.prescale, self.postscale
        if self.kind == ALLREDUCE:
            return _submit.allreduce(backend, arrays, False, *where, *spec).results()
        if self.kind == ALLGATHER:
            return _submit.allgather(backend, arrays, *where).results()
        if self.kind == REDUCESCATTER:
            return _submit.reducescatter(backend, arrays, *where, *spec).results()
        if self.kind == ALLTOALL:
            pending = _submit.alltoall(backend, arrays[0], self.splits, *where)
            results = pending.results()
            if self.splits is not None:
                results.append(backend.make_splits(pending.operation.result(0)[1], None))
            return results
        return _submit.broadcast(backend, arrays, False, *where, self.root_rank).results()
