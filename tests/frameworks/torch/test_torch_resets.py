"""DistributedOptimizer across a reset, where survivors have a past that newcomers lack."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch_reference import Together, compare, mlp, sgd

import horovod.torch as hvd
from horovod.common.elastic import ObjectState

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


def recover(state, fails):
    """What run() does in a reset."""
    if fails:
        state.restore()
    reset()
    state.on_reset()
    state._in_recovery = True
    state.sync()
    state._in_recovery = False


@pytest.mark.parametrize("kind", [hvd.elastic.TorchState, ObjectState])
def test_models_in_containers_are_restored_and_synchronised_in_place(compare_as_elastic, kind):
    def loop(run):
        parts, scale = [mlp(), mlp()], torch.ones(6, dtype=torch.double, requires_grad=True)
        optimizer = run.wrap(sgd([*parts[0].parameters(), *parts[1].parameters(), scale]))

        def model(inputs):
            return parts[1](parts[0](inputs)) * scale

        held = {"a": [parts[0], 7], "b": SimpleNamespace(inner=(parts[1], {3: scale}))}
        state = kind(held=held, again=[parts[0]], optimizers=[optimizer])
        run.train(model, optimizer, range(2))
        if isinstance(run, Together):
            state.commit()
            run.train(model, optimizer, range(50, 52))
            state.held["a"][1] = 8
            state.restore()
            assert state.held["a"] == [parts[0], 7]
            if hvd.rank() == 1:
                parts[1][0].weight.data.zero_()
                state.held["a"][1] = 9
            recover(state, fails=False)
        assert state.held["a"] == [parts[0], 7] and state.again == [parts[0]]
        assert state.held["b"].inner[0] is parts[1] and state.held["b"].inner[1][3] is scale
        run.train(model, state.optimizers[0], range(2, 4))
        return [*parts[0].parameters(), *parts[1].parameters(), scale]

    compare_as_elastic(loop)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("fails", [False, True])
def test_a_commit_keeps_every_ranks_part_of_an_accumulation(compare_as_elastic, fails, op):
    def loop(run):
        model, norms, together = mlp(), [], isinstance(run, Together)
        optimizer = run.wrap(sgd(model.parameters()), model, backward_passes_per_step=3, op=op)
        state = hvd.elastic.TorchState(model, optimizer)
        weight = hvd.size() if op == hvd.Sum and not together else 1
        for index in range(9):
            (weight * run.loss(model, index)).backward()
            if index % 3 == 2:
                norms.append(torch.stack([param.grad.norm() for param in model.parameters()]))
                optimizer.step()
                optimizer.zero_grad()
            if together:
                state.commit()
            if together and index in (0, 4, 5):
                if fails:
                    run.loss(model, 99).backward()
                recover(state, fails)
        return [*model.parameters(), *norms]

    compare_as_elastic(loop)


def test_a_reset_keeps_what_a_process_set_without_rank_0_has_trained(monkeypatch):
    monkeypatch.setenv("HOROVOD_DYNAMIC_PROCESS_SETS", "1")
    reset()
    model, run, others = mlp(), Together(), hvd.add_process_set([1])
    optimizer = run.wrap(sgd(model.parameters()), model, process_set=others)
    state = hvd.elastic.TorchState(model, optimizer)
    run.train(model, optimizer, range(3 * hvd.rank()))
    trained = hvd.broadcast(model[0].weight.detach(), 1)
    state.commit()
    recover(state, fails=True)
    assert torch.equal(model[0].weight, trained)
    assert len(optimizer.state) == 4


def test_a_reset_leaves_each_rank_its_moments_under_adasum():
    model, run = mlp(), Together()
    optimizer = run.wrap(sgd(model.parameters()), model, op=hvd.Adasum)
    state = hvd.elastic.TorchState(model, optimizer)
    run.train(model, optimizer, range(2))
    own = optimizer.state[model[0].weight]["momentum_buffer"].clone()
    state.commit()
    recover(state, fails=True)
    assert torch.equal(optimizer.state[model[0].weight]["momentum_buffer"], own)
