"""Trains elastic_network until it is told to stop. With STANDIN_DIR, on the stand-in GPUs."""

import contextlib
import os

import elastic_network as network
import elastic_probe as probe
import torch
from torch.utils.data import DataLoader

import horovod.torch as hvd
from horovod.torch import _device

ON_GPU = "STANDIN_DIR" in os.environ
if ON_GPU:
    import standin_cuda
    from torch_scenarios import FakeCuda


class State(probe.Trapped, hvd.elastic.TorchState):
    pass


def take_step(state):
    state.optimizer.step()
    state.scheduler.step()
    state.step += 1
    if ON_GPU:
        if probe.is_told("network-error"):
            standin_cuda.set_faults("network_error")
        # If this fails, the commit is the first to hear of it, and must not save the garbage.
        state.uses = hvd.allreduce(state.uses, name="uses", op=hvd.Max)
    probe.commit(state)
    # A reset skips this line, and must drop the gradients itself.
    state.optimizer.zero_grad()


@hvd.elastic.run
def train(state):
    batch = network.BATCH // hvd.size()
    loader = DataLoader(range(network.SAMPLES), batch, sampler=state.sampler)
    while True:
        state.sampler.set_epoch(state.epoch)
        for index, ids in enumerate(loader):
            network.backward(state.model, ids)
            state.uses += hvd.allgather(ids, name="ids").bincount(minlength=network.SAMPLES)
            state.sampler.record_batch(index, batch)
            if (index + 1) % network.PASSES:
                probe.reach("accumulation")
            else:
                take_step(state)
        state.epoch += 1
        state.miscounted += int((state.uses != state.epoch).sum())
        if probe.should_stop():
            return


@contextlib.contextmanager
def stand_in_gpu():
    with FakeCuda(hvd.local_rank()) as gpu:
        _device.wait_for_gpus = lambda: gpu.stream.synchronize() or True
        yield


def main():
    model = network.make_model(hvd.SyncBatchNorm)
    model[0].weight.register_hook(lambda _: probe.reach("backward"))
    optimizer = hvd.DistributedOptimizer(
        network.make_optimizer(model),
        model.named_parameters(),
        backward_passes_per_step=network.PASSES,
        groups=3,
    )
    state = State(
        model,
        optimizer,
        scheduler=network.make_scheduler(optimizer),
        sampler=hvd.elastic.ElasticSampler(range(network.SAMPLES)),
        uses=torch.zeros(network.SAMPLES, dtype=torch.long),
        miscounted=0,
        epoch=0,
        step=0,
    )
    if ON_GPU:
        state.register_reset_callbacks([standin_cuda.set_faults])
    train(state)
    weights = network.weights_of(model)
    probe.note("result", step=state.step, weights=weights, miscounted=state.miscounted)


probe.wait_at_the_gate()
hvd.init()
with stand_in_gpu() if ON_GPU else contextlib.nullcontext():
    main()
