"""Training loops as people write them: N ranks must give what one process gives."""

import contextlib
import copy
import time
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_reference import (
    Together,
    assert_identical_on_all_ranks,
    batch,
    compare,
    error,
    mlp,
    sgd,
)

import horovod.torch as hvd
from horovod.torch import _exchange

pytestmark = [
    pytest.mark.ranks("2", "2+1"),
    # torch.compile provokes the second at any graph break, and hides it only where it is no error.
    pytest.mark.filterwarnings("error::UserWarning", "ignore:The .grad attribute"),
]


@pytest.fixture(autouse=True)
def a_bucket_for_every_few_parameters(monkeypatch):
    """So that these small models overlap reduction with the backward pass as large ones do."""
    monkeypatch.setattr(_exchange, "_SMALLEST_BUCKET", 1)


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


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("passes", [1, 2])
def test_gan(op, passes):
    def loop(run):
        generator, critic = mlp(), mlp()  # Their parameters have the same names.
        for_generator = run.wrap(sgd(generator.parameters()), generator, op=op)
        for_critic = run.wrap(
            sgd(critic.parameters()), critic, op=op, backward_passes_per_step=passes
        )

        def backward(images, step, sign):
            def loss(shard):
                return nn.functional.softplus(sign * critic(images(*batch(step, shard)))).mean()

            (run.mean(loss) * (len(run.shards) if op == hvd.Sum else 1)).backward()

        for step in range(4):
            critic.zero_grad()
            backward(lambda noise, real: real, step, -1)
            backward(lambda noise, real: generator(noise).detach(), step, 1)
            for_critic.step()
            for_generator.zero_grad()
            backward(lambda noise, real: generator(noise), step, -1)
            for_generator.step()
        return [*generator.parameters(), *critic.parameters()]

    compare(loop)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("passes", [1, 2])
def test_checkpointing_with_a_shared_block(reentrant, passes):
    def loop(run):
        layers = nn.ModuleList([nn.Linear(6, 6), mlp(), mlp()]).double()
        optimizer = run.wrap(sgd(layers.parameters()), layers, backward_passes_per_step=passes)

        def nested(x):
            return checkpoint(layers[2], layers[1](x), use_reentrant=reentrant)

        def model(x):
            x = layers[0](x)
            for block in (layers[1], nested, layers[2]):
                x = checkpoint(block, x, use_reentrant=reentrant)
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


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_two_optimizers_that_share_a_layer(op):
    def loop(run):
        model = nn.Sequential(mlp(), mlp(), mlp())
        optimizers = [run.wrap(sgd(part.parameters()), op=op) for part in (model[:2], model[1:])]
        for step in range(4):
            model.zero_grad()
            (run.loss(model, step) * (len(run.shards) if op == hvd.Sum else 1)).backward()
            for optimizer in optimizers:
                optimizer.step()
        return model.parameters()

    compare(loop)


def test_a_new_optimizer_for_a_second_phase():
    def loop(run):
        model = mlp()
        first = run.wrap(sgd(model.parameters()), model)
        run.train(model, first, range(3))
        if run.shards == [0]:
            del first  # Garbage is not collected at the same moment on all ranks.
        run.train(model, run.wrap(torch.optim.Adam(model[2].parameters()), model), range(3, 6))
        return model.parameters()

    compare(loop)


def test_an_optimizer_for_each_parameter_that_steps_during_backward():
    def loop(run):
        model = mlp()
        optimizers = {param: run.wrap(sgd([param]), model) for param in model.parameters()}

        def step_now(param):
            optimizers[param].step()
            optimizers[param].zero_grad()

        for param in model.parameters():
            param.register_post_accumulate_grad_hook(step_now)
        for step in range(3):
            run.loss(model, step).backward()
        optimizers.clear()
        return model.parameters()

    compare(loop)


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
                hvd.broadcast_parameters(model.state_dict(), hvd.size() - 1)
        return model.parameters()

    compare(loop)
