"""Trains the network of train.py while workers die and hosts come and go.

    echo localhost:2 > hosts.txt
    hvdrun -np 2 --min-np 1 --host-discovery-script 'cat hosts.txt' python train_elastic.py

While it runs, write another number of slots into hosts.txt, or kill one of the workers.
"""

from __future__ import annotations

import argparse
import math
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from train import accuracy, load_data, make_model

import horovod.torch as hvd


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a digit classifier in an elastic job.")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=120, help="over all ranks together")
    parser.add_argument("--lr", type=float, default=0.01, help="the first epoch's learning rate")
    parser.add_argument("--steps-per-commit", type=int, default=4)
    parser.add_argument("--no-cuda", action="store_true", help="use the CPU even if there are GPUs")
    return parser.parse_args()


@hvd.elastic.run
def train(
    state: hvd.elastic.TorchState,
    options: argparse.Namespace,
    data: tuple[TensorDataset, TensorDataset],
    device: torch.device,
) -> float:
    """Starts again after each reset, so whatever depends on rank or size belongs here."""
    training, held_out = data
    print(f"process {os.getpid()} is rank {hvd.rank()} of {hvd.size()} from step {state.step}")
    batch_size = math.ceil(options.batch_size / hvd.size())
    loader = DataLoader(training, batch_size, sampler=state.sampler)
    state.model.train()
    while state.epoch < options.epochs:
        for index, (images, labels) in enumerate(loader):
            state.optimizer.zero_grad()
            loss = nn.functional.cross_entropy(state.model(images.to(device)), labels.to(device))
            loss.backward()  # type: ignore[no-untyped-call]
            state.optimizer.step()
            state.sampler.record_batch(index, batch_size)
            state.step += 1
            if state.step % options.steps_per_commit == 0:
                state.commit()
        state.scheduler.step()
        state.epoch += 1
        state.sampler.set_epoch(state.epoch)
        state.commit()
    return accuracy(state.model, held_out, device)


def main() -> None:
    options = parse_arguments()
    # The other ranks wait for a newcomer from its init() until it calls train().
    data = load_data()
    torch.manual_seed(0)
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=options.lr)

    hvd.init()
    device = torch.device("cpu")
    if torch.cuda.is_available() and not options.no_cuda:
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
        torch.cuda.set_device(device)
    optimizer = hvd.DistributedOptimizer(optimizer, model.to(device).named_parameters())
    state = hvd.elastic.TorchState(
        model,
        optimizer,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs),
        sampler=hvd.elastic.ElasticSampler(data[0]),
        epoch=0,
        step=0,
    )
    score = train(state, options, data, device)
    if hvd.rank() == 0:
        print(f"held-out accuracy: {score:.2%} ({len(data[1])} images, {hvd.size()} ranks)")


if __name__ == "__main__":
    main()
