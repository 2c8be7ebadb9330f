"""Trains elastic_regression until it is told to stop."""

import elastic_probe as probe
import numpy as np
from elastic_regression import BATCH, FEATURES, SAMPLES, batch_of, descend, gradient

import horovod.numpy as hvd
from horovod.common.elastic import ObjectState, run_fn


class State(probe.Trapped, ObjectState):
    pass


@run_fn
def train(state):
    while state.step * BATCH % SAMPLES or not probe.should_stop():
        ids = batch_of(state.step)[hvd.rank() :: hvd.size()]
        np.add.at(state.uses, hvd.allgather(ids, name="ids"), 1)
        probe.reach("step")
        mine = gradient(state.weights, ids) * len(ids) / BATCH
        if probe.is_told("mismatch"):
            mine = mine[1:]
        descend(state.weights, state.momentum, hvd.allreduce(mine, name="gradient", op=hvd.Sum))
        state.step += 1
        epoch, position = divmod(state.step * BATCH, SAMPLES)
        if position == 0:
            state.miscounted += int((state.uses != epoch).sum())
        probe.commit(state)


probe.wait_at_the_gate()
hvd.init()
state = State(
    weights=np.ones(FEATURES),
    momentum=np.zeros(FEATURES),
    uses=np.zeros(SAMPLES, int),
    miscounted=0,
    step=0,
)
train(state)
probe.note("result", step=state.step, weights=state.weights.tolist(), miscounted=state.miscounted)
