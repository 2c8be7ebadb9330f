"""Reduces the gradients of one optimizer. _synchronizer.py decides when.

All members run the same sequence of rounds, and after each they hold the same gradients.

1. The buckets of the plan are reduced in place. A missing gradient counts as zeros. Where it saves
   time, a bucket goes as soon as the backward pass has filled it. Its gradients are then taken off
   their parameters, so one that accumulates again in that pass starts afresh instead of racing.
2. A census tells all ranks which parameters had a gradient anywhere, and which have a leftover:
   one that is outside the plan, or that arrived after its bucket had gone.
3. Leftovers are reduced one by one. A parameter that no rank used keeps None.
4. If the census shows that other parameters are in use now, the plan is made anew.

The plan starts empty and depends on nothing but the censuses, so it is the same on all ranks
whatever branches each takes, and whatever is frozen or sparse.

On a GPU, once the plan has held for a few rounds, a rank whose own gradients fill it exactly has
nothing to learn from the census but others' leftovers. It defers steps 2 to 4 until it next has to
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
from horovod.torch._slots import NO_BUCKET, Bucket, Slot, separate, sharing_memory
from horovod.torch.compression import Compression
from horovod.torch.mpi_ops import _sparse_tensor, sparse_allreduce_async

# A parameter's entry in the census. The highest over the ranks counts. A sparse leftover is
# _SPARSE plus its number of sparse dimensions.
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
    def __init__(self, slots: list[Slot], options: Options) -> None:
        # Names, not positions, say which parameters of two ranks belong together.
        self.slots = sorted(slots, key=lambda slot: slot.name)
        self.label = self.slots[0].name
        self.buckets: list[Bucket] = []
        self._options = options
        digest = zlib.crc32("\n".join(slot.name for slot in self.slots).encode())
        # With its complement, so that the maximum over the ranks differs from it if any rank does.
        self._digest = (digest << 32 | digest ^ 0xFFFFFFFF).to_bytes(8, "little")
        self.on_gpu = False  # All the buckets are.
        self.ordered = False  # The buckets may be launched ahead.
        self._rounds = 0
        self._steady_rounds = 0  # The latest rounds that had no leftovers, and kept the plan.
        self._had_late_arrivals = False
        self._deferred_census: _native.Operation | None = None
        self._own_entries = b""
        self._used_lately = 0  # The bytes of the recent censuses, or-ed together.
        self._census = array("B")
        self._census_operation: _native.Operation | None = None
        # For each bucket in flight: what its parameters held, and the operation.
        self._sent: dict[Bucket, tuple[list[Tensor | None], Transfer]] = {}
        self._unplanned = self.slots
        self._with_leftovers: set[Slot] = set()  # On this rank, in this round.
        for place, slot in enumerate(self.slots):
            slot.bucket, slot.place = NO_BUCKET, place

    @property
    def buckets_in_flight(self) -> int:
        return len(self._sent)

    def send_early(self, bucket: Bucket) -> None:
        """Step 1 for one bucket, while the pass goes on."""
        self._send(bucket, 0)
        for slot in bucket.slots:
            slot.param.grad = None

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
                for slot in sharing_memory(bucket.slots):
                    slot.param.grad = _dense(slot, slot.param.grad).clone()
                self.send_early(bucket)
            else:  # Its gradients cannot be read yet, and will be leftovers.
                self._send(bucket, 0, [None] * len(bucket.slots))

    def _send(self, bucket: Bucket, flags: int, taken: list[Tensor | None] | None = None) -> None:
        if self._options.op == Sum:
            for slot in bucket.slots:
                slot.unsum()
        if self.ordered:
            flags |= ORDERED
        taken = taken or [slot.param.grad for slot in bucket.slots]
        with torch.no_grad():
            grads = [
                grad if grad is not None and not grad.is_sparse else _dense(slot, grad)
                for slot, grad in zip(bucket.slots, taken)
            ]
            self._sent[bucket] = taken, Transfer(grads, bucket.name, flags | GROUPED, self._options)
        bucket.missing = -1

    def open(self) -> None:
        """Submits all that a round needs from this rank in the usual case. A wait must follow."""
        if self._census_operation is not None:
            return
        separate(self.slots)
        # Any gradient that these have now is in no bucket.
        uncovered = self._unplanned + [slot for bucket in self._sent for slot in bucket.slots]
        for bucket in self.buckets:
            if bucket not in self._sent:
                bucket.waits_before = None
                self._send(bucket, WAIT_FOLLOWS)
        entries = bytearray(len(self.slots))
        for bucket, (taken, _) in self._sent.items():
            for slot, grad in zip(bucket.slots, taken):
                if grad is not None:
                    entries[slot.place] = _IN_BUCKET
        for slot in uncovered:
            if (grad := slot.param.grad) is not None:
                entries[slot.place] = _leftover_entry(grad)
        self._own_entries = bytes(entries)
        self._census = array("B", entries + self._digest)
        self._with_leftovers = {slot for slot in uncovered if entries[slot.place] > _IN_BUCKET}
        # A round that may be deferred has nobody to wait for its census.
        flags = 0 if self.ordered else WAIT_FOLLOWS
        self._census_operation = self._start_maximum(self._census, "census", flags)

    def run(self, arrivals: list[Slot]) -> None:
        """Completes a round. `arrivals` is the order in which this rank's gradients came."""
        try:
            self.open()
            entries = self._await_census(self._census_operation)
            self._collect(entries, {})
        finally:
            self.forget_round()
        self._review_plan(entries, arrivals)

    def can_defer(self) -> bool:
        """For a round that is open."""
        if not self.ordered or self._steady_rounds < _STEADY_ROUNDS:
            return False
        planned = len(self.slots) - len(self._unplanned)
        return (
            self._own_entries.count(_IN_BUCKET) == planned
            and not self._with_leftovers
            and not any(slot.param.requires_grad for slot in self._unplanned)
        )

    def run_without_census(self) -> None:
        """Gives the gradients their values. finish_deferred() must come before the next round."""
        try:
            self._deferred_census = self._census_operation
            self._collect(self._own_entries, {})
        finally:
            self.forget_round()

    def finish_deferred(self, arrivals: list[Slot]) -> None:
        entries = self._await_census(self._deferred_census)
        self._deferred_census = None
        if entries != self._own_entries:
            self._add_late_leftovers(entries)
        self._review_plan(entries, arrivals)

    def _add_late_leftovers(self, entries: bytes) -> None:
        totals = {}
        for slot in self.slots:
            grad, stamp = slot.param.grad, slot.stamp
            if grad is not stamp.grad or (grad is not None and grad._version != stamp.version):
                late = next(s for s, entry in zip(self.slots, entries) if entry > _IN_BUCKET)
                raise HorovodMismatchError(
                    f"another rank left the order of its earlier passes with a gradient for "
                    f"{late.name!r}, and rank {_job.require().rank} has changed its gradients "
                    "without that one. With HVDRUN_LAUNCH_AHEAD=0 backward() waits for all ranks"
                )
            if grad is not None:
                totals[slot] = grad
        for slot in totals:
            slot.stamp.terms = 1  # Only the leftovers are summed now.
        self._collect(entries, totals)

    def forget_round(self) -> None:
        """Gives back the gradients of a round that has failed."""
        for bucket, (taken, _) in self._sent.items():
            for slot, grad in zip(bucket.slots, taken):
                if slot.param.grad is None:
                    slot.param.grad = grad
        self._sent.clear()
        self._census_operation = None

    def _start_maximum(self, values: array[int], what: str, flags: int) -> _native.Operation:
        return start_maximum(values, f"{self.label}.{what}", self._options.process_set, flags)

    def _await_census(self, operation: _native.Operation | None) -> bytes:
        assert operation is not None
        try:
            operation.wait()
        except HorovodMismatchError as error:
            raise self._different_parameters() from error
        census = self._census.tobytes()
        if not census.endswith(self._digest):
            raise self._different_parameters()
        return census[: len(self.slots)]

    def _different_parameters(self) -> HorovodMismatchError:
        return HorovodMismatchError(
            "the ranks' optimizers do not have the same parameters; this one has "
            f"{len(self.slots)}, named from {self.slots[0].name!r} to {self.slots[-1].name!r}"
        )

    def _collect(self, entries: bytes, totals: dict[Slot, Tensor]) -> None:
        with torch.no_grad():
            self._add_up(entries, totals)
        self._stamp(entries, totals)

    def _stamp(self, entries: bytes, totals: dict[Slot, Tensor]) -> None:
        process_set = self._options.process_set.process_set_id
        terms = set_size(self._options.process_set) if self._options.op == Sum else 1
        for slot, entry in zip(self.slots, entries):
            stamp = slot.stamp
            stamp.current, stamp.process_set = True, process_set
            if entry == _UNUSED:
                stamp.grad = None
            else:
                stamp.grad = grad = totals[slot]
                if slot.param.grad is not grad:
                    slot.param.grad = grad
                stamp.version = grad._version
                stamp.terms = terms
                slot.was_reduced = True

    def take_as_reduced(self) -> None:
        """All ranks have been given the same gradients by other means."""
        grads = {slot: grad for slot in self.slots if (grad := slot.param.grad) is not None}
        self._stamp(bytes(_IN_BUCKET if slot in grads else _UNUSED for slot in self.slots), grads)

    def _add_up(self, entries: bytes, totals: dict[Slot, Tensor]) -> None:
        leftovers = {}
        if max(entries) > _IN_BUCKET:
            leftovers = {
                slot: self._send_leftover(slot, entry)
                for slot, entry in zip(self.slots, entries)
                if entry > _IN_BUCKET
            }
        results = wait_for_all([*(t.results for _, t in self._sent.values()), *leftovers.values()])
        for bucket, grads in zip(self._sent, results):
            totals.update(zip(bucket.slots, grads))
        for slot, [grad] in zip(leftovers, results[len(self._sent) :]):
            totals[slot] = totals[slot].add_(grad) if slot in totals else grad
        self._sent.clear()

    def _send_leftover(self, slot: Slot, entry: int) -> Callable[[], list[Tensor]]:
        slot.unsum()
        options, sparse_dim = self._options, entry - _SPARSE
        grad = slot.param.grad if slot in self._with_leftovers else None
        if entry == _DENSE or options.sparse_as_dense:
            transfer = Transfer([_dense(slot, grad)], slot.name, WAIT_FOLLOWS, options)
            if entry == _DENSE:
                return transfer.results
            return lambda: [transfer.results()[0].to_sparse(sparse_dim)]
        if grad is None or not grad._nnz():
            indices = slot.param.new_empty((sparse_dim, 0), dtype=torch.int64)
            values = slot.param.new_empty((0, *slot.param.shape[sparse_dim:]))
            grad = _sparse_tensor(indices, values, slot.param.shape)
        finish = sparse_allreduce_async(grad, slot.name, options.op, options.process_set)
        return lambda: [finish()]

    def _review_plan(self, entries: bytes, arrivals: list[Slot]) -> None:
        self._rounds += 1
        self._steady_rounds += 1
        if max(entries) > _IN_BUCKET:
            self._steady_rounds = 0
            self._had_late_arrivals = self._had_late_arrivals or any(
                entry > _IN_BUCKET and slot.bucket is not NO_BUCKET
                for slot, entry in zip(self.slots, entries)
            )
        self._used_lately |= int.from_bytes(entries, "little")
        clear_out = self._rounds % _IDLE_ROUNDS == 0
        if not clear_out and _DENSE not in entries:
            return
        lately = self._used_lately.to_bytes(len(entries), "little")
        if clear_out:
            self._used_lately = 0
        planned = [slot for slot in self.slots if slot.bucket is not NO_BUCKET]
        wanted = [
            slot
            for slot, entry, used in zip(self.slots, entries, lately)
            if entry == _DENSE or (slot.bucket is not NO_BUCKET and (used or not clear_out))
        ]
        if wanted != planned:
            self._plan(wanted, arrivals)

    def _plan(self, slots: list[Slot], arrivals: list[Slot]) -> None:
        """Fills buckets in the order in which the gradients arrive on the slowest rank."""
        places = {slot: place for place, slot in enumerate(arrivals)}
        order = array("q", [places.get(slot, -1) for slot in slots])
        self._start_maximum(order, "order", WAIT_FOLLOWS).wait()
        # Those that the latest pass did not reach go last, where they hold up no others.
        ranked = sorted(zip(order, slots), key=lambda pair: (pair[0] < 0, pair[0]))
        for slot in self.slots:
            slot.bucket = NO_BUCKET
        self.buckets = []
        for members in _partition([slot for _, slot in ranked], self._options.groups):
            name, device = f"{members[0].name}.bucket", _device.ordinal(members[0].param)
            self.buckets.append(Bucket(name, members, device, device != CPU or _overlap_pays()))
            for slot in members:
                slot.bucket = self.buckets[-1]
        self._unplanned = [slot for slot in self.slots if slot.bucket is NO_BUCKET]
        self._steady_rounds = 0
        self.on_gpu = bool(self.buckets) and all(bucket.device != CPU for bucket in self.buckets)

    def overlapping_bucket_bytes(self) -> int:
        """The size of a bucket, or 0 if none would be sent before the end of a pass."""
        params = [slot.param for slot in self.slots if slot.param.requires_grad]
        on_gpu = any(_device.ordinal(param) != CPU for param in params)
        return _bucket_bytes(params) if on_gpu or _overlap_pays() else 0


def _overlap_pays() -> bool:
    """On one host a reduction waits for nothing but a core, which it would take from the pass."""
    job = _job.require()
    computing = job.local_size * torch.get_num_threads()
    return job.local_size < job.size or len(os.sched_getaffinity(0)) > computing


def _dense(slot: Slot, grad: Tensor | None) -> Tensor:
    if grad is None:
        return slot.zeros()
    return grad.to_dense() if grad.is_sparse else grad


def _leftover_entry(grad: Tensor) -> int:
    if not grad.is_sparse:
        return _DENSE
    # Zeroing a sparse tensor makes all its dimensions sparse, so an empty one has no say.
    return _SPARSE + (grad.sparse_dim() if grad._nnz() else 1)


def _bucket_bytes(params: list[Tensor]) -> int:
    return bucket_bytes(sum(param.numel() * param.element_size() for param in params))


def _partition(slots: list[Slot], groups: int | dict[int, int]) -> list[list[Slot]]:
    """Cuts `slots` into runs that each have one device and dtype."""
    sizes = [slot.param.numel() * slot.param.element_size() for slot in slots]
    limit = _bucket_bytes([slot.param for slot in slots])
    runs: dict[Any, list[Slot]] = {}
    automatic, filled = -1, 0
    for place, (slot, size) in enumerate(zip(slots, sizes)):
        if isinstance(groups, dict):
            group = groups.get(id(slot.param))
        else:
            group = place * groups // len(slots)
        if group is None:
            if filled >= limit:
                automatic, filled = automatic - 1, 0
            group, filled = automatic, filled + size
        runs.setdefault((group, slot.param.device, slot.param.dtype), []).append(slot)
    return list(runs.values())
