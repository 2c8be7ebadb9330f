"""The arguments and methods of DistributedOptimizer."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.numpy_reference import adasum
from torch import nn
from torch_reference import (
    Together,
    assert_identical_on_all_ranks,
    batch,
    compare,
    error,
    everyone,
    mlp,
    sgd,
)
from torch_versions import VERSION, assert_close, since

import horovod.torch as hvd

pytestmark = [pytest.mark.ranks("2+1"), pytest.mark.filterwarnings("error::UserWarning")]


def wrapped(**options):
    torch.manual_seed(0)
    model = mlp()
    return model, hvd.DistributedOptimizer(
        sgd(model.parameters()), model.named_parameters(), **options
    )


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"gradient_predivide_factor": 7.0}, 1e-10),
        ({"gradient_predivide_factor": 7.0, "groups": 2}, 1e-10),
        ({"groups": 100}, 1e-10),
        ({"compression": hvd.Compression.fp16}, 1e-3),
        ({"compression": hvd.Compression.bf16}, 1e-2),
    ],
)
def test_options_keep_the_result(options, tolerance):
    def loop(run):
        model = mlp()
        run.train(model, run.wrap(sgd(model.parameters()), model, **options), range(4))
        return model.parameters()

    compare(loop, tolerance)


def test_explicit_groups_and_parameters_listed_in_another_order():
    def loop(run):
        model = mlp()
        params = list(model.parameters())[:: -1 if run.shards == [1] else 1]
        optimizer = run.wrap(sgd(params), model, groups=[[model[0].bias, model[2].weight]])
        run.train(model, optimizer, range(4))
        return model.parameters()

    compare(loop)


@since(2, 1, "a way to tell that a gradient owns its memory")
def test_reduction_overlaps_the_backward_pass():
    class Watched(hvd.Compression.none):
        """Keeps the tensors that are sent, which the runtime reduces in place."""

        sent = []  # noqa: RUF012

        @staticmethod
        def compress(tensor):
            Watched.sent.append(tensor)
            return tensor, None

    model = nn.Sequential(*(nn.Linear(600, 600, bias=False) for _ in range(3)))
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), compression=Watched)

    def await_the_last_layer(_):
        deadline, mean = time.monotonic() + 60, (hvd.size() - 1) / 2
        while not torch.allclose(Watched.sent[0], mean * last_input.detach().expand(600, -1)):
            assert time.monotonic() < deadline, "nothing was reduced during the pass"
            time.sleep(0.001)

    hvd.broadcast_parameters(model.state_dict(), 0)
    for step in range(2):
        Watched.sent.clear()
        optimizer.zero_grad()
        hidden = model[0](torch.ones(1, 600))
        last_input = model[1](hidden)
        if step:
            hidden.register_hook(await_the_last_layer)
        (model[2](last_input).sum() * hvd.rank()).backward()
    assert len(Watched.sent) == 3


def test_only_the_last_pass_of_an_accumulation_communicates():
    model, optimizer = wrapped()
    optimizer.set_backward_passes_per_step(2)
    error(model, 0, hvd.rank()).backward()
    assert everyone(model[0].bias.grad).std(0).min() > 0
    error(model, 1, hvd.rank()).backward()
    assert_identical_on_all_ranks(param.grad for param in model.parameters())
    error(model, 2, hvd.rank()).backward()
    assert_identical_on_all_ranks(param.grad for param in model.parameters())


def test_step_after_synchronize_warns_once_and_changes_nothing():
    model, optimizer = wrapped(op=hvd.Sum)
    error(model, 0, hvd.rank()).backward()
    optimizer.synchronize()
    before = model[0].bias.grad.clone()
    with pytest.warns(UserWarning, match="skip_synchronize") as caught:
        optimizer.step()
    assert [warning.filename for warning in caught] == [__file__]
    assert_close(model[0].bias.grad, before)


def test_the_class_and_the_hooks_are_those_of_the_original():
    model, calls = mlp(), []
    plain = torch.optim.AdamW(model.parameters())
    has_hooks = VERSION >= (2, 0)
    if has_hooks:
        plain.register_step_post_hook(lambda *_: calls.append("step"))
    optimizer = hvd.DistributedOptimizer(plain)
    assert optimizer is not plain and isinstance(optimizer, torch.optim.AdamW)
    assert type(optimizer).__name__ == "AdamW"
    assert type(optimizer).__module__.startswith("horovod")
    assert optimizer.param_groups[0] is plain.param_groups[0]
    optimizer.load_state_dict(optimizer.state_dict())
    Together().train(model, optimizer, [0])
    assert calls == ["step"] * has_hooks


def test_a_dropped_optimizer_frees_its_model_and_stops_communicating():
    model, optimizer = wrapped(op=hvd.Sum)
    Together().train(model, optimizer, range(2))
    del optimizer
    if hvd.rank() == 0:
        error(model, 0, 0).backward()
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


def test_process_set():
    pair = hvd.ProcessSet([0, 2])
    hvd.init(process_sets=[pair])
    model, optimizer = wrapped(process_set=pair)
    Together().train(model, optimizer, range(3))
    torch.manual_seed(0)
    expected, alone = mlp(), Together()
    alone.shards = pair.ranks if pair.included() else [hvd.rank()]
    alone.train(expected, sgd(expected.parameters()), range(3))
    assert_close(model.state_dict(), expected.state_dict())
    hvd.barrier()
    hvd.shutdown()


def test_training_goes_on_after_shutdown_and_init():
    def loop(run):
        model = mlp()
        optimizer = run.wrap(sgd(model.parameters()), model)
        run.train(model, optimizer, range(2))
        hvd.shutdown()
        hvd.init()
        run.train(model, optimizer, range(2, 4))
        return model.parameters()

    compare(loop)


def test_models_trained_on_threads_of_their_own():
    models, both_made = [mlp(), mlp()], threading.Barrier(2, timeout=60)
    hvd.broadcast_parameters(nn.ModuleList(models).state_dict(), 0)

    def train(index):
        model = models[index]
        optimizer = hvd.DistributedOptimizer(
            sgd(model.parameters()), model.named_parameters(f"thread{index}")
        )
        both_made.wait()
        Together().train(model, optimizer, range(20))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, range(2)))
    assert_identical_on_all_ranks(nn.ModuleList(models).parameters())


def test_adasum_combines_the_updates():
    torch.manual_seed(0)
    model, expected = mlp(), mlp()
    expected.load_state_dict(model.state_dict())
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), op=hvd.Adasum)
    assert all((param.grad == 0).all() for param in model.parameters())
    for step in range(3):
        optimizer.zero_grad()
        assert optimizer.step(lambda step=step: error(model, step, hvd.rank()).backward() or 7) == 7
        params = list(expected.parameters())
        grads = [torch.autograd.grad(error(expected, step, r), params) for r in range(hvd.size())]
        for param, versions in zip(params, zip(*grads)):
            param.data += torch.from_numpy(adasum([-0.1 * grad.numpy() for grad in versions]))
    assert_identical_on_all_ranks(model.parameters())
    assert_close(model.state_dict(), expected.state_dict())
    with pytest.raises(AssertionError), optimizer.skip_synchronize():
        pass


@since(2, 3, "GradScaler on the CPU")
def test_adasum_with_an_overflow_on_one_rank():
    torch.manual_seed(0)
    model, scaler = mlp(torch.float32), torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), op=hvd.Adasum)
    for step in range(3):
        optimizer.zero_grad()
        loss = error(model, step, hvd.rank(), torch.float32)
        scaler.scale(loss * (3e38 if step == hvd.rank() == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    assert all(param.isfinite().all() for param in model.parameters())
    assert_identical_on_all_ranks(model.parameters())


def test_models_of_different_shapes_get_an_error_that_names_the_parameter():
    model = nn.Linear(6, 2 + hvd.rank() % 2).double()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters("head"))
    with pytest.raises(hvd.HorovodMismatchError, match=r"head\.bias.*\[2\].*\[3\]"):
        model(batch(0, 0)[0]).sum().backward()
    del optimizer


@pytest.mark.parametrize("others", [["b", "c"], ["x"]], ids=["count", "name"])
def test_optimizers_of_different_parameters_get_an_error(others):
    names = ["a", *(others if hvd.rank() == 1 else ["b"])]
    params = {f"{len(others)}.{name}": nn.Parameter(torch.ones(1)) for name in names}
    optimizer = hvd.DistributedOptimizer(sgd(params.values()), params.items())
    with pytest.raises(hvd.HorovodMismatchError, match="do not have the same parameters"):
        sum(params.values()).backward()
    del optimizer


def test_stepping_different_optimizers_is_an_error():
    pairs = [wrapped(), wrapped()]
    with pytest.raises(hvd.HorovodMismatchError, match="in one order"):
        pairs[hvd.rank() % 2][1].step()


def test_bad_arguments():
    model = mlp()
    named, params = list(model.named_parameters()), list(model.parameters())
    for message, options in [
        ("tuples", {"named_parameters": params}),
        ("unique.*0.weight", {"named_parameters": named + named[:1]}),
        ("no name for parameter 3", {"named_parameters": named[:3]}),
        ("must be a positive integer", {"backward_passes_per_step": 0}),
        ("must be a positive integer", {"backward_passes_per_step": 1.5}),
        ("only with op=hvd.Average", {"gradient_predivide_factor": 2.0, "op": hvd.Sum}),
        ("op must be", {"op": "sum"}),
        ("positive int", {"groups": 0}),
        ("not a list of parameters", {"groups": [["0.weight"]]}),
        ("not a list of parameters", {"groups": params}),
        ("listed twice", {"groups": [params, params[:1]]}),
        ("not registered", {"process_set": hvd.ProcessSet([0])}),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.DistributedOptimizer(sgd(params), **options)
    with pytest.raises(NotImplementedError):
        hvd.DistributedOptimizer(sgd(params), op=hvd.Adasum, process_set=hvd.ProcessSet([0]))
    with pytest.warns(DeprecationWarning, match="num_groups"):
        hvd.DistributedOptimizer(sgd(params), num_groups=2)


@pytest.mark.ranks()
@pytest.mark.parametrize("op", [hvd.Average, hvd.Adasum])
def test_one_rank_is_bit_identical_to_plain_pytorch(op):
    def loop(run):
        model = mlp(torch.float32)
        options = {"op": op, "compression": hvd.Compression.fp16}
        optimizer = run.wrap(torch.optim.AdamW(model.parameters()), model, **options)
        run.train(model, optimizer, range(10), torch.float32)
        return model.parameters()

    assert hvd.size() == 1
    compare(loop, tolerance=0)
