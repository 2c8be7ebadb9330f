"""Scripts that hold, change or supply the gradients themselves, against one process."""

import time

import pytest
import torch
from torch import nn
from torch_reference import (
    LOOP_MARKS,
    compare,
    mlp,
    sgd,
)
from torch_versions import since

import horovod.torch as hvd

pytestmark = LOOP_MARKS


def test_gradients_that_share_memory_with_other_tensors():
    def loop(run):
        model, offsets = mlp(), [nn.Parameter(torch.zeros(24).double()) for _ in range(3)]
        optimizers = [
            run.wrap(sgd(params), op=hvd.Sum, groups=9)
            for params in ([*model.parameters(), *offsets[:2]], offsets[2:])
        ]

        def forward(x):
            hidden = model(x)
            hidden.register_hook(lambda _: time.sleep(0.01))  # Time for a reduction to spoil it.
            return sum((offset.view(4, 6) for offset in offsets), hidden)

        for step in range(3):
            (run.loss(forward, step) * len(run.shards)).backward()
            for optimizer in optimizers:
                optimizer.step()
            for optimizer in optimizers:
                optimizer.zero_grad()
        return [*model.parameters(), *offsets]

    compare(loop)


def test_gradients_stay_in_the_scripts_own_flat_buffer():
    def loop(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model)
        sizes = [param.numel() for param in model.parameters()]
        flat = torch.zeros(sum(sizes), dtype=torch.float64)
        for param, part in zip(model.parameters(), flat.split(sizes)):
            param.grad = part.view_as(param)
        for step in range(3):
            flat.zero_()
            run.loss(model, step).backward()
            optimizer.step()
        return [flat, *model.parameters()]

    compare(loop)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_gradients_assigned_by_hand(op):
    def loop(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model, op=op)
        for step in range(4):
            loss = run.loss(model, step) * (len(run.shards) if op == hvd.Sum else 1)
            for param, grad in zip(
                model.parameters(), torch.autograd.grad(loss, model.parameters())
            ):
                param.grad = param.grad.copy_(grad) if step % 2 else grad.contiguous()
            optimizer.step()
        return model.parameters()

    compare(loop)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_gradients_that_one_rank_changes_after_backward(op):
    def loop(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model, op=op)
        for step in range(4):
            optimizer.zero_grad()
            (run.loss(model, step) * (len(run.shards) if op == hvd.Sum else 1)).backward()
            if 1 in run.shards:
                model[0].bias.grad += 1 / len(run.shards)
            optimizer.step()
        return model.parameters()

    compare(loop)


@since(2, 1, "hooks after accumulation")
def test_the_scripts_own_hooks_find_the_gradients():
    def halve(param):
        param.grad /= 2

    def loop(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model)
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(halve)
        run.train(model, optimizer, range(3))
        return model.parameters()

    compare(loop)
