"""Seeded random training loops, compared with one process on the combined batch.

HVDRUN_TEST_SEED selects other loops.
"""

import os
import random

import pytest
import torch
from torch import nn
from torch_reference import LOOP_MARKS, batch, compare, mlp, sgd

pytestmark = LOOP_MARKS

FIRST_SEED = int(os.environ.get("HVDRUN_TEST_SEED", "0"))
SEEDS = [
    *range(FIRST_SEED, FIRST_SEED + 6),
    *(pytest.param(FIRST_SEED + n, marks=pytest.mark.slow) for n in range(6, 60)),
]


def make_optimizer(choose, params):
    return choose([sgd, lambda params: torch.optim.Adam(params, 0.01, eps=1e-3)])(params)


def edit_gradients(how, run, params, step, are_reduced):
    if how == "clip":
        nn.utils.clip_grad_norm_(params, 0.1)
    for param in params if how in ("grad", "data") else ():
        if param.grad is not None:
            # Changing local gradients in different ways is an error.
            noise = run.mean(lambda shard: 0.01 * ((shard * are_reduced + step) % 3))
            (param.grad if how == "grad" else param.grad.data).add_(noise)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_loop_gives_what_one_process_gives(seed):
    def loop(run):
        shared = random.Random(seed)
        blocks = nn.ModuleList(mlp() for _ in range(shared.randint(2, 4)))
        if shared.random() < 0.3:
            blocks[-1][0].weight = blocks[0][0].weight
        params, passes = list(blocks.parameters()), shared.choice([1, 1, 2, 3])
        optimizer = run.wrap(
            make_optimizer(shared.choice, params),
            blocks,
            backward_passes_per_step=passes,
            groups=shared.choice([None, 1, 3]),
        )
        how, branching = shared.choice([None, "clip", "grad", "data"]), shared.choice([0, 0.4])

        def loss_of(shard, number):
            own = random.Random(f"{seed} {shard} {number}")
            inputs, targets = batch(number, shard)
            for index, block in enumerate(blocks):
                inputs = block(inputs) if index == 0 or own.random() >= branching else inputs
            return nn.functional.mse_loss(inputs, targets)

        for step in range(14):
            if shared.random() < 0.15:
                blocks[-1][2].requires_grad_(shared.random() < 0.5)
            shared.choice([optimizer, blocks]).zero_grad(set_to_none=True)
            count = max(1, passes + shared.choice([-1, 0, 0, 0, 1]))
            for part in range(count):
                run.mean(lambda shard, number=10 * step + part: loss_of(shard, number)).backward()
            # Until a round, a rank that took another branch has no gradient to add noise to.
            if count >= passes or not branching or how == "clip":
                edit_gradients(how, run, params, step, count >= passes)
            optimizer.step()
        return params

    compare(loop, 1e-8)
