"""Keras 3's PyTorch back end."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch

import horovod.torch
from horovod._buckets import cut_into_buckets
from horovod._keras import dependent_state
from horovod._keras.backends import Backend, DenseReducer, Reducer
from horovod._keras.options import Options
from horovod._keras.torch_buckets import Buckets
from horovod._variables import summed
from horovod._variables.registry import VariableGroup
from horovod.common import _job
from horovod.common._operation import CPU
from horovod.torch import _device
from horovod.torch._backend import backend as torch_backend
from horovod.torch._backend import uncompiled
from horovod.torch._edits import checksum


def _should_overlap(param: Any) -> bool:
    """All ranks agree on this. On one host's CPUs, a reduction would take a core from the pass."""
    job = _job.require()
    return _device.ordinal(param) != CPU or job.local_size < job.size


class BucketReducer(DenseReducer):
    """Reduces in buckets where they can overlap the backward pass."""

    def __init__(self, backend: Backend, options: Options) -> None:
        super().__init__(backend, options)
        self._buckets: Buckets | None = None
        # The model whose step is running, if that may send early, and that of the latest step.
        self._model: int | None = None
        self._latest_model: int | None = None

    @contextlib.contextmanager
    def overlapping(self, model: Any) -> Iterator[None]:
        """Within this, each backward pass of the model must be followed by one reduce()."""
        self._model = id(model)
        try:
            self._expect_pass()
            yield
        finally:
            self._model = None
            self._expect_pass()

    def is_overlapping(self) -> bool:
        return self._model is not None and self._buckets is not None and self._buckets.is_current()

    def _expect_pass(self) -> None:
        if self._buckets is None:
            return
        if self.is_overlapping() and self._model == self._latest_model:
            self._buckets.send_early()
        else:
            self._buckets.sends_early = False

    def _reduce_shared(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        params = [variable.value for variable in variables]
        if self._buckets is None or not self._buckets.are_for(params):
            self._replace_buckets(params)
        if self._buckets is None:
            return super()._reduce_shared(gradients, variables)
        results = self._buckets.reduce(gradients)
        self._latest_model = self._model
        self._expect_pass()
        return results

    def _replace_buckets(self, params: list[Any]) -> None:
        old, self._buckets = self._buckets, None
        if old is not None and old.is_in_use():
            old.sends_early = False
            old.discard_step()
        if _should_overlap(params[0]):
            sizes = [param.numel() * param.element_size() for param in params]
            runs = cut_into_buckets(sizes, on_gpu=params[0].is_cuda)
            if len(runs) > 1:
                self._buckets = Buckets(params, runs, self._options)


class _VariableGroup(VariableGroup):
    def checksums(self, variables: Sequence[Any]) -> list[int]:
        return [checksum([variable.value.detach()]) for variable in variables]

    def dependent_state(self) -> dict[str, Any]:
        return dependent_state.find(self)


class _Torch(Backend):
    hvd = horovod.torch
    math = torch
    group_type = _VariableGroup

    def reducer(self, options: Options) -> Reducer:
        return BucketReducer(self, options)

    def allreduce(self, tensors: list[Any], **options: Any) -> list[Any]:
        return horovod.torch.grouped_allreduce([tensor.detach() for tensor in tensors], **options)

    def allreduce_gradients(
        self, gradients: list[Any], variables: list[Any], **options: Any
    ) -> list[Any]:
        # Which layers run can depend on a rank's data. So a missing gradient is sent as zeros, and
        # a last tensor tells which gradients no rank has.
        tensors = [
            torch.zeros_like(variable.value) if gradient is None else self.dense(gradient, True)
            for gradient, variable in zip(gradients, variables)
        ]
        present = tensors[0].new_ones(len(tensors))
        missing = [index for index, gradient in enumerate(gradients) if gradient is None]
        if missing:
            present[missing] = 0
        *results, present = self.allreduce([*tensors, present], **options)
        if not missing:  # Reading `present` would make the host wait for a GPU.
            return results
        return [result if found else None for result, found in zip(results, present.tolist())]

    def cond(
        self, condition: Any, then: Callable[[], Any], other: Callable[[], Any], changing: list[Any]
    ) -> Any:
        return then() if condition else other()

    @uncompiled
    def count_step(self, variables: Sequence[Any]) -> list[Any]:
        self.variable_group(variables).count_step()
        return []

    def dense(self, gradient: Any, sparse_as_dense: bool) -> Any:
        # Keras's optimizers have no use for PyTorch's sparse tensors.
        return gradient.to_dense() if gradient.is_sparse else gradient


def _count_sums(try_allreduce: Callable[..., Any]) -> Callable[..., Any]:
    """Every allreduce of horovod.torch starts there. Only programs with Keras pay for this."""

    def counting(tensors: Sequence[Any], arguments: Any) -> Any:
        _, _, set_id, _, op, *_ = arguments
        summed.record(op, set_id, (each.numel() for each in tensors if torch.is_tensor(each)))
        return try_allreduce(tensors, arguments)

    return counting


vars(torch_backend)["try_allreduce"] = _count_sums(torch_backend.try_allreduce)
backend = _Torch()
