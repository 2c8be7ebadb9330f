"""DistributedOptimizer across a reset, where survivors have a past that newcomers lack."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch_reference import Together, compare, mlp, sgd

import horovod.torch as hvd

pytestmark = [pytest.mark.ranks("2"), pytest.mark.usefixtures("small_models_pass_for_large")]


@pytest.fixture
def compare_as_elastic(monkeypatch):
    """Runs on a new thread, whose optimizers know nothing of those of earlier tests."""
    monkeypatch.setenv("HOROVOD_ELASTIC", "1")
    with ThreadPoolExecutor(1) as thread:
        yield lambda loop: thread.submit(compare, loop).result(120)


def reset():
    hvd.shutdown()
    hvd.init()


@pytest.mark.parametrize("past", ["garbage", "same_parameters", "other_parameters"])
def test_optimizers_that_only_a_survivor_has_made(compare_as_elastic, past):
    def loop(run):
        model, spare = nn.Sequential(mlp(), mlp()), mlp()  # All three have the same names.
        if run.shards == [0]:
            part = model[0] if past == "same_parameters" else spare
            stale = [run.wrap(sgd(part.parameters()), part) for _ in range(2)]
            if past == "garbage":
                stale.append(stale)
                del stale
        reset()
        optimizers = [run.wrap(sgd(part.parameters()), part) for part in model]
        for step in range(6):
            if step == 3:
                optimizers[1] = run.wrap(sgd(model[1].parameters()), model[1])
            model.zero_grad()
            run.loss(model, step).backward()
            for optimizer in optimizers:
                optimizer.step()
        return model.parameters()

    compare_as_elastic(loop)


def test_a_reset_in_the_middle_of_an_accumulation(compare_as_elastic):
    def loop(run):
        model, norms = mlp(), []
        optimizer = run.wrap(sgd(model.parameters()), model, backward_passes_per_step=2)
        for step in range(3):
            if isinstance(run, Together):
                if step == 1 and hvd.rank() == 0:
                    run.loss(model, 99).backward()
                    for param in model.parameters():
                        param.grad.data.zero_()  # Nothing but the reset shows that this is over.
                reset()
            for part in range(2):
                run.loss(model, 2 * step + part).backward()
            norms.append(torch.stack([param.grad.norm() for param in model.parameters()]))
            optimizer.step()
            optimizer.zero_grad()
        return [*model.parameters(), *norms]

    compare_as_elastic(loop)
