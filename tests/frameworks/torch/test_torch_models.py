"""Models whose graphs, layouts or trainable parts are unusual, against one process."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_reference import (
    LOOP_MARKS,
    Together,
    batch,
    compare,
    error,
    mlp,
    sgd,
)
from torch_versions import VERSION, assert_close, since

import horovod.torch as hvd
from horovod.torch import _exchange

pytestmark = LOOP_MARKS


@pytest.mark.parametrize(
    "reentrant", [True, pytest.param(False, marks=since(1, 11, "use_reentrant"))]
)
@pytest.mark.parametrize("passes", [1, 2])
def test_checkpointing_with_a_shared_block(reentrant, passes):
    options = {"use_reentrant": reentrant} if VERSION >= (1, 11) else {}

    def loop(run):
        layers = nn.ModuleList([nn.Linear(6, 6), mlp(), mlp()]).double()
        optimizer = run.wrap(sgd(layers.parameters()), layers, backward_passes_per_step=passes)

        def nested(x):
            return checkpoint(layers[2], layers[1](x), **options)

        def model(x):
            x = layers[0](x)
            for block in (layers[1], nested, layers[2]):
                x = checkpoint(block, x, **options)
            return x

        for step in range(4):
            optimizer.zero_grad()
            for part in range(passes):
                run.loss(model, 2 * step + part).backward()
            nn.utils.clip_grad_norm_(layers.parameters(), 0.1)
            optimizer.step()
        return layers.parameters()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        compare(loop)


def test_tied_weights():
    def loop(run):
        model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)).double()
        model[2].weight = model[0].weight
        run.train(model, run.wrap(sgd(model.parameters()), model), range(4))
        return model.parameters()

    compare(loop)


@pytest.mark.parametrize("optimizers", ["one", "trunk_first", "branches_first"])
def test_branches_that_only_some_ranks_take(optimizers):
    def loop(run):
        trunk, branches = mlp(), nn.ModuleList(mlp() for _ in range(3))
        whole = nn.ModuleList([trunk, branches])
        parts = {"one": [whole], "trunk_first": whole, "branches_first": whole[::-1]}[optimizers]
        wrapped = [run.wrap(sgd(part.parameters()), part) for part in parts]

        def loss(step, shard):
            taken = branches[step // 40] if (shard + step) % 4 == 0 else nn.Identity()
            return error(lambda x: taken(trunk(x)), step, shard)

        for step in range(80):  # Long enough for an abandoned branch to leave the buckets.
            whole.zero_grad()
            run.mean(lambda shard, step=step: loss(step, shard)).backward()
            for optimizer in wrapped:
                optimizer.step()
        assert all(param.grad is None for param in branches[2].parameters())
        return whole.parameters()

    compare(loop)


@pytest.mark.parametrize("how", ["unfreeze", "add_param_group", "append"])
def test_a_layer_that_starts_training_mid_run(how):
    def loop(run):
        model = mlp()
        model[0].requires_grad_(False)
        optimizer = run.wrap(sgd((model if how == "unfreeze" else model[2]).parameters()), model)
        run.train(model, optimizer, range(3))
        model[0].requires_grad_(True)
        group = {**optimizer.defaults, "params": list(model[0].parameters())}
        if how == "add_param_group":
            optimizer.add_param_group(group)
        elif how == "append":
            optimizer.param_groups.append(group)
        run.train(model, optimizer, range(3, 6))
        model[2].requires_grad_(False)
        run.train(model, optimizer, range(6, 9))
        return model.parameters()

    compare(loop)


def test_gradient_penalty():
    def loop(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model)

        def loss(step, shard):
            value = error(model, step, shard)
            grads = torch.autograd.grad(value, model.parameters(), create_graph=True)
            return value + sum(grad.square().sum() for grad in grads)

        for step in range(3):
            optimizer.zero_grad()
            run.mean(lambda shard, step=step: loss(step, shard)).backward()
            optimizer.step()
        return model.parameters()

    compare(loop)


def test_channels_last_and_mixed_dtypes():
    def loop(run):
        convolution = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        phase = nn.Parameter(torch.ones(2, dtype=torch.complex128))
        optimizer = run.wrap(sgd([*convolution.parameters(), phase]))

        def loss(step, shard):
            features = convolution(batch(step, shard, torch.float32)[0].view(1, 2, 3, 4))
            return (features.sum((0, 2, 3)) * phase - 1j).abs().mean()

        for step in range(4):
            optimizer.zero_grad()
            run.mean(lambda shard, step=step: loss(step, shard)).backward()
            assert convolution.weight.grad.is_contiguous(memory_format=torch.channels_last)
            optimizer.step()
        return [*convolution.parameters(), phase]

    compare(loop, 1e-5)


@pytest.mark.parametrize("sparse_as_dense", [False, True])
def test_sparse_embedding_that_one_rank_skips(sparse_as_dense):
    def loop(run):
        table, model = nn.Embedding(10, 6, sparse=True).double(), mlp()
        optimizers = [
            run.wrap(torch.optim.SparseAdam(table.parameters()), sparse_as_dense=sparse_as_dense),
            run.wrap(sgd(model.parameters())),
        ]

        def loss(step, shard):
            rows = table(torch.tensor([shard, step, 9, 9])) if shard != step else 0
            return error(lambda x: model(x + rows), step, shard)

        for step in range(4):
            run.mean(lambda shard, step=step: loss(step, shard)).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=step % 2 == 1)
        return [*table.parameters(), *model.parameters()]

    compare(loop)


@pytest.mark.ranks("2")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@since(2, 0, "torch.compile")
def test_compiled_model_with_a_collective_inside(backend):
    def loop(run):
        model, together = mlp(), isinstance(run, Together)
        optimizer = run.wrap(sgd(model.parameters()), model)

        def forward(x):
            scale = model[0].bias.square().mean() + 1
            return model(x) * (hvd.allreduce(scale) if together else scale)

        run.train(torch.compile(forward, backend=backend), optimizer, range(2))

        @torch.compile(backend=backend)
        def whole_step(inputs, targets):
            optimizer.zero_grad()
            (forward(inputs) - targets).square().mean().backward()
            optimizer.step()

        for step in range(2, 4):
            whole_step(*map(torch.cat, zip(*(batch(step, shard) for shard in run.shards))))
        return model.parameters()

    compare(loop)


@pytest.mark.ranks("2")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@since(2, 7, "a way to tell an export from a compilation")
def test_a_compiled_model_sends_a_bucket_before_its_backward_pass_ends(backend, monkeypatch):
    monkeypatch.setattr(_exchange, "_overlap_pays", lambda: True)
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range(4)))
    twin = copy.deepcopy(model)
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()))
    compiled, batches = torch.compile(model, backend=backend), torch.randn(2, 3, 512)
    for _ in range(2):
        optimizer.zero_grad()
        inputs, sent = batches[hvd.rank()].clone().requires_grad_(), []
        loss = compiled(inputs).square().mean()
        # The input's gradient comes from the last part of the pass that computes anything.
        last_part = loss.grad_fn
        while not any(getattr(n, "variable", None) is inputs for n, _ in last_part.next_functions):
            last_part = next(
                n for n, _ in last_part.next_functions if n and not hasattr(n, "variable")
            )
        exchange = optimizer._horovod.gradients._exchange
        last_part.register_prehook(lambda _, s=sent, e=exchange: s.append(e.buckets_in_flight))
        loss.backward()
    assert sent[0] >= 2
    twin(batches).square().mean().backward()
    for ours, theirs in zip(model.parameters(), twin.parameters()):
        assert_close(ours.grad, theirs.grad)
    exported = torch.export.export(model, (batches[0],), strict=True)
    assert_close(exported.module()(batches[0]), twin(batches[0]))
