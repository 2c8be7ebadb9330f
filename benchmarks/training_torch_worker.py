"""One rank of training_torch.py. Arguments: the contender, and the job's path.

A contender is alone, ideal or hvdrun, or ddp, fsdp or pipeline with a back end, as in ddp-gloo.
Under ddp-none, each rank runs DDP in a world of its own, which shows DDP's own work for each
gradient.
"""

from __future__ import annotations

import copy
import os
import sys
import time
import zlib
from typing import Any, Callable

import torch
import torch.distributed as dist
from resident_job import serve
from torch import Tensor, nn

import horovod.torch as hvd

RANK, SIZE = int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])


def small_tensors() -> nn.Module:
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)) for _ in range(100)))


def large_tensors() -> nn.Module:
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4)))


def transformer() -> nn.Module:
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True) for _ in range(6))
    )


def convolutional() -> nn.Module:
    widths, layers = [3, 64, 64, 128, 128, 256, 256, 512, 512], nn.Sequential()
    for index, (before, after) in enumerate(zip(widths, widths[1:])):
        stride = 2 if index and before != after else 1
        layers.append(nn.Conv2d(before, after, 3, stride, padding=1, bias=False))
        layers.append(nn.BatchNorm2d(after)).append(nn.ReLU())
    return layers.append(nn.AdaptiveAvgPool2d(1)).append(nn.Flatten()).append(nn.Linear(512, 10))


# With the shape of a rank's batch.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "small": (small_tensors, (32, 64)),
    "large": (large_tensors, (64, 2048)),
    "transformer": (transformer, (4, 64, 256)),
    "convolutional": (convolutional, (8, 3, 32, 32)),
}


def backward(model: nn.Module, inputs: Tensor, targets: Tensor) -> None:
    loss: Any = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()


class Trainer:
    def __init__(self, library: str) -> None:
        self._library = library

    def load(self, name: str) -> None:
        make, shape = MODELS[name]
        torch.manual_seed(0)
        self._plain = self._model = make()
        with torch.no_grad():
            outputs = self._plain(torch.randn(shape))
        self._batches = [(torch.randn(shape), torch.randn_like(outputs)) for _ in range(SIZE)]
        self._divide()
        self._optimizer = torch.optim.SGD(self._plain.parameters(), 1e-3)
        if self._library == "hvdrun":
            named = self._plain.named_parameters()
            self._optimizer = hvd.DistributedOptimizer(self._optimizer, named)
        elif self._library == "ddp":
            # Its quickest settings. Horovod does not broadcast buffers at each step either.
            self._model = nn.parallel.DistributedDataParallel(
                self._plain, forward_sync_buffers=False, gradient_as_bucket_view=True
            )
        self.train(1)  # Both libraries learn their buckets in the first two steps.

    def train(self, steps: int) -> float:
        """The seconds for one step. An untimed one lines the ranks up and warms the caches."""
        self._step()
        begin = time.perf_counter()
        for _ in range(steps):
            self._step()
        return (time.perf_counter() - begin) / steps

    def _divide(self) -> None:
        """Leaves only this rank's part of the model, where it does not have the whole."""

    def _step(self) -> None:
        self._optimizer.zero_grad()
        backward(self._model, *self._batches[RANK])
        self._optimizer.step()

    def check(self) -> int:
        """Compares a step's gradients with one process's, and returns the weights' checksum."""
        reference = copy.deepcopy(self._plain)
        reference.zero_grad()
        for batch in self._batches:
            backward(reference, *batch)
        self._step()
        checksum = 0
        for ours, theirs in zip(self._plain.parameters(), reference.parameters()):
            assert ours.grad is not None and theirs.grad is not None
            if (ours.grad * SIZE - theirs.grad).abs().max() > 1e-4 * theirs.grad.abs().max():
                sys.exit(f"{self._library} gave a wrong gradient")
            checksum = zlib.crc32(ours.detach().numpy().tobytes(), checksum)
        return checksum


class ShardedTrainer(Trainer):
    """FSDP2, with the model's layers in at most six units."""

    def _divide(self) -> None:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (SIZE,))
        layers = [*self._plain.children()]
        step = -(-len(layers) // 6)
        units = [nn.Sequential(*layers[at : at + step]) for at in range(0, len(layers), step)]
        self._plain = self._model = nn.Sequential(*units)
        for module in (*units, self._model):
            fully_shard(module, mesh=mesh)

    def check(self) -> int:
        """The checksum of this rank's weights."""
        parts = (getattr(each, "to_local", each.detach)() for each in self._plain.parameters())
        return zlib.crc32(b"".join(part.detach().numpy().tobytes() for part in parts))


class PipelineTrainer(ShardedTrainer):
    """Two stages of half the layers each, with a batch in four parts."""

    def _divide(self) -> None:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        layers = [*self._plain.children()]
        middle = len(layers) // 2
        self._plain = nn.Sequential(*(layers[middle:] if RANK else layers[:middle]))
        stage = PipelineStage(self._plain, RANK, SIZE, torch.device("cpu"))
        self._schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)

    def _step(self) -> None:
        self._optimizer.zero_grad()
        inputs, targets = self._batches[0]
        if RANK == 0:
            self._schedule.step(inputs)
        else:
            self._schedule.step(target=targets)
        self._optimizer.step()


def main() -> None:
    contender, path = sys.argv[1:]
    library, _, backend = contender.partition("-")
    torch.set_num_threads(1)
    if library == "hvdrun":
        hvd.init()
    elif backend == "none":
        dist.init_process_group("hvd", f"file://{path}.store{RANK}", rank=0, world_size=1)
    elif backend:
        if os.environ["HOROVOD_CROSS_SIZE"] == "1":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(backend, f"file://{path}.store", rank=RANK, world_size=SIZE)
    trainer = {"fsdp": ShardedTrainer, "pipeline": PipelineTrainer}.get(library, Trainer)
    serve(trainer(library), path)
    if backend:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
