"""Scripts whose ranks do different things to reduced gradients: replicas must not drift."""

import pytest
import torch
from torch_reference import assert_identical_on_all_ranks, error, mlp, sgd

import horovod.torch as hvd

pytestmark = pytest.mark.ranks("2+1")


def test_one_rank_discards_its_gradients_before_the_step():
    torch.manual_seed(0)
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model.parameters()), model.named_parameters())
    for step in range(3):
        optimizer.zero_grad()
        error(model, step, hvd.rank()).backward()
        if hvd.rank() == step:
            optimizer.zero_grad()
        optimizer.step()
        assert_identical_on_all_ranks(model.parameters())


def test_a_reduction_over_a_subset_does_not_count_for_the_global_optimizer():
    sets = [hvd.ProcessSet([0, 1]), hvd.ProcessSet([2])]
    hvd.shutdown()
    hvd.init(process_sets=sets)
    torch.manual_seed(0)
    model = mlp()
    everyone = hvd.DistributedOptimizer(sgd(model.parameters()))
    nearby = hvd.DistributedOptimizer(sgd(model.parameters()), process_set=sets[hvd.rank() // 2])
    for step in range(3):
        nearby.zero_grad()
        error(model, step, hvd.rank()).backward()
        everyone.step()
        assert_identical_on_all_ranks(model.parameters())
    hvd.shutdown()
