"""Trains the digits of train.py with plain DistributedDataParallel. It imports nothing of ours.

    hvdrun --nproc-per-node 2 train_ddp.py
    hvdrun -np 8 -H host1:4,host2:4 --restarts 3 python train_ddp.py --checkpoint /shared/digits.pt

The same script runs under torchrun. With --checkpoint it goes on from its last finished epoch.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a digit classifier with DDP.")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=120, help="over all ranks together")
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--checkpoint", type=Path, help="a file that all hosts share")
    return parser.parse_args()


def load_data() -> tuple[TensorDataset, TensorDataset]:
    """Returns the training set, and the fifth of the images that is held out from it."""
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 8 - 1, torch.tensor(digits)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    held_out, training = order[: len(order) // 5], order[len(order) // 5 :]
    return (
        TensorDataset(images[training], labels[training]),
        TensorDataset(images[held_out], labels[held_out]),
    )


def save(state: dict[str, object], path: Path) -> None:
    """A kill in the middle of the write leaves the previous checkpoint whole."""
    partial = path.with_name(path.name + ".partial")
    torch.save(state, partial)
    partial.replace(path)


def main() -> None:
    options = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    training, held_out = load_data()
    sampler: DistributedSampler[tuple[Tensor, ...]] = DistributedSampler(training)
    loader = DataLoader(training, max(1, options.batch_size // size), sampler=sampler)

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).to(device)
    model = DistributedDataParallel(network)
    optimizer = torch.optim.Adam(model.parameters(), lr=options.lr)
    done = 0
    if options.checkpoint and options.checkpoint.exists():
        saved = torch.load(options.checkpoint, map_location=device)
        network.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epochs"]
    print(f"process {os.getpid()} is rank {rank} of {size} from epoch {done}")

    for epoch in range(done + 1, options.epochs + 1):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        if rank == 0:
            if options.checkpoint:
                state = {"model": network.state_dict(), "optimizer": optimizer.state_dict()}
                save({**state, "epochs": epoch}, options.checkpoint)
            print(f"epoch {epoch}: loss {loss.item():.4f}")

    if rank == 0:
        images, labels = (part.to(device) for part in held_out.tensors)
        score = (network(images).argmax(1) == labels).float().mean()
        print(f"held-out accuracy: {score:.2%} ({len(labels)} images, {size} ranks)")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
