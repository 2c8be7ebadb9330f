"""Batch normalisation over the batches of all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm

from horovod.common._basics import Sum, size
from horovod.common._operation import CPU
from horovod.torch import _device
from horovod.torch._backend import uncompiled
from horovod.torch.mpi_ops import allreduce_

__all__ = ["SyncBatchNorm"]


def _other_dims(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _per_channel(vector: Tensor, input: Tensor) -> Tensor:
    return vector.view(1, -1, *[1] * (input.dim() - 2))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _is_fused(input: Tensor) -> bool:
    """PyTorch has kernels for the steps of this layer only on CUDA, and not for empty batches."""
    return _device.ordinal(input) != CPU and input.numel() > 0


def _layout(input: Tensor) -> torch.memory_format:
    """Those kernels take dense tensors, and old releases assume that all have the same layout."""
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(input.dim())
    if channels_last is not None and input.is_contiguous(memory_format=channels_last):
        return channels_last
    return torch.contiguous_format


def _statistics(input: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The element count, mean and biased variance of each channel over all ranks, in float64.

    Plain sums let a rank that has joined, or has an empty batch, take part with zeros.
    """
    if input.numel():
        if _is_fused(input):
            mean, inverse_std = torch.batch_norm_stats(input, eps)
            sums = torch.stack([torch.ones_like(mean), mean, inverse_std]).double()
            sums[2].pow_(-2).sub_(eps)
        else:
            variance, mean = torch.var_mean(_widened(input), _other_dims(input), False)
            sums = torch.stack([torch.ones_like(mean), mean, variance]).double()
        sums[2].addcmul_(sums[1], sums[1])
        sums *= input.numel() // input.shape[1]
    else:
        sums = input.new_zeros(3, input.shape[1], dtype=torch.float64)
    count = allreduce_(sums, op=Sum)[0].clamp(min=1)
    mean, mean_square = sums[1:] / count
    return count, mean, mean_square.addcmul(mean, mean, value=-1).clamp_(min=0)


class _FusedNormalize(torch.autograd.Function):
    """_Normalize in one kernel forward and two backward. Its collective is the same."""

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
        ctx.save_for_backward(input, weight, count, mean, inverse_std)
        # The kernel ignores its epsilon, which `inverse_std` holds already.
        return torch.batch_norm_elemt(input, weight, bias, mean, inverse_std, 0.0)

    @staticmethod
    @once_differentiable
    @uncompiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, count, mean, inverse_std = ctx.saved_tensors
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        common = grad.contiguous(memory_format=_layout(input)), input, mean, inverse_std
        total, centred, grad_weight, grad_bias = torch.batch_norm_backward_reduce(
            *common, weight, needs_input, needs_weight, needs_bias
        )
        grad_input = None
        if needs_input:
            offset, slope = _average_over_ranks(total, centred, count)
            # The sums are divided already, since an int32 could not hold every count.
            one = count.new_ones(1, dtype=torch.int32)
            wide_weight = None if weight is None else weight.to(mean.dtype)
            grad_input = torch.batch_norm_backward_elemt(*common, wide_weight, offset, slope, one)
        return (
            grad_input,
            grad_weight if needs_weight else None,
            grad_bias if needs_bias else None,
            *(None, None, None),
        )


def _average_over_ranks(total: Tensor, centred: Tensor, count: Tensor) -> Tensor:
    """Takes each channel's sums of the gradient, and of its product with the centred input."""
    return allreduce_(torch.stack([total, centred]), op=Sum).div_(count)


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
        scale = inverse_std if weight is None else inverse_std * weight
        ctx.save_for_backward(input, count, mean, inverse_std, scale)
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
        centred = input - _per_channel(mean, input)
        grad_bias, centred_total = grad.sum(dims), (grad * centred).sum(dims)
        grad_weight = centred_total * inverse_std
        grad_input = None
        if needs_input:
            offset, slope = _average_over_ranks(grad_bias, centred_total, count)
            explained = centred.mul_(_per_channel(slope * inverse_std.square(), input))
            explained += _per_channel(offset, input)
            grad_input = (grad - explained).mul_(_per_channel(scale, input)).to(input.dtype)
        return (
            grad_input,
            grad_weight if needs_weight else None,
            grad_bias if needs_bias else None,
            *(None, None, None),
        )


class SyncBatchNorm(_BatchNorm):
    """Batch norm whose statistics cover the elements of all ranks, on the CPU or a GPU.

    It has the state dict of `BatchNorm2d`. Batches may differ in size or be empty. All ranks must
    run these layers in one order. A layer makes one allreduce in each direction, and on CUDA uses
    PyTorch's fused kernels for all that touches the activations.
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
        normalize: Any = _Normalize
        if _is_fused(input):
            input, normalize = input.contiguous(memory_format=_layout(input)), _FusedNormalize
        count, mean, variance = _statistics(input.detach(), self.eps)
        if self.training and self.track_running_stats:
            self._track(mean, variance * (count / (count - 1).clamp_(min=1)))
        statistics = torch.stack([count, mean, (variance + self.eps).rsqrt_()])
        statistics = statistics.to(torch.promote_types(input.dtype, torch.float32))
        output: Tensor = normalize.apply(input, self.weight, self.bias, *statistics)
        return output

    def _track(self, mean: Tensor, unbiased_variance: Tensor) -> None:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        share = 1 / self.num_batches_tracked.double() if self.momentum is None else self.momentum
        for running, value in ((self.running_mean, mean), (self.running_var, unbiased_variance)):
            assert running is not None
            running.copy_(running.double().lerp_(value, share))
