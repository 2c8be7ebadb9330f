"""One rank of scripts/gpu-check. The arguments are the mode, the task, and the task's own."""

from __future__ import annotations

import copy
import os
import runpy
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

import horovod.torch as hvd

MODE, TASK, *ARGUMENTS = sys.argv[1:]
ON_GPU = MODE != "cpu"
DTYPES = [
    *(torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]
SHAPES = [(0, 3), (1,), (7, 3), (1001, 5)]
# Too large to be packed with others. A few dtypes cover that path.
LARGE_SHAPE = (2**22 + 1 if ON_GPU else 2**14,)
LARGE_DTYPES = (torch.uint8, torch.bfloat16, torch.float32)


def say(text: str) -> None:
    if hvd.rank() == 0:
        print(text, flush=True)


def wait_for_device() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def sample(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Small whole numbers, so that sums and products do not depend on their order."""
    low = -1 if dtype.is_signed else 0
    values = torch.randint(low, 2 if dtype == torch.bool or hvd.size() > 16 else 3, shape)
    return (values + 1j * values.flip(0) if dtype.is_complex else values).to(dtype)


def calls(dtype: torch.dtype) -> Iterator[tuple[str, Callable[[list[Tensor]], Any]]]:
    ops = {"Sum": hvd.Sum, "Product": hvd.Product}
    if not dtype.is_complex:
        ops.update(Min=hvd.Min, Max=hvd.Max)
    elif hvd.size() > 4:
        del ops["Product"]  # It would not be exact.
    if dtype != torch.bool:
        ops.update(Average=hvd.Average)
        scales: dict[str, Any] = {"prescale_factor": 0.5, "postscale_factor": 4.0}
        yield "scaled allreduce", partial(hvd.grouped_allreduce, op=hvd.Sum, **scales)
        yield "scaled reducescatter", partial(hvd.grouped_reducescatter, op=hvd.Average, **scales)
    for name, op in ops.items():
        yield f"allreduce {name}", partial(hvd.grouped_allreduce, op=op)
    yield "allreduce_", lambda tensors: [hvd.allreduce_(t.clone(), op=hvd.Sum) for t in tensors]
    yield "reducescatter", partial(hvd.grouped_reducescatter, op=hvd.Sum)
    yield "broadcast", lambda tensors: [hvd.broadcast(t, hvd.size() - 1) for t in tensors]
    yield "allgather", hvd.grouped_allgather
    yield "uneven allgather", lambda ts: hvd.grouped_allgather([t[hvd.rank() :] for t in ts])
    yield "alltoall", lambda tensors: [hvd.alltoall(t, uneven_splits(len(t)))[0] for t in tensors]


def uneven_splits(rows: int) -> list[int]:
    return [rows // hvd.size() // (1 + (hvd.rank() + to) % 3) for to in range(hvd.size())]


def compare_with_cpu(device: torch.device) -> None:
    count = 0
    for dtype in DTYPES:
        tensors = [sample(shape, dtype) for shape in SHAPES]
        if dtype in LARGE_DTYPES:
            tensors.append(sample(LARGE_SHAPE, dtype))
        for name, call in calls(dtype):
            for got, wanted in zip(call([t.to(device) for t in tensors]), call(tensors)):
                assert got.device == device, f"{name} of {dtype} left the device"
                assert got.shape == wanted.shape, f"{name} of {dtype} has the shape {got.shape}"
                epsilon = 0.0
                if dtype.is_floating_point or dtype.is_complex:
                    epsilon = torch.finfo(dtype).eps
                close = torch.allclose(got.cpu().cdouble(), wanted.cdouble(), epsilon, 0)
                assert close, f"{name} of {dtype} {tuple(got.shape)} differs from the CPU's"
                count += 1
    say(f"{count} results of {len(DTYPES)} dtypes match the CPU's")


def sets_and_join(device: torch.device) -> None:
    ones = torch.ones(1000, device=device)
    sets = [hvd.add_process_set([r, r + 1]) for r in range(hvd.size() - 1) if hvd.size() > 2]
    sets.append(hvd.global_process_set)
    handles = [
        (each.size(), hvd.allreduce_async(ones, name=str(i), op=hvd.Sum, process_set=each))
        for i in range(20)
        for each in sets[:: 1 if hvd.rank() % 2 else -1]
        if each.included()
    ]
    assert all(bool((hvd.synchronize(handle) == size).all()) for size, handle in handles)
    if hvd.rank() > 0:
        assert int(hvd.allreduce(ones, op=hvd.Sum)[0]) == hvd.size() - 1
        assert int(hvd.allreduce(ones.double(), op=hvd.Min)[-1]) == 1
    hvd.join(device.index if ON_GPU else -1)
    say("process sets and join work")


def streams(device: torch.device) -> None:
    """A slow producer, a consumer on another stream, and an allocator eager to reuse memory."""
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    # The first pass loads kernels and fills the allocator's cache, which waits for the device.
    for _ in range(3):
        wait_for_device()
        with torch.cuda.stream(producer):
            torch.cuda._sleep(2_000_000_000)  # type: ignore[no-untyped-call]
            handle = hvd.allreduce_async(torch.full((2**20,), 3.0, device=device))
        with torch.cuda.stream(consumer):
            result = hvd.synchronize(handle).clone()
        ran_ahead = not producer.query()
        with torch.cuda.stream(producer):
            litter = [torch.full((2**20,), -1.0, device=device) for _ in range(2)]
        wait_for_device()
        assert torch.allclose(result, torch.full_like(result, 3)), "streams were not ordered"
        del litter
    assert ran_ahead, "the host waited for the device"
    say("streams are ordered, and the host does not wait")


def step(model: nn.Module, optimizer: Any, batch: Tensor) -> None:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def network(width: int, depth: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))


def distributed_sgd(model: nn.Module) -> Any:
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return hvd.DistributedOptimizer(optimizer, model.named_parameters())


def training(device: torch.device) -> None:
    model = network(512, 4).double().to(device)
    alone = copy.deepcopy(model)
    optimizer, plain = distributed_sgd(model), torch.optim.SGD(alone.parameters(), 0.1)
    for batch in torch.randn(10, hvd.size(), 8, 512).double().to(device):
        step(model, optimizer, batch[hvd.rank()])
        step(alone, plain, batch)
    assert all(map(torch.allclose, model.parameters(), alone.parameters())), "training diverged"
    say("training matches one process on the whole batch")


def operations(device: torch.device) -> None:
    torch.manual_seed(hvd.rank())
    compare_with_cpu(device)
    sets_and_join(device)
    if ON_GPU:
        streams(device)
    hvd.shutdown()
    hvd.init()
    training(device)


def example(device: torch.device, path: str) -> None:
    sys.argv = [path] if ON_GPU else [path, "--no-cuda"]
    runpy.run_path(path, run_name="__main__")


def killed_rank(device: torch.device) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    rank, tensor = hvd.rank(), torch.ones(2**22, device=device)
    started = time.monotonic()
    try:
        for index in range(1000):
            if index <= 20:
                started = time.monotonic()
            if rank == 1 and index == 20 and ON_GPU:
                # Its kernel is queued but never runs, so the others' kernels wait for it.
                torch.cuda._sleep(20_000_000_000)  # type: ignore[no-untyped-call]
            hvd.allreduce_(tensor)
            if rank == 1 and index == 20:
                os.kill(os.getpid(), signal.SIGKILL)
            wait_for_device()
    except hvd.HorovodInternalError as error:
        seconds = time.monotonic() - started
        assert "rank 1" in str(error), error
        hvd.shutdown()
        assert int(torch.ones(5, device=device).sum()) == 5
        print(f"rank {rank} recovered; after {seconds:.2f} s it got: {error}", flush=True)


def compare_times(what: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> None:
    """The two take turns and never overlap, which two users of NCCL on one GPU must not."""
    times: tuple[list[float], list[float]] = [], []
    repeats = 20 if ON_GPU else 2
    for _ in range(6):
        for action, samples in zip((ours, theirs), times):
            hvd.barrier()
            started = time.perf_counter()
            for _ in range(repeats):
                action()
            wait_for_device()
            samples.append((time.perf_counter() - started) / repeats * 1000)
    mine, other = (statistics.median(samples[1:]) for samples in times)
    verdict = "SLOWER" if mine > other else "no slower"
    say(f"{what:<22} hvdrun {mine:9.3f} ms   torch.distributed {other:9.3f} ms   {verdict}")


def speed(device: torch.device, store: str) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    backend = "nccl" if ON_GPU else "gloo"
    dist.init_process_group(backend, f"file://{store}", rank=hvd.rank(), world_size=hvd.size())
    for kilobytes in (4, 1024, 65536) if ON_GPU else (4,):
        tensor = torch.zeros(kilobytes * 256, device=device)
        ours = partial(hvd.allreduce_, tensor, name="timed", op=hvd.Sum)
        compare_times(f"allreduce {kilobytes} KiB", ours, partial(dist.all_reduce, tensor))
    width = 2048 if ON_GPU else 64
    model, batch = network(width, 12).to(device), torch.randn(width, width, device=device)
    twin = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    compare_times(
        "training step, DDP",
        partial(step, model, distributed_sgd(model), batch),
        partial(step, twin, torch.optim.SGD(twin.parameters(), 0.1), batch),
    )
    dist.destroy_process_group()


def main() -> None:
    hvd.init(process_sets="dynamic")
    if MODE == "one-gpu":
        # NCCL refuses two ranks on one GPU unless it takes them to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"gpu-check-{hvd.rank()}"
        os.environ.update(NCCL_NET="Socket", NCCL_IB_DISABLE="1", NCCL_SOCKET_IFNAME="lo")
    device = torch.device("cpu")
    if ON_GPU:
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
    globals()[TASK](device, *ARGUMENTS)


if __name__ == "__main__":
    main()
