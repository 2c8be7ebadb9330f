"""Replicas stay equal in fit(), or the job fails; and random loops match one process."""

import keras
import numpy as np
import pytest
from keras_reference import (
    BATCH,
    KERAS_3,
    agreement,
    assert_close,
    data,
    each_family,
    fit,
    linear,
    on,
    values,
    variables_of,
)

import horovod.keras as hvd
import horovod.numpy

pytestmark = on(slow=["tensorflow", "torch"])
SLOW_SEEDS = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8)]


def test_drift_fails_fit_with_the_variable_and_the_rank():
    model = linear(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)))
    fit(model, hvd.callbacks.BroadcastGlobalVariablesCallback(0), steps=8)
    model.weights[1].assign([float(hvd.rank())])
    # TensorFlow reports the error of a traced step as its own.
    with pytest.raises(Exception, match=r"drifted apart: '.*bias.*' on rank 1 differs"):
        fit(model, steps=2)


def test_a_plain_optimizer_after_the_broadcast_fails_fit():
    model = linear(keras.optimizers.SGD())
    drift = pytest.raises(hvd.HorovodMismatchError, match="drifted apart")
    with pytest.warns(UserWarning, match="not distributed"), drift:
        fit(model, hvd.callbacks.BroadcastGlobalVariablesCallback(0), steps=5, epochs=2)


def test_weights_may_differ_until_the_callback_has_broadcast_them(monkeypatch):
    monkeypatch.setattr("horovod.common._replicas.FIRST_STEP", 1)
    monkeypatch.setattr("horovod.common._replicas.PERIOD", 2)
    model = linear(hvd.DistributedOptimizer(keras.optimizers.SGD()), steps_per_execution=4)
    model.weights[1].assign([float(hvd.rank())])
    fit(model, hvd.callbacks.BroadcastGlobalVariablesCallback(0), steps=8)
    assert all(agreement(model.get_weights()))


def test_rounding_is_removed_and_a_local_variable_is_left():
    model = linear(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)))
    model.optimizer.register_local_var(model.weights[1])
    hvd.broadcast_variables(model.weights, 0)
    model.set_weights([np.full((3, 1), 1 + hvd.rank() * 2.0**-23), np.array([hvd.rank()])])
    fit(model, steps=6, epochs=2)
    assert agreement(model.get_weights()) == [True, False]


@each_family
@pytest.mark.parametrize("passes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_join_brings_the_rank_with_fewer_batches_up_to_date(optimizers, passes):
    model = keras.Sequential([linear(), keras.layers.BatchNormalization()])
    model.build((None, 3))
    plain = optimizers.Adam(0.1)
    model.compile(hvd.DistributedOptimizer(plain, backward_passes_per_step=passes), "mse")
    fit(model, steps=[2, 6][hvd.rank()])
    newest = model.get_weights()
    assert horovod.numpy.join() == 1
    assert_close(model.get_weights(), hvd.broadcast_object(newest, 1), 0)
    assert all(agreement(values(variables_of(model.optimizer))))


if KERAS_3:

    @on("jax")
    @pytest.mark.parametrize("loop", ["jitted", "eager", "train_on_batch"])
    def test_drift_fails_a_custom_loop_on_jax(loop):
        import jax

        from horovod.jax import _errors, _replicas

        _replicas._restart_counts()  # Earlier tests have trained arrays of these shapes.
        model = linear(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)))
        optimizer, variables = model.optimizer, model.trainable_variables
        optimizer.build(variables)
        hvd.broadcast_variables(variables, 0)
        variables[1].assign([float(hvd.rank())])
        weights, state = (
            [each.value for each in part] for part in (variables, optimizer.variables)
        )
        zeros, apply = list(map(np.zeros_like, weights)), jax.jit(optimizer.stateless_apply)
        step = {
            "jitted": lambda: apply(state, zeros, weights),
            "eager": lambda: optimizer.apply(zeros, variables),
            "train_on_batch": lambda: model.train_on_batch(*data()),
        }[loop]
        for _ in range(9):
            step()
        drift = pytest.raises(hvd.HorovodMismatchError, match="bias' on rank 1 differs")
        with drift, _errors.translated():
            try:
                step()
            finally:
                _errors.drain()


@pytest.mark.parametrize("seed", [0, *SLOW_SEEDS])
def test_a_random_loop_matches_one_process(seed):
    check_random_loop(seed)


@on(slow=["tensorflow", "torch", "jax"], slots="1+1")
@pytest.mark.parametrize("seed", [8, 9, 10])
def test_a_random_loop_across_hosts_matches_one_process(seed, monkeypatch):
    monkeypatch.setattr("horovod._buckets._SMALLEST_BUCKET", 1)
    check_random_loop(seed)


def check_random_loop(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    passes, steps, epochs = pick(1, 2, 3), pick(3, 4, 5), pick(3, 4)
    kind = pick("SGD", "RMSprop", "Adam")
    settings = pick({}, {"clipnorm": 0.5}, {"global_clipnorm": 0.5}, {"weight_decay": 0.1})
    settings = {**settings, **({} if kind == "Adam" else {"momentum": pick(0.0, 0.5)})}
    options = {"gradient_predivide_factor": pick(1.0, 4.0), "groups": pick(None, 2)}

    def optimizer():
        return getattr(keras.optimizers, kind)(0.05, **settings)

    wrapped = hvd.DistributedOptimizer(
        optimizer(), backward_passes_per_step=passes, average_aggregated_gradients=True, **options
    )
    model = linear(wrapped, run_eagerly=pick(False, False, True))
    state = hvd.elastic.KerasState(model)
    commits = [hvd.elastic.CommitStateCallback(state, pick(1, 2))] * pick(0, 1)
    for _ in range(epochs):  # Passes that an epoch leaves over count towards the next step.
        fit(model, *commits, steps=steps)
        if commits and pick(False, True):
            state.restore()
            state.on_reset()
            state.sync()

    reference = linear(optimizer())
    order = np.tile(np.arange(steps), epochs)[: steps * epochs // passes * passes]
    x, y = (
        np.stack([part.reshape(steps, BATCH, -1)[order] for part in parts], 1)
        for parts in zip(data(0, steps), data(1, steps))
    )
    rows = 2 * BATCH * passes
    reference.fit(x.reshape(-1, 3), y.reshape(-1, 1), rows, shuffle=False, verbose=0)
    assert_close(model.get_weights(), reference.get_weights(), 1e-4)
