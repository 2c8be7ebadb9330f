"""Trains a small convolutional network to read handwritten digits, on any number of ranks.

    python train.py
    hvdrun -np 4 python train.py
    hvdrun -np 16 -H host1:4,host2:4 python train.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998; CC BY 4.0): 1797 images of 8 by 8 pixels.
"""

from __future__ import annotations

import argparse
import os

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm import tqdm

import horovod.torch as hvd


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a digit classifier with Horovod's API.")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=128, help="over all ranks together")
    parser.add_argument("--lr", type=float, default=0.02, help="the peak learning rate")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-cuda", action="store_true", help="use the CPU even if there are GPUs")
    return parser.parse_args()


def load_data() -> tuple[TensorDataset, TensorDataset]:
    """Returns the training set, and the fifth of the images that is held out from it."""
    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 8 - 1
    labels = torch.tensor(digits)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    held_out, training = order[: len(order) // 5], order[len(order) // 5 :]
    return (
        TensorDataset(images[training], labels[training]),
        TensorDataset(images[held_out], labels[held_out]),
    )


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.GroupNorm(4, 16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.GroupNorm(4, 32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


@torch.no_grad()
def accuracy(model: nn.Module, data: TensorDataset, device: torch.device) -> float:
    """Each rank scores its share of the images, and the counts are summed."""
    model.eval()
    images, labels = (part[hvd.rank() :: hvd.size()].to(device) for part in data.tensors)
    correct = (model(images).argmax(1) == labels).sum()
    return int(hvd.allreduce(correct, name="correct", op=hvd.Sum)) / len(data)


def main() -> None:
    options = parse_arguments()
    hvd.init()
    torch.manual_seed(options.seed)
    if "OMP_NUM_THREADS" not in os.environ:  # The ranks of a host share its cores.
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // hvd.local_size()))
    device = torch.device("cpu")
    if torch.cuda.is_available() and not options.no_cuda:
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)

    training, held_out = load_data()
    sampler: DistributedSampler[tuple[Tensor, ...]] = DistributedSampler(
        training, num_replicas=hvd.size(), rank=hvd.rank(), seed=options.seed
    )
    loader = DataLoader(training, max(1, options.batch_size // hvd.size()), sampler=sampler)

    model = make_model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=options.lr)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
    steps = options.epochs * len(loader)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, options.lr, total_steps=steps)

    with tqdm(total=steps, unit="step", disable=hvd.rank() != 0) as progress:
        for epoch in range(options.epochs):
            progress.set_description(f"epoch {epoch + 1}/{options.epochs}", refresh=False)
            model.train()
            sampler.set_epoch(epoch)
            total_loss = torch.zeros((), device=device)
            for images, labels in loader:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
                loss.backward()  # type: ignore[no-untyped-call]
                optimizer.step()
                scheduler.step()
                total_loss += loss.detach()
                progress.update()
            mean_loss = hvd.allreduce(total_loss / len(loader), name="loss")
            progress.set_postfix(loss=f"{mean_loss:.3f}", refresh=False)

    score = accuracy(model, held_out, device)
    if hvd.rank() == 0:
        print(f"held-out accuracy: {score:.2%} ({len(held_out)} images, {hvd.size()} ranks)")


if __name__ == "__main__":
    main()
