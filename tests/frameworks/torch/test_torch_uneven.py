"""Ranks that run different numbers of passes, or are interrupted in one."""

import pytest
import torch
from torch_reference import (
    LOOP_MARKS,
    Together,
    assert_identical_on_all_ranks,
    batch,
    compare,
    error,
    mlp,
    sgd,
)

import horovod.torch as hvd

pytestmark = LOOP_MARKS


def test_a_rank_without_a_batch():
    def loop(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model)
        for step in range(5):
            optimizer.zero_grad()
            losses = [error(model, step, shard) for shard in run.shards if shard != step % 3]
            if losses:
                (sum(losses) / len(run.shards)).backward()
            optimizer.step()
        return model.parameters()

    compare(loop)


def test_ranks_that_accumulate_different_numbers_of_batches():
    def loop(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model, backward_passes_per_step=2)
        for step in range(4):
            optimizer.zero_grad()
            for shard in run.shards:
                for part in range(1 + (shard + step) % 2):
                    (error(model, 2 * step + part, shard) / len(run.shards)).backward()
            optimizer.step()
        return model.parameters()

    compare(loop)


def test_training_resumes_after_a_rank_left_during_backward():
    def loop(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model)
        run.train(model, optimizer, range(2))
        if isinstance(run, Together):
            if hvd.rank() != 1:
                with pytest.raises(hvd.HorovodInternalError, match="rank 1"):
                    run.train(model, optimizer, [2])
            hvd.shutdown()
            hvd.init()
        run.train(model, optimizer, range(2, 5))
        return model.parameters()

    compare(loop)


def test_a_batch_skipped_after_backward_raised():
    def out_of_memory(_):
        raise MemoryError

    def loop(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model)
        run.train(model, optimizer, range(2))
        optimizer.zero_grad()
        hidden = model[0](batch(0, 0)[0])
        hidden.register_hook(out_of_memory)
        with pytest.raises(MemoryError):
            model[1:](hidden).sum().backward()
        run.train(model, optimizer, range(2, 4))
        return model.parameters()

    compare(loop)


def test_a_rank_that_skips_a_step_does_not_drift():
    torch.manual_seed(0)
    model, run = mlp(), Together()
    optimizer = run.wrap(sgd(model.parameters()), model)
    run.train(model, optimizer, range(2))
    if hvd.rank() == 1:
        optimizer.zero_grad()
        run.loss(model, 99).backward()
    run.train(model, optimizer, range(2, 4))
    assert_identical_on_all_ranks(model.parameters())


def test_uneven_data_with_join():
    def loop(run):
        model, together = mlp(), isinstance(run, Together)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        for epoch in range(3):
            for step in range(2 * (max(run.shards) + 1) if epoch else 2):
                optimizer.zero_grad()
                active = [shard for shard in run.shards if step < 2 * (shard + 1)]
                losses = [error(model, 10 * epoch + step, shard) for shard in active]
                (sum(losses) / len(run.shards)).backward()
                optimizer.step()
            if together:
                hvd.join()
        return model.parameters()

    compare(loop)
