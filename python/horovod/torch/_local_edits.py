"""Catches a script that clips gradients with its own code while they are still local.

After an accumulation that was cut short, such code sees only this rank's gradients, and averaging
afterwards does not give what one process gives. Multiplying by, or adding, the same on all ranks
does. So each pass that reduces nothing sums a few gradients, and step() checks how the sums moved.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from horovod.common._operation import Max
from horovod.common.exceptions import HorovodMismatchError
from horovod.common.process_sets import ProcessSet
from horovod.torch._param_info import ParamInfo
from horovod.torch.mpi_ops import allreduce

_SAMPLED_TENSORS = 8
_ANY = -math.inf, math.inf


def unsynchronized_edit(label: str, when: str) -> HorovodMismatchError:
    return HorovodMismatchError(
        f"the script has changed the gradients of the optimizer of {label!r} {when}, so this step "
        "would differ from that of one process. On all ranks, call optimizer.synchronize() before "
        "changing them, and step() inside `with optimizer.skip_synchronize():`"
    )


def _sum(grad: Tensor) -> Tensor:
    return grad.detach().sum(dtype=torch.promote_types(grad.dtype, torch.float32))


def _dense_gradient(info: ParamInfo) -> Tensor | None:
    grad = info.param.grad
    return None if grad is None or grad.is_sparse or grad.is_complex() else grad


class LocalEdits:
    def __init__(self, infos: Sequence[ParamInfo], label: str, process_set: ProcessSet) -> None:
        self._infos, self._label, self._process_set = infos, label, process_set
        self._sums: dict[ParamInfo, Tensor] = {}  # They stay on their devices until a step.

    def _sample(self) -> list[ParamInfo]:
        trained = [info for info in self._infos if info.param.requires_grad]
        return trained[:: len(trained) // _SAMPLED_TENSORS + 1]

    def note_gradients(self) -> None:
        grads = {info: _dense_gradient(info) for info in self._sample()}
        self._sums = {info: _sum(grad) for info, grad in grads.items() if grad is not None}

    def forget(self) -> None:
        self._sums = {}

    def were_made(self) -> bool:
        pairs = ((_dense_gradient(info), before) for info, before in self._sums.items())
        return any(grad is not None and not _sum(grad).equal(before) for grad, before in pairs)

    def require_alike(self) -> None:
        """Collective: raises unless one factor, or one term, explains each sum on all ranks."""
        bounds = torch.full((_SAMPLED_TENSORS, 2, 2), -math.inf, dtype=torch.float64, device="cpu")
        for row, info in zip(bounds, self._sample()):
            row.copy_(bounds.new_tensor([(low, -high) for low, high in self._explanations(info)]))
        name = f"{self._label}.local_edits"
        bounds = allreduce(bounds, name=name, op=Max, process_set=self._process_set)
        is_impossible = bounds[..., 0] > -bounds[..., 1]
        if is_impossible.all(1).any():
            when = "in different ways while they were local, after an accumulation was cut short"
            raise unsynchronized_edit(self._label, when)

    def _explanations(self, info: ParamInfo) -> list[tuple[float, float]]:
        """The intervals of the factors, and of the terms, that may have changed this rank's sum."""
        grad = _dense_gradient(info)
        if grad is None or info not in self._sums:
            return [_ANY, _ANY]
        before, now = float(self._sums[info]), float(_sum(grad))
        epsilon = torch.finfo(grad.dtype).eps + 16 * torch.finfo(self._sums[info].dtype).eps
        rounding = epsilon * float(_sum(grad.abs()))
        if not rounding or not math.isfinite(before + now):  # Zeroed, or overflowed.
            return [_ANY, _ANY]
        low, high = now - rounding, now + rounding
        factors = sorted((low / before, high / before)) if before else _ANY
        return [(factors[0], factors[1]), (low - before, high - before)]
