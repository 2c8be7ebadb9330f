"""Runs one training loop both ways: spread over the ranks, and alone on the combined batch."""

import pytest
import torch
from torch import nn
from torch_versions import assert_close

import horovod.torch as hvd

LOOP_MARKS = [
    pytest.mark.ranks("2", "2+1"),
    pytest.mark.usefixtures("small_models_pass_for_large"),
    # torch.compile provokes the second at any graph break, and hides it only where it is no error.
    pytest.mark.filterwarnings("error::UserWarning", "ignore:The .grad attribute"),
]


def everyone(tensor):
    """All ranks' values of a tensor, stacked."""
    return hvd.allgather(tensor.detach().unsqueeze(0))


def assert_identical_on_all_ranks(tensors):
    flat = torch.cat([torch.from_numpy(t.detach().numpy().ravel().view("uint8")) for t in tensors])
    assert (everyone(flat) == flat).all(), "the replicas have drifted apart"


def batch(step, shard, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1000 * step + shard)
    return torch.randn(2, 4, 6, generator=generator, dtype=dtype).unbind()


def mlp(dtype=torch.float64):
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)).to(dtype)


def sgd(params, **options):
    """With momentum and decay, so that a gradient of zeros is not the same as none."""
    return torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.01, **options)


def error(model, step, shard, dtype=torch.float64):
    inputs, targets = batch(step, shard, dtype)
    return nn.functional.mse_loss(model(inputs), targets)


class Alone:
    """Plain PyTorch, with every rank's shard."""

    def __init__(self):
        self.shards = list(range(hvd.size()))

    def wrap(self, optimizer, model=None, **options):
        return optimizer

    def mean(self, loss_of_shard):
        return sum(loss_of_shard(shard) for shard in self.shards) / len(self.shards)

    def loss(self, model, step, dtype=torch.float64):
        return self.mean(lambda shard: error(model, step, shard, dtype))

    def train(self, model, optimizer, steps, dtype=torch.float64):
        for step in steps:
            optimizer.zero_grad()
            self.loss(model, step, dtype).backward()
            optimizer.step()


class Together(Alone):
    """A DistributedOptimizer, with this rank's shard."""

    def __init__(self):
        self.shards = [hvd.rank()]

    def wrap(self, optimizer, model=None, **options):
        names = None if model is None else model.named_parameters()
        return hvd.DistributedOptimizer(optimizer, names, **options)


def compare(loop, tolerance=1e-10):
    """`loop(run)` trains with `run`, an Alone or a Together, and returns the tensors to compare."""
    outcomes = []
    for run in (Together(), Alone()):
        torch.manual_seed(0)
        outcomes.append([tensor.detach().contiguous() for tensor in loop(run)])
    assert_identical_on_all_ranks(outcomes[0])
    assert_close(*outcomes, rtol=tolerance, atol=tolerance)
