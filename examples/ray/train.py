"""Trains a classifier of handwritten digits in Ray's actors, a round at a time.

    python train.py
    RAY_ADDRESS=auto python train.py --num-workers 8 --use-gpu

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998; CC BY 4.0).
"""

from __future__ import annotations

import argparse

import ray
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import horovod.torch as hvd
from horovod.ray import RayExecutor


class Trainer:
    """Every worker has one, which keeps its model between the driver's calls."""

    def __init__(self, images: Tensor, labels: Tensor, use_gpu: bool) -> None:
        hvd.init()
        self.device = torch.device(f"cuda:{hvd.local_rank()}" if use_gpu else "cpu")
        self.images = images[hvd.rank() :: hvd.size()].to(self.device)
        self.labels = labels[hvd.rank() :: hvd.size()].to(self.device)
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(self.device)
        hvd.broadcast_parameters(self.model.state_dict(), root_rank=0)
        adam = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.optimizer = hvd.DistributedOptimizer(adam, self.model.named_parameters())

    def train(self, steps: int) -> float:
        """Returns the last step's loss, averaged over the workers."""
        for _ in range(steps):
            self.optimizer.zero_grad()
            loss = nn.functional.cross_entropy(self.model(self.images), self.labels)
            loss.backward()  # type: ignore[no-untyped-call]
            self.optimizer.step()
        return float(hvd.allreduce(loss.detach(), name="loss"))

    @torch.no_grad()
    def predict(self, images: Tensor) -> Tensor:
        scores: Tensor = self.model(images.to(self.device))
        return scores.argmax(1).cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a digit classifier on Ray.")
    parser.add_argument("--num-workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=4, help="of 25 steps each")
    parser.add_argument("--use-gpu", action="store_true")
    options = parser.parse_args()

    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 8 - 1, torch.tensor(digits)
    held_out = torch.arange(len(labels)) % 5 == 0

    ray.init()
    settings = RayExecutor.create_settings()
    executor = RayExecutor(settings, num_workers=options.num_workers, use_gpu=options.use_gpu)
    executor.start(Trainer, [images[~held_out], labels[~held_out], options.use_gpu])
    for number in range(1, options.rounds + 1):
        losses = executor.execute(lambda trainer: trainer.train(25))
        print(f"round {number}: loss {losses[0]:.3f}")
    guesses = executor.execute_single(lambda trainer: trainer.predict(images[held_out]))
    executor.shutdown()
    print(f"held-out accuracy: {(guesses == labels[held_out]).float().mean():.2%}")


if __name__ == "__main__":
    main()
