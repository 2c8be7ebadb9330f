"""Batch normalisation over the batches of all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm

from horovod.common._basics import Sum, size
from horovod.torch._backend import uncompiled
from horovod.torch.mpi_ops import allreduce_

__all__ = ["SyncBatchNorm"]


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _per_channel(vector: Tensor, input: Tensor) -> Tensor:
    return vector.view(1, -1, *[1] * (input.dim() - 2))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _statistics(input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The element count, mean and biased variance of each channel over all ranks, in float64.

    Plain sums let a rank that has joined, or has an empty batch, take part with zeros.
    """
    sums = input.new_zeros(3, input.shape[1], dtype=torch.float64)
    if input.numel():
        variance, mean = torch.var_mean(_widened(input.detach()), _other_dims(input), False)
        sums[0], sums[1], sums[2] = 1, mean, variance + mean.double().square()
        sums *= input.numel() // input.shape[1]
    count, total, squares = allreduce_(sums, op=Sum)
    count = count.clamp(min=1)
    mean = total / count
    return count, mean, (squares / count - mean.square()).clamp(min=0)


class _Normalize(torch.autograd.Function):
    """Saves only its input for the backward pass, as ordinary batch norm does."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        count: Tensor,
        mean: Tensor,
        inverse_std: Tensor,
    ) -> Tensor:
        wide = _widened(input)
        mean, inverse_std = mean.to(wide.dtype), inverse_std.to(wide.dtype)
        scale = inverse_std if weight is None else inverse_std * weight
        ctx.save_for_backward(input, count.to(wide.dtype), mean, inverse_std, scale)
        output = (wide - _per_channel(mean, input)).mul_(_per_channel(scale, input))
        if bias is not None:
            output += _per_channel(bias, input)
        return output.to(input.dtype)

    @staticmethod
    @once_differentiable
    @uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, count, mean, inverse_std, scale = ctx.saved_tensors
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad, dims = _widened(grad), _other_dims(input)
        normalized = (input - _per_channel(mean, input)).mul_(_per_channel(inverse_std, input))
        grad_weight, grad_bias = (grad * normalized).sum(dims), grad.sum(dims)
        grad_input = None
        if needs_input:
            slope, offset = allreduce_(torch.stack([grad_weight, grad_bias]), op=Sum) / count
            explained = normalized.mul_(_per_channel(slope, input)).add_(
                _per_channel(offset, input)
            )
            grad_input = (grad - explained).mul_(_per_channel(scale, input)).to(input.dtype)
        return (
            grad_input,
            grad_weight if needs_weight else None,
            grad_bias if needs_bias else None,
            *(None, None, None),
        )


class SyncBatchNorm(_BatchNorm):
    """Batch norm whose statistics cover the elements of all ranks, on the CPU or a GPU.

    Batch sizes may differ. All ranks must run their SyncBatchNorm layers in one order.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected an input of at least 2 dimensions, got {input.dim()}")

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if (not self.training and self.running_mean is not None) or size() == 1:
            return super().forward(input)
        return self._forward_together(input)

    @uncompiled
    def _forward_together(self, input: Tensor) -> Tensor:
        if input.shape[1] != self.num_features:
            raise ValueError(f"expected {self.num_features} channels, got {input.shape[1]}")
        count, mean, variance = _statistics(input)
        if self.training and self.track_running_stats:
            self._track(mean, variance * count / (count - 1).clamp(min=1))
        apply: Any = _Normalize.apply
        output: Tensor = apply(
            input, self.weight, self.bias, count, mean, (variance + self.eps).rsqrt()
        )
        return output

    def _track(self, mean: Tensor, unbiased_variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        share = 1 / self.num_batches_tracked.double() if self.momentum is None else self.momentum
        for running, value in ((self.running_mean, mean), (self.running_var, unbiased_variance)):
            assert running is not None
            running.copy_(running + share * (value - running))
