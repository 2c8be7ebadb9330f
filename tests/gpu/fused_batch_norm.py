"""What PyTorch's CUDA kernels for SyncBatchNorm compute. It has none of them for the CPU."""

from collections import Counter

import torch

calls = Counter()


def _channels(input, *vectors):
    shape = (1, -1, *[1] * (input.dim() - 2))
    return [None if vector is None else vector.view(shape) for vector in vectors]


def _called(name, input, *statistics):
    calls[name] += 1
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    layout = layouts.get(input.dim(), torch.contiguous_format)
    assert input.numel()
    assert input.is_contiguous() or input.is_contiguous(memory_format=layout)
    wide = torch.promote_types(input.dtype, torch.float32)
    assert all(vector.dtype == wide and vector.is_contiguous() for vector in statistics)
    return input.to(wide), [0, *range(2, input.dim())]


def stats(input, eps):
    wide, dims = _called("stats", input)
    variance, mean = torch.var_mean(wide, dims, unbiased=False)
    return mean, (variance + eps).rsqrt()


def elemt(input, weight, bias, mean, invstd, eps):
    wide, _ = _called("elemt", input, mean, invstd)
    weight, bias, mean, invstd = _channels(input, weight, bias, mean, invstd)
    output = (wide - mean) * invstd * (1 if weight is None else weight)
    return (output + (0 if bias is None else bias)).to(input.dtype)


def backward_reduce(grad, input, mean, invstd, weight, input_g, weight_g, bias_g):
    wide, dims = _called("backward_reduce", grad, mean, invstd)
    assert grad.is_contiguous() == input.is_contiguous()  # As old releases assume.
    sum_dy, sum_dy_xmu = wide.sum(dims), (wide * (input - _channels(input, mean)[0])).sum(dims)
    return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()


def backward_elemt(grad, input, mean, invstd, weight, sum_dy, sum_dy_xmu, count):
    wide, _ = _called("backward_elemt", grad, mean, invstd, sum_dy, sum_dy_xmu)
    assert count.dtype == torch.int32
    mean, invstd, weight, dy, dy_xmu = _channels(input, mean, invstd, weight, sum_dy, sum_dy_xmu)
    explained = (dy + (input - mean) * invstd**2 * dy_xmu) / count.sum()
    return ((wide - explained) * invstd * (1 if weight is None else weight)).to(input.dtype)


KERNELS = {
    getattr(torch.ops.aten, f"batch_norm_{kernel.__name__}").default: kernel
    for kernel in (stats, elemt, backward_reduce, backward_elemt)
}
