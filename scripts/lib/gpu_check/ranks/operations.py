"""The results of the collectives, against what each rank works out alone on the CPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch
from torch import Tensor

import horovod.torch as hvd
from gpu_check.ranks.context import Context, note, require
from gpu_check.ranks.device import on_device

_DTYPES = [
    *(torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]
_SHAPES = [(0, 3), (1,), (7, 3), (1001, 5)]
_LARGE_DTYPES = (torch.uint8, torch.bfloat16, torch.float32)
_NCCL_WITH_BFLOAT16 = 21000

_Call = Callable[[list[Tensor]], Sequence[Tensor]]
# A name; whether the docs say that it goes through the host; the call; and this rank's result
# for one tensor, given that tensor of every rank, stacked and widened.
_Case = tuple[str, bool, _Call, Callable[[Tensor], Tensor]]


def _large(context: Context) -> int:
    """So many elements are not packed with others."""
    return 2**13 + 1 if context.small else 2**22 + 1


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _samples(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """One for each rank. Sums and products of small whole numbers do not depend on their order."""
    low, high = -1 if dtype.is_signed else 0, 2 if dtype == torch.bool or hvd.size() > 6 else 3
    values = torch.randint(low, high, (hvd.size(), *shape))
    return (values + 1j * values.flip(1) if dtype.is_complex else values).to(dtype)


def _splits(rows: int, sender: int) -> list[int]:
    return [rows // hvd.size() // (1 + (sender + to) % 3) for to in range(hvd.size())]


def _received(every: Tensor) -> Tensor:
    splits = [_splits(every.shape[1], sender) for sender in range(hvd.size())]
    rank = hvd.rank()
    return torch.cat([t[sum(s[:rank]) : sum(s[: rank + 1])] for t, s in zip(every, splits)])


def _mine(total: Tensor) -> Tensor:
    return total.tensor_split(hvd.size())[hvd.rank()]


def _on_last(whole: Tensor) -> Tensor:
    return whole if hvd.rank() == hvd.size() - 1 else whole[:0]


def _reductions(dtype: torch.dtype) -> Iterator[_Case]:
    def allreduce(op: int, **scales: Any) -> _Call:
        return lambda tensors: hvd.grouped_allreduce(tensors, op=op, **scales)

    def in_place(tensors: list[Tensor]) -> list[Tensor]:
        return [hvd.allreduce_(tensor.clone(), op=hvd.Sum) for tensor in tensors]

    def scatter(op: int, **scales: Any) -> _Call:
        return lambda tensors: hvd.grouped_reducescatter(tensors, op=op, **scales)

    def reduce(op: int, **scales: Any) -> _Call:
        def call(tensors: list[Tensor]) -> list[Tensor]:
            handles = [hvd.reduce_async(t, hvd.size() - 1, op=op, **scales) for t in tensors]
            return [hvd.synchronize(handle) for handle in handles]

        return call

    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    host = dtype == torch.int16
    host |= dtype == torch.bfloat16 and 0 < hvd.nccl_built() < _NCCL_WITH_BFLOAT16
    yield "Sum", host, allreduce(hvd.Sum), lambda every: every.sum(0)
    yield "Sum in place", host, in_place, lambda every: every.sum(0)
    yield "reducescatter", host, scatter(hvd.Sum), lambda every: _mine(every.sum(0))
    yield "reduce", host, reduce(hvd.Sum), lambda every: _on_last(every.sum(0))
    yield "Product", host or dtype.is_complex, allreduce(hvd.Product), lambda every: every.prod(0)
    if not dtype.is_complex:
        yield "Min", host, allreduce(hvd.Min), lambda every: every.amin(0)
        yield "Max", host, allreduce(hvd.Max), lambda every: every.amax(0)
    if dtype != torch.bool:
        host |= is_integer
        scales = {"prescale_factor": 2.0, "postscale_factor": 0.5}
        yield "Average", host, allreduce(hvd.Average), lambda every: every.sum(0) / len(every)
        yield "scaled Sum", host, allreduce(hvd.Sum, **scales), lambda every: every.sum(0)
        yield "scaled reducescatter", host, scatter(hvd.Sum, **scales), lambda e: _mine(e.sum(0))
        yield "scaled reduce", host, reduce(hvd.Sum, **scales), lambda e: _on_last(e.sum(0))


def _moves() -> Iterator[_Case]:
    rank, last = hvd.rank(), hvd.size() - 1
    yield "broadcast", False, lambda ts: [hvd.broadcast(t, last) for t in ts], lambda e: e[last]
    yield "allgather", False, hvd.grouped_allgather, lambda every: every.flatten(0, 1)
    yield (
        "uneven allgather",
        False,
        lambda tensors: hvd.grouped_allgather([tensor[rank:] for tensor in tensors]),
        lambda every: torch.cat([tensor[sender:] for sender, tensor in enumerate(every)]),
    )
    yield (
        "alltoall",
        False,
        lambda tensors: [hvd.alltoall(t, _splits(len(t), rank))[0] for t in tensors],
        _received,
    )
    yield (
        "gather",
        False,
        lambda tensors: [hvd.gather(tensor[rank:], last) for tensor in tensors],
        lambda every: _on_last(torch.cat([tensor[r:] for r, tensor in enumerate(every)])),
    )

    def scatter(tensor: Tensor) -> Tensor:
        rows = len(tensor) // hvd.size()
        return hvd.scatter(tensor[: rows * hvd.size() if rank == last else rows], last)

    yield (
        "scatter",
        False,
        lambda tensors: [scatter(tensor) for tensor in tensors],
        lambda every: _mine(every[last][: every.shape[1] // hvd.size() * hvd.size()]),
    )


def _compare(context: Context, through_host: bool) -> None:
    count = 0
    with on_device(context) as device:
        torch.manual_seed(0)
        for dtype in _DTYPES:
            shapes = _SHAPES + [(_large(context),)] * (dtype in _LARGE_DTYPES)
            samples = [_samples(shape, dtype) for shape in shapes]
            inputs = [every[hvd.rank()].to(device) for every in samples]
            widened = [_widened(every) for every in samples]
            # An average may be rounded once for each rank, and the inputs are at most 2.
            is_inexact = dtype.is_floating_point or dtype.is_complex
            rounding = hvd.size() * torch.finfo(dtype).eps if is_inexact else 0
            for name, uses_host, call, expect in (*_reductions(dtype), *_moves()):
                if uses_host != through_host:
                    continue
                results = call(inputs)
                require(len(results) == len(inputs), f"{name} gave {len(results)} results")
                for got, every in zip(results, widened):
                    wanted = _widened(expect(every).to(dtype))
                    what = f"{name} of {dtype} {tuple(every.shape[1:])}"
                    require(got.device == inputs[0].device, f"{what} left the device")
                    require(got.dtype == dtype, f"{what} has the dtype {got.dtype}")
                    require(got.shape == wanted.shape, f"{what} has the shape {got.shape}")
                    error = rounding if name == "Average" else 0
                    is_right = torch.allclose(_widened(got.cpu()), wanted, 0, error)
                    require(is_right, f"{what} is wrong")
                    count += 1
    note(f"{count} results on {hvd.size()} ranks match the CPU's", results=count)


def every_dtype(context: Context) -> None:
    _compare(context, through_host=False)


def host_path(context: Context) -> None:
    _compare(context, through_host=True)


def uneven_allgather(context: Context) -> None:
    """Rank 0 has no rows, and the results grow, so each needs memory of a size that is new."""
    with on_device(context) as device:
        for rows in (1, 1000, _large(context) // 4):
            parts = [torch.arange(r * rows * 4.0).view(-1, 4) + r for r in range(hvd.size())]
            for repetition in range(12):
                got = hvd.allgather(parts[hvd.rank()].to(device), name=f"uneven.{rows}")
                is_right = torch.equal(got.cpu(), torch.cat(parts))
                require(is_right, f"repetition {repetition} with {rows} rows a rank is wrong")


def float16_average(context: Context) -> None:
    """Each sum is beyond float16, and each average is within it."""
    with on_device(context) as device:
        rows = [[65504, -65504, 65472, 65504 - 4096 * (r % 4), 1] for r in range(hvd.size())]
        every = torch.tensor(rows, dtype=torch.float16)
        for copies in (hvd.size(), _large(context) // 4):
            tensor = every[hvd.rank()].repeat(copies).to(device)
            wanted = every.double().mean(0).repeat(copies)
            results = {
                "allreduce": (hvd.allreduce(tensor), wanted),
                "grouped_allreduce": (hvd.grouped_allreduce([tensor, tensor])[1], wanted),
                "reducescatter": (hvd.reducescatter(tensor), _mine(wanted)),
            }
            for name, (got, exact) in results.items():
                is_close = torch.allclose(got.cpu().double(), exact, hvd.size() * 2**-10, 0)
                require(is_close, f"{name} gave {got[:5].tolist()} for {exact[:5].tolist()}")


def sets_and_join(context: Context) -> None:
    hvd.shutdown()
    hvd.init(process_sets="dynamic")
    with on_device(context) as device:
        ones = torch.ones(1000, device=device)
        sets = [hvd.add_process_set([rank, rank + 1]) for rank in range(hvd.size() - 1)]
        sets.append(hvd.global_process_set)
        handles = [
            (each.size(), hvd.allreduce_async(ones, name=str(i), op=hvd.Sum, process_set=each))
            for i in range(20)
            for each in sets[:: 1 if hvd.rank() % 2 else -1]
            if each.included()
        ]
        for size, handle in handles:
            require((hvd.synchronize(handle) == size).all(), f"a sum over {size} ranks is wrong")
        if hvd.rank() > 0:
            total, least = hvd.allreduce(ones, op=hvd.Sum), hvd.allreduce(ones.double(), op=hvd.Min)
            require((total == hvd.size() - 1).all(), "a rank that has joined changed a sum")
            require((least == 1).all(), "a rank that has joined changed a minimum")
        hvd.join(device.index if context.on_gpu else -1)
    hvd.shutdown()  # Later checks need a job without these sets.
