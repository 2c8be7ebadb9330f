"""Reduces Keras's gradients on PyTorch in buckets, which may leave during the backward pass.

What counts are the gradients that reach apply(), so a bucket that leaves earlier is speculative.
It is reduced out of place, and `.grad` stays the rank's own. In each step every rank sends each
bucket once, early or not. An allreduce of a mask then tells all ranks which parameters were used
anywhere, and which buckets have changed on some rank since they left. Those are sent again.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from horovod._keras.options import Options
from horovod._variables import summed
from horovod.common import _job, _submit
from horovod.common._operation import CPU, GROUPED, WAIT_FOLLOWS, Max
from horovod.common._parameters import wait_for_all
from horovod.common.exceptions import HorovodInternalError
from horovod.torch import _device, _engine
from horovod.torch._backend import backend


class _BucketAllreduce:
    """One bucket on its way through an allreduce. A missing gradient counts as zeros."""

    def __init__(
        self, gradients: list[Any], params: list[Any], name: str, flags: int, options: Options
    ) -> None:
        self._sent = [(each, None if each is None else each._version) for each in gradients]
        self._compression = options.compression
        tensors, self._contexts = zip(
            *(self._compression.compress(_dense(*pair)) for pair in zip(gradients, params))
        )
        factor = options.gradient_predivide_factor
        # It cannot be ORDERED: a rank that lacks a gradient sends it only after the pass, in which
        # that rank may wait for other collectives.
        spec = options.process_set, flags | GROUPED, options.op, 1 / factor, factor
        with summed.uncounted(options.process_set.process_set_id):
            self._pending = _submit.allreduce(backend, tensors, False, name, *spec)

    def has_sent(self, gradients: list[Any]) -> bool:
        return all(
            given is sent and (given is None or given._version == version)
            for given, (sent, version) in zip(gradients, self._sent)
        )

    def results(self) -> list[Any]:
        return list(map(self._compression.decompress, self._pending.results(), self._contexts))


def _dense(gradient: Any, param: Any) -> Any:
    if gradient is None:
        return torch.zeros_like(param)
    return (gradient.to_dense() if gradient.is_sparse else gradient).detach()


class Buckets:
    """The buckets of one list of parameters, in one generation of the job."""

    def __init__(self, params: list[Any], runs: list[range], options: Options) -> None:
        self._params = params
        self._runs = runs
        self._options = options
        self._inits = _job.inits
        self.sends_early = False
        self._hooks: list[Any] = []
        weakref.finalize(self, _engine.remove_hooks, self._hooks)
        self._lock = threading.Lock()  # Each device has its own thread in a backward pass.
        # This step's progress, by bucket. It outlasts a pass that raises: other ranks count on it.
        self._arrivals: list[dict[int, int]] = [{} for _ in runs]  # The stream of each gradient.
        self._allreduces: dict[int, _BucketAllreduce] = {}

    def is_current(self) -> bool:
        return self._inits == _job.inits

    def are_for(self, params: list[Any]) -> bool:
        return self.is_current() and list(map(id, params)) == list(map(id, self._params))

    def is_in_use(self) -> bool:
        """Whether a rank may have begun a step."""
        return self.is_current() and (self.sends_early or bool(self._allreduces))

    def send_early(self) -> None:
        """Sends each bucket as soon as a backward pass fills it, until `sends_early` is reset."""
        if not self._hooks:
            for number, run in enumerate(self._runs):
                for index in run:
                    hook = _hook(weakref.ref(self), number, index)
                    self._hooks += _engine.add_hooks(self._params[index], None, hook)
        self.sends_early = True

    def _arrive(self, number: int, index: int) -> None:
        device = _device.ordinal(self._params[index])
        arrivals, run = self._arrivals[number], self._runs[number]
        with self._lock:
            arrivals[index] = 0 if device == CPU else _device.current_stream(device)
            if len(arrivals) < len(run) or number in self._allreduces:
                return
            # Only at the end of the pass has one stream waited for the others.
            if len(set(arrivals.values())) == 1:
                # reduce() meets the failure again, and raises it on the caller's thread.
                with contextlib.suppress(HorovodInternalError):
                    self._send(number, [self._params[i].grad for i in run], 0)

    def _send(self, number: int, gradients: list[Any], flags: int) -> None:
        params = [self._params[index] for index in self._runs[number]]
        name = f"{self._options.name}.gradients.{number}"
        self._allreduces[number] = _BucketAllreduce(gradients, params, name, flags, self._options)

    def reduce(self, gradients: Sequence[Any]) -> list[Any]:
        """Completes a step. The result is None where no rank has a gradient."""
        try:
            return self._finish_step(gradients)
        finally:
            self._allreduces.clear()
            for arrivals in self._arrivals:
                arrivals.clear()

    def _finish_step(self, gradients: Sequence[Any]) -> list[Any]:
        given = [[gradients[index] for index in run] for run in self._runs]
        for number, bucket in enumerate(given):
            if number not in self._allreduces:
                self._send(number, bucket, WAIT_FOLLOWS)
        mask = self._reduce_mask(
            [gradient is not None for gradient in gradients]
            + [not self._allreduces[number].has_sent(bucket) for number, bucket in enumerate(given)]
        )
        totals = self._wait_for(range(len(given)))
        wrong = [number for number in range(len(given)) if mask[len(gradients) + number]]
        for number in wrong:
            self._send(number, given[number], WAIT_FOLLOWS)
        totals.update(self._wait_for(wrong))
        return [totals[index] if mask[index] else None for index in range(len(gradients))]

    def _reduce_mask(self, own: list[bool]) -> list[int]:
        """Which entries are true on any rank. It is in host memory, so no GPU is waited for.

        It has the name of a reduction without buckets, so a rank that runs one gets a mismatch.
        """
        entries = torch.tensor(own, dtype=torch.uint8, device="cpu")
        where = f"{self._options.name}.gradients", self._options.process_set, WAIT_FOLLOWS | GROUPED
        return _submit.allreduce(backend, [entries], True, *where, Max).results()[0].tolist()

    def _wait_for(self, numbers: Sequence[int]) -> dict[int, Any]:
        results = wait_for_all(self._allreduces[number].results for number in numbers)
        return {
            index: total
            for number, totals in zip(numbers, results)
            for index, total in zip(self._runs[number], totals)
        }

    def discard_step(self) -> None:
        self.reduce([None] * len(self._params))


def _hook(owner: weakref.ref[Buckets], number: int, index: int) -> _engine.Hook:
    def accumulated(*_: Any) -> None:
        buckets = owner()
        if buckets is not None and buckets.sends_early:
            buckets._arrive(number, index)

    return accumulated
