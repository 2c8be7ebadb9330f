"""Takes a step of fit() before run, in a reset callback, or both, as STEPS says.

With "own", the step before run is in a tf.function of the script's.
"""

import os

import elastic_probe as probe
import keras
import numpy as np

import horovod.keras as hvd

STEPS = os.environ["STEPS"].split()


def step():
    x = np.full((2, 3), hvd.rank() + 1, "float32")
    model.fit(x, x.sum(1), 2, verbose=0)


@hvd.elastic.run
def train(state):
    while not probe.should_stop():
        step()
        weights = hvd.allgather_object(model.get_weights()[0].tolist())
        assert weights.count(weights[0]) == hvd.size(), weights
        state.step += 1
        probe.commit(state)


hvd.init()
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.01)), "mse")
if "early" in STEPS:
    step()
if "own" in STEPS:
    import tensorflow as tf

    pairs = [(tf.ones_like(each), each) for each in model.trainable_variables]
    tf.function(lambda: model.optimizer.apply_gradients(pairs))()
state = hvd.elastic.KerasState(model, step=0)
if "callback" in STEPS:
    state.register_reset_callbacks([step])
train(state)
