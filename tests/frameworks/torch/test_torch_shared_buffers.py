"""Large gradients live in shared memory, and no script can tell."""

import contextlib
import gc
import os
import resource
from pathlib import Path

import pytest
import torch
from torch import nn
from torch_reference import Together, compare, mlp, sgd
from torch_versions import since

import horovod.torch as hvd

pytestmark = [pytest.mark.ranks("2"), pytest.mark.usefixtures("small_models_pass_for_large")]


def is_shared(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        begin, end = (int(bound, 16) for bound in span.split("-"))
        if begin <= address < end:
            return permissions.endswith("s")
    return False


def trained(steps=2, **options):
    torch.manual_seed(0)
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), **options)
    Together().train(model, optimizer, range(steps))
    return model, optimizer


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("set_to_none", [True, False])
@since(2, 1, "hooks after accumulation")
def test_every_step_uses_the_same_shared_memory_which_ends_with_the_model(op, set_to_none):
    (model, optimizer), addresses = trained(0, op=op), set()
    for step in range(4):
        model.zero_grad(set_to_none=set_to_none)
        Together().loss(model, step).backward()
        optimizer.step()
        addresses.add(model[0].weight.grad.data_ptr())
    [address] = addresses
    assert is_shared(address) and not is_shared(model[0].bias.grad.data_ptr())
    del model, optimizer
    gc.collect()
    assert not is_shared(address)


@pytest.mark.parametrize(
    "keep",
    [lambda grad: grad, lambda grad: grad[1:].detach(), lambda grad: grad.numpy()],
    ids=["tensor", "view", "array"],
)
def test_a_gradient_that_the_script_keeps_outlives_later_steps_and_the_optimizer(keep):
    def loop(run):
        model, kept = mlp(), []
        optimizer = run.wrap(sgd(model.parameters()), model)
        for step in range(5):
            optimizer.zero_grad(set_to_none=True)
            run.loss(model, step).backward()
            optimizer.step()
            kept.append(keep(model[0].weight.grad))
        del model, optimizer
        gc.collect()
        return map(torch.as_tensor, kept)

    compare(loop)


def test_a_gradient_that_only_one_rank_keeps():
    def loop(run):
        model, kept = mlp(), []
        optimizer = run.wrap(sgd(model.parameters()), model)
        for step in range(5):
            run.train(model, optimizer, [step])
            kept = [model[0].weight.grad] if step % 2 in run.shards and not kept else []
        return model.parameters()

    compare(loop)


def test_a_model_that_changes_its_dtype_after_the_first_steps():
    def loop(run):
        model = mlp(torch.float32)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        run.train(model, optimizer, range(2), torch.float32)
        run.train(model.double(), optimizer, range(2, 4))
        return model.parameters()

    compare(loop, 1e-5)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_change_its_parents_gradients():
    model, _optimizer = trained()
    before = model[0].weight.grad.clone()
    if (child := os.fork()) == 0:
        model[0].weight.grad.numpy().fill(0)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert torch.equal(model[0].weight.grad, before)


@contextlib.contextmanager
def no_more_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_rank_that_gets_no_shared_memory_still_trains():
    def loop(run):
        model = nn.Sequential(mlp(), mlp())
        optimizer = run.wrap(sgd(model.parameters()), model)
        loss = run.loss(model, 0)
        with no_more_descriptors() if run.shards == [1] else contextlib.nullcontext():
            loss.backward()
        run.train(model, optimizer, range(3))
        assert run.shards != [1] or not is_shared(model[0][0].weight.grad.data_ptr())
        return model.parameters()

    trained(1)  # PyTorch imports modules at its first pass.
    compare(loop)


@since(2, 1, "hooks after accumulation")
@pytest.mark.parametrize(("megabytes", "shared"), [(8, False), (32, True)])
def test_only_large_models_move_by_default(monkeypatch, megabytes, shared):
    monkeypatch.undo()
    params = [nn.Parameter(torch.zeros(1 << 20)) for _ in range(megabytes // 4)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(params, 1.0))
    for _ in range(2):
        optimizer.zero_grad()
        sum((param * (1 + 2 * hvd.rank())).sum() for param in params).backward()
        optimizer.step()
    assert all(is_shared(param.grad.data_ptr()) == shared for param in params)
    assert all((param == -4).all() for param in params)


@since(2, 1, "hooks after accumulation")
def test_a_steady_step_fetches_no_pages_for_its_gradients():
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4)))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1e-3))
    faults = []
    for _ in range(16):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        optimizer.zero_grad()
        model(torch.ones(2, 2048)).mean().backward()
        optimizer.step()
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    # One weight's gradient has 4,096 pages.
    assert sorted(faults[8:])[5] < 1000, faults
