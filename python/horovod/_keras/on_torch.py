"""Keras 3's PyTorch back end."""

from __future__ import annotations

from typing import Any, Callable

import torch

import horovod.torch
from horovod._keras.backends import Backend, F
from horovod.common.elastic import run_fn


class _Torch(Backend):
    hvd = horovod.torch
    math = torch

    def elastic_run(self, func: F) -> F:
        return run_fn(func)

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

    def dense(self, gradient: Any, sparse_as_dense: bool) -> Any:
        # Keras's optimizers have no use for PyTorch's sparse tensors.
        return gradient.to_dense() if gradient.is_sparse else gradient


backend = _Torch()
