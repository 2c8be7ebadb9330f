"""Scripts with more than one optimizer, against one process."""

import pytest
import torch
from torch import nn
from torch_reference import (
    LOOP_MARKS,
    batch,
    compare,
    mlp,
    sgd,
)
from torch_versions import since

import horovod.torch as hvd

pytestmark = LOOP_MARKS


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


@since(2, 1, "hooks after accumulation")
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
