"""Trains a classifier of handwritten digits on Spark's executors.

    spark-submit --master 'local[2]' train.py
    spark-submit --master yarn --num-executors 4 train.py --num-proc 4

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, 1998; CC BY 4.0).
"""

from __future__ import annotations

import argparse

import torch
from pyspark.sql import SparkSession
from sklearn.datasets import load_digits
from torch import Tensor, nn

import horovod.spark
import horovod.torch as hvd
from horovod.spark.task import get_available_devices


def train(images: Tensor, labels: Tensor, steps: int) -> nn.Module | None:
    """Runs in every worker. Rank 0 returns the model."""
    hvd.init()
    gpus = get_available_devices()
    device = torch.device(f"cuda:{gpus[0]}" if gpus and torch.cuda.is_available() else "cpu")
    images, labels = (part[hvd.rank() :: hvd.size()].to(device) for part in (images, labels))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    adam = torch.optim.Adam(model.parameters(), lr=0.01)
    optimizer = hvd.DistributedOptimizer(adam, named_parameters=model.named_parameters())
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        if step % 25 == 0 and hvd.rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    return model.cpu() if hvd.rank() == 0 else None


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a digit classifier on Spark.")
    parser.add_argument("--num-proc", type=int, default=2)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()

    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 8 - 1, torch.tensor(digits)
    held_out = torch.arange(len(labels)) % 5 == 0

    SparkSession.builder.appName("digits").getOrCreate()
    arguments = images[~held_out], labels[~held_out], options.steps
    model = horovod.spark.run(train, arguments, num_proc=options.num_proc)[0]

    assert model is not None
    correct = model(images[held_out]).argmax(1) == labels[held_out]
    print(f"held-out accuracy: {correct.float().mean():.2%}")


if __name__ == "__main__":
    main()
