"""Decides when gradients are reduced. See also _optimizer_groups.py and _exchange.py.

Gradients are reduced by the time backward() returns, so that whatever reads them next (clipping, a
GradScaler) sees what one process would see on the combined batch, and all ranks act alike on it.
"""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

from torch import Tensor

from horovod.common import _job
from horovod.common._operation import CPU, Sum
from horovod.common.process_sets import global_process_set
from horovod.torch import _clipping, _device, _engine, _graph_splitting, _shared_buffers
from horovod.torch._backend import backend
from horovod.torch._drift import DriftCheck
from horovod.torch._edits import Edits
from horovod.torch._exchange import Exchange, Options
from horovod.torch._local_edits import LocalEdits
from horovod.torch._optimizer_groups import Member, OptimizerGroup, group_of
from horovod.torch._param_info import Bucket, ParamInfo, separate, sharing_memory, watchers_of
from horovod.torch.compression import Compression

# Stands for whatever a script does to its gradients between a GradScaler's look and the step.
_AFTER_SCALER = -1
# The checksum of a rank that has no gradients to compare.
_DISCARDED = 1


def _no_pass() -> None:
    """Acts like a dead weak reference."""


class Synchronizer:
    """Keeps the gradients of one optimizer the same on all members of its process set."""

    def __init__(self, named: list[tuple[str, Tensor]], options: Options, passes: int) -> None:
        self.passes_per_step = passes
        self.process_set = options.process_set
        self._options = options
        self._group = group_of(self.process_set)
        self._inits = -1
        self._takes_part = True
        self._lacks_buffers = True
        self._infos: dict[int, ParamInfo] = {}
        self._hooks: list[Any] = []
        weakref.finalize(self, _engine.remove_hooks, self._hooks)
        self._lock = threading.Lock()  # Each GPU has its own thread in a backward pass.

        self._pass: Any = _no_pass  # A weak reference to the end of the pass in progress.
        self._reducing = False  # That pass is one that ends with a round.
        self._arrivals: list[ParamInfo] = []
        self._unreduced = False  # A pass has added to the gradients since the last round.
        self._launches_ahead = _job.launches_ahead()
        self._gpu_waits = 0  # How many GPU operations the pass in progress has waited for.
        self._scaler_has_synchronized = False  # Since the last pass.
        self._is_known_alive = False
        self._has_round = False  # There has been one since the last step.
        self._passes = 0
        self._resumed_passes = 0  # Those that an elastic state has carried through a reset.
        # A gradient as the last pass left it, which shows whether the script has cleared them.
        self._sentinel: tuple[ParamInfo, Tensor, int] | None = None

        self.track(named)
        self.label = self._exchange.label
        self.number = 0
        self._group.add(self)
        _graph_splitting.split_for(self)
        _clipping.reduce_before_clipping(_reduce_now)

    def named_parameters(self) -> dict[str, Tensor]:
        self._group.renumber_after_reset()
        return {info.name: info.param for info in self._infos.values()}

    def tracks(self, params: list[Tensor]) -> bool:
        return self._infos.keys() == set(map(id, params))

    def track(self, named: list[tuple[str, Tensor]]) -> None:
        """Sets the parameters, at the same point of the script on all ranks."""
        self._group.finish_deferred()
        self._infos = {
            id(param): self._infos.get(id(param))
            or ParamInfo(param, name, self._group.name_for(name))
            for name, param in named
        }
        self._lacks_buffers = True
        self._start_afresh()
        _engine.remove_hooks(self._hooks)
        for info in self._infos.values():
            # An older optimizer of the same parameter reduces only when it steps from now on.
            older = info.reduced.watcher() if info.reduced.watcher else None
            if older is not None and older is not self:
                _engine.remove_hooks(older._hooks)
            info.reduced.watcher = weakref.ref(self)
            self._hooks += _watch(info.reduced.watcher, info, self._options.op == Sum)

    def is_superseded(self) -> bool:
        return not self._hooks

    def overlapping_bucket_bytes(self) -> int:
        is_active = self._hooks and self._takes_part and _job.current is not None
        return self._exchange.overlapping_bucket_bytes() if is_active else 0

    def rename(self) -> None:
        for info in self._infos.values():
            info.name = self._group.name_for(info.given_name)
        self._start_afresh()
        self.label = self._exchange.label

    def takes_part(self) -> bool:
        """Whether this rank is in the process set, which a reset of an elastic job can change."""
        return _job.current is None or bool(self.process_set.included())

    def _start_afresh(self) -> None:
        self._exchange = Exchange(list(self._infos.values()), self._options)
        self._edits = Edits(self._exchange.label, self.process_set)
        self._local_edits = LocalEdits(self._exchange.infos, self._exchange.label, self.process_set)
        self._drift = DriftCheck(self._exchange.infos, self._exchange.label)
        self._sync_epoch = _job.sync_epoch
        self._reducing = self._scaler_has_synchronized = False
        self._prepare_for_gpus()
        if self._inits != _job.inits:
            # A reset can come anywhere in a step, and newcomers know nothing of that step.
            self._inits = _job.inits
            self._takes_part = self.takes_part()
            self._unreduced = False
            self.reset_counts()
            self._passes, self._resumed_passes = self._resumed_passes, 0
            # The runtime stops sharing memory that a lost rank may still write to.
            self._lacks_buffers = True
            for info in self._infos.values():
                info.shared_buffer = None

    def _prepare_for_gpus(self) -> None:
        if any(info.param.is_cuda for info in self._infos.values()):
            _engine.end_passes_on_the_calling_thread()

    def _build_buffers(self) -> None:
        self._lacks_buffers = False
        if self._takes_part and self._options.compression is Compression.none:
            lacking = [info for info in self._infos.values() if info.shared_buffer is None]
            for info, buffer in zip(
                lacking, _shared_buffers.build([info.param for info in lacking])
            ):
                info.shared_buffer = buffer

    def _recover(self) -> None:
        """Deals with whatever has happened since the last round, outside any pass."""
        self._group.finish_deferred()
        self._group.renumber_after_reset()
        if self._sync_epoch != _job.sync_epoch:
            self._start_afresh()
        elif self._reducing and self._exchange.buckets_in_flight:
            # A pass raised after it had sent some buckets. The other ranks need the rest of that
            # round, but this one has moved on and has no use for the outcome.
            kept = [(info.param, info.param.grad) for info in self._infos.values()]
            for param, _ in kept:
                param.grad = None
            try:
                _finish_rounds([self])
            finally:
                for param, grad in kept:
                    param.grad = grad
            self._unreduced = True
        self._reducing = False

    def _begin_pass(self, first: ParamInfo) -> None:
        with self._lock:
            if self._pass() is not None:
                return
            self._arrivals = []
            self._recover()
            if self._lacks_buffers:
                self._build_buffers()
                self._prepare_for_gpus()  # The model may have moved since it was wrapped.
            if self._gradients_were_touched(first):
                self.reset_counts()
            self._local_edits.forget()
            self._passes += 1
            self._unreduced = True
            is_last = self._passes >= self.passes_per_step
            self._reducing = is_last and self._takes_part and _job.current is not None
            self._scaler_has_synchronized = False
            self._gpu_waits = 0
            # With several optimizers, ranks may wait for the buckets of one and skip another's.
            exchange, is_alone = self._exchange, len(self._group.members) == 1
            exchange.ordered = exchange.may_launch_ahead() and is_alone and self._launches_ahead
            if exchange.ordered:
                _on_gpus.add(self)
            for bucket in exchange.buckets:
                bucket.missing = len(bucket.infos) if self._reducing and bucket.overlaps else -1
                bucket.streams.clear()
            end = _engine.EndOfPass(self, _end_pass)
            self._pass = weakref.ref(end)

    def _gradients_were_touched(self, accumulated: ParamInfo) -> bool:
        if self._sentinel is None:
            return False
        info, grad, version = self._sentinel
        return info.param.grad is not grad or grad._version != version + (info is accumulated)

    def _bucket_is_full(self, bucket: Bucket, last: ParamInfo) -> None:
        """Sends the bucket now, unless it is better left to the end of the pass."""
        exchange = self._exchange
        if exchange.buckets_in_flight + 1 == len(exchange.buckets):
            return  # The pass is about to end, so the last bucket need not wake another thread.
        if len(bucket.streams) > 1:
            return  # The current stream waits for the others only at the end of the pass.
        if _engine.has_other_hooks(last.param):
            return  # The script's hooks would find the gradient gone.
        if not sharing_memory(bucket.infos):
            bucket.waits_before = self._gpu_waits
            exchange.send_early(bucket)
            self._announce_round()

    def _before_gpu_wait(self) -> None:
        if self._reducing and self._exchange.ordered and self._pass() is not None:
            with self._lock:
                self._exchange.send_overdue(self._gpu_waits)
                self._gpu_waits += 1
            self._announce_round()

    def _announce_round(self) -> None:
        if self._exchange.ordered and self._exchange.buckets_in_flight:
            with self._lock:
                self._group.request_round_early(self)

    def _note_gradients(self) -> None:
        self._sentinel = None
        if not self._arrivals or not self._takes_part:
            return
        if self._unreduced:
            self._local_edits.note_gradients()
        last = self._arrivals[-1]
        if (grad := last.param.grad) is not None:
            self._sentinel = last, grad, grad._version

    def run_round(self) -> None:
        """Every member calls this after the control allreduce that asked for it."""
        if self._sync_epoch != _job.sync_epoch:
            self._start_afresh()
        self._reducing = False
        self._local_edits.forget()
        self._exchange.run(self._arrivals)
        self._unreduced, self._has_round = False, True

    def require_alike_local_edits(self) -> None:
        self._local_edits.require_alike()

    def can_defer(self) -> bool:
        return self._exchange.can_defer()

    def run_deferred_round(self) -> Callable[[], None]:
        """Like run_round(), but returns the part that waits for the other ranks."""
        self._reducing = False
        self._exchange.run_without_mask()
        self._unreduced, self._has_round = False, True
        return partial(self._exchange.finish_deferred, self._arrivals)

    def synchronize(
        self, again: bool = False, only_passes: bool = False, scaler: bool = False
    ) -> None:
        """Returns with the same gradients as all other members, who must also call it.

        `again` reduces them even if they are known to be the same. `only_passes` overlooks any
        that did not come from a backward pass since the last step. `scaler` says that a
        GradScaler is about to read them.
        """
        if self._pass() is not None:  # The script steps from a hook.
            _end_pass([self])
        self._recover()
        if not self._takes_part:
            return
        self._edits.check()
        unreduced, changed = (False, None) if only_passes else self._find_changes()
        unreduced = unreduced or again or self._unreduced
        if only_passes:
            self._agree(unreduced, 0, lambda: 0)
        elif unreduced or changed is None:
            self._agree(unreduced, _DISCARDED, self._fresh_fingerprint)
        else:
            self._compare_edits(changed, scaler)
        self._scaler_has_synchronized = self._scaler_has_synchronized or scaler

    def _find_changes(self) -> tuple[bool, dict[int, Tensor] | None]:
        """Whether any gradient is not reduced, and by their indices those that have changed since.

        The second is None if all have been used up, as by zero_grad() on some ranks only.
        """
        unreduced, discarded = False, True
        changed = {}
        for info in self._exchange.infos:
            grad, reduced = info.param.grad, info.reduced
            if not reduced.current or reduced.process_set != self.process_set.process_set_id:
                unreduced = unreduced or grad is not None
                continue
            discarded = False
            if grad is not reduced.grad or (grad is not None and grad._version != reduced.version):
                changed[info.index] = info.zeros() if grad is None else grad
        return unreduced, None if discarded else changed

    def _fresh_fingerprint(self) -> int:
        return self._edits.fingerprint(self._exchange.infos, ())

    def _agree(self, unreduced: bool, changes: int, after_round: Callable[[], int]) -> bool:
        """Returns whether the gradients were alike on all ranks as they stood."""
        edited = unreduced and self._local_edits.were_made()
        were_alike = self._group.synchronize(self, unreduced, edited, changes, after_round)
        self._edits.comparisons += 1
        if were_alike is False:
            self._edits.distrust()
        if self.process_set is global_process_set:
            self._drift.before_step()
        return bool(were_alike)

    def _compare_edits(self, changed: dict[int, Tensor], scaler: bool) -> None:
        gradients, exchange = list(changed.values()), self._exchange
        edit = _AFTER_SCALER if self._scaler_has_synchronized else hash(tuple(changed)) % (1 << 62)
        may_trust = (
            (changed or self._scaler_has_synchronized) and exchange.on_gpu and self._launches_ahead
        )
        if not (may_trust and self._edits.is_trusted(edit)):
            fingerprint = self._edits.fingerprint(exchange.infos, gradients)
            if self._agree(False, fingerprint, self._fresh_fingerprint) and may_trust:
                self._edits.note_alike(edit)
            return
        # The control allreduce for the scaler has shown that all ranks are about to step.
        if self._scaler_has_synchronized:
            is_last_look = not scaler
        else:
            is_last_look = self._agree(False, edit, self._fresh_fingerprint)
        if is_last_look:
            self._edits.compare_on_gpu(gradients, exchange.buckets[0].infos[0].param)

    @property
    def unused_passes(self) -> int:
        """How many passes have added to gradients that no step has used yet."""
        return self._passes or int(self._exchange.infos[0].reduced.current)

    def combine_accumulation(self) -> None:
        """Collective: reduces the passes so far, to which later ones then add as before."""
        if self.passes_per_step > 1:
            self.synchronize(only_passes=True)

    def resume_accumulation(self, passes: int) -> None:
        """The parameters have been given the reduced gradients of that many passes."""
        self._passes = self._resumed_passes = passes
        self._sentinel, self._unreduced, self._has_round = None, False, passes > 0
        if passes and self.takes_part():
            self._exchange.take_as_reduced()
        else:
            for info in self._exchange.infos:
                info.reduced.current = False

    def reset_counts(self) -> None:
        self._passes = 0
        self._sentinel = None

    def mark_consumed(self) -> None:
        """Called when a step or zero_grad() has used the gradients up."""
        self._group.finish_deferred()
        self.reset_counts()
        self._local_edits.forget()
        self._scaler_has_synchronized, self._has_round, self._resumed_passes = False, False, 0
        for info in self._exchange.infos:
            reduced = info.reduced
            reduced.current = False
            if reduced.terms == 1 or reduced.grad is None or reduced.grad is not info.param.grad:
                reduced.grad = None
            else:
                reduced.version = reduced.grad._version


_on_gpus: weakref.WeakSet[Synchronizer] = weakref.WeakSet()


def _before_gpu_wait() -> None:
    if _on_gpus and _engine.is_in_pass():
        for synchronizer in list(_on_gpus):
            synchronizer._before_gpu_wait()


backend.gpu_wait_hooks.append(_before_gpu_wait)


def _watch(owner: weakref.ref[Synchronizer], info: ParamInfo, sums: bool) -> list[Any]:
    def accumulated(*_: Any) -> None:  # Runs for every parameter in every pass.
        synchronizer = owner()
        if synchronizer is None:
            return
        if synchronizer._pass() is None:
            synchronizer._begin_pass(info)
        synchronizer._arrivals.append(info)
        if info.shared_buffer is not None:
            info.shared_buffer.move_gradient(info.param)
        bucket = info.bucket
        if bucket.missing > 0:
            if bucket.device != CPU:
                bucket.streams.add(_device.current_stream(bucket.device))
            bucket.missing -= 1
            if not bucket.missing:
                synchronizer._bucket_is_full(bucket, info)

    return _engine.add_hooks(info.param, (lambda _: info.unsum()) if sums else None, accumulated)


def _end_pass(watchers: list[Synchronizer]) -> None:
    reached = [watcher for watcher in watchers if watcher._pass() is not None]
    for watcher in reached:
        watcher._pass = _no_pass
    _finish_rounds([watcher for watcher in reached if watcher._reducing])
    for watcher in reached:
        watcher._note_gradients()


def _reduce_now(params: Sequence[Tensor]) -> None:
    """Ends the passes so far with a round, as if the last of them had been the k-th."""

    def lacking_a_round() -> list[Synchronizer]:
        watchers = (each for each in watchers_of(params) if each._pass() is None)
        return [each for each in watchers if each._unreduced or not each._has_round]

    if _job.current is None or not (members := lacking_a_round()):
        return
    if any(member.is_superseded() and not member._is_known_alive for member in members):
        members.clear()
        gc.collect()  # All ranks must agree on whether an older optimizer still exists.
        members = lacking_a_round()
    for member in members:
        member._is_known_alive = member.is_superseded()
        member._recover()
    _finish_rounds([member for member in members if member._takes_part])


def _finish_rounds(members: list[Synchronizer]) -> None:
    groups: dict[OptimizerGroup, list[Member]] = {}
    if len(members) > 1:
        separate({id(s.param): s for member in members for s in member._exchange.infos}.values())
    try:
        # In one order on all ranks, in case their process sets overlap.
        for member in sorted(members, key=lambda member: (member._group.ranks, member._group.name)):
            member._exchange.open()
            groups.setdefault(member._group, []).append(member)
        for group, reached in groups.items():
            group.finish_pass(reached)
    finally:
        for member in members:
            member._reducing = False
            member._exchange.forget_round()
