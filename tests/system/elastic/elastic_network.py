"""A network for elastic jobs to train with PyTorch, and the same training in one process."""

import random

import torch
from torch import nn

# A step accumulates PASSES batches. Any size up to 4 divides a batch.
SAMPLES, BATCH, PASSES = 120, 12, 2

_generator = torch.Generator().manual_seed(0)
INPUTS = torch.randn(SAMPLES, 6, generator=_generator, dtype=torch.double)
TARGETS = torch.randn(SAMPLES, 1, generator=_generator, dtype=torch.double)


def make_model(norm):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), norm(8), nn.Tanh(), nn.Linear(8, 1)).double()


def make_optimizer(model):
    # Far from convergence, a step that is lost or repeated shows in the weights for ever.
    return torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)


def make_scheduler(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)


def backward(model, ids):
    nn.functional.mse_loss(model(INPUTS[ids]), TARGETS[ids]).backward()


def weights_of(model):
    return torch.cat([value.double().flatten() for value in model.state_dict().values()]).tolist()


def undisturbed(steps):
    model = make_model(nn.BatchNorm1d)
    optimizer = make_optimizer(model)
    scheduler = make_scheduler(optimizer)
    for step in range(steps):
        epoch, start = divmod(step * PASSES * BATCH, SAMPLES)
        order = list(range(SAMPLES))
        random.Random(epoch).shuffle(order)
        optimizer.zero_grad()
        for first in range(start, start + PASSES * BATCH, BATCH):
            backward(model, order[first : first + BATCH])
        optimizer.step()
        scheduler.step()
    return weights_of(model)
