"""Training loops as people write them: N ranks must give what one process gives."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch_reference import (
    LOOP_MARKS,
    Together,
    batch,
    compare,
    error,
    mlp,
    sgd,
)
from torch_versions import since

import horovod.torch as hvd

pytestmark = LOOP_MARKS


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("clear_through", ["optimizer", "model"])
def test_zero_grad(set_to_none, clear_through):
    def loop(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model)
        for step in range(4):
            (model if clear_through == "model" else optimizer).zero_grad(set_to_none=set_to_none)
            run.loss(model, step).backward()
            optimizer.step()
        return model.parameters()

    compare(loop)


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_gradients_that_are_never_cleared(op):
    def loop(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model, op=op)
        for step in range(4):
            (run.loss(model, step) * (len(run.shards) if op == hvd.Sum else 1)).backward()
            optimizer.step()
        return model.parameters()

    compare(loop)


def test_clipping_without_a_recipe():
    def loop(run):
        model, norms = mlp(), []
        optimizer = run.wrap(sgd(model.parameters()), model)
        for step in range(4):
            optimizer.zero_grad()
            run.loss(model, step).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
        return [*model.parameters(), *norms]

    compare(loop)


@pytest.mark.parametrize("passes", [1, 3])
def test_clipping_with_horovods_recipe(passes):
    def loop(run):
        model, together = mlp(), isinstance(run, Together)
        optimizer = run.wrap(sgd(model.parameters()), model, backward_passes_per_step=passes)
        for step in range(4):
            optimizer.zero_grad()
            run.loss(model, step).backward()
            if together:
                optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            with optimizer.skip_synchronize() if together else contextlib.nullcontext():
                optimizer.step()
        return model.parameters()

    compare(loop)


@pytest.mark.parametrize("passes", [1, 3], ids=["whole", "cut_short"])
@pytest.mark.parametrize("style", ["stock", "clip", "fused", "model_zero_grad"])
@since(2, 3, "GradScaler on the CPU")
def test_grad_scaler_with_an_overflow_on_one_rank(style, passes):
    def loop(run):
        model, scales = mlp(torch.float32), []
        plain = torch.optim.Adam(model.parameters(), 0.01, fused=style == "fused")
        optimizer = run.wrap(plain, model, backward_passes_per_step=passes)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=2)

        def loss(step, shard):
            blow_up = 3e38 if step in (2, 3) and shard == 1 else 1
            return error(model, step, shard, torch.float32) * blow_up

        for step in range(7):
            (model if style == "model_zero_grad" else optimizer).zero_grad()
            scaler.scale(run.mean(lambda shard, step=step: loss(step, shard))).backward()
            if style == "clip":
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [1024, 2048, 1024, 512, 512, 1024, 1024]
        return model.parameters()

    compare(loop, 1e-5)


def test_an_accumulation_that_is_cut_short():
    def loop(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model, backward_passes_per_step=3)
        for step, (passes, keep) in enumerate([(3, 1), (2, 1), (3, 1), (1, 1), (2, 0), (3, 1)]):
            for part in range(passes):
                run.loss(model, 3 * step + part).backward()
            if keep:
                optimizer.step()
            model.zero_grad()
        return model.parameters()

    compare(loop)


@pytest.mark.parametrize("made", ["before", "after"])
def test_scheduler_and_a_resumed_optimizer(made):
    def loop(run):
        model = mlp()
        plain = torch.optim.Adam(model.parameters(), 0.01)
        if made == "before":
            scheduler = torch.optim.lr_scheduler.ExponentialLR(plain, 0.5)
        optimizer = run.wrap(plain, model)
        if made == "after":
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(4):
            run.train(model, optimizer, [step])
            scheduler.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        assert optimizer.param_groups[0]["lr"] == 0.01 / 16
        return model.parameters()

    compare(loop)


def test_wrapping_keeps_the_state():
    def loop(run):
        model = mlp()
        plain = torch.optim.Adam(model.parameters(), 0.01)
        error(model, 0, 0).backward()
        plain.step()
        run.train(model, run.wrap(plain, model), range(1, 4))
        return model.parameters()

    compare(loop)


@pytest.mark.parametrize("kind", ["SGD", "LBFGS"])
def test_step_with_a_closure(kind):
    def loop(run):
        model = mlp()
        lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        optimizer = run.wrap(lbfgs if kind == "LBFGS" else sgd(model.parameters()), model)
        for step in range(3):
            losses = []

            def closure(step=step, losses=losses):
                optimizer.zero_grad()
                losses.append(run.loss(model, step))
                losses[-1].backward()
                return losses[-1]

            returned = optimizer.step(closure)
            assert kind == "LBFGS" or returned is losses[0]
        return model.parameters()

    compare(loop, 1e-8)


@pytest.mark.ranks("2")
def test_data_loader_workers_forked_after_init():
    class Batches:
        def __init__(self, run):
            self.run = run

        def __len__(self):
            return 4

        def __getitem__(self, step):
            return hvd.rank(), [batch(step, shard) for shard in self.run.shards]

    def loop(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model)
        options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
        for _ in range(2):
            in_flight = hvd.allreduce_async(torch.ones(1), name="across the fork")
            for rank, shards in torch.utils.data.DataLoader(Batches(run), None, **options):
                assert rank == hvd.rank()
                optimizer.zero_grad()
                torch.stack([(model(x) - y).square().mean() for x, y in shards]).mean().backward()
                optimizer.step()
            assert hvd.synchronize(in_flight) == 1
        return model.parameters()

    compare(loop)
