"""Broadcasting models and optimizers, and SyncBatchNorm."""

import copy

import pytest
import torch
from torch import nn
from torch_reference import Together, assert_identical_on_all_ranks, mlp
from torch_versions import assert_close, since

import horovod.torch as hvd

pytestmark = pytest.mark.ranks("2+1")


@pytest.mark.parametrize(
    "form",
    [
        lambda model: model.state_dict(),
        lambda model: list(model.state_dict().items()),
        lambda model: list(model.state_dict().values()),
        lambda model: iter([*model.named_parameters(), *model.named_buffers()]),
    ],
    ids=["dict", "pairs", "tensors", "generator"],
)
def test_broadcast_parameters(form):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
        model.register_buffer("mask", torch.rand(5) > 0.5)
        for _ in range(seed):
            model(torch.randn(2, 2, 3, 3))
        return model.to(memory_format=torch.channels_last) if seed else model

    model = make(hvd.rank())
    assert hvd.broadcast_parameters(form(model), 1) is None
    assert_close(model.state_dict(), make(1).state_dict(), rtol=0, atol=0)


def test_broadcast_parameters_refuses_bad_input_and_survives_a_mismatch():
    for params in (torch.ones(2), "weights", 3, [1.0], {"a": None}, mlp()):
        with pytest.raises(ValueError, match="params must"):
            hvd.broadcast_parameters(params, 0)
    with pytest.raises(hvd.HorovodMismatchError, match="head"):
        hvd.broadcast_parameters({"head": torch.ones(1 + hvd.rank()), "tail": torch.ones(9999)}, 0)
    params = {"head": torch.tensor(hvd.rank()), "tail": torch.tensor(hvd.rank())}
    hvd.broadcast_parameters(params, 2)
    assert params == {"head": 2, "tail": 2}


@pytest.mark.parametrize(
    "kind",
    [
        "SGD",
        "Adam",
        "AdamW",
        "Adagrad",
        "RMSprop",
        "ASGD",
        pytest.param("NAdam", marks=since(1, 10, "NAdam")),
    ],
)
@pytest.mark.parametrize("root", [0, 1], ids=["fresh_root", "resumed_root"])
def test_broadcast_optimizer_state_copies_everything_and_takes_no_step(kind, root):
    def make(rank):
        torch.manual_seed(0)
        model, run = mlp(), Together()
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "tag": rank}]
        options = {"momentum": 0.9} if kind == "SGD" else {}
        optimizer = getattr(torch.optim, kind)(groups, 0.1 / (1 + rank), weight_decay=1, **options)
        run.shards = [rank]
        run.train(model, optimizer, range(rank))
        return model, optimizer

    model, optimizer = make(hvd.rank())
    weights, expected = copy.deepcopy(model.state_dict()), make(root)[1].state_dict()
    hvd.broadcast_optimizer_state(optimizer, root)
    assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert_close(optimizer.state_dict()["state"], expected["state"], rtol=0, atol=0)
    assert repr(optimizer.state_dict()["param_groups"]) == repr(expected["param_groups"])


def test_broadcast_optimizer_state_works_in_place_and_on_sparse_state():
    table = nn.Embedding(4, 2, sparse=True)
    rate = torch.tensor(1.0 + hvd.rank())
    optimizer = torch.optim.SGD(table.parameters(), rate, momentum=0.5)
    table(torch.tensor([hvd.rank()])).sum().backward()
    optimizer.step()
    hvd.broadcast_optimizer_state(optimizer, 2, model=table)
    assert optimizer.param_groups[0]["lr"] is rate and rate == 3
    momentum = optimizer.state[table.weight]["momentum_buffer"]
    assert momentum.to_dense().sum(1).tolist() == [0, 0, 2, 0]


def test_broadcast_optimizer_state_refuses_what_it_cannot_do():
    params = list(mlp().parameters())
    with pytest.raises(ValueError, match="LBFGS"):
        hvd.broadcast_optimizer_state(torch.optim.LBFGS(params), 0)
    with pytest.raises(ValueError, match="root_rank 7"):
        hvd.broadcast_optimizer_state(torch.optim.Adam(params), 7)
    with pytest.raises(hvd.HorovodMismatchError, match=r"\[4\].*rank 0.*\[3\].*rank 1"):
        hvd.broadcast_optimizer_state(torch.optim.Adam(params[hvd.rank() :]), 0)


@pytest.mark.parametrize(
    ("trailing", "rows", "options"),
    [
        ((), (1, 3, 2), {}),
        ((3, 2), (2, 0, 5), {"momentum": None}),
        ((4,), (2, 2, 2), {"affine": False}),
        ((4,), (1, 2, 3), {"track_running_stats": False}),
    ],
)
def test_sync_batch_norm_is_batch_norm_on_the_combined_batch(trailing, rows, options):
    torch.manual_seed(0)
    plain = (nn.BatchNorm2d if len(trailing) == 2 else nn.BatchNorm1d)(3, **options).double()
    for param in plain.parameters():
        nn.init.normal_(param)
    synced = hvd.SyncBatchNorm(3, **options).double()
    synced.load_state_dict(plain.state_dict())
    for training in (True, True, False):
        whole, upstream = 100 + torch.randn(2, sum(rows), 3, *trailing, dtype=torch.float64)
        mine = whole.split(rows)[hvd.rank()].clone().requires_grad_()
        expected = plain.train(training)(whole.requires_grad_())
        output = synced.train(training)(mine)
        expected.backward(upstream)
        output.backward(upstream.split(rows)[hvd.rank()])
        assert_close(output, expected.split(rows)[hvd.rank()])
        assert_close(mine.grad, whole.grad.split(rows)[hvd.rank()])
        assert_close(synced.state_dict(), plain.state_dict())
        for local, combined in zip(synced.parameters(), plain.parameters()):
            assert_close(hvd.allreduce(local.grad, op=hvd.Sum), combined.grad)


def test_sync_batch_norm_while_a_rank_has_joined():
    torch.manual_seed(0)
    whole = torch.randn(2, 4, 3)
    if hvd.rank() < 2:
        output = hvd.SyncBatchNorm(3)(whole[hvd.rank()].requires_grad_())
        output.sum().backward()
        expected = nn.BatchNorm1d(3)(whole.flatten(0, 1)).view_as(whole)
        assert_close(output, expected[hvd.rank()])
    hvd.join()


def test_sync_batch_norm_in_bfloat16_and_on_bad_input():
    torch.manual_seed(0)
    whole, synced = torch.randn(hvd.size(), 4, 3).bfloat16(), hvd.SyncBatchNorm(3)
    mine = whole[hvd.rank()].clone().requires_grad_()
    output = synced(mine)
    expected = nn.BatchNorm1d(3)(whole.flatten(0, 1).float()).view_as(whole)[hvd.rank()].bfloat16()
    assert_close(output, expected, atol=0.02, rtol=0.02)
    output.sum().backward()
    assert (mine.grad.dtype, synced.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    with pytest.raises(ValueError, match="at least 2 dimensions"):
        synced(torch.ones(3))
    with pytest.raises(ValueError, match="expected 3 channels"):
        synced(torch.ones(2, 1))


@since(2, 4, "fused optimizers on the CPU")
def test_a_fused_optimizer_resumed_on_one_rank_keeps_its_memory_format():
    torch.manual_seed(0)
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step():
        optimizer.zero_grad()
        model(torch.arange(27.0).view(1, 3, 3, 3)).square().sum().backward()
        optimizer.step()

    if hvd.rank() == 0:
        step()
    hvd.broadcast_parameters(model.state_dict(), 0)
    hvd.broadcast_optimizer_state(optimizer, 0)
    step()
    assert_identical_on_all_ranks(param.contiguous() for param in model.parameters())
