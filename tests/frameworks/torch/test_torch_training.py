"""The basic promise of data-parallel training, on one host and on several."""

import pytest
import torch
from torch import nn
from torch_reference import Together, assert_identical_on_all_ranks, compare, mlp, sgd

import horovod.torch as hvd

pytestmark = pytest.mark.ranks("2", "3", "4", "1+1", "2+1", "2+2")


def test_fifty_steps_match_one_process_and_agree_bit_for_bit():
    def loop(run):
        # Large enough for several buckets.
        layers = [nn.Linear(6, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 6)]
        model = nn.Sequential(*layers)
        optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), model)
        run.train(model, optimizer, range(50), torch.float32)
        return model.parameters()

    compare(loop, 1e-5)


def test_ranks_that_start_differently_agree_after_the_broadcasts():
    torch.manual_seed(hvd.rank())
    model, run = mlp(), Together()
    optimizer = sgd(model.parameters())
    run.train(model, optimizer, range(hvd.rank()))
    optimizer = run.wrap(optimizer, model)
    hvd.broadcast_parameters(model.state_dict(), root_rank=1)
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    run.train(model, optimizer, range(3))
    assert_identical_on_all_ranks(model.parameters())


@pytest.mark.parametrize(
    ("odd_one", "words"),
    [
        (torch.ones(3, 2), ["[2, 3]", "[3, 2]"]),
        (torch.ones(2, 3, dtype=torch.float64), ["float32", "float64"]),
    ],
    ids=["shape", "dtype"],
)
def test_a_mismatch_names_the_tensor_and_both_values_on_all_ranks(odd_one, words):
    with pytest.raises(hvd.HorovodMismatchError) as caught:
        hvd.allreduce(odd_one if hvd.rank() == 1 else torch.ones(2, 3), name="activations")
    assert isinstance(caught.value, hvd.HorovodInternalError)
    for word in ["activations", "rank 0", "rank 1", *words]:
        assert word in str(caught.value)
    assert hvd.allreduce(torch.ones(1), name="activations", op=hvd.Sum) == hvd.size()
