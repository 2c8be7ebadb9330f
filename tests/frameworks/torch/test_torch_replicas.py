"""The replicas stay equal, or the job says where they differ."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch_reference import (
    LOOP_MARKS,
    Together,
    assert_identical_on_all_ranks,
    compare,
    error,
    mlp,
    sgd,
)
from torch_versions import since

import horovod.torch as hvd

pytestmark = LOOP_MARKS


@pytest.mark.parametrize("first_step", [0, 20])
@pytest.mark.parametrize("way", ["data", "assignment", "numpy"])
def test_a_change_that_leaves_no_trace_on_the_gradient_is_averaged(way, first_step):
    def loop(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model)
        for step in range(first_step + 3):
            optimizer.zero_grad()
            run.loss(model, step).backward()
            noise = run.mean(lambda shard: 0.1 * shard)
            for param in model.parameters() if step >= first_step else ():
                if way == "data":
                    param.grad.data.add_(noise)
                elif way == "assignment":
                    param.grad.data = param.grad + noise
                else:
                    param.grad.numpy()[...] += noise
            optimizer.step()
        return model.parameters()

    compare(loop)


def train_with(change, steps=12, **options):
    torch.manual_seed(0)
    model, run = mlp(), Together()
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.05), model, **options)
    run.train(model, optimizer, range(2))
    if hvd.rank() == hvd.size() - 1:
        change(model[2].bias.data)
    run.train(model, optimizer, range(2, steps))
    return model


def test_weights_that_differ_fail_with_the_ranks_and_the_parameter():
    last = hvd.size() - 1
    with pytest.raises(hvd.HorovodMismatchError, match=rf"'2\.bias' on rank {last} differs.* 0"):
        train_with(lambda bias: bias.add_(0.01))


def test_weights_that_differ_by_rounding_are_made_equal_again():
    model = train_with(lambda bias: bias.mul_(1 + 2**-51))
    assert_identical_on_all_ranks(model.parameters())


def test_weights_may_differ_on_purpose(monkeypatch):
    pair = hvd.ProcessSet([0, 1])
    hvd.shutdown()
    hvd.init(process_sets="dynamic")
    if hvd.size() > 2:
        train_with(lambda bias: bias.add_(1), process_set=hvd.add_process_set(pair))
    monkeypatch.setenv("HVDRUN_CHECK_REPLICAS", "0")
    model = train_with(lambda bias: bias.add_(1))
    assert len(set(hvd.allgather_object(model[2].bias[0].item()))) == 2
    hvd.shutdown()


@since(2, 3, "a GradScaler for the CPU")
@pytest.mark.parametrize("batches_of_rank_0", [0, 2])
def test_join_gives_a_rank_all_that_it_has_missed(batches_of_rank_0):
    torch.manual_seed(0)
    norms = hvd.SyncBatchNorm(6), hvd.SyncBatchNorm(6, affine=False)
    model = nn.Sequential(mlp(torch.float32), *norms)
    optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))
    schedules = torch.optim.lr_scheduler
    parts = [schedules.LinearLR(optimizer, start, total_iters=9) for start in (0.1, 0.5)]
    scheduler = schedules.SequentialLR(optimizer, parts, [3])
    scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2)
    for steps in (7 if hvd.rank() else batches_of_rank_0, 3):
        for step in range(steps):
            optimizer.zero_grad()
            scaler.scale(error(model, step, hvd.rank(), torch.float32)).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        hvd.join()
        numbers = [scheduler.last_epoch, optimizer.param_groups[0]["lr"], scaler.get_scale()]
        moments = [state["exp_avg"] for state in optimizer.state.values()]
        assert_identical_on_all_ranks(
            [*model.state_dict().values(), *moments, torch.tensor(numbers)]
        )
    assert scheduler.last_epoch == 10


def test_passes_that_are_left_over_count_towards_the_next_step():
    def loop(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model, backward_passes_per_step=3)
        for epoch in range(3):
            for index in range(1, 6):
                run.loss(model, 10 * epoch + index).backward()
                if index % 3 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
        return model.parameters()

    compare(loop)


def test_a_copy_of_an_optimizer_is_a_plain_one_with_its_state():
    model, run = mlp(), Together()
    optimizer = run.wrap(sgd(model.parameters()), model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    run.train(model, optimizer, range(1))
    torch.save({"scheduler": scheduler}, io.BytesIO())
    assert b"horovod" not in pickle.dumps(optimizer)
    for twin in (pickle.loads(pickle.dumps(optimizer)), copy.deepcopy(optimizer)):
        assert type(twin) is torch.optim.SGD
        for ours, theirs in zip(optimizer.state.values(), twin.state.values()):
            assert torch.equal(ours["momentum_buffer"], theirs["momentum_buffer"])
        twin.step()


def edit_by_hand(params, how):
    grads = [param.grad for param in params if param.grad is not None]
    norm = sum(grad.square().sum() for grad in grads) ** 0.5
    for grad in grads:
        if how == "norm":
            grad.mul_(min(1, 0.02 / norm))
        elif how == "value":
            grad.data.clamp_(-0.02, 0.02)
        else:
            grad.div_(3)


@pytest.mark.parametrize("why", ["cut short", "no batch"])
@pytest.mark.parametrize("how", ["norm", "value", "scale"])
def test_a_scripts_own_edit_of_local_gradients_is_right_or_an_error(why, how):
    def loop(run, synchronizes=False):
        model = mlp()
        passes = 2 if why == "cut short" else 1
        optimizer = run.wrap(sgd(model.parameters()), model, backward_passes_per_step=passes)
        for step in range(2):
            optimizer.zero_grad()
            if shards := [shard for shard in run.shards if why != "no batch" or shard != step]:
                (sum(error(model, step, shard) for shard in shards) / len(run.shards)).backward()
            if synchronizes:
                optimizer.synchronize()
            edit_by_hand(model.parameters(), how)
            with optimizer.skip_synchronize() if synchronizes else contextlib.nullcontext():
                optimizer.step()
        return model.parameters()

    compare(lambda run: loop(run, isinstance(run, Together)))
    if (why, how) == ("cut short", "scale"):
        compare(loop)
    else:
        with pytest.raises(hvd.HorovodMismatchError, match=r"call optimizer\.synchronize"):
            loop(Together())


@pytest.mark.parametrize("why", ["cut short", "no batch", "shared parameter"])
@pytest.mark.parametrize("by", ["norm", "value"])
def test_clipping_sees_reduced_gradients_where_backward_left_them_local(why, by):
    def loop(run):
        model = mlp()
        passes = 2 if why == "cut short" else 1
        optimizers = [run.wrap(sgd(model.parameters()), model, backward_passes_per_step=passes)]
        if why == "shared parameter":
            optimizers.append(run.wrap(sgd(model[2].parameters()), model))
        for step in range(3):
            model.zero_grad()
            shards = [shard for shard in run.shards if why != "no batch" or shard != step % 2]
            if shards:
                (sum(error(model, step, shard) for shard in shards) / len(run.shards)).backward()
            (clip_grad_norm_ if by == "norm" else nn.utils.clip_grad_value_)(
                model.parameters(), 0.02
            )
            for optimizer in optimizers:
                optimizer.step()
        return model.parameters()

    compare(loop)
