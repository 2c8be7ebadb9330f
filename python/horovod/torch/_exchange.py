"""Reduces the gradients of one optimizer. _synchronizer.py decides when.

All members run the same sequence of rounds, and after each they hold the same gradients.

1. The buckets of the plan are reduced in place. A missing gradient counts as zeros. Where it saves
   time, a bucket goes as soon as the backward pass has filled it. Its gradients are then taken off
   their parameters, so one that accumulates again in that pass starts afresh instead of racing.
2. The used-parameter mask tells all ranks which parameters had a gradient anywhere, and which have
   a leftover: one that is outside the plan, or that arrived after its bucket had gone.
3. Leftovers are reduced one by one. A parameter that no rank used keeps None.
4. If the mask shows that other parameters are in use now, the plan is made anew.

The plan starts empty and depends on nothing but the masks, so it is the same on all ranks
whatever branches each takes, and whatever is frozen or sparse.

On a GPU, once the plan has held for a few rounds, a rank whose own gradients fill it exactly has
nothing to learn from the mask but others' leftovers. It defers steps 2 to 4 until it next has to
meet the others, so that backward() returns without waiting for them.
"""

from __future__ import annotations

import os
import zlib
from array import array
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor

from horovod import _native
from horovod._buckets import bucket_bytes
from horovod.common import _job, _submit
from horovod.common._objects import start_maximum
from horovod.common._operation import CPU, GROUPED, ORDERED, WAIT_FOLLOWS, Pending, Sum, set_size
from horovod.common._parameters import wait_for_all
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.process_sets import ProcessSet
from horovod.torch import _device
from horovod.torch._backend import backend
from horovod.torch._param_info import NO_BUCKET, Bucket, ParamInfo, separate, sharing_memory
from horovod.torch.compression import Compression
from horovod.torch.mpi_ops import _sparse_tensor, sparse_allreduce_async

# A parameter's entry in the used-parameter mask. The highest over the ranks counts. A sparse
# leftover is _SPARSE plus its number of sparse dimensions.
_UNUSED, _IN_BUCKET, _SPARSE, _DENSE = 0, 1, 2, 255
# A parameter leaves the plan when no rank has used it for this many rounds, or up to twice as many.
_IDLE_ROUNDS = 32
_STEADY_ROUNDS = 3


@dataclass(frozen=True)
class Options:
    process_set: ProcessSet
    op: int
    predivide: float
    compression: Any
    sparse_as_dense: bool
    # A number of buckets, or the bucket of each listed parameter, by its id.
    groups: int | dict[int, int]


class Transfer:
    """Dense gradients on their way through one allreduce."""

    def __init__(self, grads: list[Tensor], name: str, flags: int, options: Options) -> None:
        self._grads = sent = grads
        self._compression = options.compression
        self._compressed = []
        if self._compression is not Compression.none:
            self._compressed = [self._compression.compress(grad) for grad in grads]
            sent = [tensor for tensor, _ in self._compressed]
        scales = 1 / options.predivide, options.predivide
        self._pending: Pending[Tensor] = _submit.allreduce(
            backend, sent, True, name, options.process_set, flags, options.op, *scales
        )

    def results(self) -> list[Tensor]:
        self._pending.results()
        for grad, (tensor, ctx) in zip(self._grads, self._compressed):
            grad.data.copy_(self._compression.decompress(tensor, ctx))
        return self._grads


class Exchange:
    def __init__(self, infos: list[ParamInfo], options: Options) -> None:
        # Names, not positions, say which parameters of two ranks belong together.
        self.infos = sorted(infos, key=lambda info: info.name)
        self.label = self.infos[0].name
        self.buckets: list[Bucket] = []
        self._options = options
        digest = zlib.crc32("\n".join(info.name for info in self.infos).encode())
        # With its complement, so that the maximum over the ranks differs from it if any rank does.
        self._digest = (digest << 32 | digest ^ 0xFFFFFFFF).to_bytes(8, "little")
        self.on_gpu = False  # All the buckets are.
        self.ordered = False  # The buckets may be launched ahead.
        self._rounds = 0
        self._steady_rounds = 0  # The latest rounds that had no leftovers, and kept the plan.
        self._had_late_arrivals = False
        self._deferred_mask: _native.Operation | None = None
        self._own_entries = b""
        self._used_lately = 0  # The bytes of the recent masks, or-ed together.
        self._mask = array("B")
        self._mask_operation: _native.Operation | None = None
        # For each bucket in flight: what its parameters held, and the operation.
        self._sent: dict[Bucket, tuple[list[Tensor | None], Transfer]] = {}
        self._unplanned = self.infos
        self._with_leftovers: set[ParamInfo] = set()  # On this rank, in this round.
        for index, info in enumerate(self.infos):
            info.bucket, info.index = NO_BUCKET, index

    @property
    def buckets_in_flight(self) -> int:
        return len(self._sent)

    def send_early(self, bucket: Bucket) -> None:
        """Step 1 for one bucket, while the pass goes on."""
        self._send(bucket, 0)
        for info in bucket.infos:
            info.param.grad = None

    def may_launch_ahead(self) -> bool:
        """After a late arrival, no rank can tell by when another has sent a bucket."""
        return self.on_gpu and not self._had_late_arrivals

    def send_overdue(self, waits: int) -> None:
        """Sends the buckets that had gone by this point of the last pass, full or not.

        Other ranks may have launched them ahead, and no later operation can start before they do.
        """
        for bucket in self.buckets:
            if bucket in self._sent or bucket.waits_before is None or bucket.waits_before > waits:
                continue
            if bucket.streams <= {_device.current_stream(bucket.device)}:
                for info in sharing_memory(bucket.infos):
                    info.param.grad = _dense(info, info.param.grad).clone()
                self.send_early(bucket)
            else:  # Its gradients cannot be read yet, and will be leftovers.
                self._send(bucket, 0, [None] * len(bucket.infos))

    def _send(self, bucket: Bucket, flags: int, taken: list[Tensor | None] | None = None) -> None:
        if self._options.op == Sum:
            for info in bucket.infos:
                info.unsum()
        if self.ordered:
            flags |= ORDERED
        taken = taken or [info.param.grad for info in bucket.infos]
        with torch.no_grad():
            grads = [
                grad if grad is not None and not grad.is_sparse else _dense(info, grad)
                for info, grad in zip(bucket.infos, taken)
            ]
            self._sent[bucket] = taken, Transfer(grads, bucket.name, flags | GROUPED, self._options)
        bucket.missing = -1

    def open(self) -> None:
        """Submits all that a round needs from this rank in the usual case. A wait must follow."""
        if self._mask_operation is not None:
            return
        separate(self.infos)
        # Any gradient that these have now is in no bucket.
        uncovered = self._unplanned + [info for bucket in self._sent for info in bucket.infos]
        for bucket in self.buckets:
            if bucket not in self._sent:
                bucket.waits_before = None
                self._send(bucket, WAIT_FOLLOWS)
        entries = bytearray(len(self.infos))
        for bucket, (taken, _) in self._sent.items():
            for info, grad in zip(bucket.infos, taken):
                if grad is not None:
                    entries[info.index] = _IN_BUCKET
        for info in uncovered:
            if (grad := info.param.grad) is not None:
                entries[info.index] = _leftover_entry(grad)
        self._own_entries = bytes(entries)
        self._mask = array("B", entries + self._digest)
        self._with_leftovers = {info for info in uncovered if entries[info.index] > _IN_BUCKET}
        # A round that may be deferred has nobody to wait for its mask.
        flags = 0 if self.ordered else WAIT_FOLLOWS
        self._mask_operation = self._start_maximum(self._mask, "used_parameters", flags)

    def run(self, arrivals: list[ParamInfo]) -> None:
        """Completes a round. `arrivals` is the order in which this rank's gradients came."""
        try:
            self.open()
            entries = self._await_mask(self._mask_operation)
            self._collect(entries, {})
        finally:
            self.forget_round()
        self._review_plan(entries, arrivals)

    def can_defer(self) -> bool:
        """For a round that is open."""
        if not self.ordered or self._steady_rounds < _STEADY_ROUNDS:
            return False
        planned = len(self.infos) - len(self._unplanned)
        return (
            self._own_entries.count(_IN_BUCKET) == planned
            and not self._with_leftovers
            and not any(info.param.requires_grad for info in self._unplanned)
        )

    def run_without_mask(self) -> None:
        """Gives the gradients their values. finish_deferred() must come before the next round."""
        try:
            self._deferred_mask = self._mask_operation
            self._collect(self._own_entries, {})
        finally:
            self.forget_round()

    def finish_deferred(self, arrivals: list[ParamInfo]) -> None:
        entries = self._await_mask(self._deferred_mask)
        self._deferred_mask = None
        if entries != self._own_entries:
            self._add_late_leftovers(entries)
        self._review_plan(entries, arrivals)

    def _add_late_leftovers(self, entries: bytes) -> None:
        totals = {}
        for info in self.infos:
            grad, reduced = info.param.grad, info.reduced
            if grad is not reduced.grad or (grad is not None and grad._version != reduced.version):
                late = next(each for each, entry in zip(self.infos, entries) if entry > _IN_BUCKET)
                raise HorovodMismatchError(
                    f"another rank left the order of its earlier passes with a gradient for "
                    f"{late.name!r}, and rank {_job.require().rank} has changed its gradients "
                    "without that one. With HVDRUN_LAUNCH_AHEAD=0 backward() waits for all ranks"
                )
            if grad is not None:
                totals[info] = grad
        for info in totals:
            info.reduced.terms = 1  # Only the leftovers are summed now.
        self._collect(entries, totals)

    def forget_round(self) -> None:
        """Gives back the gradients of a round that has failed."""
        for bucket, (taken, _) in self._sent.items():
            for info, grad in zip(bucket.infos, taken):
                if info.param.grad is None:
                    info.param.grad = grad
        self._sent.clear()
        self._mask_operation = None

    def _start_maximum(self, values: array[int], what: str, flags: int) -> _native.Operation:
        return start_maximum(values, f"{self.label}.{what}", self._options.process_set, flags)

    def _await_mask(self, operation: _native.Operation | None) -> bytes:
        assert operation is not None
        try:
            operation.wait()
        except HorovodMismatchError as error:
            raise self._different_parameters() from error
        mask = self._mask.tobytes()
        if not mask.endswith(self._digest):
            raise self._different_parameters()
        return mask[: len(self.infos)]

    def _different_parameters(self) -> HorovodMismatchError:
        return HorovodMismatchError(
            "the ranks' optimizers do not have the same parameters; this one has "
            f"{len(self.infos)}, named from {self.infos[0].name!r} to {self.infos[-1].name!r}"
        )

    def _collect(self, entries: bytes, totals: dict[ParamInfo, Tensor]) -> None:
        with torch.no_grad():
            self._add_up(entries, totals)
        self._mark_reduced(entries, totals)

    def _mark_reduced(self, entries: bytes, totals: dict[ParamInfo, Tensor]) -> None:
        process_set = self._options.process_set.process_set_id
        terms = set_size(self._options.process_set) if self._options.op == Sum else 1
        for info, entry in zip(self.infos, entries):
            reduced = info.reduced
            reduced.current, reduced.process_set = True, process_set
            if entry == _UNUSED:
                reduced.grad = None
            else:
                reduced.grad = grad = totals[info]
                if info.param.grad is not grad:
                    info.param.grad = grad
                reduced.version = grad._version
                reduced.terms = terms
                info.was_reduced = True

    def take_as_reduced(self) -> None:
        """All ranks have been given the same gradients by other means."""
        grads = {info: grad for info in self.infos if (grad := info.param.grad) is not None}
        entries = bytes(_IN_BUCKET if info in grads else _UNUSED for info in self.infos)
        self._mark_reduced(entries, grads)

    def _add_up(self, entries: bytes, totals: dict[ParamInfo, Tensor]) -> None:
        leftovers = {}
        if max(entries) > _IN_BUCKET:
            leftovers = {
                info: self._send_leftover(info, entry)
                for info, entry in zip(self.infos, entries)
                if entry > _IN_BUCKET
            }
        results = wait_for_all([*(t.results for _, t in self._sent.values()), *leftovers.values()])
        for bucket, grads in zip(self._sent, results):
            totals.update(zip(bucket.infos, grads))
        for info, [grad] in zip(leftovers, results[len(self._sent) :]):
            totals[info] = totals[info].add_(grad) if info in totals else grad
        self._sent.clear()

    def _send_leftover(self, info: ParamInfo, entry: int) -> Callable[[], list[Tensor]]:
        info.unsum()
        options, sparse_dim = self._options, entry - _SPARSE
        grad = info.param.grad if info in self._with_leftovers else None
        if entry == _DENSE or options.sparse_as_dense:
            transfer = Transfer([_dense(info, grad)], info.name, WAIT_FOLLOWS, options)
            if entry == _DENSE:
                return transfer.results
            return lambda: [transfer.results()[0].to_sparse(sparse_dim)]
        if grad is None or not grad._nnz():
            indices = info.param.new_empty((sparse_dim, 0), dtype=torch.int64)
            values = info.param.new_empty((0, *info.param.shape[sparse_dim:]))
            grad = _sparse_tensor(indices, values, info.param.shape)
        finish = sparse_allreduce_async(grad, info.name, options.op, options.process_set)
        return lambda: [finish()]

    def _review_plan(self, entries: bytes, arrivals: list[ParamInfo]) -> None:
        self._rounds += 1
        self._steady_rounds += 1
        if max(entries) > _IN_BUCKET:
            self._steady_rounds = 0
            self._had_late_arrivals = self._had_late_arrivals or any(
                entry > _IN_BUCKET and info.bucket is not NO_BUCKET
                for info, entry in zip(self.infos, entries)
            )
        self._used_lately |= int.from_bytes(entries, "little")
        clear_out = self._rounds % _IDLE_ROUNDS == 0
        if not clear_out and _DENSE not in entries:
            return
        lately = self._used_lately.to_bytes(len(entries), "little")
        if clear_out:
            self._used_lately = 0
        planned = [info for info in self.infos if info.bucket is not NO_BUCKET]
        wanted = [
            info
            for info, entry, used in zip(self.infos, entries, lately)
            if entry == _DENSE or (info.bucket is not NO_BUCKET and (used or not clear_out))
        ]
        if wanted != planned:
            self._plan(wanted, arrivals)

    def _plan(self, infos: list[ParamInfo], arrivals: list[ParamInfo]) -> None:
        """Fills buckets in the order in which the gradients arrive on the slowest rank."""
        positions = {info: index for index, info in enumerate(arrivals)}
        order = array("q", [positions.get(info, -1) for info in infos])
        self._start_maximum(order, "order", WAIT_FOLLOWS).wait()
        # Those that the latest pass did not reach go last, where they hold up no others.
        ranked = sorted(zip(order, infos), key=lambda pair: (pair[0] < 0, pair[0]))
        for info in self.infos:
            info.bucket = NO_BUCKET
        self.buckets = []
        for members in _partition([info for _, info in ranked], self._options.groups):
            name, device = f"{members[0].name}.bucket", _device.ordinal(members[0].param)
            self.buckets.append(Bucket(name, members, device, device != CPU or _overlap_pays()))
            for info in members:
                info.bucket = self.buckets[-1]
        self._unplanned = [info for info in self.infos if info.bucket is NO_BUCKET]
        self._steady_rounds = 0
        self.on_gpu = bool(self.buckets) and all(bucket.device != CPU for bucket in self.buckets)

    def overlapping_bucket_bytes(self) -> int:
        """The size of a bucket, or 0 if none would be sent before the end of a pass."""
        params = [info.param for info in self.infos if info.param.requires_grad]
        return _bucket_bytes(params) if _any_on_gpu(params) or _overlap_pays() else 0


def _any_on_gpu(params: list[Tensor]) -> bool:
    return any(_device.ordinal(param) != CPU for param in params)


def _overlap_pays() -> bool:
    """On one host a reduction waits for nothing but a core, which it would take from the pass."""
    job = _job.require()
    computing = job.local_size * torch.get_num_threads()
    return job.local_size < job.size or len(os.sched_getaffinity(0)) > computing


def _dense(info: ParamInfo, grad: Tensor | None) -> Tensor:
    if grad is None:
        return info.zeros()
    return grad.to_dense() if grad.is_sparse else grad


def _leftover_entry(grad: Tensor) -> int:
    if not grad.is_sparse:
        return _DENSE
    # Zeroing a sparse tensor makes all its dimensions sparse, so an empty one has no say.
    return _SPARSE + (grad.sparse_dim() if grad._nnz() else 1)


def _bucket_bytes(params: list[Tensor]) -> int:
    total = sum(param.numel() * param.element_size() for param in params)
    return bucket_bytes(total, _any_on_gpu(params))


def _partition(infos: list[ParamInfo], groups: int | dict[int, int]) -> list[list[ParamInfo]]:
    """Cuts the parameters into runs that each have one device and dtype."""
    sizes = [info.param.numel() * info.param.element_size() for info in infos]
    limit = _bucket_bytes([info.param for info in infos])
    runs: dict[Any, list[ParamInfo]] = {}
    automatic, filled = -1, 0
    for index, (info, size) in enumerate(zip(infos, sizes)):
        if isinstance(groups, dict):
            group = groups.get(id(info.param))
        else:
            group = index * groups // len(infos)
        if group is None:
            if filled >= limit:
                automatic, filled = automatic - 1, 0
            group, filled = automatic, filled + size
        runs.setdefault((group, info.param.device, info.param.dtype), []).append(info)
    return list(runs.values())
